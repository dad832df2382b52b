"""A job's folder on a remote node. It lasts through all attempts.

The caller's files lie below it at their whole paths, so a relative path means there what it meant
for the caller, `..` included.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchgang._node.agent.cache import of_code
from torchgang._os import locks
from torchgang._protocol.frames import pieces
from torchgang._protocol.manifests import FileTree
from torchgang._protocol.messages import Program
from torchgang._protocol.offers import Mark, mark
from torchgang._spec.patterns import checkpoint_folder, is_asked_for, is_local, may_be_asked_for


class Known(NamedTuple):
    """A file as the caller has it too."""

    mark: Mark
    digest: str
    size: int
    is_code: bool = False
    is_received: bool = False


class Workspace:
    def __init__(self, scratch: str, job: str, code: FileTree, cwd: str, data: Sequence[str] = ()) -> None:
        """`data` has the paths below which nothing is exchanged with the caller."""
        self.root, self._lock, self.taken_over = _claim(scratch, job)
        self._data = {self.root + path for path in data}
        self.inputs: dict[str, Mark] = {}  # what has been put there
        self.has_data = not data
        self.known: dict[str, Known] = {}
        self.removed: set[str] = set()  # code that the job has deleted
        self.named: Sequence[str] = ()  # the job's `outputs`
        self.local: set[str] = set()  # the areas that are too large to share
        self._own = f"{self.root}/.torchgang"
        self.held, self.arriving = f"{self._own}/held", f"{self._own}/arriving"
        self._aside, self._started = f"{self._own}/unfinished", Path(self._own, "started")
        self._code = code
        self._cwd = self.root + cwd.rstrip("/")
        self._absent = None if os.path.exists(cwd) else cwd
        self._cache = of_code(scratch)
        sizes = {file.digest: file.size for file in code.files.values()}
        self._wanted = {digest: sizes[digest] for digest in self._cache.missing(sizes)}
        self._arriving = tempfile.TemporaryFile(dir=self.root)  # noqa: SIM115 (closed by fill or clear)
        self._has_asked = False
        self._folders = set(code.folders)
        os.makedirs(self._own, exist_ok=True)
        shutil.rmtree(self.held, ignore_errors=True)
        for path, found in self.files() if self.taken_over else ():
            file = code.files.get(name := path[len(self.root) :])
            if name in code.links:
                self.known[path] = Known(mark(found), "", 0, is_code=True)
            elif file and (file.size, file.mtime_ns) == mark(found):
                self.known[path] = Known(mark(found), file.digest, file.size, is_code=True)

    @property
    def is_filled(self) -> bool:
        return self._arriving.closed

    @property
    def wanted(self) -> list[str]:
        return [] if self._arriving.closed else list(self._wanted)

    def translate(self, program: Program) -> Program:
        shipped = program.name in self._code.files or program.name in self._code.folders
        return replace(
            program,
            name=self.root + program.name if shipped else program.name,
            cwd=self._cwd,
            sys_path=[self.root + entry for entry in program.sys_path],
            root=self.root,
        )

    def expect_contents(self) -> None:
        """An earlier attempt may have been stopped halfway through them."""
        if not self._arriving.closed:
            self._arriving.truncate(self._arriving.seek(0))

    def receive(self, data: bytes) -> None:
        self._arriving.write(data)

    def fill(self) -> None:
        """Call it when all wanted contents have arrived."""
        if self._arriving.closed:
            return
        self._arriving.flush()
        offset = 0
        for digest, size in self._wanted.items():
            self._cache.add(digest, pieces(self._arriving, offset, size))
            offset += size
        for folder in (self._cwd, *(self.root + folder for folder in self._code.folders)):
            os.makedirs(folder, exist_ok=True)
        self._lay_out_code()
        for name, target in self._code.links.items():
            if self._leads_somewhere(target) and self.root + name not in self.removed:
                with contextlib.suppress(FileExistsError):
                    os.symlink(self.root + target if target in self._folders else target, self.root + name)
                    self.known[self.root + name] = Known(
                        mark(os.lstat(self.root + name)), "", 0, is_code=True
                    )
        self._arriving.close()

    def restore_code(self) -> None:
        """Put back what the job has changed or deleted, where that has been taken back."""
        if self.is_filled:
            with contextlib.suppress(FileNotFoundError):  # the cache keeps nothing for ever
                self._lay_out_code()

    def name(self, path: str) -> str:
        inside = path.startswith(self._cwd + "/")
        return path[len(self._cwd) + 1 :] if inside else os.path.relpath(path, self._cwd)

    def path(self, name: str) -> str:
        return self.root + os.path.normpath(os.path.join(self._cwd[len(self.root) :] or "/", name))

    def is_code(self, path: str) -> bool:
        return path in self.known and self.known[path].is_code and os.path.lexists(path)

    def is_shared(self, path: str) -> bool:
        """Whether it lies behind one of the project's links to a folder that this node has too.

        So does all of the job's data.
        """
        if any(f"{path}/".startswith(f"{top}/") for top in self._data):
            return True
        name = path[len(self.root) :]
        links = self._code.links.items()
        return any(f"{name}/".startswith(f"{link}/") and self._leads_somewhere(to) for link, to in links)

    def is_local(self, path: str) -> bool:
        return bool(self.local) and is_local(self.name(path), self.local, self.named)

    def keep_local(self, areas: Collection[str]) -> None:
        """From now on nothing in these is sent, replaced or removed."""
        if not self.local.issuperset(areas):
            self.local.update(areas)
            self.known = {
                path: it for path, it in self.known.items() if it.is_code or not self.is_local(path)
            }

    def files(self, with_local: bool = False) -> Iterator[tuple[str, os.stat_result]]:
        """Those that can travel. A link to a file counts as that file."""
        for entry in self._entries(with_local):
            with contextlib.suppress(OSError):
                if (entry.is_file() or entry.is_symlink()) and (with_local or not self.is_local(entry.path)):
                    yield entry.path, entry.stat(follow_symlinks=entry.is_file())

    def set_aside(self, path: str) -> None:
        """Take a file out of the job's sight, and keep it."""
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(kept := self._aside + path[len(self.root) :]), exist_ok=True)
            os.replace(path, kept)
            self.known.pop(path, None)

    def prune(self, path: str) -> None:
        """Remove the folders that a file has left empty, short of those right in the working folder."""
        with contextlib.suppress(OSError):
            while "/" in self.name(path := os.path.dirname(path)) and self._is_the_jobs(path):
                os.rmdir(path)

    def remove_empty_checkpoints(self) -> None:
        """A script would take one for its newest."""
        folders = [entry.path for entry in self._entries(False) if entry.is_dir(follow_symlinks=False)]
        for folder in reversed(folders):
            if checkpoint_folder(self.name(folder) + "/") and self._is_the_jobs(folder):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def note_start(self, attempt: int, node: int) -> None:
        self._started.write_text(f"{attempt} {node}")
        self.taken_over = False

    def left_by_lost_agent(self) -> tuple[int, int, int] | None:
        """The attempt that ran here last, the node's number in it, and when it began. It is told once."""
        is_due, self._has_asked = self.taken_over and not self._has_asked, True
        with contextlib.suppress(OSError, ValueError):
            attempt, node = map(int, self._started.read_text().split())
            return (attempt, node, self._started.stat().st_mtime_ns) if is_due else None
        return None

    def staying(self, delivered: Sequence[str]) -> list[str]:
        return sorted(map(self.name, self._staying(delivered)))

    def strayed(self) -> bool:
        return self._absent is not None and os.path.exists(self._absent)

    def clear(self, delivered: Sequence[str]) -> None:
        """Remove all but the new files that the caller lacks, or that `delivered` does not name."""
        with contextlib.suppress(OSError):
            self._arriving.close()
        staying = self._staying(delivered)
        for folder, folders, files in os.walk(self.root, topdown=False):
            for path in (os.path.join(folder, name) for name in (*files, *folders)):
                if path not in staying and not path.startswith(self._aside + "/"):
                    with contextlib.suppress(OSError):
                        os.unlink(path)
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        locks.unlock(self._lock)

    def _entries(self, with_local: bool) -> Iterator[os.DirEntry[str]]:
        folders = [self.root]
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.path in self._data and not with_local:
                        continue
                    if not entry.is_dir(follow_symlinks=False):
                        yield entry
                    elif entry.name == "__pycache__" or entry.path == self._own:
                        continue
                    elif with_local or not self._is_all_local(entry.path):
                        folders.append(entry.path)
                        yield entry

    def _is_all_local(self, folder: str) -> bool:
        if not self.is_local(folder) or f"{self._cwd}/".startswith(f"{folder}/"):
            return False
        return not may_be_asked_for(self.name(folder), self.named)

    def _staying(self, delivered: Sequence[str]) -> set[str]:
        return {path for path, found in self.files(with_local=True) if self._stays(path, found, delivered)}

    def _stays(self, path: str, found: os.stat_result, delivered: Sequence[str]) -> bool:
        if path in self.inputs:  # the job may have saved its result under the name of its input
            return self.inputs[path] != mark(found) and not os.path.islink(path)
        known = self.known.get(path)
        if not known or known.mark != mark(found):
            return True
        return not known.is_code and not is_asked_for(self.name(path), delivered)

    def _is_the_jobs(self, folder: str) -> bool:
        return folder.startswith(self._cwd + "/") and folder[len(self.root) :] not in self._folders

    def _leads_somewhere(self, target: str) -> bool:
        """A link to nothing would keep the job from making a folder of that name."""
        return target in self._folders or os.path.exists(target)

    def _lay_out_code(self) -> None:
        for name, file in self._code.files.items():
            if (path := self.root + name) in self.removed or os.path.lexists(path):
                continue
            shutil.copyfile(self._cache.path(file.digest), draft := f"{self._own}/code")
            os.chmod(draft, file.mode | stat.S_IRUSR)
            os.utime(draft, ns=(file.mtime_ns, file.mtime_ns))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.rename(draft, path)
            if self._data and self.is_shared(path):
                self.inputs[path] = mark(os.lstat(path))
            else:
                self.known[path] = Known(mark(os.lstat(path)), file.digest, file.size, is_code=True)


def _claim(scratch: str, job: str) -> tuple[str, int, bool]:
    """An agent that replaces a lost one takes over its folder, with what the job has written there."""
    for root in sorted(glob.glob(f"{glob.escape(scratch)}/job-{job}.*")):
        with contextlib.suppress(OSError):
            if (lock := locks.lock_folder(root, wait=False)) is not None:
                if os.path.exists(root):
                    return root, lock, True
                locks.unlock(lock)
    lock = locks.lock_folder(root := tempfile.mkdtemp(prefix="new-", dir=scratch))
    assert lock is not None
    # It gets its name only when it is locked, or another node of the job on this machine could take it.
    os.rename(root, root := f"{scratch}/job-{job}.{os.urandom(4).hex()}")
    return root, lock, False
