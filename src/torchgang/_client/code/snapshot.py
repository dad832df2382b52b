"""Choosing the files that travel with a job, and reading them as they are at that moment."""

from __future__ import annotations

import hashlib
import importlib.machinery
import os
import stat
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO

from torchgang._client.code import credentials, ownpath
from torchgang._client.code.ignores import Rules, is_shared, repository_of, unwanted
from torchgang._protocol.manifests import File, FileTree
from torchgang._protocol.messages import Program
from torchgang._records.hints import why_left_out
from torchgang._spec.errors import UsageError
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import home, size_setting

MOST_FILES = 20_000
_MOST_BYTES = "100MB"
_ONLY_MODULES = "only Python modules travel from {}"


class _TooMuch(Exception):
    pass


@dataclass(frozen=True)
class Snapshot:
    programs: list[Program]  # with only the user's own entries on its path
    code: FileTree
    contents: IO[bytes]
    places: dict[str, tuple[int, int]]
    left_out: dict[str, str]  # with the reason
    withheld: list[str]  # those of them that would have travelled, were they not credentials


def take(
    programs: Sequence[Program],
    options: JobOptions,
    also: Sequence[str] = (),
    lenient: bool = False,
    never: Sequence[str] = (),
) -> Snapshot:
    """Scripts, and the files in `also`, travel in any case. The folders in `never` do not.

    With `lenient`, a project that is too large sends its modules alone.
    """
    try:
        try:
            return _take(programs, options, also, never, only_modules=False)
        except _TooMuch:
            if not lenient:
                raise
            return _take(programs, options, also, never, only_modules=True)
    except _TooMuch as refusal:
        raise UsageError(str(refusal)) from None


def _take(
    programs: Sequence[Program],
    options: JobOptions,
    also: Sequence[str],
    never: Sequence[str],
    only_modules: bool,
) -> Snapshot:
    picker = _Picker([*never, options.checkpoint_dir or home(), home()])
    programs = [_add_program(picker, program, options, only_modules) for program in programs]
    for name in (*(options.code or ()), *also):
        picker.add_asked(name, programs[0].cwd)
    picker.check_size()
    code, contents, places = picker.read()
    return Snapshot(programs, code, contents, places, picker.left_out, picker.withheld)


def _add_program(picker: _Picker, program: Program, options: JobOptions, only_modules: bool) -> Program:
    path = ownpath.own_entries(program.sys_path, program.cwd)
    if program.kind in ("script", "run_path") or (program.kind == "executable" and "/" in program.name):
        program, path = _add_script(picker, program, path)
    if options.code is None:
        project = repository_of(program.cwd) or program.cwd
        for folder in dict.fromkeys([project, program.cwd, *path]):
            picker.add_own(folder, only_modules)
        path += picker.add_stray_modules(path)
    return replace(program, sys_path=path)


def _add_script(picker: _Picker, program: Program, path: list[str]) -> tuple[Program, list[str]]:
    real = os.path.realpath(os.path.join(program.cwd, program.name))
    if not os.path.exists(real) or (program.kind == "executable" and not ownpath.own_entries([real], "")):
        return program, path  # the nodes have their own
    picker.add_asked(real, program.cwd)
    # A path through a link would lead nowhere on a node.
    name = program.name if os.path.normpath(os.path.join(program.cwd, program.name)) == real else real
    name = real if os.path.isabs(name) else name
    return replace(program, name=name), [*dict.fromkeys([os.path.dirname(real), *path])]


