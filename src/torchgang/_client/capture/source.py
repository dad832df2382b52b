"""The user's own source, and which of its statements have run."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.util
import inspect
import linecache
import os
import sys
import threading
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torchgang._client.code import ownpath

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


@dataclass(frozen=True, eq=False)
class Source:
    """A file, or a notebook's cell."""

    name: str
    text: str

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has seen them
            return ast.parse(self.text).body
        return []

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return words_in(ast.Module(self.body, []))

    @functools.cached_property
    def top_level(self) -> list[ast.stmt]:
        return list(flattened(self.body))

    @functools.cached_property
    def bindings(self) -> dict[str, list[ast.stmt]]:
        return bindings_in(self.body)

    @functools.cached_property
    def imports(self) -> list[str]:
        """Whatever may name a module in its import statements, also inside functions."""
        names = []
        for node in (node for statement in self.body for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = "." * node.level + (node.module or "")
                names += [base, *(f"{base}{'.' * bool(node.module)}{alias.name}" for alias in node.names)]
        return names


@dataclass(frozen=True)
class Statement:
    """One that has run, with the variables that it saw, as they are now."""

    source: Source
    node: ast.stmt
    names: Mapping[str, Any]


@functools.lru_cache(4096)
def words_in(node: ast.AST) -> frozenset[str]:
    """Its variables and attributes."""
    return frozenset(
        part.id if isinstance(part, ast.Name) else part.attr
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.Attribute)
    )


def variables_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def blocks(node: ast.AST) -> Iterator[tuple[str, list[Any]]]:
    """Those of an `if`, a loop, a `try` or a `with`."""
    if not isinstance(node, Definition):
        yield from ((name, found) for name in _BLOCKS if isinstance(found := getattr(node, name, None), list))


def flattened(body: Iterable[Any]) -> Iterator[ast.stmt]:
    """The simple statements and definitions of one scope."""
    for node in body:
        if inner := [block for _, block in blocks(node)]:
            yield from flattened(each for block in inner for each in block)
        else:
            yield node


def bindings_in(body: Iterable[Any]) -> dict[str, list[ast.stmt]]:
    """For each name of a scope, the statements that bind it, each with the `if` or loop that it is in."""
    found: dict[str, list[ast.stmt]] = {}
    for outermost in body:
        for name in _bound_by(outermost):
            found.setdefault(name, []).append(outermost)
    return found


@functools.lru_cache(65536)
def _bound_by(node: ast.AST) -> set[str]:
    if isinstance(node, Definition):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound_by(child)}


@functools.lru_cache(4096)
def calls_in(node: ast.stmt) -> list[list[str]]:
    """What its statements that are calls call. A bare `seed()` fixes nothing, and is left out."""
    values = (each.value for each in flattened([node]) if isinstance(each, ast.Expr | ast.Assign))
    calls = (each for each in values if isinstance(each, ast.Call))
    return [
        path
        for call in calls
        if (path := path_of(call.func)) and (path[-1] != "seed" or call.args or call.keywords)
    ]


