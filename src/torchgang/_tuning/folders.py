"""A working folder for each trial on the caller's own machine, so that none sees another's files.

As on a node, the project lies at its whole path below a root, and `..` means what it did. Code and small
files are copies from the start of the search. The rest are links, which
`_worker/targets/links.py` replaces before a write.
"""

import collections
import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchgang._client.code import ownpath
from torchgang._client.code.ignores import repository_of, unwanted
from torchgang._os.files import replacing
from torchgang._protocol.messages import Program

_MOST_SEARCHED = 20_000  # entries that are looked at for code
_MOST_IN_ONE = 1000  # a folder with more is data, unless it is a package
_MOST_BESIDE_CODE = 300  # entries of other folders that each trial gets one by one
_LARGEST_COPY, _MOST_COPIED = 1 << 20, 16 << 20


class _Copy(NamedTuple):
    data: bytes
    mode: int
    mtime_ns: int


class Project:
    def __init__(self, program: Program, never: Iterable[str | Path], outputs: Sequence[str]) -> None:
        """The folders in `never` are not looked into. Earlier files that `outputs` names are left out."""
        self._program, self._outputs = program, set(outputs)
        self._never = {os.path.realpath(folder) for folder in never}
        self._own_path = ownpath.own_entries([*program.sys_path, *sys.path[1:]], program.cwd)
        self._listings: dict[str, list[os.DirEntry[str]]] = {}
        self._script = _script_of(program)
        repository = repository_of(program.cwd) or program.cwd
        tops = [program.cwd, repository, *filter(os.path.isdir, self._own_path)]
        if self._script:
            tops.append(os.path.dirname(self._script))
        self._folders = sorted(self._choose_folders(tops))
        self._copies: dict[str, _Copy] = {}
        self._links: list[str] = []
        self._choose_files()
        self._listings.clear()

    def lay_out(self, root: Path) -> Program:
        """Make the folder, keeping what the trial has written before. Return the program as it runs there."""
        top = os.path.realpath(root)
        for folder in self._folders:
            if os.path.islink(top + folder):  # of an earlier run, in which the project was another
                os.unlink(top + folder)
            os.makedirs(top + folder, mode=0o700 if folder == "/" else 0o777, exist_ok=True)
        for path in self._links:
            with contextlib.suppress(FileExistsError):
                os.symlink(path, top + path)
        for path, copy in self._copies.items():
            if path.endswith(".py") or path == self._script or not os.path.lexists(top + path):
                _write(top + path, copy)
        program = self._program
        named = self._script and os.path.normpath(os.path.join(program.cwd, program.name)) == self._script
        if self._script and (os.path.isabs(program.name) or not named):
            program = replace(program, name=os.path.join(".", os.path.relpath(self._script, program.cwd)))
        entries = [(each, os.path.realpath(each)) for each in program.sys_path or self._own_path]
        sys_path = [top + real if real in self._own_path else each for each, real in entries]
        return replace(program, cwd=top + program.cwd.rstrip("/"), sys_path=sys_path, root=top, linked=True)

    def clear(self, root: Path) -> None:
        """Remove all but what the trial has written."""
        top = os.path.realpath(root)
        for folder, folders, files in os.walk(top, topdown=False):
            for path in (os.path.join(folder, name) for name in (*files, *folders)):
                with contextlib.suppress(OSError):
                    if self._is_ours(path, path[len(top) :]):
                        os.unlink(path)
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _is_ours(self, path: str, original: str) -> bool:
        found, copy = os.lstat(path), self._copies.get(original)
        if stat.S_ISLNK(found.st_mode):
            return os.readlink(path) == original
        unchanged = copy and (len(copy.data), copy.mtime_ns) == (found.st_size, found.st_mtime_ns)
        return bool(unchanged) or os.path.basename(os.path.dirname(path)) == "__pycache__"

    def _choose_folders(self, tops: list[str]) -> set[str]:
        """Choose those that hold code or lead to it, and then others from the top down."""
        chosen, others = set(tops), []
        waiting, seen, room = collections.deque(dict.fromkeys(tops)), set(tops), _MOST_SEARCHED
        while waiting and room > 0:
            entries = self._list(folder := waiting.popleft())
            names = [entry.name for entry in entries]
            room -= min(len(names), _MOST_IN_ONE)
            if len(names) > _MOST_IN_ONE and "__init__.py" not in names and folder not in tops:
                continue
            if any(name.endswith(".py") for name in names):
                chosen.add(folder)
            others.append(folder)
            below = [entry.path for entry in entries if self._may_enter(entry) and entry.path not in seen]
            waiting.extend(below)
            seen.update(below)
        self._within = seen
        chosen.update(os.fspath(above) for folder in list(chosen) for above in Path(folder).parents)
        room = _MOST_BESIDE_CODE
        for folder in others:
            size = len(self._list(folder)) + 1
            if folder not in chosen and os.path.dirname(folder) in chosen and size <= room:
                chosen.add(folder)
                room -= size
        return chosen

    def _may_enter(self, entry: os.DirEntry[str]) -> bool:
        is_folder = entry.is_dir(follow_symlinks=False)
        return is_folder and entry.path not in self._never and not unwanted(entry.path, True)

    def _choose_files(self) -> None:
        room, folders = _MOST_COPIED, set(self._folders)
        for folder in self._folders:
            inside = folder in self._within  # the folders above the project have only links
            entries = self._list(folder)
            if not inside and len(entries) > _MOST_IN_ONE and folder != os.path.dirname(self._program.cwd):
                continue
            for entry in entries:
                if entry.path in folders or entry.name == "__pycache__" or self._is_output(entry.path):
                    continue
                is_code = entry.name.endswith(".py") or entry.path == self._script
                if copy := inside and _read(entry, _MOST_COPIED if is_code else min(room, _LARGEST_COPY)):
                    self._copies[entry.path] = copy
                    room -= 0 if is_code else len(copy.data)
                else:
                    self._links.append(entry.path)

    def _is_output(self, path: str) -> bool:
        """By name only: a pattern such as `*.json` matches inputs too."""
        if not self._outputs or path.endswith(".py"):
            return False
        name = os.path.relpath(path, self._program.cwd)
        return any(f"{name}/".startswith(f"{output}/") for output in self._outputs)

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        if folder not in self._listings:
            try:
                with os.scandir(folder) as entries:
                    self._listings[folder] = sorted(entries, key=lambda entry: entry.name)
            except OSError:
                self._listings[folder] = []
        return self._listings[folder]


def _script_of(program: Program) -> str | None:
    """Where the user's own script really lies."""
    if program.kind in ("script", "run_path") or (program.kind == "executable" and "/" in program.name):
        path = os.path.realpath(os.path.join(program.cwd, program.name))
        if ownpath.own_entries([path], ""):
            return path
    return None


def _read(entry: os.DirEntry[str], largest: int) -> _Copy | None:
    with contextlib.suppress(OSError):
        found = entry.stat(follow_symlinks=False)
        if stat.S_ISREG(found.st_mode) and found.st_size <= largest and not unwanted(entry.path, False):
            return _Copy(Path(entry.path).read_bytes(), stat.S_IMODE(found.st_mode), found.st_mtime_ns)
    return None


def _write(path: str, copy: _Copy) -> None:
    """Whole or not at all, and never through a link."""
    with replacing(path) as draft:
        draft.write_bytes(copy.data)
        os.utime(draft, ns=(copy.mtime_ns, copy.mtime_ns))
        draft.chmod(copy.mode | stat.S_IRUSR | stat.S_IWUSR)