class _Picker:
    def __init__(self, stores: Sequence[str | os.PathLike[str]]) -> None:
        self.left_out: dict[str, str] = {}
        self.withheld: list[str] = []
        self._named: set[str] = set()  # files, and folders of secrets, that travel whatever they hold
        self._sizes: dict[str, int] = {}
        self._folders: set[str] = set()
        self._links: dict[str, str] = {}
        self._walked: set[str] = set()
        self._stores = {os.path.realpath(store) for store in stores}

    def add_own(self, path: str, only_modules: bool) -> None:
        if not os.path.isdir(path):
            self._add_file(path)
        elif path not in self._walked:
            rules = Rules.at(path)
            # A folder that is ignored as a whole, but on Python's path, is there for its modules.
            limited = only_modules or is_shared(path) or rules.ignored or bool(unwanted(path, True))
            self._walk(path, Rules().inside(path) if rules.ignored else rules, limited)

    def add_asked(self, name: str, cwd: str) -> None:
        path = os.path.normpath(os.path.join(cwd, os.path.expanduser(name)))
        if not os.path.exists(path):
            raise UsageError(f"code names {name!r}, which does not exist in {cwd}. Check the path.")
        if not os.path.isdir(path) or unwanted(path, True) == credentials.REASON:
            self._named.add(path)
        if not os.path.isdir(path):
            self._add_file(path)
        elif is_shared(os.path.realpath(path)):
            raise UsageError(
                f"code names {name!r}, and all of {path} never travels. Name what is needed in it."
            )
        else:
            rules = Rules.at(path)
            if self._is_named_for_its_files(path, cwd):
                rules = Rules(off=True)
            elif rules.ignored or self._is_ignored_above(path):
                rules = Rules()
            self._walk(path, rules, False)

    def _is_named_for_its_files(self, folder: str, cwd: str) -> bool:
        """The project, or a folder of code, is named for what git keeps. Data often is what git ignores."""
        if f"{cwd}/".startswith(f"{folder}/") or os.path.exists(os.path.join(folder, ".git")):
            return False
        has_code = any(name.endswith(".py") for _, _, names in os.walk(folder) for name in names)
        return not has_code or os.path.islink(folder) or folder in self._walked

    def _is_ignored_above(self, path: str) -> bool:
        return repository_of(path) is None and Rules().inside(os.path.dirname(path)).ignores(path, True)

    def add_stray_modules(self, path: list[str]) -> list[str]:
        """Own modules that no walk has met, such as editable installs. Returns new entries for the path."""
        entries: list[str] = []
        for name, found in ownpath.own_modules():
            found = os.path.normpath(found)
            known = found in self._sizes or found in self._folders or not os.path.exists(found)
            reason = why_left_out(found, self.left_out)
            if not known and (reason is None or reason.startswith(_ONLY_MODULES[:20])):
                self.add_own(found, False)
            top = found.removesuffix(".py").removesuffix("/" + name.replace(".", "/"))
            if top != found.removesuffix(".py") and top not in (*path, *entries):
                entries.append(top)
        return entries

    def _walk(self, folder: str, rules: Rules, only_modules: bool, depth: int = 0) -> None:
        self._add_folder(folder)
        if not only_modules:
            self._walked.add(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self.left_out[folder] = f"it cannot be read ({error.strerror})"
            return
        for entry in entries:
            if len(self._sizes) > 5 * MOST_FILES:
                return  # enough to refuse, and to say where most of them are
            path, is_folder = entry.path, os.path.isdir(entry.path)
            is_package = is_folder and os.path.isfile(os.path.join(path, "__init__.py"))
            real = os.path.realpath(path) if entry.is_symlink() else path
            reason = unwanted(path, is_folder) or (real != path and unwanted(real, is_folder))
            if reason == credentials.REASON and self._is_named(folder):
                reason = None
            elif reason == credentials.REASON and not only_modules and not rules.ignores(path, is_folder):
                self.withheld.append(path)
            if only_modules and not is_package and not entry.name.endswith(".py"):
                reason = reason or _ONLY_MODULES.format(folder)
            elif real in self._stores:
                reason = "it holds torchgang's records or checkpoints"
            elif rules.ignores(path, is_folder and real == path) and not _is_extension(path):
                reason = reason or "git ignores it"
            if reason:
                self.left_out[path] = reason
            elif not is_folder:
                self._add_file(path)
            elif real == path or (is_package and depth < 32 and not f"{folder}/".startswith(f"{real}/")):
                self._walk(path, rules.inside(path), False, depth + 1)
            else:
                # It may lead to data that the nodes have too.
                self._links[path] = real
                self.left_out[path] = f"it is a link to {real}"

    def _is_named(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{named}/") for named in self._named)

    def _add_folder(self, folder: str) -> None:
        while folder != "/" and folder not in self._folders:
            self._folders.add(folder)
            folder = os.path.dirname(folder)

    def _add_file(self, path: str) -> None:
        try:
            found = os.stat(path)
        except OSError as error:
            self.left_out[path] = f"it cannot be read ({error.strerror})"
            return
        if stat.S_ISREG(found.st_mode):
            self._sizes[path] = found.st_size
            self._add_folder(os.path.dirname(path))

    def check_size(self) -> None:
        most = size_setting("TORCHGANG_MAX_CODE", _MOST_BYTES)
        fix = "List them in a .gitignore, or name what is needed with code=[...] (--code on the command line)"
        if len(self._sizes) > MOST_FILES:
            counts: dict[str, int] = {}
            for path in self._sizes:
                parts = os.path.relpath(path).split("/")
                top = "/".join(parts[: parts.count("..") + 1])
                counts[top] = counts.get(top, 0) + 1
            fullest = ", ".join(f"{name} ({counts[name]:,})" for name in _largest(counts))
            raise _TooMuch(f"More than {MOST_FILES:,} files would travel. Most are in {fullest}. {fix}.")
        if (total := sum(self._sizes.values())) > most:
            largest = ", ".join(
                f"{os.path.relpath(path)} ({self._sizes[path] / 1e6:,.1f} MB)"
                for path in _largest(self._sizes)
            )
            raise _TooMuch(
                f"{total / 1e6:,.1f} MB of files would travel, and the limit is {most / 1e6:,g} MB. "
                f"The largest are {largest}. {fix}, or raise TORCHGANG_MAX_CODE."
            )

    def read(self) -> tuple[FileTree, IO[bytes], dict[str, tuple[int, int]]]:
        contents = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the job's inputs)
        files: dict[str, File] = {}
        places: dict[str, tuple[int, int]] = {}
        for path in self._sizes:
            try:
                with open(path, "rb") as file:
                    found, data = os.fstat(file.fileno()), file.read()
            except OSError as error:
                self.left_out[path] = f"it cannot be read ({error.strerror})"
                continue
            if credentials.has_secret_contents(path, data) and not self._is_named(path):
                self.left_out[path] = credentials.REASON
                self.withheld.append(path)
                continue
            digest = hashlib.sha256(data).hexdigest()
            files[path] = File(digest, len(data), found.st_mode & 0o777, found.st_mtime_ns)
            if digest not in places:
                places[digest] = contents.tell(), len(data)
                contents.write(data)
        contents.flush()
        self.withheld = [path for path in self.withheld if not self._is_named(path)]
        links = {path: target for path, target in self._links.items() if path not in self._folders}
        return FileTree(files, sorted(self._folders), links), contents, places


def _is_extension(path: str) -> bool:
    """A compiled module that was built in place. Git ignores it, but its package cannot do without."""
    in_package = path.endswith(".so") and os.path.isfile(os.path.join(os.path.dirname(path), "__init__.py"))
    return in_package or path.endswith(importlib.machinery.EXTENSION_SUFFIXES[0])


def _largest(amounts: dict[str, int]) -> list[str]:
    return sorted(amounts, key=lambda name: -amounts[name])[:5]