@functools.lru_cache(4096)
def globals_in(code: types.CodeType) -> frozenset[str]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (globals_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(own).union(*inner)


def path_of(node: ast.AST) -> list[str]:
    """["a", "b", "c"] for `a.b(x)[y].c`. Empty if it does not begin with a variable."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute):
        return [*start, node.attr] if (start := path_of(node.value)) else []
    if isinstance(node, ast.Subscript | ast.Call):
        return path_of(node.func if isinstance(node, ast.Call) else node.value)
    return []


def home_of(value: object) -> str:
    """The name of a module, or of the one that has defined a value or its class."""
    if isinstance(value, types.ModuleType):
        return str(namespace_of(value).get("__name__", ""))
    if isinstance(value, types.MethodType | types.BuiltinFunctionType) and value.__self__ is not None:
        return home_of(value.__self__)
    named = value if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) else type(value)
    return str(named.__module__)


def namespace_of(module: types.ModuleType) -> dict[str, Any]:
    """Not `vars`: lazy modules import on any access."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


@dataclass(frozen=True)
class _Loaded:
    source: Source
    spec: object  # which a reload replaces
    mtime: int
    current: bool  # the file was the module's when it was read


_loaded: dict[str, _Loaded] = {}
_cell = functools.cache(Source)


class UserCode:
    """The user's modules at the time of one call."""

    def __init__(self) -> None:
        self.main = namespace_of(sys.modules["__main__"])
        self.modules = {
            name: namespace_of(module)
            for name in ownpath.own_module_names()
            if isinstance(module := sys.modules.get(name), types.ModuleType)
        }
        self.failed_cells: set[str] = set()
        self._imports: dict[str, list[str]] = {}
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is not None:
            cells = enumerate(shell.history_manager.input_hist_parsed)
            self.script = [_cell(f"<cell {number}>", text) for number, text in cells if text]
            self.failed_cells = {
                f"<cell {number}>" for number in getattr(shell.history_manager, "exceptions", ())
            }
        else:
            path = self.main.get("__file__")
            self.script = [_read(self.main).source] if path and ownpath.is_own(os.path.abspath(path)) else []

    def is_own(self, value: object) -> bool:
        return (home := home_of(value)) == "__main__" or home in self.modules

    def source_of(self, module: str) -> Source:
        """As it was when this process first looked, whatever has been edited since."""
        return _read(self.modules[module]).source

    @functools.cached_property
    def edited(self) -> set[str]:
        """The modules whose file has changed since their import, and those that import them."""
        loaded = {name: _read(names) for name, names in self.modules.items()}
        found = {
            name
            for name, each in loaded.items()
            if not each.current or _mtime(each.source.name) != each.mtime
        }
        while found and (
            more := {name for name in loaded.keys() - found if found.intersection(self.imports_of(name))}
        ):
            found |= more
        return found

    def sources_of(self, module: str) -> list[Source]:
        return self.script if module == "__main__" else [self.source_of(module)]

    def names_of(self, module: str) -> dict[str, Any]:
        return self.main if module == "__main__" else self.modules[module]

    def imported_by(self, modules: Iterable[str]) -> list[str]:
        """These own modules and all that they import, in the order in which they were loaded."""
        found = {name for name in modules if name == "__main__" or name in self.modules}
        queue = list(found)
        for name in queue:
            queue += (new := set(self.imports_of(name)) - found)
            found |= new
        return [name for name in self.modules if name in found]

    def imports_of(self, module: str) -> list[str]:
        """The own modules that it names."""
        if module not in self._imports:
            package = self.names_of(module).get("__package__") or ""
            named = (name for source in self.sources_of(module) for name in _modules_named(source, package))
            self._imports[module] = [name for name in named if name in self.modules]
        return self._imports[module]

    @functools.cached_property
    def frames(self) -> list[types.FrameType]:
        """The user's own that have led to this call, the outermost first."""
        frames, everywhere = [], sys._current_frames()
        for thread in dict.fromkeys([threading.get_ident(), threading.main_thread().ident]):
            frame = everywhere.get(thread or 0)
            while frame:
                name = frame.f_globals.get("__name__", "")
                if frame.f_globals is self.main or frame.f_globals is self.modules.get(name):
                    frames.append(frame)
                frame = frame.f_back
        return frames[::-1]

    @functools.cached_property
    def executed(self) -> list[Statement]:
        """The script so far, and the functions that have led to this call. `if` and loops count whole."""
        line = next((frame.f_lineno for frame in self.frames if self._is_script(frame)), None)
        found = [
            Statement(source, node, self.main)
            for source in self.script
            for node in _before(source.body, line if source is self.script[-1] else None)
        ]
        for frame in self.frames:
            if self._is_script(frame):
                continue
            names = {**frame.f_globals, **frame.f_locals}
            for source in reversed(self.sources_of(frame.f_globals.get("__name__", "__main__"))):
                if (body := _body_of(source, frame.f_code.co_name, frame.f_code.co_firstlineno)) is not None:
                    found += [Statement(source, node, names) for node in _before(body, frame.f_lineno)]
                    break
        return found

    @functools.cached_property
    def reached(self) -> list[Statement]:
        """Those, and the statements of the user's functions that they call, and so on."""
        found, seen = list(self.executed), set()
        for statement in found:  # it grows
            for path in calls_in(statement.node):
                if id(function := self.function_at(path, statement.names)) not in seen:
                    seen.add(id(function))
                    found += self.body_of(function)
        return found

    def function_at(self, path: list[str], names: Mapping[str, Any]) -> object:
        """Without running any code of the user's."""
        found = names.get(path[0])
        for name in path[1:]:
            found = inspect.getattr_static(found, name, None) if self.is_own(found) else None
        return found

    def _is_script(self, frame: types.FrameType) -> bool:
        return frame.f_globals is self.main and frame.f_code.co_name.startswith(("<module", "<cell"))

    def body_of(self, function: object) -> list[Statement]:
        """The statements of a function of the user's own."""
        function = inspect.getattr_static(function, "__wrapped__", function)
        if not isinstance(function, types.FunctionType) or not self.is_own(function):
            return []
        for source in reversed(self.sources_of(function.__module__)):
            if (body := _body_of(source, function.__name__, function.__code__.co_firstlineno)) is not None:
                return [Statement(source, node, function.__globals__) for node in body]
        return []


@functools.lru_cache(4096)
def _modules_named(source: Source, package: str) -> set[str]:
    """With the packages above them."""
    found = set()
    for name in source.imports:
        with contextlib.suppress(ImportError):
            parts = importlib.util.resolve_name(name, package).split(".")
            found |= {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
    return found


def first_line(node: Definition) -> int:
    return min(part.lineno for part in (node, *node.decorator_list))


@functools.lru_cache(1024)
def _body_of(source: Source, name: str, line: int) -> list[ast.stmt] | None:
    if name == "<module>":
        return source.body
    for node in (node for statement in source.body for node in ast.walk(statement)):
        if isinstance(node, Definition) and (node.name, first_line(node)) == (name, line):
            return node.body
    return None


def _before(body: list[Any], line: int | None) -> Iterator[ast.stmt]:
    for node in body:
        if line is None or node.end_lineno < line:
            yield node
            continue
        inner = [block for _, block in blocks(node) if block]
        inner += [
            part.body for block in inner for part in block if not isinstance(part, ast.stmt)
        ]  # a `case`
        for block in inner:
            if isinstance(block[0], ast.stmt) and block[0].lineno <= line <= block[-1].end_lineno:
                yield from _before(block, line)
        return


def _read(names: Mapping[str, Any]) -> _Loaded:
    path, spec = names["__file__"], names.get("__spec__")
    if path not in _loaded or _loaded[path].spec is not spec:
        linecache.checkcache(path)
        text = (
            "".join(linecache.getlines(path))
            if path.endswith(".py") or names is vars(sys.modules["__main__"])
            else ""
        )
        _loaded[path] = _Loaded(Source(path, text), spec, _mtime(path), _matches_its_bytecode(path))
    return _loaded[path]


def _mtime(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


def _matches_its_bytecode(path: str) -> bool:
    """The import has left that, with the time and size that the file then had."""
    with (
        contextlib.suppress(OSError, NotImplementedError),
        open(importlib.util.cache_from_source(path), "rb") as file,
    ):
        header, found = file.read(16), os.stat(path)
        stamp = [int(part).to_bytes(8, "little")[:4] for part in (found.st_mtime, found.st_size)]
        return any(header[4:8]) or header[8:] == b"".join(stamp)
    return True
