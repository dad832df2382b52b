"""Which variables of the user's own modules follow a call.

A worker imports such a module anew, so `config.LR = 5` would be lost. But `RANK = int(os.environ["RANK"])`
must be the worker's own. No one has seen the module as it was after its import, so the source decides.
"""

import argparse
import ast
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torchgang._client.capture import origins, syntax
from torchgang._client.capture.syntax import Definition, SourceText, Statement, changes_in, flattened, path_of
from torchgang._client.capture.user_code import UserCode, home_of, namespace_of
from torchgang._spec.errors import logged
from torchgang._worker.targets.restore import Key

_ATOMS = (type(None), int, float, complex, range, enum.Enum, os.PathLike, type, types.BuiltinFunctionType)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_MOST_PARTS, _MOST_BYTES = 20_000, 1 << 20
_MOST_CACHED = 16 << 20
_UNCHANGING = (int, float, str, bytes, type(None), type, types.FunctionType)
_HARMLESS = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Tuple, ast.Set, ast.Dict),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop),
)

# What each module's import is known to give. A large project has tens of thousands of variables.
_settled: dict[SourceText, dict[tuple[str, ...], object]] = {}


def is_plain(value: object, code: UserCode, most_parts: int = _MOST_PARTS) -> bool:
    """Whether it is data, of no more than so many parts. A file, a lock or a client is not."""
    parts = [value]
    for part in parts:  # it grows
        if len(parts) > most_parts or (inner := _parts_of(part, code)) is None:
            return False
        parts += itertools.islice(inner, most_parts)
    return True


