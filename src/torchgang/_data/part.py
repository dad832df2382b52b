"""A rank's rows, in a mapped file. They are read a window at a time, so memory does not grow with them."""

from __future__ import annotations

import bisect
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import pyarrow

from torchgang._data import columns

_BLOCK_BYTES = 256 << 10
_SHUFFLED_BLOCKS, _ORDERED_BLOCKS = 64, 8  # in a window

Batch = dict[str, Any]


class _Block(NamedTuple):
    first: int  # among the part's rows
    offset: int  # of its Arrow batch
    skip: int
    rows: int


class Part:
    def __init__(self, path: str, start: int = 0, size: int | None = None, rows: range | None = None) -> None:
        """The file has an Arrow stream at `start`, of which `rows` are this part's."""
        self._file = open(path, "rb")  # noqa: SIM115 (closed with the part)
        self._map = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        self._buffer = pyarrow.py_buffer(self._map).slice(start, size)
        self._place = start, size, rows
        self._written = pyarrow.ipc.read_schema(self._buffer)
        self._schema = columns.stored_schema(self._written)
        self.names: list[str] = self._schema.names
        self._blocks: list[_Block] = []
        self._shapes: list[columns.Shape] = []
        self.rows = 0
        self._index(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a DataLoader's children, where they are not forked."""
        return Part, (f"/proc/{os.getpid()}/fd/{self._file.fileno()}", *self._place)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def take(self, rows: range) -> Batch:
        first = max(0, bisect.bisect_right(self._blocks, rows.start, key=lambda block: block.first) - 1)
        last = bisect.bisect_left(self._blocks, rows.stop, key=lambda block: block.first)
        if rows:
            arrays = _joined([self._read(block).columns for block in self._blocks[first:last]])
            arrays = [array.slice(rows.start - self._blocks[first].first, len(rows)) for array in arrays]
        else:
            arrays = [pyarrow.array([], field.type) for field in self._schema]
        shapes = self._shapes or list(map(columns.shape, arrays))
        return dict(zip(self.names, map(columns.convert, arrays, shapes), strict=True))

    def batches(
        self, sizes: Iterable[int], wanted: Iterable[bool], seed: Sequence[int] | None
    ) -> Iterator[Batch]:
        """Those that are wanted of a run of batches. It starts over if they take more rows than there are."""
        random = None if seed is None else numpy.random.default_rng(seed)
        windows, order = self._windows(random), numpy.arange(0)  # of the window's rows that are left
        window: list[Any] = []
        for size, is_wanted in zip(sizes, wanted, strict=False):
            while (left := len(order)) < size:
                pickers: dict[str, Any] = {}
                window = [[array.take(order) for array in window]] if left else []
                window = _joined(window + next(windows))
                self._let_go()
                order = numpy.arange(len(window[0]))
                if random:
                    random.shuffle(order[left:])
            if is_wanted:
                pickers = pickers or dict(
                    zip(self.names, map(columns.picker, window, self._shapes), strict=True)
                )
                chosen = order[:size]
                yield {name: pick(chosen) for name, pick in pickers.items()}
            order = order[size:]

    def _windows(self, random: Any) -> Iterator[list[list[Any]]]:
        """The columns of each block. Shuffled, a window has blocks from all over the part."""
        step = _SHUFFLED_BLOCKS if random else _ORDERED_BLOCKS
        while self._blocks:
            order = random.permutation(len(self._blocks)) if random else range(len(self._blocks))
            for start in range(0, len(order), step):
                yield [self._read(self._blocks[at]).columns for at in order[start : start + step]]

    def _read(self, block: _Block) -> Any:
        batch = pyarrow.ipc.read_record_batch(self._buffer.slice(block.offset), self._written)
        batch = batch.slice(block.skip, block.rows)
        return batch if self._written == self._schema else columns.stored(batch, self._schema)

    def _index(self, rows: range | None) -> None:
        """Also checks the rows, so that a fault in them does not show hours later."""
        at = 0
        for offset, size, batch in _batches(self._buffer):
            own = (
                range(len(batch))
                if rows is None
                else range(max(0, rows.start - at), min(len(batch), rows.stop - at))
            )
            at += len(batch)
            step = max(1, _BLOCK_BYTES * len(batch) // size)
            for skip in own[::step]:
                self._blocks.append(_Block(self.rows, offset, skip, min(step, own.stop - skip)))
                self.rows += self._blocks[-1].rows
            if own:
                shapes = list(
                    map(columns.shape, columns.stored(batch.slice(own[0], len(own)), self._schema).columns)
                )
                earlier = self._shapes or shapes
                self._shapes = [new if new == old else None for new, old in zip(shapes, earlier, strict=True)]
            self._let_go()
            if rows is not None and at >= rows.stop:
                return

    def _let_go(self) -> None:
        """The pages stay in the system's cache, but no longer count as this process's."""
        self._map.madvise(mmap.MADV_DONTNEED)


def count_rows(path: str) -> int:
    with pyarrow.memory_map(path) as file:
        return sum(len(batch) for batch in pyarrow.ipc.open_stream(file))


def _batches(buffer: Any) -> Iterator[tuple[int, int, Any]]:
    """Each with its offset and its size."""
    file = pyarrow.BufferReader(buffer)
    reader, offset = pyarrow.ipc.open_stream(file), file.tell()
    for batch in reader:
        yield offset, file.tell() - offset, batch
        offset = file.tell()


def _joined(batches: list[list[Any]]) -> list[Any]:
    return [pyarrow.concat_arrays(arrays) for arrays in zip(*batches, strict=True)]
