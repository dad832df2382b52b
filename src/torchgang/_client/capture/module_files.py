"""The files of the user's modules, as they were when this process first looked."""

import contextlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Mapping
from typing import Any

from torchgang._client.capture.syntax import SourceText


class ModuleFile:
    def __init__(self, path: str, spec: object, is_text: bool) -> None:
        linecache.checkcache(path)
        self.source = SourceText(path, "".join(linecache.getlines(path)) if is_text else "")
        self.spec = spec  # which a reload replaces
        self._mtime = _mtime(path) if _matches_its_bytecode(path) else None

    def is_edited(self) -> bool:
        """Whether it has changed since the module was imported."""
        return _mtime(self.source.name) != self._mtime


_files: dict[str, ModuleFile] = {}


def file_of(names: Mapping[str, Any]) -> ModuleFile:
    """The file of the module that has these variables."""
    path, spec = names["__file__"], names.get("__spec__")
    if path not in _files or _files[path].spec is not spec:
        _files[path] = ModuleFile(path, spec, path.endswith(".py") or names is vars(sys.modules["__main__"]))
    return _files[path]


def _mtime(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


def _matches_its_bytecode(path: str) -> bool:
    """The import has left that, with the time and size that the file then had."""
    try:
        with open(importlib.util.cache_from_source(path), "rb") as file:
            header, found = file.read(16), os.stat(path)
    except (OSError, NotImplementedError):
        return True
    stamp = [int(part).to_bytes(8, "little")[:4] for part in (found.st_mtime, found.st_size)]
    return any(header[4:8]) or header[8:] == b"".join(stamp)
