"""Reaching an open file by a path or from a child, and what Linux can do with one beyond POSIX."""

import contextlib
import mmap
import os
from typing import Any

from torchgang._os.system import LINUX, WINDOWS

_MFD_CLOEXEC = 1
_ZEROS_AT_ONCE = 4 << 20
_LONGEST_SOCKET_FOLDER = 64  # a Mac has room for 103 bytes in all


def own_path(fd: int) -> str:
    """For one reader in this process. On a Mac it shares the descriptor's offset, so ask anew for each."""
    if LINUX:
        return f"/proc/self/fd/{fd}"
    os.lseek(fd, 0, os.SEEK_SET)
    return f"/dev/fd/{fd}"


def path_in(process: int, fd: int) -> str:
    """Another process's file. Only Linux has such paths."""
    return f"/proc/{process}/fd/{fd}"


def for_child(fd: int) -> object:
    """Pickled for a child that `multiprocessing` starts, it arrives as something that `open` takes."""
    return path_in(os.getpid(), fd) if LINUX else _Passed(fd)


class _Passed:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        if WINDOWS:  # its children inherit no descriptors
            with open(self._fd, "rb", closefd=False) as file:
                file.seek(0)
                return _holding, (file.read(),)
        from multiprocessing import reduction

        return _received, (reduction.DupFd(self._fd),)


def _received(passed: Any) -> int:
    os.set_inheritable(fd := int(passed.detach()), False)
    return fd


def _holding(data: bytes) -> int:
    import tempfile  # slow to import

    with tempfile.TemporaryFile() as file:
        file.write(data)
        return os.dup(file.fileno())


def in_memory(label: str) -> int:
    """An empty file, in memory if the system has such files. /dev/shm would be small in a container."""
    if LINUX:
        import ctypes

        # conda's Pythons have no os.memfd_create, though the C library that they run on does.
        with contextlib.suppress(AttributeError):
            if (fd := int(ctypes.CDLL(None).memfd_create(label.encode(), _MFD_CLOEXEC))) >= 0:
                return fd
    return _holding(b"")


def reserve(fd: int, start: int, end: int) -> None:
    """Take the room now, or raise OSError. A mapped page that has none behind it would be a SIGBUS."""
    if LINUX:
        os.posix_fallocate(fd, start, end - start)
        return
    while (size := os.fstat(fd).st_size) < end:
        os.pwrite(fd, bytes(min(end - size, _ZEROS_AT_ONCE)), size)


def map_whole(fd: int, size: int) -> mmap.mmap:
    """For writing all of it. Linux can map all pages at once, which is quicker."""
    return mmap.mmap(fd, size, mmap.MAP_SHARED | (mmap.MAP_POPULATE if LINUX else 0))


def start_writing(fd: int, start: int, end: int) -> None:
    """Have the disk start on these bytes, where the system takes such a hint."""
    if LINUX:
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, start, end - start, os.POSIX_FADV_DONTNEED)


def widen_pipe(fd: int, size: int) -> None:
    if LINUX:
        import fcntl

        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def place_for_sockets() -> str | None:
    """The `dir` for a temporary folder that `socket_path` will be asked about."""
    import tempfile

    return None if LINUX or len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER else "/tmp"


def socket_path(folder: str, name: str) -> str:
    """A socket's path must be short. On Linux it leads through a descriptor, which stays open."""
    return f"{own_path(os.open(folder, os.O_RDONLY)) if LINUX else folder}/{name}"
