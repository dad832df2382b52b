"""Tables on their way to the workers. Each is an Arrow stream, which is cut here without being read.

A node gets one file. For each table it has a header, and then the schema and the batches that hold the
rows of the node's ranks. On the controller's own machine the header points to the whole table instead.
"""

from __future__ import annotations

import bisect
import os
import struct
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from torchgang._wire.frames import pieces

_HEADER = struct.Struct("!5Q")  # bytes that follow, first row, ranks, and a process and its descriptor


class Layout(NamedTuple):
    """Where each batch starts, and where the last one ends."""

    rows: Sequence[int]
    offsets: Sequence[int]


class Table(NamedTuple):
    role: int
    layout: Layout
    file: IO[bytes]


class Section(NamedTuple):
    path: str
    start: int
    size: int | None
    first_row: int
    ranks: int


def span(rows: int, rank: int, ranks: int) -> range:
    """A rank's rows. The first ranks get one more where the division leaves some over."""
    each, more = divmod(rows, ranks)
    return range(rank * each + min(rank, more), (rank + 1) * each + min(rank + 1, more))


def for_node(table: Table, own: range, ranks: int, remote: bool) -> Iterator[bytes]:
    if not remote:
        yield _HEADER.pack(0, 0, ranks, os.getpid(), table.file.fileno())
        return
    rows, offsets = table.layout
    first = bisect.bisect_right(rows, span(rows[-1], own[0], ranks).start) - 1
    last = bisect.bisect_left(rows, span(rows[-1], own[-1], ranks).stop)
    size = offsets[last] - offsets[first]
    yield _HEADER.pack(offsets[0] + size, rows[first], ranks, 0, 0)
    yield from pieces(table.file, 0, offsets[0])
    yield from pieces(table.file, offsets[first], size)


def find(path: str, number: int) -> Section:
    """In a node's file."""
    with open(path, "rb") as file:
        size = 0
        for _ in range(number + 1):
            file.seek(size, os.SEEK_CUR)
            size, first_row, ranks, process, fd = _HEADER.unpack(file.read(_HEADER.size))
        if process:
            return Section(f"/proc/{process}/fd/{fd}", 0, None, 0, ranks)
        return Section(path, file.tell(), size, first_row, ranks)
