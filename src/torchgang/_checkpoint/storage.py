"""Where checkpoints lie: in a folder, or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from typing import IO, Any, Protocol

from torchgang._os import locks
from torchgang._os.lease import Entry, Lease
from torchgang._spec.errors import logged

_LOCK = "torchgang-lock-"
# What a mount of an object store answers to a call that it lacks.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


class Storage(Protocol):
    """Names are relative. What does not exist raises FileNotFoundError."""

    def names(self, folder: str = "") -> list[str]: ...
    def open(self, name: str) -> IO[bytes]:
        """A file on this machine."""

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """The file appears whole or not at all, and is safe on return."""

    def remove(self, name: str) -> None:
        """A file, or a folder with all that is in it."""

    def lock(self) -> bool:
        """Returns False if another job has it."""

    def is_lost(self) -> bool:
        """Whether another job has taken the lock over."""

    def unlock(self) -> None: ...


def storage_at(location: str) -> Storage:
    location = location.removeprefix("file://")
    return _Url(location) if "://" in location else _Folder(location)


class _Folder:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lock: int | None = None

    def names(self, folder: str = "") -> list[str]:
        return os.listdir(os.path.join(self._path, folder))

    def open(self, name: str) -> IO[bytes]:
        return open(os.path.join(self._path, name), "rb")

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        path = os.path.join(self._path, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.part", "wb") as file:
            file.writelines(pieces)
            file.flush()
            _sync(file)
        os.rename(f"{path}.part", path)
        for folder in (os.path.dirname(path), self._path):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # not every file system can
                stack.callback(os.close, fd := os.open(folder, os.O_RDONLY))
                os.fsync(fd)

    def remove(self, name: str) -> None:
        path = os.path.join(self._path, name)
        if os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)

    def lock(self) -> bool:
        os.makedirs(self._path, exist_ok=True)
        if not os.access(self._path, os.W_OK):
            raise PermissionError("it cannot be written to")
        self._lock = locks.lock_folder(self._path, wait=False)
        return self._lock is not None

    def is_lost(self) -> bool:
        return False

    def unlock(self) -> None:
        if self._lock is not None:
            locks.unlock(self._lock)
            self._lock = None


def _sync(file: IO[bytes]) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # such a mount stores a file as it is closed
            raise


class _Url:
    def __init__(self, url: str) -> None:
        import fsspec  # torch depends on it

        self._system: Any
        self._system, root = fsspec.core.url_to_fs(url)
        self._root = root.rstrip("/")
        self._lease: Lease | None = None

    def names(self, folder: str = "") -> list[str]:
        self._system.invalidate_cache()
        paths = self._system.ls(f"{self._root}/{folder}".rstrip("/"), detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def open(self, name: str) -> IO[bytes]:
        with contextlib.ExitStack() as failed, self._system.open(f"{self._root}/{name}", "rb") as source:
            copy = failed.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, copy, 16 << 20)
            copy.seek(0)
            failed.pop_all()
        return copy

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        path = f"{self._root}/{name}"
        with logged("make a folder"):  # an object store has no folders
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        # A manifest that is cut short fails to parse, so a store without atomic writes does no harm.
        with self._system.open(path, "wb") as file:
            for piece in pieces:
                file.write(piece)

    def remove(self, name: str) -> None:
        self._system.rm(f"{self._root}/{name}", recursive=True)

    def lock(self) -> bool:
        self._lease = Lease(_LockFiles(self))
        return self._lease.acquire()

    def is_lost(self) -> bool:
        return self._lease is not None and self._lease.is_lost()

    def unlock(self) -> None:
        if self._lease:
            self._lease.release()


class _LockFiles:
    """A lease's entries."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def read(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        with contextlib.suppress(FileNotFoundError):
            for name in (name for name in self._storage.names() if name.startswith(_LOCK)):
                try:
                    with self._storage.open(name) as file:
                        entries[name.removeprefix(_LOCK)] = json.load(file)
                except FileNotFoundError:
                    continue  # it has just been released
                except ValueError:
                    entries[name.removeprefix(_LOCK)] = {}  # its holder is writing it, or died doing so
        return entries

    def write(self, token: str, entry: Entry | None) -> None:
        if entry is not None:
            self._storage.write(_LOCK + token, [json.dumps(entry).encode()])
            return
        with contextlib.suppress(FileNotFoundError):
            self._storage.remove(_LOCK + token)
