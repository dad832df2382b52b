"""A job's folder on a remote node. It lasts through all attempts.

The caller's files lie below it at their whole paths, so a relative path means there what it meant
for the caller, `..` included.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import math
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from torchgang._node.agent.cache import Cache
from torchgang._protocol.frames import MAX_BODY, Frame
from torchgang._protocol.manifests import FileTree
from torchgang._protocol.messages import Collect, Collected, Output, Program
from torchgang._spec.patterns import is_asked_for


class Workspace:
    def __init__(self, scratch: str, job: str, code: FileTree, cwd: str) -> None:
        self.root, self._lock = _claim(scratch, job)
        self.hurried = False  # send no more files
        self._code = code
        self._cwd = self.root + cwd.rstrip("/")
        self._absent = None if os.path.exists(cwd) else cwd
        self._cache = Cache(scratch)
        self._wanted = self._cache.missing(code.files.values())
        self._arriving = tempfile.TemporaryFile(dir=self.root)  # noqa: SIM115 (closed by fill or clear)
        self._shipped: dict[str, tuple[int, int]] = {}
        self._sent: set[str] = set()

    @property
    def wanted(self) -> list[str]:
        return [] if self._arriving.closed else [file.digest for file in self._wanted]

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
        self._arriving.seek(0)
        for file in self._wanted:
            self._cache.add(file, self._arriving)
        for folder in (self._cwd, *(self.root + folder for folder in self._code.folders)):
            os.makedirs(folder, exist_ok=True)
        for name, file in self._code.files.items():
            path = self.root + name
            if os.path.lexists(path):  # from an earlier agent, and perhaps changed by the job
                self._shipped[path] = file.size, file.mtime_ns
                continue
            shutil.copyfile(self._cache.path(file), draft := f"{self.root}/arriving")
            os.rename(draft, path)
            os.chmod(path, file.mode | stat.S_IRUSR)
            os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
            self._shipped[path] = _mark(os.lstat(path))
        folders = set(self._code.folders)
        for name, target in self._code.links.items():
            if target not in folders and not os.path.exists(target):
                continue  # it would keep the job from making a folder of that name
            with contextlib.suppress(FileExistsError):
                os.symlink(self.root + target if target in folders else target, self.root + name)
            self._shipped[self.root + name] = _mark(os.lstat(self.root + name))
        self._arriving.close()

    def collect(self, order: Collect) -> Iterator[Frame]:
        """Send the new files that are asked for. They go from here only in `clear`."""
        staying, room = [], math.inf if order.most_bytes is None else order.most_bytes
        for path, found in self._files():
            name = os.path.relpath(path, self._cwd)
            if self._is_disposable(path, found):
                continue
            if not self.hurried and found.st_size <= room and is_asked_for(name, order.patterns):
                room -= found.st_size
                with contextlib.suppress(OSError):
                    yield from self._send(path, Output(order.job, order.attempt, order.node, name, 0))
            if path not in self._sent:
                staying.append(name)
        strayed = self._absent is not None and os.path.exists(self._absent)
        summary = (self.root, len(staying), sorted(staying)[:3], strayed)
        yield Collected(order.job, order.attempt, order.node, *summary), b""

    def clear(self, delivered: bool) -> None:
        """Remove all but the new files that the caller does not have."""
        with contextlib.suppress(OSError):
            self._arriving.close()
        for path, found in self._files():
            if self._is_disposable(path, found) or (delivered and path in self._sent):
                with contextlib.suppress(OSError):
                    os.unlink(path)
        for folder, _, _ in os.walk(self.root, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        os.close(self._lock)

    def _send(self, path: str, piece: Output) -> Iterator[Frame]:
        if not os.path.isfile(path):
            return  # a link to a folder, or to nothing
        with open(path, "rb") as file:
            piece = replace(piece, mode=stat.S_IMODE(os.fstat(file.fileno()).st_mode))
            while data := file.read(MAX_BODY):
                if self.hurried:
                    return
                yield piece, data
        yield replace(piece, last=True), b""
        self._sent.add(path)

    def _is_disposable(self, path: str, found: os.stat_result) -> bool:
        special = not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode))
        return special or self._shipped.get(path) == _mark(found) or "/__pycache__/" in path

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for folder, folders, files in os.walk(self.root):
            for path in (os.path.join(folder, name) for name in (*files, *folders)):
                with contextlib.suppress(OSError):
                    if not stat.S_ISDIR((found := os.lstat(path)).st_mode):
                        yield path, found


def _claim(scratch: str, job: str) -> tuple[str, int]:
    """An agent that replaces a lost one takes over its folder, with what the job has written there."""
    for root in sorted(glob.glob(f"{glob.escape(scratch)}/job-{job}.*")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as refused:
            refused.callback(os.close, lock := os.open(root, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.exists(root):
                refused.pop_all()
                return root, lock
    root = tempfile.mkdtemp(prefix="new-", dir=scratch)
    lock = os.open(root, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX)
    # It gets its name only when it is locked, or another node of the job on this machine could take it.
    os.rename(root, root := f"{scratch}/job-{job}.{os.urandom(4).hex()}")
    return root, lock


def _mark(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns
