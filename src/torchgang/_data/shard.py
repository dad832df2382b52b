"""`tg.shard`, as the caller holds it and as a worker reads it."""

from __future__ import annotations

import itertools
import multiprocessing.context
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchgang._data import loaders, steps
from torchgang._errors import Error, UsageError, require
from torchgang._spec import refuse, whole

if TYPE_CHECKING:
    from torchgang._data.frames import Frame
    from torchgang._data.opening import Opened
    from torchgang._data.sources import Source

_ROWS_AT_ONCE = 64


def shard(data: Any, /, columns: Sequence[str] | None = None) -> Shard:
    """Split a table among the workers. As an argument of a job, it reaches each as its own part.

    Args:
        data: A Spark DataFrame, for a gang on Spark. Or, on any engine, a pandas DataFrame, Arrow data, or
            Parquet or Arrow files: those of a path are sent by the caller, those of a URL are read by the
            workers themselves.
        columns: Those to keep. Default: all.
    """
    require("pyarrow", "shard()", "data")
    if columns is not None:
        names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else []
        if not names or len(set(names)) < len(names):
            refuse("columns", columns, "give a list of names, each once")
        columns = list(map(str, names))
    from torchgang._data import files, frames, sources

    made = Shard()
    if frames.is_frame(data):
        made._source = frames.Frame(data, columns)
    else:
        made._source = files.open_files(data, columns) or sources.open_source(data, columns)
    return made


class Shard(loaders.Dataset[dict[str, Any]]):
    """A worker's part of a table, from `tg.shard`. Its length is that of this rank's rows.

    A row or a batch is a dict by column. Numbers, arrays and ML vectors are tensors. In a batch, strings,
    binary and arrays of unequal lengths are lists. It is also a dataset for a `DataLoader`.
    """

    __module__ = "torchgang"

    _source: Source | Frame | None = None
    _opened: Opened | None = None
    _epoch = 0

    def __repr__(self) -> str:
        if self._opened is None:
            return "<Shard>"
        return f"<Shard: {len(self):,} of {self.total:,} rows, with {', '.join(self.columns)}>"

    def __len__(self) -> int:
        return self._open().part.rows

    def __getitem__(self, index: int | slice) -> dict[str, Any]:
        """A row, or a slice of rows as one batch."""
        if isinstance(index, str):
            raise UsageError(f"A shard is indexed by rows. For a column, write shard[:][{index!r}].")
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return {name: column[0] for name, column in self[rows : rows + 1].items()}
        if rows.step != 1:
            refuse("step", rows.step, "a shard is sliced without one")
        return self._open().part.take(rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _rows(self._read(_even_sizes(len(self), _ROWS_AT_ONCE), None))

    def __deepcopy__(self, memo: object) -> Shard:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """In a result or a checkpoint, such as one that holds a trainer, the rows stay behind."""
        if multiprocessing.context.get_spawning_popen() is None:
            return Shard, ()
        return Shard, (), {"_opened": self._open(), "_epoch": self._epoch}

    @property
    def columns(self) -> list[str]:
        return list(self._open().part.names)

    @property
    def total(self) -> int:
        """The rows of all ranks together."""
        return sum(self._open().counts)

    def batches(self, size: int, *, shuffle: bool = False, drop_last: bool = False, seed: int = 0) -> Batches:
        """This rank's rows, in as many batches as every other rank has. Each pass over them is an epoch.

        Args:
            size: The most rows in a batch. A rank with fewer rows than another has smaller last batches.
            shuffle: Give the rows in a new order in each epoch.
            drop_last: Give only full batches, and leave out the other rows.
            seed: For the order.
        """
        return Batches(
            self, whole("size", size), bool(drop_last), whole("seed", seed, 0) if shuffle else None
        )

    def set_epoch(self, epoch: int) -> None:
        """The next shuffled pass has that epoch's order. Only a job that resumes needs it."""
        self._epoch = whole("epoch", epoch, 0)

    def _open(self) -> Opened:
        if self._opened is None:
            if self._source is None:
                raise Error("This shard was pickled, and its rows stayed behind. Call tg.shard again.")
            from torchgang._data import opening

            self._opened = opening.open_here(self._source)
        return self._opened

    def _read(self, sizes: Iterable[int], seed: int | None) -> Iterator[dict[str, Any]]:
        """The children of a DataLoader take turns, as it does with them, so the order is the same."""
        opened, (child, children, loaders_seed) = self._open(), loaders.own_turn()
        key = None
        if seed is not None:
            key, self._epoch = [seed, self._epoch, opened.rank, loaders_seed], self._epoch + 1
        return opened.part.batches(sizes, (turn % children == child for turn in itertools.count()), key)

    def _settle(self, plan: steps.Plan, how: str) -> None:
        """Refuse an epoch that cannot be, and say once if it does not have every row once."""
        opened = self._open()
        if not plan.steps or not min(opened.counts):
            raise UsageError(
                f"{len(opened.counts)} ranks share {self.total} rows, and rank "
                f"{opened.counts.index(min(opened.counts))} has {min(opened.counts)}: too few for {how}. "
                "Use more data, smaller batches or fewer workers."
            )
        if (plan.dropped or plan.repeated) and not opened.rank and plan not in opened.told:
            opened.told.append(plan)
            fate = f"drops {plan.dropped:,}" if plan.dropped else f"repeats {plan.repeated:,}"
            print(
                f"torchgang: {how} {fate} of {self.total:,} rows in each epoch, so that every rank has "
                f"{plan.steps:,} batches\n",
                end="",
                file=sys.stderr,
            )


class Batches(loaders.Dataset[dict[str, Any]]):
    """The batches of a shard. It also is a dataset for `DataLoader(batches, batch_size=None)`.

    Attributes:
        dropped: How many rows an epoch leaves out, on all ranks together. Only `drop_last` does that.
        repeated: How many it gives again. That needs a rank with fewer rows than there are batches.
    """

    def __init__(self, rows: Shard, size: int, drop_last: bool, seed: int | None) -> None:
        self._shard, self._size, self._seed = rows, size, seed
        plan = steps.plan(rows._open().counts, size, drop_last)
        rows._settle(plan, f"batches({size}{', drop_last=True' * drop_last})")
        self._steps, self.dropped, self.repeated = plan

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._shard._read(steps.sizes(len(self._shard), self._size, self._steps), self._seed)

    def set_epoch(self, epoch: int) -> None:
        self._shard.set_epoch(epoch)


class LoaderRows(loaders.Dataset[dict[str, Any]]):
    """What a DataLoader reads in a shard's place: equally many rows on every rank."""

    def __init__(self, rows: Shard, size: int, drop_last: bool, seed: int | None) -> None:
        counts = rows._open().counts
        self._shard, self._size, self._seed = rows, size, seed
        plan = steps.plan(counts, size, drop_last)
        self._rows = plan.steps * size if drop_last else max(counts)
        rows._settle(plan._replace(repeated=max(0, self._rows * len(counts) - sum(counts))), "a DataLoader")

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._shard[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _rows(self._shard._read(_even_sizes(self._rows, self._size), self._seed))

    def set_epoch(self, epoch: int) -> None:
        self._shard.set_epoch(epoch)


def _even_sizes(rows: int, size: int) -> Iterator[int]:
    return (min(size, rows - start) for start in range(0, rows, size))


def _rows(batches: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


loaders.adapt(Shard, LoaderRows, Batches)
