"""The user's own modules at the time of a call, and which of their statements have run."""

import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torchgang._client.capture import syntax
from torchgang._client.capture.module_files import file_of
from torchgang._client.capture.syntax import SourceText, Statement
from torchgang._client.code import ownpath

_cell = functools.cache(SourceText)


def home_of(value: object) -> str:
    """The name of a module, or of the one that has defined a value or its class."""
    if isinstance(value, types.ModuleType):
        return str(namespace_of(value).get("__name__", ""))
    if isinstance(value, types.MethodType | types.BuiltinFunctionType) and value.__self__ is not None:
        return home_of(value.__self__)
    named = value if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) else type(value)
    return str(named.__module__)


def library_of(value: object) -> str:
    """The top package of its home."""
    return home_of(value).partition(".")[0]


def namespace_of(module: types.ModuleType) -> dict[str, Any]:
    """A module's variables. Not `vars`: lazy modules import on any access."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


class UserCode:
    """The user's modules at the time of one call."""

    def __init__(self) -> None:
        self.main = namespace_of(sys.modules["__main__"])
        self.modules = {
            name: namespace_of(module)
            for name in ownpath.own_module_names()
            if isinstance(module := sys.modules.get(name), types.ModuleType)
        }
        self.script: list[SourceText] = []  # its file, or a notebook's cells
        self.failed_cells: set[str] = set()
        self._imports: dict[str, list[str]] = {}
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is not None:
            cells = enumerate(shell.history_manager.input_hist_parsed)
            self.script = [_cell(f"<cell {number}>", text) for number, text in cells if text]
            failed = getattr(shell.history_manager, "exceptions", ())
            self.failed_cells = {f"<cell {number}>" for number in failed}
        elif (path := self.main.get("__file__")) and ownpath.is_own(os.path.abspath(path)):
            self.script = [file_of(self.main).source]

    def is_own(self, value: object) -> bool:
        return (home := home_of(value)) == "__main__" or home in self.modules

    def source_of(self, module: str) -> SourceText:
        """Its source as it was when this process first looked, whatever has been edited since."""
        return file_of(self.modules[module]).source

    @functools.cached_property
    def edited(self) -> set[str]:
        """The modules whose file has changed since their import, and those that import them."""
        found: set[str] = set()
        new = {name for name, names in self.modules.items() if file_of(names).is_edited()}
        while new:
            found |= new
            new = {name for name in self.modules.keys() - found if new.intersection(self.imports_of(name))}
        return found

    def sources_of(self, module: str) -> list[SourceText]:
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
            named = (syntax.modules_named(source, package) for source in self.sources_of(module))
            self._imports[module] = [name for names in named for name in names if name in self.modules]
        return self._imports[module]

    @functools.cached_property
    def frames(self) -> list[types.FrameType]:
        """The user's own that have led to this call, the outermost first."""
        frames = []
        for thread in dict.fromkeys([threading.get_ident(), threading.main_thread().ident]):
            frame = sys._current_frames().get(thread or 0)  # in a variable, they would be a cycle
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
            for node in syntax.before(source.tree.body, line if source is self.script[-1] else None)
        ]
        for frame in self.frames:
            if not self._is_script(frame):
                module, code = frame.f_globals.get("__name__", "__main__"), frame.f_code
                names = {**frame.f_globals, **frame.f_locals}
                found += self._body(module, code.co_name, code.co_firstlineno, names, until=frame.f_lineno)
        return found

    @functools.cached_property
    def reached(self) -> list[Statement]:
        """Those, and the statements of the user's functions that they call, and so on."""
        return list(self.follow_calls(surely=False))

    def follow_calls(self, surely: bool) -> Iterator[Statement]:
        """With `surely`, leave out what depends on a condition."""
        queue, seen = list(self.executed), set()
        for statement in queue:  # it grows
            if surely and syntax.blocks(statement.node):
                continue
            yield statement
            for path in syntax.calls_in(statement.node):
                if id(function := self._function_at(path, statement.names)) not in seen:
                    seen.add(id(function))
                    queue += self.body_of(function)

    def _function_at(self, path: list[str], names: Mapping[str, Any]) -> object:
        """Look it up without running any code of the user's."""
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
        line = function.__code__.co_firstlineno
        return self._body(function.__module__, function.__name__, line, function.__globals__)

    def _body(
        self, module: str, name: str, line: int, names: Mapping[str, Any], until: int | None = None
    ) -> list[Statement]:
        for source in reversed(self.sources_of(module)):
            if (body := syntax.body_at(source, name, line)) is not None:
                return [Statement(source, node, names) for node in syntax.before(body, until)]
        return []
