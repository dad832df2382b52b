"""What does not travel unasked."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torchgang._client.code import credentials

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

CLUTTER = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", "node_modules", ".DS_Store"}
_MARKED = {
    "pyvenv.cfg": "it is a virtual environment",
    "conda-meta": "it is a conda environment",
    "CACHEDIR.TAG": "it is a cache",
}
_SHARED = re.compile(
    r"(/private)?(/tmp|/var/tmp|/var/folders/[^/]+/[^/]+/T)"  # a Mac's lie in /private
    r"|.*/userFiles-[0-9a-f-]{36}"  # what `sc.addFile` has added. Spark puts it on Python's path
    r"|/databricks/driver|/local_disk0(/tmp)?|/dbfs(/FileStore|/mnt|/tmp)?"
    r"|/Workspace(/Shared|/(Users|Repos)(/[^/]+)?)?"
)
_VOLUME = re.compile(r"/Volumes(/[^/]+){0,3}")  # on Databricks. On a Mac, projects lie at such paths


def unwanted(path: str, is_folder: bool) -> str | None:
    """The reason, for what stays behind whatever git says."""
    name = os.path.basename(path)
    if name in CLUTTER:
        return "it is a tool's own"
    for mark, reason in _MARKED.items():
        if is_folder and os.path.exists(os.path.join(path, mark)):
            return reason
    return credentials.REASON if credentials.has_secret_name(name, is_folder) else None


def is_shared(folder: str) -> bool:
    """Whether the folder holds much that is no part of any one project."""
    home = os.path.realpath(os.path.expanduser("~"))
    if f"{home}/".startswith(folder.rstrip("/") + "/") or _SHARED.fullmatch(folder):
        return True
    return "DATABRICKS_RUNTIME_VERSION" in os.environ and bool(_VOLUME.fullmatch(folder))


def repository_of(folder: str) -> str | None:
    while not is_shared(folder):
        if os.path.exists(os.path.join(folder, ".git")):
            return folder
        folder = os.path.dirname(folder)
    return None


@dataclass(frozen=True)
class IgnoreRules:
    """Git's ignore rules as they stand in one folder. They hold with no repository too, and with no git."""

    levels: tuple[tuple[str, GitIgnoreSpec], ...] = ()  # the deepest first
    listed: frozenset[str] | None = None  # the files that git itself lists, and the folders above them
    ignored: bool = False  # the folder itself is
    off: bool = False  # nothing below it is ignored

    @classmethod
    def at(cls, folder: str) -> IgnoreRules:
        top = repository_of(folder)
        if top is None or top == folder:
            return cls().inside(folder)
        return cls.at(os.path.dirname(folder)).inside(folder)

    def inside(self, folder: str) -> IgnoreRules:
        if self.off:
            return self
        rules = replace(self, ignored=self.ignores(folder, True))
        if os.path.exists(os.path.join(folder, ".git")):
            rules = _of_repository(folder)
        return rules._with(folder, os.path.join(folder, ".gitignore"))

    def ignores(self, path: str, is_folder: bool) -> bool:
        if self.listed is not None and (path in self.listed or not is_folder):
            return path not in self.listed
        return self.ignored or self._matches(path, is_folder)

    def _matches(self, path: str, is_folder: bool) -> bool:
        for base, spec in self.levels:
            name = path[len(base) + 1 :]
            found = spec.check_file(f"{name}/" if is_folder else name)
            # To pathspec, though not to git, `!folder/` also brings back all that is in it.
            is_kept = found.include is False and "/" in name
            inherited = is_kept and spec.check_file(f"{os.path.dirname(name)}/").index == found.index
            if found.include is not None and not inherited:
                return found.include
        return False

    def _with(self, base: str, file: str) -> IgnoreRules:
        try:
            with open(file, encoding="utf-8-sig", errors="surrogateescape") as lines:
                return replace(self, levels=((base, _compile(lines.read())), *self.levels))
        except OSError:
            return self


@functools.lru_cache(256)
def _compile(text: str) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec  # a head on a cluster uses this module, and lacks that

    valid = []
    for line in text.split("\n"):
        with contextlib.suppress(ValueError, re.error):  # git skips a line that it cannot read
            GitIgnoreSpec.from_lines([line])
            valid.append(line + "/*" if line.endswith("/**") else line)  # which is not the folder itself
    return GitIgnoreSpec.from_lines(valid)


def _of_repository(top: str) -> IgnoreRules:
    rules = IgnoreRules()._with(top, f"{top}/.git/info/exclude")
    command = ["git", "-C", top, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return rules
    listed: set[str] = set()
    for name in os.fsdecode(names).split("\0"):
        name = name.rstrip("/")
        while name and (path := os.path.join(top, name)) not in listed:
            listed.add(path)
            name = os.path.dirname(name)
    return replace(rules, listed=frozenset(listed))
