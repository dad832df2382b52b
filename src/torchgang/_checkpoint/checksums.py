"""A part's checksum is the text `crc32:SIZE:HEX`, or `sha256:HEX` in formats 1 and 2."""

import functools
import hashlib
import os
import zlib
from collections.abc import Sequence
from typing import IO

from torchgang._os.threads import map_in_threads
from torchgang._protocol.frames import pieces
from torchgang._protocol.messages import BEGIN, END

_STRETCH, _READ = 8 << 20, 512 << 10  # what a thread takes at a time, and what stays in its cache
_MOST_THREADS = 8
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


class Checksum:
    def __init__(self, like: str = "") -> None:
        """Of the same kind as `like`."""
        self._sha256 = hashlib.sha256() if like.startswith("sha256:") else None
        self.size = self._crc = 0

    def add(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        if self._sha256:
            self._sha256.update(data)
        else:
            self._crc = zlib.crc32(data, self._crc)

    def __str__(self) -> str:
        return f"sha256:{self._sha256.hexdigest()}" if self._sha256 else _text(self.size, self._crc)


class FillingChecksum(Checksum):
    """In the same pass it gets the CRCs of a part's stretches, and puts them in. See `Filled.marks`."""

    def __init__(self, marks: Sequence[Sequence[int]]) -> None:
        """`marks` may still grow."""
        super().__init__()
        self._marks, self._passed = marks, 0
        self._begin = self._crc_before = 0
        self._crcs: list[bytes] = []
        self._due = b""

    def fill_and_add(self, piece: memoryview) -> None:
        while piece:
            count = self._pass_marks() or len(piece)
            stretch, piece = piece[:count], piece[count:]
            due, self._due = self._due[: len(stretch)], self._due[len(stretch) :]
            stretch[: len(due)] = due
            self.add(stretch)

    def _pass_marks(self) -> int:
        """Returns how far the next one is, if there is any."""
        while self._passed < len(self._marks):
            position, what = self._marks[self._passed]
            if position > self.size:
                return position - self.size
            self._passed += 1
            if what == BEGIN:
                self._begin, self._crc_before = self.size, self._crc
            elif what == END:
                crc = self._crc ^ _times(self._crc_before, _shift(self.size - self._begin))
                self._crcs.append(crc.to_bytes(4, "little"))
            else:
                self._due = self._crcs[what]
        return 0


def size_in(checksum: str) -> int:
    return int(checksum.split(":")[1])


def matches(file: IO[bytes], checksum: str) -> bool:
    """It reads in several threads."""
    if checksum.startswith("sha256:"):
        found = Checksum(checksum)
        for piece in pieces(file):
            found.add(piece)
        return str(found) == checksum
    size, crc = os.fstat(file.fileno()).st_size, 0
    stretches = [range(start, min(size, start + _STRETCH), _READ) for start in range(0, size, _STRETCH)]
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    crcs = map_in_threads(functools.partial(_crc_of, file.fileno()), stretches, threads)
    for stretch, later in zip(stretches, crcs, strict=True):
        crc = _times(crc, _shift(stretch.stop - stretch.start)) ^ later
    return _text(size, crc) == checksum


def _text(size: int, crc: int) -> str:
    return f"crc32:{size}:{crc:08x}"


def _crc_of(fd: int, stretch: range) -> int:
    crc, buffer = 0, memoryview(bytearray(_READ))
    for offset in stretch:
        wanted = min(_READ, stretch.stop - offset)
        while wanted and (count := os.preadv(fd, [buffer[:wanted]], offset)):
            crc, offset, wanted = zlib.crc32(buffer[:count], crc), offset + count, wanted - count
    return crc


# A CRC is a polynomial's remainder, so that of two stretches is the first's, shifted, plus the second's.
@functools.lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """x to the power of so many bytes' bits."""
    result, square = _ONE, _ONE >> 8
    while size:
        result = _times(result, square) if size & 1 else result
        square, size = _times(square, square), size >> 1
    return result


def _times(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        product ^= right if left & (_ONE >> power) else 0
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)
    return product
