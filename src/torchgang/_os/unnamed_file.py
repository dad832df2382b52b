"""Temporary files that leave nothing behind, and that other processes can still open.

Only Linux can open another process's nameless file. Elsewhere they have a name, which says whose they are.
"""

import contextlib
import os
import re
import weakref
from typing import IO

from torchgang._os import descriptors
from torchgang._os.system import LINUX

_NAME = r"torchgang-file-(\d{1,9})-\w+"


class UnnamedFile:
    """It is made at the first write, and closes with its last reference."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    @property
    def path(self) -> str:
        """Empty until it has been written to."""
        return path_of(self._file) if self._file else ""

    def write(self, data: bytes) -> None:
        self._file = self._file or on_disk()
        self._file.write(data)
        self._file.flush()


def on_disk(buffering: int = -1) -> IO[bytes]:
    import tempfile  # slow to import, and an agent under Linux does without

    if LINUX:
        return tempfile.TemporaryFile(buffering=buffering)
    fd, path = tempfile.mkstemp(prefix=f"torchgang-file-{os.getpid()}-")
    file = open(path, "r+b", buffering, opener=lambda *_: fd)  # noqa: SIM115
    weakref.finalize(file, _remove, path, os.getpid())
    return file


def in_memory(label: str) -> IO[bytes]:
    """Unbuffered. A system that has no files in memory gives one on disk, which its cache holds."""
    return open(descriptors.in_memory(label), "r+b", buffering=0) if LINUX else on_disk(buffering=0)


def path_of(file: IO[bytes]) -> str:
    """Of a file from this module, for as long as it is in use here."""
    return descriptors.path_in(os.getpid(), file.fileno()) if LINUX else file.name


def sweep() -> None:
    """Remove the files of processes that have ended without doing so."""
    import tempfile

    with contextlib.suppress(OSError):
        for name in os.listdir(folder := tempfile.gettempdir()):
            if (found := re.fullmatch(_NAME, name)) and _has_ended(int(found[1])):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, name))


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        with contextlib.suppress(OSError):
            os.unlink(path)
