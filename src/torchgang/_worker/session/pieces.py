"""A pickled value on its way between a session's caller and a rank."""

import os
from collections.abc import Callable
from typing import IO, Any

from torchgang._os import descriptors, unnamed_file
from torchgang._protocol.session import PIECE
from torchgang._serialize import tensors, values


class OutgoingValue:
    """Sends what is written, less the last piece."""

    def __init__(self, send: Callable[[int, bytes], object]) -> None:
        self.piece, self.rest = 0, bytearray()
        self._send = send

    def write(self, data: memoryview) -> None:
        while len(data) > (room := PIECE - len(self.rest)):
            self._send(self.piece, b"".join((self.rest, data[:room])))
            self.piece, self.rest, data = self.piece + 1, bytearray(), data[room:]
        self.rest += data


class IncomingValue:
    """All but the last piece wait on disk, so a large value is in memory only once."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._last, self._error = b"", ""

    def __bool__(self) -> bool:
        return bool(self._last)

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def plus(self, piece: int, data: bytes) -> "IncomingValue":
        """Piece 0 begins another value, as the one before may have been given up."""
        value = self if piece else IncomingValue()
        value._store()
        value._last = data
        return value

    def load(self, place: tensors.Placement) -> Any:
        if self._file is None and not self._error:
            with open(descriptors.in_memory("value"), "wb") as file:
                file.write(self._last)
                file.flush()
                return values.load(file.fileno(), place)
        self._store()
        if self._error or self._file is None:
            raise OSError(f"no room for it in the temporary folder ({self._error}). Free some, or set TMPDIR")
        with self._file:
            return values.load(self._file.fileno(), place)

    def _store(self) -> None:
        try:
            rest = memoryview(b"" if self._error else self._last)
            while rest:
                self._file = self._file or unnamed_file.on_disk(buffering=0)
                rest = rest[os.write(self._file.fileno(), rest) :]
        except OSError as error:
            self._error = str(error.strerror)
