"""Which files have come back, and from whom. A journal keeps that for a head that starts anew."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchgang._os.files import read_json_lines, size_so_far, write_at, write_whole
from torchgang._protocol.messages import FileState
from torchgang._protocol.offers import Mark

MAIN = ""  # the place of the version that counts. Other places are folders of the record
EARLIER, EDITED = -1, -2  # in the place of a node: the user's file from before the job, or from during it

Key = tuple[str, str]  # a place and a name


@dataclass(frozen=True)
class FileEntry:
    state: FileState
    mark: Mark  # of the copy here
    node: int
    attempt: int = -1
    workers: int = 0  # of that attempt
    is_late: bool = False  # it came only after the attempt
    alike: int = 0  # a bit for each other node that has written the same as some version of this

    @property
    def is_the_jobs(self) -> bool:
        return self.node >= 0


class FileIndex:
    def __init__(self, journal: Path, resumes: bool) -> None:
        self.entries: dict[Key, FileEntry] = {}
        self._by_digest: dict[str, set[Key]] = {}
        self._journal, self._unsaved = journal, set[Key]()
        self._lines = self._end = 0
        for key, entry in read_json_lines(journal, _decode) if resumes else ():
            self.put(key, entry)

    def put(self, key: Key, entry: FileEntry | None) -> None:
        if old := self.entries.pop(key, None):
            self._by_digest[old.state.digest].discard(key)
            if not self._by_digest[old.state.digest]:
                del self._by_digest[old.state.digest]
        if entry:
            self.entries[key] = entry
            self._by_digest.setdefault(entry.state.digest, set()).add(key)
        self._unsaved.add(key)

    def holding(self, digest: str) -> Iterator[Key]:
        return iter(self._by_digest.get(digest, ()) if digest else ())

    def main(self) -> dict[str, FileEntry]:
        return {name: entry for (place, name), entry in self.entries.items() if place == MAIN}

    def save(self) -> None:
        """What the disk refuses is saved the next time."""
        if not self._unsaved:
            return
        with contextlib.suppress(OSError):
            if not self._end or self._lines > 2 * len(self.entries) + 1000:
                self._journal.parent.mkdir(exist_ok=True)
                write_whole(self._journal, b"".join(map(self._encode, self.entries)))
                self._lines, self._end = len(self.entries), size_so_far(self._journal)
            else:
                write_at(self._journal, self._end, data := b"".join(map(self._encode, self._unsaved)), True)
                self._lines, self._end = self._lines + len(self._unsaved), self._end + len(data)
            self._unsaved = set()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._journal.unlink()

    def _encode(self, key: Key) -> bytes:
        return json.dumps([key, self.entries.get(key)], default=vars).encode() + b"\n"


def _decode(line: Any) -> tuple[Key, FileEntry | None]:
    (place, name), entry = line
    if entry:
        entry = FileEntry(**{**entry, "state": FileState(**entry["state"]), "mark": tuple(entry["mark"])})
    return (place, name), entry
