"""Telling the user's own code from what is installed, and so expected on the nodes."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator

_SYSTEM = re.compile(r"(site|dist)-packages(/|$)|^/(usr/(local/)?(lib|lib64|share|bin)|databricks)(/|$)")
_NEVER = ("torch", "torchgang", "pyspark", "py4j", "cloudpickle")  # even where they are installed from source


def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], paths["scripts"], os.environ.get("SPARK_HOME")]
    return tuple({f"{form(folder)}/" for folder in filter(None, folders) for form in (str, os.path.realpath)})


def _is_installed(path: str, folders: tuple[str, ...]) -> bool:
    return f"{path}/".startswith(folders) or bool(_SYSTEM.search(path))


def own_entries(path: Iterable[str], cwd: str) -> list[str]:
    """Those of `sys.path` that are the user's."""
    folders, own = _installed_folders(), []
    for entry in dict.fromkeys(map(os.path.realpath, path)):
        if entry == cwd or (
            os.path.exists(entry) and not _is_installed(entry, folders) and not _is_library(entry)
        ):
            own.append(entry)
    return own


def _is_library(entry: str) -> bool:
    try:
        names = os.listdir(entry)
    except OSError:
        return os.path.basename(entry).startswith(_NEVER) or entry.endswith(".jar")
    only_ours = [name for name in names if not name.endswith(".egg-info")] == ["torchgang"]
    return (
        only_ours or any(name.endswith(".dist-info") for name in names) or _holds(entry, "torch/version.py")
    )


def _holds(folder: str, name: str) -> bool:
    return os.path.exists(os.path.join(folder, name))


@functools.cache
def is_own(path: str) -> bool:
    return (
        path.startswith("/")
        and not _is_installed(path, _installed_folders())
        and not _lies_in_a_library(path)
    )


def _lies_in_a_library(path: str) -> bool:
    """As with `pip install --target`."""
    return any(path.startswith(f"{entry}/") and _has_packages(entry) for entry in sys.path[1:])


@functools.cache
def _has_packages(entry: str) -> bool:
    return _is_library(entry)


_names: tuple[list[str], list[str]] = [], []


def own_module_names() -> list[str]:
    """Every call asks, and there are thousands of modules."""
    global _names
    if (loaded := list(sys.modules)) != _names[0]:
        found = dict(own_modules())
        files = ((name, getattr(sys.modules.get(name), "__file__", None)) for name in found)
        _names = loaded, [name for name, file in files if isinstance(file, str) and is_own(file)]
    return _names[1]


def own_modules() -> Iterator[tuple[str, str]]:
    """The name and the file or folder of each own module that is loaded, or installed as editable."""
    folders = _installed_folders()
    for name, module in list(sys.modules.items()):
        # Not getattr: lazy modules import on any access.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
        found = {name: names.get("__file__")}
        if name.startswith("__editable__"):
            found = names.get("MAPPING") or {}
        for own_name, path in found.items():
            if (
                isinstance(path, str)
                and path.startswith("/")
                and not _is_installed(path, folders)
                and own_name.partition(".")[0] not in (*_NEVER, "__main__", "__mp_main__")
            ):
                yield own_name, path.removesuffix("/__init__.py")
