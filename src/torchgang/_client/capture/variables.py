"""Which variables of the user's own modules follow a call.

A worker imports such a module anew, so `config.LR = 5` would be lost. But `RANK = int(os.environ["RANK"])`
must be the worker's own. No one has seen the module as it was after its import, so the source decides.
"""

from __future__ import annotations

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

from torchgang._client.capture import origins
from torchgang._client.capture.source import (
    Definition,
    Source,
    Statement,
    UserCode,
    bindings_in,
    flattened,
    home_of,
    namespace_of,
    path_of,
)
from torchgang._worker.targets.restore import Key

_ATOMS = (type(None), int, float, complex, range, enum.Enum, os.PathLike, type, types.BuiltinFunctionType)
_MOST_PARTS, _MOST_BYTES = 20_000, 1 << 20
_MOST_CACHED = 16 << 20
_UNCHANGING = (int, float, str, bytes, type(None), type, types.FunctionType)
_HARMLESS = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Tuple, ast.Set, ast.Dict),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop),
)

# What each module's import is known to give. A large project has tens of thousands of variables.
_settled: dict[Source, dict[tuple[str, ...], object]] = {}


def is_plain(value: object, code: UserCode, room: list[int]) -> bool:
    """Whether it is data, of no more parts than `room` has left. A file, a lock or a client is not."""
    room[0] -= 1
    if room[0] < 0:
        return False
    if isinstance(value, str | bytes):
        return len(value) < _MOST_BYTES
    if isinstance(value, types.FunctionType):  # a module's lambda would be cut off from its globals
        return value.__module__ == "__main__" or "<" not in value.__qualname__
    if isinstance(value, _ATOMS):
        return True
    if home_of(value).startswith(("torch", "numpy", "omegaconf")) and not hasattr(value, "forward"):
        kind = type(value).__name__
        return (
            kind in ("dtype", "device", "DictConfig", "ListConfig")
            or getattr(value, "nbytes", _MOST_BYTES) < _MOST_BYTES
        )
    if isinstance(value, dict):
        parts: Iterable[object] = itertools.chain(value.keys(), value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif (
        isinstance(value, argparse.Namespace | types.SimpleNamespace)
        or dataclasses.is_dataclass(value)
        or code.is_own(value)
    ):
        slots = (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
        parts = [*getattr(value, "__dict__", {}).values(), *slots]
    else:
        return False
    with contextlib.suppress(RecursionError):
        return all(is_plain(part, code, room) for part in parts)
    return False


class Variable(NamedTuple):
    path: tuple[str | Key, ...]  # from its module
    value: object
    required: bool = False  # else it stays behind if it cannot be pickled
    most_bytes: float = math.inf


class Variables:
    def __init__(self, code: UserCode, modules: Iterable[str]) -> None:
        """`modules` are those whose import may have changed another's variable."""
        self._code = code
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
        for change in (change for node in nodes for change in origins.changes_in(node)):
            if not (path := path_of(change)) or (
                only_imported and not origins.is_imported_in(statement.source, path[0])
            ):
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
        settled, unsettled = _settled.setdefault(source, {}), set[str]()
        for path, value in _variables_of(module, code) if source.text else ():
            if settled.get(path, settled) is value:
                continue
            with contextlib.suppress(Exception):  # these are the user's objects
                if (statements := _bindings_of(source, path, value)) is None:
                    continue
                if _is_as_written(module, path, value, statements, code, unsettled):
                    if isinstance(value, _UNCHANGING):
                        settled[path] = value
                    continue
                unsettled.add(path[-1])
                if not home_of(value).startswith(
                    ("logging", "torchgang")
                ):  # loggers follow by their own rules
                    yield from self._following(module, path, value, statements, module in code.edited)

    def _following(
        self, module: str, path: tuple[str, ...], value: object, statements: list[ast.stmt], edited: bool
    ) -> Iterator[Variable]:
        code = self._code
        owner = sys.modules[module] if len(path) == 1 else code.modules[module][path[0]]
        if path[-1] in self._changed.get(id(owner), ()):
            yield Variable(path, value, required=_was_replaced(statements))
            return
        as_imported = edited or origins.is_computed_from(code, module, path, origins.LOCAL)
        if not as_imported and is_plain(value, code, [_MOST_PARTS]):
            yield Variable(path, value)
        elif (steps := self._changed.get(id(value))) and not isinstance(value, type):
            parts = {step: _member(value, step, absent=steps) for step in steps if step}
            if None in steps or any(part is steps for part in parts.values()):
                yield Variable(path, value)
            else:  # the rest of it is the worker's own
                yield from (Variable((*path, step), part) for step, part in parts.items())
        elif not edited and value is not None and len(path) == 1:
            functions = (each for each in code.reached if each.names.get("__name__") == module)
            is_a_store = not as_imported or _was_replaced(statements)
            if is_a_store and path[0] in {
                name for each in functions for name in origins.changed_in(each.node)
            }:
                yield Variable(path, value, most_bytes=_MOST_CACHED)  # as after `utils.init(tokenizer)`


@functools.lru_cache(4096)
def _top_level_changes(source: Source) -> list[ast.stmt]:
    return [
        node for node in source.top_level if not isinstance(node, Definition) and origins.changes_in(node)
    ]


def _variables_of(module: str, code: UserCode) -> Iterator[tuple[tuple[str, ...], Any]]:
    """With those of its classes."""
    for name, value in list(code.modules[module].items()):
        if not name.startswith(("__", "@")) and not isinstance(value, types.ModuleType):
            yield (name,), value
            if isinstance(value, type) and value.__module__ == module and not issubclass(value, enum.Enum):
                for key, member in list(vars(value).items()):
                    if key[:2] != "__" and (key[0] != "_" or type(value) is type):  # a metaclass adds its own
                        yield (name, key), member


def _bindings_of(source: Source, path: tuple[str, ...], value: object) -> list[ast.stmt] | None:
    """None for a part of a class that is neither data nor a method."""
    statements = source.bindings.get(path[0], [])
    if len(path) == 1:
        return statements
    body = [part for node in flattened(statements) if isinstance(node, ast.ClassDef) for part in node.body]
    inner = bindings_in(body).get(path[1], [])
    is_data = not hasattr(type(value), "__get__") and bool(inner or path[1][0] != "_")
    return inner if body and (is_data or (isinstance(value, types.FunctionType) and inner)) else None


def _steps(node: ast.expr) -> list[str | Key | None]:
    """From a variable to what is changed. None stands for a key that was computed, or a method."""
    if isinstance(node, ast.Attribute):
        is_method = isinstance(node.ctx, ast.Load) and origins.CHANGING.fullmatch(node.attr)
        return [*_steps(node.value), None if is_method else node.attr]
    if isinstance(node, ast.Subscript):
        return [*_steps(node.value), Key(node.slice.value) if isinstance(node.slice, ast.Constant) else None]
    return []


def _member(owner: Any, step: str | Key | None, absent: object = None) -> Any:
    with contextlib.suppress(Exception):  # these are the user's objects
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
    if (formula := _formula(statements[0])) is None or any(
        name in unsettled or name == path[-1] for name in formula.co_names
    ):
        return False
    with contextlib.suppress(NameError):
        names = code.modules[module]
        scopes = [names] if len(path) == 1 else [vars(names[path[0]]), names]
        again = eval(formula, {"__builtins__": {}}, collections.ChainMap(*scopes))
        return (
            type(again) is type(value) and is_plain(again, code, [_MOST_PARTS]) and repr(again) == repr(value)
        )
    return False


@functools.lru_cache(65536)
def _formula(statement: ast.Assign | ast.AnnAssign) -> types.CodeType | None:
    """Its value, if that calls nothing and so can be computed again."""
    if statement.value is None or not all(isinstance(part, _HARMLESS) for part in ast.walk(statement.value)):
        return None
    formula: types.CodeType = compile(ast.Expression(statement.value), "", "eval", dont_inherit=True)
    return formula


@functools.lru_cache(4096)
def _may_affect_others(source: Source) -> list[ast.stmt]:
    return [
        node
        for node in source.top_level
        if (
            node.decorator_list or getattr(node, "bases", [])
            if isinstance(node, Definition)
            else isinstance(node, ast.Expr) or origins.changes_in(node)
        )
    ]


def affects_others(source: Source, names: Mapping[str, Any], code: UserCode) -> bool:
    """Whether importing it changes another module, as a plug-in does. One that prepares data does not."""

    def is_foreign(node: ast.AST, libraries_too: bool) -> bool:
        if not (path := path_of(node)) or path[0] not in names or not origins.is_imported_in(source, path[0]):
            return False
        value = names[path[0]]
        is_library = home_of(value).partition(".")[0] not in sys.stdlib_module_names
        return code.is_own(value) or isinstance(value, dict | list | set) or (libraries_too and is_library)

    def registers(node: ast.AST) -> bool:
        return "regist" in "".join(path_of(node)[-1:]).lower()

    for node in _may_affect_others(source):
        if isinstance(node, Definition):
            bases = node.bases if isinstance(node, ast.ClassDef) else []
            found = [
                *((each, False) for each in bases),
                *((each, registers(each)) for each in node.decorator_list),
            ]
        elif isinstance(node, ast.Expr) and registers(node.value):
            found = [(node.value, True)]
        else:
            patches = isinstance(node, ast.Assign) and isinstance(node.value, ast.Name | ast.Lambda)
            found = [(each, patches) for each in origins.changes_in(node)]
        if any(is_foreign(*each) for each in found):
            return True
    return False
