"""Tables in memory as a source, and how a source's rows become an Arrow stream on disk."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow

from torchgang._data import columns
from torchgang._errors import UsageError
from torchgang._spec import suggest
from torchgang._wire.tables import Layout

_BATCH_BYTES = 1 << 20


class Source:
    """Rows that can be read by their numbers."""

    travels = True  # False: each worker reads its own

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._whole: tuple[IO[bytes], Layout] | None = None

    @functools.cached_property
    def description(self) -> str:
        """Tells this data from other data, for checkpoints and searches."""
        return self._describe()

    def _describe(self) -> str:
        raise NotImplementedError

    def count(self) -> int:
        raise NotImplementedError

    def schema(self) -> Any:
        raise NotImplementedError

    def read(self, rows: range) -> Iterator[Any]:
        raise NotImplementedError

    def spool(self, rows: range) -> tuple[IO[bytes], Layout]:
        return _spool(self.read(rows), self.schema())

    def whole(self) -> tuple[IO[bytes], Layout]:
        """It is read once, however many jobs use it."""
        with self._lock:
            self._whole = self._whole or self.spool(range(self.count()))
            return self._whole

    def __del__(self) -> None:
        if whole := getattr(self, "_whole", None):
            whole[0].close()


class _InMemory(Source):
    def __init__(self, table: Any) -> None:
        super().__init__()
        self._table, self._schema = table, columns.stored_schema(table.schema)

    def _describe(self) -> str:
        rows = self._table.num_rows
        sample = [self._table.slice(at, 1).to_pylist() for at in range(0, rows, rows // 16 + 1)]
        return f"{rows} {self._schema} {sample}"

    def count(self) -> int:
        return int(self._table.num_rows)

    def schema(self) -> Any:
        return self._schema

    def read(self, rows: range) -> Iterator[Any]:
        yield from self._table.slice(rows.start, len(rows)).to_batches()


def open_source(data: Any, names: Sequence[str] | None) -> Source:
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        labels = list(map(str, data.columns))
        kept = chosen(labels, names)
        arrays = [_from_pandas(data.iloc[:, labels.index(name)], name) for name in kept]
        return _InMemory(pyarrow.Table.from_arrays(arrays, kept))
    if isinstance(data, pyarrow.RecordBatch):
        data = pyarrow.Table.from_batches([data])
    if isinstance(data, pyarrow.Table):
        return _InMemory(data.select(chosen(data.schema.names, names)))
    if hasattr(data, "scanner"):
        data = data.scanner(columns=chosen(data.schema.names, names)).to_reader()
    elif hasattr(data, "__arrow_c_stream__"):
        data = pyarrow.RecordBatchReader.from_stream(data)
    if not isinstance(data, pyarrow.RecordBatchReader):
        raise UsageError(
            f"shard() was given a {type(data).__name__}. Give a Spark or pandas DataFrame, Arrow data, "
            "or the path or URL of Parquet or Arrow files."
        )
    return _drained(data, chosen(data.schema.names, names))


def _drained(reader: Any, names: list[str]) -> Source:
    """A stream can be read only once, and may not fit into memory."""
    schema = columns.stored_schema(pyarrow.schema(map(reader.schema.field, names)))
    whole = _spool((batch.select(names) for batch in reader), schema)
    source = _InMemory(
        pyarrow.ipc.open_stream(pyarrow.memory_map(f"/proc/self/fd/{whole[0].fileno()}")).read_all()
    )
    source._whole = whole
    return source


def chosen(have: Sequence[str], names: Sequence[str] | None) -> list[str]:
    for name in have if names is None else names:
        if name not in have:
            raise UsageError(f"columns= names {name!r}, but there is no such column. {suggest(name, have)}")
        if have.count(name) > 1:
            columns.refuse(name, "is there twice. Rename one")
    if not have:
        raise UsageError("shard() was given a table with no columns.")
    return list(have if names is None else names)


def _from_pandas(series: Any, name: str) -> Any:
    try:
        return pyarrow.array(series, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError) as error:
        columns.refuse(name, f"cannot be converted to Arrow: {error.args[0]}. Give it values of one type")


def _spool(batches: Iterable[Any], schema: Any) -> tuple[IO[bytes], Layout]:
    with contextlib.ExitStack() as failed:
        file = failed.enter_context(tempfile.TemporaryFile(buffering=0))
        rows, offsets = [0], [_write(file, schema.serialize())]
        for batch in batches:
            step = max(1, _BATCH_BYTES * len(batch) // max(1, batch.nbytes))
            for start in range(0, len(batch), step):
                piece = columns.stored(batch.slice(start, step), schema)
                rows.append(rows[-1] + len(piece))
                offsets.append(_write(file, piece.serialize()))
        failed.pop_all()
    return file, Layout(rows, offsets)


def _write(file: IO[bytes], data: Any) -> int:
    """Returns the offset after it."""
    view = memoryview(data)
    try:
        while view:
            view = view[file.write(view) :]
    except OSError as error:
        raise UsageError(
            f"The shard does not fit into {tempfile.gettempdir()} ({error.strerror}). "
            "Set TMPDIR to a larger disk."
        ) from None
    return file.tell()
