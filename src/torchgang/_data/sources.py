"""What `tg.shard` is given, and how its rows become an Arrow stream on disk."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow

from torchgang._data import columns
from torchgang._errors import UsageError
from torchgang._spec import suggest, without_secrets
from torchgang._wire.tables import Layout

_BATCH_BYTES = 1 << 20
_ROWS_AT_ONCE = 4096
_ARROW_FILES = (".arrow", ".feather", ".ipc")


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


class _Files(Source):
    def __init__(self, places: Sequence[str], names: Sequence[str] | None) -> None:
        super().__init__()
        self._places, self._names = places, names
        self._opened: tuple[Any, list[tuple[Any, int]]] | None = None
        self.travels = "://" not in places[0]
        if self.travels:
            self.schema()
            self._opened = None  # the files may change until they are read

    def __reduce__(self) -> tuple[Any, ...]:
        return _Files, (self._places, self._names)

    def _describe(self) -> str:
        if not self.travels:
            return f"{list(map(without_secrets, self._places))} {self._names}"
        rows = self.count()
        return f"{rows} {self.schema()} {[batch.to_pylist() for batch in self.read(range(min(rows, 16)))]}"

    def count(self) -> int:
        return sum(rows for _, rows in self._open()[1])

    def schema(self) -> Any:
        schema = self._open()[0].schema
        have = [name for name in schema.names if not name.startswith("__index_level_")]  # pandas' index
        return columns.stored_schema(pyarrow.schema(map(schema.field, chosen(have, self._names))))

    def read(self, rows: range) -> Iterator[Any]:
        dataset, fragments = self._open()
        schema, at = self.schema(), 0
        with self._explained():
            for fragment, count in fragments:
                wanted = range(max(0, rows.start - at), min(count, rows.stop - at))
                at += count
                if wanted:
                    yield from _read_file(dataset, fragment, schema, wanted)

    def _open(self) -> tuple[Any, list[tuple[Any, int]]]:
        import pyarrow.dataset
        import pyarrow.fs

        if self._opened is None:
            with self._explained():
                system, paths = None, list(self._places)
                if not self.travels:
                    systems, paths = zip(*map(pyarrow.fs.FileSystem.from_uri, paths), strict=True)  # type: ignore[assignment]
                    system = systems[0]
                dataset = pyarrow.dataset.dataset(
                    paths[0] if len(paths) == 1 else list(paths),
                    filesystem=system,
                    format=_format(paths[0], system),
                    partitioning="hive",
                )
                fragments = sorted(dataset.get_fragments(), key=lambda each: each.path * (len(paths) == 1))
                if not fragments:
                    raise OSError("it holds no files")
                fields = {field.name: field for each in fragments for field in each.physical_schema}
                more = [field for name, field in fields.items() if name not in dataset.schema.names]
                if more:  # the first file's columns are not all
                    dataset = dataset.replace_schema(pyarrow.schema([*dataset.schema, *more]))
                self._opened = dataset, [(fragment, fragment.count_rows()) for fragment in fragments]
        return self._opened

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pyarrow.ArrowException) as error:
            reason = (
                "there is no such file" if isinstance(error, FileNotFoundError) else str(error).rstrip(".")
            )
            text = f"{', '.join(self._places[:3])} cannot be read as Parquet or Arrow data: {reason}."
            for place in self._places:
                text = without_secrets(place, text)
            if self.travels and isinstance(error, FileNotFoundError):
                text += " For files that only the workers can see, give a URL such as file:///data/train."
            raise UsageError(text) from None


def open_source(data: Any, names: Sequence[str] | None) -> Source:
    places = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(places, list | tuple) and places and all(isinstance(p, str | os.PathLike) for p in places):
        return _Files([found for place in places for found in _expanded(os.fsdecode(place))], names)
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


def _expanded(place: str) -> list[str]:
    if "://" in place:
        return [place]
    path = os.path.abspath(os.path.expanduser(place))
    return [path] if os.path.exists(path) else sorted(glob.glob(path)) or [path]


def _format(path: str, system: Any) -> str:
    import pyarrow.fs

    system, names = system or pyarrow.fs.LocalFileSystem(), [path]
    if system.get_file_info(path).type == pyarrow.fs.FileType.Directory:
        names = [each.base_name for each in system.get_file_info(pyarrow.fs.FileSelector(path))]
    if {"_delta_log", ".hoodie"} & set(names) or {"data", "metadata"} <= set(names):
        raise OSError(
            "it is a Delta, Hudi or Iceberg table, whose files also hold deleted rows. "
            "Read it with Spark or that format's library, and shard what it gives"
        )
    return "ipc" if any(name.endswith(_ARROW_FILES) for name in names) else "parquet"


def _from_pandas(series: Any, name: str) -> Any:
    try:
        return pyarrow.array(series, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError) as error:
        columns.refuse(name, f"cannot be converted to Arrow: {error.args[0]}. Give it values of one type")


def _read_file(dataset: Any, fragment: Any, schema: Any, wanted: range) -> Iterator[Any]:
    """Not through a scanner, which reads ahead without bounds."""
    import pyarrow.dataset
    import pyarrow.parquet

    keys = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
    at = 0
    with fragment.filesystem.open_input_file(fragment.path) as file:
        if isinstance(fragment, pyarrow.dataset.ParquetFileFragment):
            reader, groups = (
                pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False),
                list[int](),
            )
            for number in range(reader.num_row_groups):
                rows = reader.metadata.row_group(number).num_rows
                if not groups and at + rows <= wanted.start:
                    at += rows
                else:
                    groups.append(number)
            names = [name for name in schema.names if name in reader.schema_arrow.names]
            batches = (
                batch for group in groups for batch in reader.iter_batches(_ROWS_AT_ONCE, [group], names)
            )
        else:
            reader = pyarrow.ipc.open_file(file)
            batches = (reader.get_batch(number) for number in range(reader.num_record_batches))
        for batch in batches:
            start, stop = max(0, wanted.start - at), min(len(batch), wanted.stop - at)
            if start < stop:
                yield _with_keys(batch.slice(start, stop - start), dataset.schema, schema.names, keys)
            if (at := at + len(batch)) >= wanted.stop:
                return


def _with_keys(batch: Any, schema: Any, names: Sequence[str], keys: dict[str, Any]) -> Any:
    """Columns that folder names give, as in `day=3/`. One that a file lacks is all nulls."""
    arrays = [
        batch.column(name)
        if name in batch.schema.names
        else pyarrow.repeat(pyarrow.scalar(keys.get(name), schema.field(name).type), len(batch))
        for name in names
    ]
    return pyarrow.RecordBatch.from_arrays(arrays, names)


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
