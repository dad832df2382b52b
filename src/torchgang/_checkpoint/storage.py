"""Where checkpoints lie: in a folder, or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import PurePath
from typing import IO, Any, Protocol

from torchgang._checkpoint.lock_files import LockFiles
from torchgang._os import descriptors, locks, mounts
from torchgang._os.lease import Lease
from torchgang._spec.errors import logged

_LOCK, _LEASE, _PROBE = ".torchgang-lock", "torchgang-lock-", ".torchgang-probe-"
# What a mount of an object store answers to a call that it lacks.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_NO_RENAMING = (*_UNSUPPORTED, errno.ENOTSUP, errno.EXDEV, errno.EPERM)
_FLUSH_EVERY, _SYNC_EVERY = 8 << 20, 1 << 30


class NewFile(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...
    def close(self) -> None:
        """The file is safe on return."""

    def discard(self) -> None:
        """Close it with no more work. It may or may not be there."""


class Storage(Protocol):
    """Names are relative. What does not exist raises FileNotFoundError."""

    def names(self, folder: str = "") -> list[str]: ...
    def open(self, name: str) -> IO[bytes]:
        """A file on this machine."""

    def stream(self, name: str) -> IO[bytes]:
        """For reading it once, with no copy on this machine."""

    def path(self, name: str) -> str:
        """Empty if it is no file of this machine's."""

    def size(self, name: str) -> int: ...
    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """The file appears whole or not at all, and is safe on return."""

    def make_folder(self, name: str) -> None: ...
    def create(self, name: str) -> NewFile:
        """In a folder that exists."""

    def move(self, name: str, to: str) -> bool:
        """Into a folder that exists. It is safe after the next `write` there. False if it cannot rename."""

    def remove(self, name: str) -> None:
        """A file, or a folder with all that is in it."""

    def lock(self) -> bool:
        """Returns False if another job has it. Raises if the storage is unfit for checkpoints."""

    def is_lost(self) -> bool:
        """Whether another job has taken the lock over."""

    def unlock(self) -> None: ...


def storage_at(location: str) -> Storage:
    return _Url(location) if is_url(location) else _Folder(location.removeprefix("file://"))


def is_url(location: str) -> bool:
    return "://" in location.removeprefix("file://")


