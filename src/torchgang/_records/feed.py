"""Output on its way from the job's thread to the thread that shows it."""

import contextlib
import marshal
import os
import struct
import tempfile
import weakref
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from torchgang._protocol.messages import METRICS, STDERR, STDOUT

# Streams of torchgang's own: a word to the user, and the full traceback of a rank.
NOTICE, TRACEBACK = "notice", "traceback"
_IN_MEMORY = 8 << 20
_OVERHEAD = 200  # of a piece in memory
_BATCH = 1 << 20
_SIZE = struct.Struct("!I")


def notice_line(text: str) -> bytes:
    return f"torchgang: {text}\n".encode(errors="replace")


class Piece(NamedTuple):
    attempt: int
    rank: int
    stream: str
    data: bytes


@dataclass
class _Gap:
    attempt: int
    size: int = 0


@dataclass
class _OnDisk:
    """Pieces that follow each other in the file, each after its size."""

    start: int
    end: int


class Feed:
    """A queue that never blocks the writer. What a slow or absent reader leaves waits on disk.

    When that is full, the ranks' own output is dropped first. It has no lock of its own.
    """

    def __init__(self, most_on_disk: int = 1 << 62, keeps_reports: bool = False) -> None:
        self._most_on_disk, self._keeps_reports = most_on_disk, keeps_reports
        self._pieces: deque[Piece | _Gap | _OnDisk] = deque()
        self._gap: _Gap | None = None
        self._in_memory = 0
        self._fd: int | None = None
        self._end = 0

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def put(self, piece: Piece) -> None:
        if self._in_memory >= _IN_MEMORY and self._end <= self._most_on_disk and self._spill(piece):
            return
        room = _IN_MEMORY if piece.stream in (STDOUT, STDERR) else 2 * _IN_MEMORY
        if self._in_memory < room or (self._keeps_reports and piece.stream == METRICS):
            self._in_memory += len(piece.data) + _OVERHEAD
            self._pieces.append(piece)
        else:
            if self._gap is None:
                self._pieces.append(gap := _Gap(piece.attempt))
                self._gap = gap
            self._gap.size += len(piece.data)

    def _spill(self, piece: Piece) -> bool:
        with contextlib.suppress(OSError):
            if self._fd is None:
                with tempfile.TemporaryFile() as file:
                    self._fd = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._fd)
            data = marshal.dumps(tuple(piece))
            data = _SIZE.pack(len(data)) + data
            if os.pwrite(self._fd, data, self._end) == len(data):
                if not self._pieces or not isinstance(last := self._pieces[-1], _OnDisk):
                    self._pieces.append(last := _OnDisk(self._end, self._end))
                last.end = self._end = self._end + len(data)
                return True
        return False

    def take(self) -> list[Piece]:
        batch, size = [], 0
        while self._pieces and size < _BATCH:
            piece = self._pieces.popleft()
            if isinstance(piece, Piece):
                self._in_memory -= len(piece.data) + _OVERHEAD
            elif isinstance(piece, _Gap):
                text = f"{piece.size:,} bytes of output had no room to wait, and are not shown"
                self._gap, piece = None, Piece(piece.attempt, 0, NOTICE, notice_line(text))
            else:
                assert self._fd is not None
                (length,) = _SIZE.unpack(os.pread(self._fd, _SIZE.size, piece.start))
                data = os.pread(self._fd, length, piece.start + _SIZE.size)
                piece.start += _SIZE.size + length
                if piece.start < piece.end:
                    self._pieces.appendleft(piece)
                piece = Piece(*marshal.loads(data))
            batch.append(piece)
            size += len(piece.data) + _OVERHEAD
        if not self._pieces and self._fd is not None and self._end:
            os.ftruncate(self._fd, 0)
            self._end = 0
        return batch
