"""Name the variable through which a value holds something that cannot be pickled."""

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator

from torchgang._spec.errors import logged

_MOST_VISITED = 200_000


def locate(culprit: object, roots: dict[str, object]) -> str:
    """The shortest way from a root to `culprit`, as in "`cfg.lock` (a global that train uses)"."""
    kind = f"a {type(culprit).__module__}.{type(culprit).__qualname__}".replace(" builtins.", " ")
    queue = deque((value, name, "") for name, value in roots.items())
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_VISITED:
        value, path, origin = queue.popleft()
        if value is culprit:
            return f"`{path}` ({origin}), {kind}," if origin else f"`{path}`, {kind},"
        if id(value) in seen or isinstance(value, str | bytes | int | float | types.ModuleType):
            continue
        seen[id(value)] = value
        with logged("look inside an object of the user's"):
            if isinstance(value, types.FunctionType):
                queue.extend(_captured(value))
            else:
                queue.extend((part, path + step, origin) for step, part in _parts(value))
    return f"{kind} in it"


def _by_reference(value: type | types.FunctionType) -> bool:
    home = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    return getattr(home, value.__qualname__, None) is value


def _captured(function: types.FunctionType) -> Iterator[tuple[object, str, str]]:
    if _by_reference(function):
        return
    code, user = function.__code__, function.__qualname__.rpartition("<locals>.")[2]
    for name in names_in(code):
        if name in function.__globals__:
            yield function.__globals__[name], name, f"a global variable that {user} uses"
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield cell.cell_contents, name, f"a variable that {user} captures"
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, default in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield default, name, f"a default argument of {user}"


def names_in(code: types.CodeType) -> Iterator[str]:
    """Its globals and attributes, with those of the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, type):
        if _by_reference(value):
            return
        yield from ((f".__bases__[{index}]", base) for index, base in enumerate(value.__bases__))
    elif isinstance(value, dict):
        yield from ((f"[{key!r:.40}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, types.MethodType):
        yield from ((".__self__", value.__self__), ("", value.__func__))
    elif isinstance(value, staticmethod | classmethod):
        yield "", value.__func__
    elif isinstance(value, property):
        yield "", value.fget
    yield ".__class__", type(value)
    yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
    for name in getattr(type(value), "__slots__", ()):
        yield f".{name}", getattr(value, name, None)
