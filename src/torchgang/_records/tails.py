"""Reading a record's logs from their start, as they grow."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from torchgang._os.files import retried
from torchgang._protocol.messages import STDOUT
from torchgang._records.feed import NOTICE, Piece
from torchgang._records.record import Record

_BATCH = 1 << 20


class Tails:
    """Hands out whole lines, because a log's unfinished one may be rewritten."""

    def __init__(self, ranks: Collection[int] | None = None, attempt: int | None = None) -> None:
        """By default, of all ranks and attempts."""
        self._ranks, self._only = ranks, attempt
        self._attempt = attempt or 0
        self._offsets: dict[Path, int] = {}
        self._closed: set[Path] = set()

    def read(self, record: Record, to_the_end: bool = False) -> tuple[list[Piece], bool]:
        """Return the next lines, and whether they are the last. `to_the_end`: the reader will not return."""
        latest = record.facts["attempt"] if self._only is None else self._only
        while True:
            settled = to_the_end or record.ended or self._attempt < record.facts["attempt"]
            ranks = range(record.workers(self._attempt)) if self._ranks is None else self._ranks
            found = ((rank, self._take(record.log(self._attempt, rank), settled)) for rank in ranks)
            pieces = [Piece(self._attempt, rank, STDOUT, data) for rank, data in found if data]
            if pieces or self._attempt >= latest:
                break
            self._attempt += 1
        if not (settled and pieces) and (notices := self._take(record.notices, record.ended)):
            pieces.append(Piece(self._attempt, 0, NOTICE, notices))
        return pieces, settled and not pieces

    def _take(self, path: Path, settled: bool) -> bytes:
        if path in self._closed:
            return b""
        offset, data = self._offsets.get(path, 0), b""
        with contextlib.suppress(OSError), retried(lambda: path.open("rb")) as file:
            data = retried(lambda: os.pread(file.fileno(), _BATCH, offset))
        end = data.rfind(b"\n") + 1
        if settled and len(data) < _BATCH:
            self._closed.add(path)
            return data + b"\n" if end < len(data) else data
        end = end or (len(data) if len(data) == _BATCH else 0)
        self._offsets[path] = offset + end
        return data[:end]
