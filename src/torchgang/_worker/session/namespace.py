"""A rank's variables: those that it has bound itself, and those that the caller has lent it."""

import builtins
import contextlib
import gc
import importlib
import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torchgang._os.files import write_whole
from torchgang._protocol.session import OWN
from torchgang._worker.session import cells
from torchgang._worker.targets import restore


class RankNamespace:
    def __init__(self) -> None:
        self.main = restore.main_namespace()
        self._lent = {name: value for name, value in self.main.items() if not name.startswith("__")}
        self._marks = dict.fromkeys(self._lent, "")  # of those, and of the variables of modules
        self._reported: dict[str, str] = {}
        vars(builtins)[cells.BOUND] = self.own

    @contextlib.contextmanager
    def borrowing(self, marks: Mapping[str, str]) -> Iterator[None]:
        """Loading a call binds the caller's variables. That must replace only older copies of them."""
        main, before = self.main, dict(self.main)
        self._forget_rebound()
        try:
            yield
        except BaseException:
            for name in main.keys() - before.keys():
                del main[name]
            main.update(before)
            raise
        for name, value in list(main.items()):
            if name in before and (name not in self._lent or self._marks[name] == marks.get(name, "?")):
                main[name] = before[name]
            elif name in marks or name not in before or value is not before[name]:
                self._lent[name], self._marks[name] = value, marks.get(name, "")
        self._marks.update((key, mark) for key, mark in marks.items() if not key.isidentifier())

    def own(self, *names: str) -> None:
        for name in names:
            self._lent.pop(name, None)
            self._marks.pop(name, None)

    def changed_marks(self) -> dict[str, str] | None:
        self._forget_rebound()
        marks = {name: OWN for name in list(self.main) if isinstance(name, str)} | self._marks
        if marks == self._reported:
            return None
        self._reported = marks
        return marks

    def reload(self, name: str, path: str, source: str, root: str) -> None:
        """`root` stands for the caller's "/" if the node has copies of its files."""
        if root:
            (file := Path(root + path)).parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, source.encode("latin-1"))
        with contextlib.suppress(OSError):  # its date is in whole seconds
            os.unlink(importlib.util.cache_from_source(root + path))
        importlib.invalidate_caches()
        linecache.checkcache(root + path)
        if (module := sys.modules.get(name)) is None:
            return
        before = dict(vars(module))
        after = vars(importlib.reload(module))
        successors = {
            id(old): after[key]
            for key, old in before.items()
            if isinstance(old, type | types.FunctionType)
            or (callable(old) and "__wrapped__" in getattr(old, "__dict__", ()))
            if getattr(old, "__module__", None) == name and after.get(key, old) is not old
        }
        _follow(successors, self._lent)

    def _forget_rebound(self) -> None:
        for name, value in list(self._lent.items()):
            if self.main.get(name, self) is not value:
                del self._lent[name], self._marks[name]


def _follow(successors: Mapping[int, Any], lent: dict[str, Any]) -> None:
    """Give the new definitions to whoever has imported the old by name, and to the old classes' instances."""
    modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    for names in (lent, *map(vars, modules)):
        names.update({key: successors[id(old)] for key, old in list(names.items()) if id(old) in successors})
    for each in gc.get_objects():
        with contextlib.suppress(TypeError):  # its layout has changed
            if id(type(each)) in successors:
                object.__setattr__(each, "__class__", successors[id(type(each))])
            elif issubclass(type(each), type) and id(each) not in successors:
                bases = tuple(successors.get(id(base), base) for base in each.__bases__)
                if bases != each.__bases__:
                    each.__bases__ = bases
