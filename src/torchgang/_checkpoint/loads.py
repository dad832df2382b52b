"""The controller's side of loads: which checkpoint a rank gets, and whether all of it is whole. It blocks."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

from torchgang._checkpoint.store import Checkpoints, Damage, Entry
from torchgang._os.reactor import Callback
from torchgang._protocol import messages as m
from torchgang._protocol.frames import pieces

_PIECES_A_TURN = 16

Reply = Callable[..., object]  # takes a message, and the bodies of the chunks that go before it


@dataclass
class _First:
    """What the first rank to look in a series has found. Ranks that come late get the same."""

    entry: Entry | None
    moment: int
    ranks: set[int] = field(default_factory=set)


@dataclass
class _Check:
    """Ranks verify the parts that they read. The controller does the rest, while they wait."""

    whole: set[int] = field(default_factory=set)
    waiting: list[tuple[m.Confirm, Reply]] = field(default_factory=list)
    reading: tuple[int, Iterator[bytes]] | None = None


class Loads:
    """Those of one attempt."""

    def __init__(
        self, checkpoints: Checkpoints, tell: Callable[[str], object], later: Callable[[Callback], object]
    ) -> None:
        """`later` has something called in this thread, after the requests that have come meanwhile."""
        self._checkpoints, self._tell, self._later = checkpoints, tell, later
        self._newest: dict[str, Entry | None] = {}
        self._first: dict[str, _First] = {}
        self._held: dict[tuple[int, int], Entry] = {}  # by the rank, and the id of its `Find`
        self._checks: defaultdict[str, _Check] = defaultdict(_Check)
        self._files: dict[tuple[str, int], IO[bytes]] = {}  # each closes with its last reference
        self._known: set[str] = set()  # there is no need to say that the job resumes from these

    def find(self, request: m.Find, reply: Reply, workers: int) -> None:
        try:
            entry = self._choose(request, workers)
        except Exception as error:  # each of fsspec's file systems has errors of its own
            reply(m.Found(*request.key, problem=self._explain(error)))
            return
        if entry is None:
            reply(m.Found(*request.key))
            return
        self._held[request.rank, request.id] = entry
        carried = list(map(json.dumps, entry.carried))
        reply(
            m.Found(
                *request.key, entry.name, "", entry.label, entry.per_rank, entry.checksums, carried, workers
            )
        )

    def load(self, request: m.Load, reply: Reply) -> None:
        """For a node that does not reach the storage, or has found the part damaged there."""
        try:
            entry = self._held[request.rank, request.hold]
            if (key := (entry.name, request.index)) not in self._files:
                self._files[key] = self._checkpoints.open_part(entry, request.index)
        except Exception as error:
            self._refuse(request, reply, error)
        else:
            reply(m.Loaded(*request.key), pieces(self._files[key]))

    def confirm(self, request: m.Confirm, reply: Reply) -> None:
        if entry := self._held.get((request.rank, request.hold)):
            check = self._checks[entry.name]
            check.whole.update(request.indices)
            check.waiting.append((request, reply))
            if len(check.waiting) == 1:
                self._go_on(entry)

    def forget(self, request: m.Forget) -> None:
        self._held.pop((request.rank, request.id), None)

    def committed(self, series: str, name: str) -> None:
        self._newest.pop(series, None)
        self._known.add(name)
        self.close_files()
        used = self.in_use()
        for unused in [each for each, check in self._checks.items() if not (each in used or check.waiting)]:
            del self._checks[unused]

    def close_files(self) -> None:
        self._files.clear()

    def in_use(self) -> set[str]:
        entries = [*self._held.values(), *(first.entry for first in self._first.values())]
        return {entry.name for entry in entries if entry}

    def end(self) -> None:
        self._checks.clear()
        self.close_files()

    def _choose(self, request: m.Find, workers: int) -> Entry | None:
        series, first = request.series, self._first.get(request.series)
        if first and request.first and request.moment <= first.moment and not self._is_stale(first.entry):
            entry = first.entry
        else:
            if series not in self._newest or self._is_stale(self._newest[series]):
                self._newest[series] = self._checkpoints.find(self._tell, series)
            entry = self._newest[series]
            if request.first and (first is None or self._is_stale(first.entry)):
                first = self._first[series] = _First(entry, request.moment)
        if first:
            first.ranks.add(request.rank)
            if len(first.ranks) == workers:
                del self._first[series]
        return entry

    def _is_stale(self, entry: Entry | None) -> bool:
        return entry is not None and entry.name in self._checkpoints.unusable

    def _go_on(self, entry: Entry) -> None:
        """Read a little of a part that no rank has verified, or give the verdict."""
        if not (check := self._checks.get(entry.name)):
            return
        waiting = check.waiting
        try:
            if self._is_stale(entry):
                raise Damage(entry.name, "")
            if unknown := set(range(len(entry.checksums))) - check.whole:
                if check.reading is None or check.reading[0] not in unknown:
                    check.reading = max(unknown), self._checkpoints.read_part(entry, max(unknown))
                if sum(1 for _ in itertools.islice(check.reading[1], _PIECES_A_TURN)) < _PIECES_A_TURN:
                    check.whole.add(check.reading[0])
                self._later(lambda: self._go_on(entry))
                return
        except Exception as error:
            for request, reply in waiting:
                self._refuse(request, reply, error)
        else:
            if waiting[0][0].attempt and entry.name not in self._known:
                self._known.add(entry.name)
                self._tell(f"resuming from {self._checkpoints.where}/{entry.name}")
            for request, reply in waiting:
                reply(m.Loaded(*request.key))
        check.waiting, check.reading = [], None

    def _refuse(self, request: m.CheckpointMessage, reply: Reply, error: Exception) -> None:
        if isinstance(error, Damage):
            self._checkpoints.skip(error, self._tell)
        reply(m.Loaded(*request.key, self._explain(error), damaged=isinstance(error, Damage)))

    def _explain(self, error: Exception) -> str:
        return f"{self._checkpoints.where}: {self._checkpoints.reason(error)}"
