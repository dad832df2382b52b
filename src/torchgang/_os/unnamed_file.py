"""A temporary file that leaves nothing behind, and that other processes can still open."""

import os
import tempfile
from typing import IO


class UnnamedFile:
    """It is made at the first write, and closes with its last reference."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    @property
    def path(self) -> str:
        """Empty until it has been written to."""
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}" if self._file else ""

    def write(self, data: bytes) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.write(data)
        self._file.flush()
