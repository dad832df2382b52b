"""A rank's rows, in a mapped file. They are read a window at a time, so memory does not grow with them."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy
import pyarrow

from torchgang._data import columns, refusals
from torchgang._data.order import windows
from torchgang._os import descriptors
from torchgang._serialize.tables import Stream, joined

_RUNS_AT_ONCE = 64  # the system maps far more than a run's own pages

Batch = dict[str, Any]


class TablePart:
    def __init__(self, path: str | int, start: int = 0, size: int | None = None) -> None:
        """The file has an Arrow stream at `start`, in a `stored_schema`. A descriptor is taken over."""
        self._file = open(path, "rb")  # noqa: SIM115 (closed with the part)
        self._stream, self._place = Stream(self._file.fileno(), start, size), (start, size)
        self.schema = self._stream.schema
        self.names: list[str] = self.schema.names
        self.rows = 0
        self._firsts: list[int] = []
        self._offsets: list[int] = []
        self._shapes: dict[str, columns.Shape] = {}
        self._problems = columns.problems(self.schema)
        self._index()
        self._readable = [name for name in self.names if name not in self._problems]
        if not self._readable:
            refusals.refuse_any(self._problems)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a DataLoader's children, where they are not forked."""
        return TablePart, (descriptors.for_child(self._file.fileno()), *self._place)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    @property
    def size(self) -> int:
        return self._stream.size

    def arrow(self, rows: range) -> Any:
        """Those rows as they are stored."""
        self._stream.let_go()
        if not rows:
            empty = [pyarrow.nulls(0, field.type) for field in self.schema]
            return pyarrow.RecordBatch.from_arrays(empty, schema=self.schema)
        return joined(list(self._slices([rows], self.names)))

    def take(self, rows: range) -> Batch:
        batch = joined(list(self._slices([rows], self._readable))) if rows else self.arrow(rows)
        arrays = {name: batch.column(name) for name in self._readable}
        shapes = self._shapes or {name: columns.shape(array) for name, array in arrays.items()}
        return self._completed({name: columns.convert(array, shapes[name]) for name, array in arrays.items()})

    def batches(
        self,
        sizes: Iterable[int],
        wanted: Iterable[bool],
        seed: Sequence[int] | None,
        skip: int = 0,
        keep: Any = None,
    ) -> Iterator[Batch]:
        """Those that are wanted of a run of batches. It starts over if they take more rows than there are."""
        coming = windows(self.rows, self.size, seed, skip, keep)
        order = numpy.arange(0)  # of the window's rows that are left
        window: Any = None
        for size, is_wanted in zip(sizes, wanted, strict=False):
            while (left := len(order)) < size:
                pickers: dict[str, Any] = {}
                runs, added = next(coming)
                window = joined([window.take(order), *self._pieces(runs)] if left else self._pieces(runs))
                self._stream.let_go()
                order = numpy.concatenate([numpy.arange(left), left + added])
            if is_wanted:
                pickers = pickers or {
                    name: columns.picker(window.column(name), self._shapes[name]) for name in self._readable
                }
                chosen = order[:size]
                yield self._completed({name: pick(chosen) for name, pick in pickers.items()})
            order = order[size:]

    def _completed(self, batch: Batch) -> Batch:
        if not self._problems:
            return batch
        unreadable = {name: refusals.Unreadable(name, problem) for name, problem in self._problems.items()}
        return refusals.Guarded(dict.fromkeys(self.names) | batch | unreadable)

    def _pieces(self, runs: list[range]) -> list[Any]:
        if len(runs) == 1:
            return list(self._slices(runs, self._readable))
        return [self._copied(runs[at : at + _RUNS_AT_ONCE]) for at in range(0, len(runs), _RUNS_AT_ONCE)]

    def _copied(self, runs: Sequence[range]) -> Any:
        table = pyarrow.Table.from_batches(self._slices(runs, self._readable))
        (batch,) = table.combine_chunks().to_batches()
        self._stream.let_go()
        return batch

    def _slices(self, runs: Iterable[range], names: list[str]) -> Iterator[Any]:
        """Of the stored batches, for runs that are in order."""
        first = end = 0
        for run in runs:
            at = run.start
            while at < run.stop:
                if at >= end:
                    number = bisect.bisect_right(self._firsts, at) - 1
                    batch = self._stream.batch_at(self._offsets[number])
                    batch = batch if len(names) == len(self.names) else batch.select(names)
                    first, end = self._firsts[number], self._firsts[number] + len(batch)
                yield batch.slice(at - first, min(run.stop, end) - at)
                at = min(run.stop, end)

    def _index(self) -> None:
        """Also checks the rows, so that a fault in them shows at the first batch, and not hours later."""
        for first, offset, batch in self._stream.located():
            if not len(batch):
                continue
            self._firsts.append(first)
            self._offsets.append(offset)
            self.rows += len(batch)
            self._problems |= columns.problems(self.schema, batch)
            for name, array in zip(self.names, batch.columns, strict=True):
                if name not in self._problems:
                    shape = columns.shape(array)
                    self._shapes[name] = shape if self._shapes.get(name, shape) == shape else None
