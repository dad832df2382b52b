"""Digests of the user's code that a search runs, so that trials of edited code do not compete with old ones.

Comments and layout do not count. Nor does the code around a function, such as the call of `tune`.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchgang._client.capture.syntax import modules_in
from torchgang._client.code import ownpath
from torchgang._protocol.messages import Program

_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".gin", ".ini", ".cfg")
_LARGEST = 4 << 20
# Whether the compiler makes these depends on line breaks, and on what else is in the cell or file.
_INCIDENTAL = ("NOP", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN")


def of_command(program: Program, args: Sequence[str]) -> dict[str, str]:
    """Digest the script, the own modules that it imports, and the settings files among its arguments."""
    script = Path(os.path.realpath(os.path.join(program.cwd, program.name)))
    code = _CodeDigests(program, [program.cwd if program.kind == "module" else str(script.parent)])
    if program.kind == "module":
        code.add_module(f"{program.name}.__main__")
    elif program.kind != "executable" or "/" in program.name:
        code.add_file(script / "__main__.py" if script.is_dir() else script, program.kind != "executable")
    for name in (arg.rpartition("=")[2] for arg in args):
        if name.endswith((*_SETTINGS, ".py")) and not os.path.isabs(name):
            code.add_file(Path(program.cwd, name), name.endswith(".py"))
    return code.digests


def of_function(program: Program, values: Sequence[object]) -> dict[str, str]:
    """Digest the function and its arguments, and the own functions, classes and modules that they name."""
    code = _CodeDigests(program, [])
    for value in values:
        code.add_value(value)
    return code.digests


class _CodeDigests:
    def __init__(self, program: Program, first: list[str]) -> None:
        self.digests: dict[str, str] = {}
        self._cwd = program.cwd
        self._path = ownpath.own_entries([*first, *program.sys_path, *sys.path[1:]], program.cwd)
        self._seen: dict[int, object] = {}
        self._modules = {"__main__", *(name for name, _ in ownpath.own_modules())}

    def add_file(self, path: Path, is_python: bool, package: str = "") -> None:
        key = f"the file {os.path.relpath(path, self._cwd)}"
        with contextlib.suppress(OSError, ValueError):
            if key in self.digests or path.stat().st_size > _LARGEST:
                return
            data, tree = path.read_bytes(), None
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                tree = ast.parse(data) if is_python else None
            self.digests[key] = _digest(data if tree is None else " ".join(_words(tree)).encode())
            if tree:
                for name in modules_in(tree, package):
                    self.add_module(name)

    def add_module(self, name: str) -> None:
        """Add it and the packages above it. The last part of the name may be something in a module."""
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            for base in (Path(folder, *parts[:depth]) for folder in self._path):
                self.add_file(base / "__init__.py", True, ".".join(parts[:depth]))
                self.add_file(Path(f"{base}.py"), True, ".".join(parts[: depth - 1]))

    def add_value(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        inner: list[object] = []
        if issubclass(kind, types.ModuleType):
            if (name := vars(value).get("__name__")) in self._modules and name != "__main__":
                self.add_module(name)
        elif kind is types.FunctionType:
            inner = [*_captured(value), vars(value).get("__wrapped__")]
            if value.__globals__.get("__name__") in self._modules:
                inner += self._add_function(value)
        elif issubclass(kind, type):
            inner = [*vars(value).values(), *value.__bases__] if value.__module__ in self._modules else []
        elif kind in (list, tuple, dict) and len(value) < 100:
            inner = list(value.values() if kind is dict else value)
        elif kind in (functools.partial, types.MethodType, staticmethod, classmethod, property):
            inner = [getattr(value, name, None) for name in ("func", "__func__", "__self__", "fget")]
        else:
            with contextlib.suppress(AttributeError):
                inner = [object.__getattribute__(value, "__dict__").get("__wrapped__")]
            inner.append(kind)
        for each in inner:
            self.add_value(each)

    def _add_function(self, function: types.FunctionType) -> list[object]:
        """Add its bytecode, as its file may have changed since the import. Return the globals it names."""
        steps = list(_instructions(function.__code__))
        name = function.__qualname__.rpartition("<locals>.")[2]
        key = f"the code of `{name}` (Python {sys.version_info.major}.{sys.version_info.minor})"
        self.digests[key] = _digest(f"{self.digests.get(key, '')}{steps!r}".encode())
        module = ""
        for operation, argument in steps:
            module = argument if operation == "IMPORT_NAME" else module
            if operation.startswith("IMPORT_") and module:
                self.add_module(module if operation == "IMPORT_NAME" else f"{module}.{argument}")
        names = (argument for operation, argument in steps if operation in ("LOAD_GLOBAL", "LOAD_NAME"))
        return [function.__globals__.get(name) for name in names]


def _captured(function: types.FunctionType) -> Iterator[object]:
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            yield from _instructions(step.argval)
        elif step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            yield step.opname, None
        elif step.opname not in _INCIDENTAL:
            argument = sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval
            yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument


def _words(node: object) -> Iterator[str]:
    """Spell out a tree, without empty fields (new Pythons add some) or docstrings."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if value is not None and value != []:
                yield name
                yield from _words(value)
        yield ")"
    elif isinstance(node, list):
        for each in node:
            yield from _words(each)
    else:
        yield repr(node)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
