"""Writing a table's rows, or one rank's, as an Arrow stream on disk."""

from __future__ import annotations

import hashlib
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import IO, Any

from torchgang._data import columns, refusals
from torchgang._serialize.tables import Deal, Layout, Stream, joined
from torchgang._spec.errors import UsageError

_BATCH_BYTES = 1 << 20

Piece = tuple[int, Any]  # a batch, after the number of its first row


def spool(
    pieces: Iterable[Piece],
    schema: Any,
    *,
    strict: bool = False,
    hand: tuple[Deal, int] | None = None,
    folder: str | None = None,
) -> tuple[IO[bytes], Layout]:
    """With `strict`, an unreadable column is an error at once. `hand` keeps only one rank's rows."""
    writer = _Writer(schema, folder)
    try:
        for first, batch in pieces:
            step = max(1, _BATCH_BYTES * len(batch) // max(1, batch.nbytes))
            for start in range(0, len(batch), step):
                piece = columns.stored(batch.slice(start, step), writer.schema)
                if strict:
                    refusals.refuse_any(columns.problems(piece.schema, piece))
                if piece.schema != writer.schema:
                    writer = writer.rewritten(piece.schema)
                writer.add(hand[0].pick(hand[1], piece, first + start) if hand else piece)
        writer.flush()
    except BaseException:
        writer.file.close()
        raise
    return writer.file, Layout(writer.rows, writer.offsets)


def digest(file: IO[bytes]) -> str:
    """Of a stream's values, however they are cut into batches. A hash of them all would be too slow."""
    stream = Stream(file.fileno())
    sums: dict[tuple[int, int], int] = defaultdict(int)
    rows = 0
    for _, batch in stream:
        rows += len(batch)
        for column, array in enumerate(batch.columns):
            for number, values in enumerate(columns.flat_values(array)):
                sums[column, number] = zlib.crc32(values, sums[column, number])
    fields = [(field.name, str(field.type)) for field in stream.schema]
    return hashlib.sha256(f"{rows} {fields} {sorted(sums.items())}".encode()).hexdigest()


class _Writer:
    """Joins small batches, as each costs time whenever the file is read."""

    def __init__(self, schema: Any, folder: str | None) -> None:
        self.schema, self._folder = schema, folder or tempfile.gettempdir()
        self.file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115 (it is returned)
        self.rows, self.offsets = [0], [self._write(schema.serialize())]
        self._held: list[Any] = []
        self._held_bytes = 0

    def add(self, batch: Any) -> None:
        if len(batch):
            self._held.append(batch)
            self._held_bytes += batch.nbytes
        if self._held_bytes >= _BATCH_BYTES // 2:
            self.flush()

    def flush(self) -> None:
        if self._held:
            batch, self._held, self._held_bytes = joined(self._held), [], 0
            self.rows.append(self.rows[-1] + len(batch))
            self.offsets.append(self._write(batch.serialize()))

    def rewritten(self, schema: Any) -> _Writer:
        """The rows so far, without a column that has turned out to be unreadable."""
        self.flush()
        with self.file:
            writer = _Writer(schema, self._folder)
            for _, batch in Stream(self.file.fileno()):
                writer.add(columns.stored(batch, schema))
        return writer

    def _write(self, data: Any) -> int:
        """Returns the offset after it."""
        view = memoryview(data)
        try:
            while view:
                view = view[self.file.write(view) :]
        except OSError as error:
            raise UsageError(
                f"The shard does not fit into {self._folder} ({error.strerror}). Set TMPDIR to a larger disk."
            ) from None
        return self.file.tell()
