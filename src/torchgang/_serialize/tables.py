"""Tables on their way to the workers. Each is an Arrow stream, whose rows are dealt to the ranks.

A node gets one file. For each table and each of its ranks, that has a stream of the rank's rows and then a
trailer. On the controller's own machine, under Linux, it has only a trailer, which points to the whole table.
"""

import bisect
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from torchgang._os.descriptors import path_in
from torchgang._os.system import LINUX, WINDOWS
from torchgang._protocol.frames import MAX_BODY

_TRAILER = struct.Struct("!5Q")  # the stream's bytes, its rank, the ranks, and a process and its descriptor
_MOST_JOINED = 16  # so that no step of sending keeps the controller for long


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
    size: int | None  # None: the file has the rows of all ranks
    ranks: int


class Deal(NamedTuple):
    """Which rows each rank gets.

    They are dealt like cards, `run` at a time, so each rank has its share of every stretch of a sorted table.
    Each round starts at another rank, or labels that take turns would each go to one rank.
    """

    rows: int
    ranks: int
    run: int = 1

    def counts(self) -> list[int]:
        each, more = divmod(self.rows, self.ranks)
        return [each + (rank < more) for rank in range(self.ranks)]

    def numbers(self, rank: int, place: Any) -> Any:
        """Where a rank's row stands in the table. `place` is a number, or a NumPy array of them."""
        each = self.rows // self.ranks
        run = 1 + (self.run - 1) * (place < each - each % self.run)  # what is left over goes row by row
        turn, within = divmod(place, run)
        seat = (rank + _scrambled(turn) * (place < each)) % self.ranks
        return (turn * self.ranks + seat) * run + within

    def places(self, rank: int, rows: range) -> range:
        """Those of a rank's rows that lie in this stretch of the table."""
        own = range(self.rows // self.ranks + (rank < self.rows % self.ranks))
        start, stop = (
            bisect.bisect_left(own, row, key=lambda place: self.numbers(rank, place))
            for row in (rows.start, rows.stop)
        )
        return own[start:stop]

    def pick(self, rank: int, batch: Any, first: int) -> Any:
        """A rank's rows of the batch that starts at that row."""
        import numpy

        own = self.places(rank, range(first, first + len(batch)))
        if len(own) == len(batch):
            return batch
        return batch.take(self.numbers(rank, numpy.arange(own.start, own.stop)) - first)


def _scrambled(number: Any) -> Any:
    """The same for Python's numbers as for NumPy's, which overflow."""
    for factor in (0x2F6B_8A53, 0x5D1C_E947, 0x3B94_71ED):
        number = (number * factor) & 0xFFFF_FFFF
        number ^= number >> 15
    return number


class Stream:
    """An Arrow stream in a mapped file, which holds no memory once its batches have been used."""

    def __init__(self, descriptor: int, start: int = 0, size: int | None = None) -> None:
        import pyarrow

        self._map = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self._buffer = pyarrow.py_buffer(self._map).slice(start, size)
        self.size: int = self._buffer.size
        self.schema = pyarrow.ipc.read_schema(self._buffer)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Each batch, after the number of its first row."""
        return ((first, batch) for first, _, batch in self.located())

    def located(self) -> Iterator[tuple[int, int, Any]]:
        """The same, with the batch's offset between them."""
        import pyarrow

        file = pyarrow.BufferReader(self._buffer)
        reader, first, offset = pyarrow.ipc.open_stream(file), 0, file.tell()
        for batch in reader:
            yield first, offset, batch
            first, offset = first + len(batch), file.tell()
            self.let_go()

    def batch_at(self, offset: int) -> Any:
        import pyarrow

        return pyarrow.ipc.read_record_batch(self._buffer.slice(offset), self.schema)

    def let_go(self) -> None:
        """The pages stay in the system's cache, but no longer count as this process's."""
        if not WINDOWS:
            self._map.madvise(mmap.MADV_DONTNEED)


def joined(batches: Sequence[Any]) -> Any:
    """One batch, which shares no memory with these unless it is the only one."""
    import pyarrow

    if len(batches) == 1:
        return batches[0]
    arrays = [pyarrow.concat_arrays(parts) for parts in zip(*(each.columns for each in batches), strict=True)]
    return pyarrow.RecordBatch.from_arrays(arrays, schema=batches[0].schema)


def for_node(table: Table, own: range, ranks: int, remote: bool) -> Iterator[bytes]:
    """Bodies for frames. They end early if the table's file is closed."""
    if LINUX and not remote:
        yield _TRAILER.pack(0, 0, ranks, os.getpid(), table.file.fileno())
        return
    for rank in own:
        size = 0
        for message in _messages(table, rank, ranks):
            size += message.size
            for start in range(0, message.size, MAX_BODY):
                yield message[start : start + MAX_BODY].to_pybytes()
        yield _TRAILER.pack(size, rank, ranks, 0, 0)


def _messages(table: Table, rank: int, ranks: int) -> Iterator[Any]:
    if table.file.closed:
        return
    stream, deal, held = Stream(table.file.fileno()), Deal(table.layout.rows[-1], ranks), []
    yield stream.schema.serialize()
    for first, batch in stream:
        if table.file.closed:
            return
        held.append(deal.pick(rank, batch, first))
        if len(held) == min(ranks, _MOST_JOINED) or first + len(batch) == deal.rows:
            yield joined(held).serialize()
            held = []


def find(path: str, number: int, rank: int) -> Section:
    """In a node's file."""
    found = []
    with open(path, "rb") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            end = file.seek(end - _TRAILER.size)
            size, owner, ranks, process, fd = _TRAILER.unpack(file.read(_TRAILER.size))
            end -= size
            if process:
                found.append(Section(path_in(process, fd), 0, None, ranks))
            elif owner == rank:
                found.append(Section(path, end, size, ranks))
    return found[-1 - number]