def is_full(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


class _Folder:
    def __init__(self, path: str) -> None:
        self._path = path
        self._renames = True
        self._locks = contextlib.ExitStack()
        self._lease: Lease | None = None

    def names(self, folder: str = "") -> list[str]:
        return os.listdir(os.path.join(self._path, folder))

    def open(self, name: str) -> IO[bytes]:
        return open(os.path.join(self._path, name), "rb")

    stream = open

    def path(self, name: str) -> str:
        return os.path.join(self._path, name)

    def size(self, name: str) -> int:
        return os.path.getsize(self.path(name))

    def make_folder(self, name: str) -> None:
        os.makedirs(self.path(name), exist_ok=True)

    def create(self, name: str) -> NewFile:
        return _NewLocalFile(self.path(name))

    def move(self, name: str, to: str) -> bool:
        try:
            os.rename(self.path(name), path := self.path(to))
        except OSError as error:
            if error.errno not in _NO_RENAMING:
                raise
            self._renames = False
            return False
        with contextlib.suppress(OSError):  # a node may have another umask than whoever made the folder
            mode = os.stat(os.path.dirname(path)).st_mode & 0o666
            if os.stat(path).st_mode & 0o666 != mode:  # on a mount of an object store, that is a copy
                os.chmod(path, mode)
        return True

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        self.make_folder(os.path.dirname(name))
        if not self._renames:  # such a mount shows a file once it is closed
            with contextlib.suppress(FileNotFoundError):  # and may not overwrite
                self.remove(name)
            self._fill(name, pieces)
            return
        self._fill(draft := f"{name}.part", pieces)
        if not self.move(draft, name):
            with self.open(draft) as file:
                self.write(name, iter(lambda: file.read(_FLUSH_EVERY), b""))
            with contextlib.suppress(OSError):
                self.remove(draft)
        for folder in map(self.path, map(str, PurePath(name).parents)):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # not every file system can
                stack.callback(os.close, fd := os.open(folder, os.O_RDONLY))
                os.fsync(fd)

    def remove(self, name: str) -> None:
        path = self.path(name)
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        for inner in os.listdir(path):
            with contextlib.suppress(FileNotFoundError):
                self.remove(os.path.join(name, inner))
        try:
            os.rmdir(path)
        except (FileNotFoundError, PermissionError):
            if self._renames:  # on a mount of an object store, a folder goes with its last file
                raise

    def lock(self) -> bool:
        os.makedirs(self._path, exist_ok=True)
        if not os.access(self._path, os.W_OK):
            raise PermissionError("it cannot be written to")
        # Earlier releases lock only this. It also holds on a disk that has no room for a file.
        if (fd := locks.lock_folder(self._path, wait=False)) is None:
            return False
        self._locks.callback(locks.unlock, fd)
        try:
            return self._lock_other_machines_out()
        except OSError as error:
            if is_full(error):  # a save makes room, or says so
                return True
            raise

    def is_lost(self) -> bool:
        return self._lease is not None and self._lease.is_lost()

    def unlock(self) -> None:
        self._locks.close()

    def _lock_other_machines_out(self) -> bool:
        try:
            fd = locks.lock_file(self.path(_LOCK))
        except BlockingIOError:
            return False
        if fd is not None:
            self._locks.callback(self._unlock_file, fd, os.getpid())
            return True
        _check(self, "Mount it for writing", "Mount it so that they can (Mountpoint for S3: --allow-delete)")
        self._lease = Lease(LockFiles(self, _LEASE))
        self._locks.callback(self._lease.release)
        return self._lease.acquire()

    def _unlock_file(self, fd: int, holder: int) -> None:
        if holder == os.getpid():
            with contextlib.suppress(OSError):
                self.remove(_LOCK)
        locks.unlock(fd)

    def _fill(self, name: str, pieces: Iterable[bytes]) -> None:
        file = self.create(name)
        try:
            for piece in pieces:
                file.write(piece)
            file.close()
        finally:
            file.discard()


class _NewLocalFile:
    def __init__(self, path: str) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._size = self._flushed = self._synced = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._size += len(data)
        # Or the last one could be taken for silence. But to a mount of an object store, it ends the file.
        if self._size - self._synced >= _SYNC_EVERY and not self._is_on_fuse:
            self._sync()
        elif self._size - self._flushed >= _FLUSH_EVERY:
            descriptors.start_writing(self._file.fileno(), self._flushed, self._size)
            self._flushed = self._size

    def close(self) -> None:
        with self._file:
            self._sync()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    @functools.cached_property
    def _is_on_fuse(self) -> bool:
        return mounts.is_fuse(self._file.fileno())

    def _sync(self) -> None:
        self._synced = self._size
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # such a mount stores a file as it is closed
                raise


class _NewObject:
    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(bytes(data))

    def close(self) -> None:
        self._file.close()

    def discard(self) -> None:
        self._file.close()  # or an upload in parts would stay open, and be paid for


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

    def stream(self, name: str) -> IO[bytes]:
        self._system.invalidate_cache()
        file: IO[bytes] = self._system.open(f"{self._root}/{name}", "rb")
        return file

    def path(self, name: str) -> str:
        return ""

    def size(self, name: str) -> int:
        self._system.invalidate_cache()
        return int(self._system.size(f"{self._root}/{name}"))

    def make_folder(self, name: str) -> None:
        with logged("make a folder"):  # an object store has no folders
            if self._may_make_folders:
                self._system.makedirs(f"{self._root}/{name}".rstrip("/"), exist_ok=True)

    @functools.cached_property
    def _may_make_folders(self) -> bool:
        """Not if that would create a bucket. A path that begins with a slash has none."""
        bucket = self._root.partition("/")[0]
        return not bucket or bool(self._system.exists(bucket))

    def create(self, name: str) -> NewFile:
        return _NewObject(self._system.open(f"{self._root}/{name}", "wb"))

    def move(self, name: str, to: str) -> bool:
        self._system.mv(f"{self._root}/{name}", f"{self._root}/{to}")
        return True

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        self.make_folder(name.rpartition("/")[0])
        # A manifest that is cut short fails to parse, so a store without atomic writes does no harm.
        with self._system.open(f"{self._root}/{name}", "wb") as file:
            for piece in pieces:
                file.write(piece)

    def remove(self, name: str) -> None:
        self._system.rm(f"{self._root}/{name}", recursive=True)

    def lock(self) -> bool:
        _check(self, "Give credentials that may write there", "Give credentials that may delete there")
        self._lease = Lease(LockFiles(self, _LEASE))
        return self._lease.acquire()

    def is_lost(self) -> bool:
        return self._lease is not None and self._lease.is_lost()

    def unlock(self) -> None:
        if self._lease:
            self._lease.release()


def _check(storage: Storage, to_write: str, to_delete: str) -> None:
    """Try what saves will do, and raise an error that ends in the advice that fits."""
    probe = _PROBE + os.urandom(8).hex()
    try:
        storage.write(probe, [b"probe"])
    except FileNotFoundError as error:
        raise OSError(
            f"it does not exist ({_text(error)}). Check the name, or create the bucket first"
        ) from None
    except PermissionError as error:
        raise OSError(f"it cannot be written to ({_text(error)}). {to_write}") from None
    with contextlib.suppress(PermissionError):
        storage.remove(probe)
    with contextlib.suppress(FileNotFoundError):
        if probe in storage.names():  # s3fs does not tell of a refusal
            raise OSError(f"files there cannot be deleted, as old checkpoints must be. {to_delete}")


def _text(error: OSError) -> str:
    return (error.strerror or str(error)).rstrip(".")