def _parts_of(value: object, code: UserCode) -> Iterable[object] | None:
    """What plain data holds. None for anything else."""
    if isinstance(value, str | bytes):
        return () if len(value) < _MOST_BYTES else None
    if isinstance(value, types.FunctionType):  # a module's lambda would be cut off from its globals
        return () if value.__module__ == "__main__" or "<" not in value.__qualname__ else None
    if isinstance(value, _ATOMS):
        return ()
    if home_of(value).startswith(("torch", "numpy", "omegaconf")) and not hasattr(value, "forward"):
        is_setting = type(value).__name__ in ("dtype", "device", "DictConfig", "ListConfig")
        return () if is_setting or getattr(value, "nbytes", _MOST_BYTES) < _MOST_BYTES else None
    if isinstance(value, dict):
        return itertools.chain(value.keys(), value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(value) or code.is_own(value):
        slots = (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
        return [*getattr(value, "__dict__", {}).values(), *slots]
    return None


class Variable(NamedTuple):
    path: tuple[str | Key, ...]  # from its module
    value: object
    required: bool = False  # else it stays behind if it cannot be pickled
    most_bytes: float = math.inf


class Variables:
    def __init__(self, code: UserCode, modules: Iterable[str]) -> None:
        """`modules` are those whose import may have changed another's variable."""
        self._code, self._local = code, origins.Origins(code, origins.LOCAL)
        # By the id of each object that has been changed from outside its module: its attributes and keys.
        self._changed: dict[int, set[str | Key | None]] = {}
        self._owners: list[object] = []  # so that those ids stay theirs
        for statement in code.reached:
            self._note_changes(statement, only_imported=statement.source not in code.script)
        for module in modules:
            source = code.source_of(module)
            for node in _top_level_changes(source):
                self._note_changes(Statement(source, node, code.modules[module]), only_imported=True)

    def _note_changes(self, statement: Statement, only_imported: bool) -> None:
        nodes = (node for node in flattened([statement.node]) if not isinstance(node, Definition))
        for change in (change for node in nodes for change in changes_in(node)):
            if not (path := path_of(change)) or (only_imported and path[0] in statement.source.defined):
                continue
            owner = statement.names.get(path[0], sys.modules.get(path[0]))
            steps = _steps(change)
            for number, step in enumerate(steps, 1):
                if isinstance(owner, int | float | str | tuple | None):
                    break  # it has not been found, and others may have this very object
                self._owners.append(owner)
                if not isinstance(owner, types.ModuleType | type) or number == len(steps):
                    self._changed.setdefault(id(owner), set()).add(step)
                owner = _member(owner, step)

    def of(self, module: str) -> Iterator[Variable]:
        code, source = self._code, self._code.source_of(module)
        if not source.text:
            return
        settled, unsettled = _settled.setdefault(source, {}), set[str]()
        for path, value in _variables_of(module, code):
            if settled.get(path, settled) is value:
                continue
            with logged("inspect a variable"):
                if (statements := _bindings_of(source, path, value)) is None:
                    continue
                if _is_as_written(module, path, value, statements, code, unsettled):
                    if isinstance(value, _UNCHANGING):
                        settled[path] = value
                    continue
                unsettled.add(path[-1])
                if not home_of(value).startswith(("logging", "torchgang")):  # loggers have their own rules
                    yield from self._following(module, path, value, statements)

    def _following(
        self, module: str, path: tuple[str, ...], value: object, statements: list[ast.stmt]
    ) -> Iterator[Variable]:
        code, edited = self._code, module in self._code.edited
        owner = sys.modules[module] if len(path) == 1 else code.modules[module][path[0]]
        if path[-1] in self._changed.get(id(owner), ()):
            yield Variable(path, value, required=_was_replaced(statements))
            return
        as_imported = edited or self._local.match(module, path)
        if not as_imported and is_plain(value, code):
            yield Variable(path, value)
        elif (steps := self._changed.get(id(value))) and not isinstance(value, type):
            parts = {step: _member(value, step, absent=steps) for step in steps if step}
            if None in steps or any(part is steps for part in parts.values()):
                yield Variable(path, value)
            else:  # the rest of it is the worker's own
                yield from (Variable((*path, step), part) for step, part in parts.items())
        elif not edited and value is not None and len(path) == 1:
            own = (each.node for each in code.reached if each.names.get("__name__") == module)
            is_a_store = not as_imported or _was_replaced(statements)
            if is_a_store and any(path[0] in syntax.changed_in(node) for node in own):
                yield Variable(path, value, most_bytes=_MOST_CACHED)  # as after `utils.init(tokenizer)`


@functools.lru_cache(4096)
def _top_level_changes(source: SourceText) -> list[ast.stmt]:
    return [node for node in source.top_level if not isinstance(node, Definition) and changes_in(node)]


def _variables_of(module: str, code: UserCode) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A module's variables, with those of its classes."""
    for name, value in list(code.modules[module].items()):
        if not name.startswith(("__", "@")) and not isinstance(value, types.ModuleType):
            yield (name,), value
            if isinstance(value, type) and value.__module__ == module and not issubclass(value, enum.Enum):
                for key, member in list(vars(value).items()):
                    if key[:2] != "__" and (key[0] != "_" or type(value) is type):  # a metaclass adds its own
                        yield (name, key), member


def _bindings_of(source: SourceText, path: tuple[str, ...], value: object) -> list[ast.stmt] | None:
    """None for a part of a class that is neither data nor a method."""
    if len(path) == 1:
        return source.bindings.get(path[0], [])
    body = source.class_body(path[0])
    inner = syntax.bindings_in(body).get(path[1], [])
    is_data = not hasattr(type(value), "__get__") and bool(inner or path[1][0] != "_")
    return inner if body and (is_data or (isinstance(value, types.FunctionType) and inner)) else None


def _steps(node: ast.expr) -> list[str | Key | None]:
    """From a variable to what is changed. None stands for a key that was computed, or a method."""
    if isinstance(node, ast.Attribute):
        is_method = isinstance(node.ctx, ast.Load) and syntax.CHANGING.fullmatch(node.attr)
        return [*_steps(node.value), None if is_method else node.attr]
    if isinstance(node, ast.Subscript):
        return [*_steps(node.value), Key(node.slice.value) if isinstance(node.slice, ast.Constant) else None]
    return []


def _member(owner: Any, step: str | Key | None, absent: object = None) -> Any:
    with logged("read a part of a variable"), contextlib.suppress(LookupError, AttributeError):
        if isinstance(step, Key):
            return owner[step.key] if isinstance(owner, Mapping | list) else absent
        if step is not None:
            return namespace_of(owner)[step] if isinstance(owner, types.ModuleType) else getattr(owner, step)
    return absent


def _was_replaced(statements: list[ast.stmt]) -> bool:
    """Whether an import leaves only a blank such as None, which the value is then known not to be."""
    return all(isinstance(getattr(node, "value", None), ast.Constant) for node in statements)


def _is_as_written(
    module: str,
    path: tuple[str, ...],
    value: object,
    statements: list[ast.stmt],
    code: UserCode,
    unsettled: set[str],
) -> bool:
    """Whether an import is sure to give this very value. It is not for the names in `unsettled`."""
    nodes = list(flattened(statements))
    if any(isinstance(node, Definition) and node.name == path[-1] for node in nodes):
        inner = getattr(value, "__wrapped__", value)
        if not isinstance(inner, type | types.FunctionType) or not code.is_own(inner):
            return True
        return inner.__module__ != "__main__" and "<lambda>" not in inner.__qualname__
    imported = any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)
    if callable(value) and (imported or not nodes):  # the latter by `import *`
        return home_of(value) != "__main__"
    if imported:  # an own module's data may have changed before it was imported here
        others = (names for name, names in code.modules.items() if name != module)
        return not any(names.get(path[-1]) is value for names in others)
    if len(statements) != 1 or not isinstance(statements[0], ast.Assign | ast.AnnAssign):
        return False
    formula = _formula(statements[0])
    if formula is None or any(name in unsettled or name == path[-1] for name in formula.co_names):
        return False
    with contextlib.suppress(NameError):
        names = code.modules[module]
        scopes = [names] if len(path) == 1 else [vars(names[path[0]]), names]
        again = eval(formula, {"__builtins__": {}}, collections.ChainMap(*scopes))
        return type(again) is type(value) and is_plain(again, code) and repr(again) == repr(value)
    return False


@functools.lru_cache(65536)
def _formula(statement: ast.Assign | ast.AnnAssign) -> types.CodeType | None:
    """Its value, if that calls nothing and so can be computed again."""
    if statement.value is None or not all(isinstance(part, _HARMLESS) for part in ast.walk(statement.value)):
        return None
    formula: types.CodeType = compile(ast.Expression(statement.value), "", "eval", dont_inherit=True)
    return formula
