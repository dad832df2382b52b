"""The controller's side of saves: it gathers parts, and commits those that belong together. It blocks."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections import deque
from collections.abc import Callable
from typing import IO, NamedTuple

from torchgang._checkpoint.checksums import Checksum
from torchgang._checkpoint.loads import Loads
from torchgang._checkpoint.store import STAYS, Checkpoints, NewPart
from torchgang._os.reactor import Callback
from torchgang._protocol import messages as m

Reply = Callable[[m.CheckpointMessage], object]


class _Spool:
    """A part that comes through the link."""

    def __init__(self) -> None:
        self.checksum, self.problem = Checksum(), ""
        self.file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        try:
            if not self.problem:
                self.file = self.file or tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
                self.file.write(data)
                self.file.flush()
                self.checksum.add(data)
        except OSError as error:
            self.close()
            self.problem = f"{error.strerror} in {tempfile.gettempdir()}, where it waits"

    def close(self) -> None:
        if self.file:
            with contextlib.suppress(OSError):
                self.file.close()


class _Offer(NamedTuple):
    request: m.Save
    spool: _Spool
    reply: Reply

    def part(self) -> NewPart:
        request, spool = self.request, self.spool
        if request.abandoned:
            raise OSError(request.problem or f"rank {request.rank} could not write its part")
        if request.staged:
            return request.staged, request.checksum
        if spool.problem or spool.file is None:
            raise OSError(spool.problem or "nothing of it arrived")
        if request.checksum not in ("", str(spool.checksum)):
            raise OSError("it was damaged on its way")
        return spool.file, str(spool.checksum)


class Saves:
    """Those of one attempt."""

    def __init__(self, checkpoints: Checkpoints, loads: Loads, tell: Callable[[str], object]) -> None:
        self._checkpoints, self._loads, self._tell = checkpoints, loads, tell
        self._arriving: dict[int, _Spool] = {}
        self._latest: dict[int, int] = {}  # the id of each rank's last save
        # For the other ranks' parts: by series and label, and then by rank.
        self._waiting: dict[tuple[str, str], dict[int, deque[_Offer]]] = {}
        # By rank and id: the series, and what waits for the save.
        self._announced: dict[tuple[int, int], tuple[str, list[Callback]]] = {}

    def announce(self, request: m.Announce) -> None:
        self._announced[request.rank, request.id] = request.series, []

    def after_announced(self, series: str, work: Callback) -> None:
        """A rank that loads gets its own background save, so the others must get that too."""
        if awaited := [waiting for its_series, waiting in self._announced.values() if its_series == series]:
            awaited[-1].append(work)
        else:
            work()

    def receive(self, rank: int, data: bytes) -> None:
        self._arriving.setdefault(rank, _Spool()).write(data)

    def save(self, request: m.Save, reply: Reply, workers: int) -> None:
        if request.abandoned and request.id and self._latest.get(request.rank) == request.id:
            return  # its worker was interrupted just after it had sent the part
        self._latest[request.rank] = request.id
        offer = _Offer(request, self._arriving.pop(request.rank, _Spool()), reply)
        if request.abandoned:
            offer.spool.close()
        if request.per_rank:
            waiting = self._waiting.setdefault(key := (request.series, request.label), {})
            waiting.setdefault(request.rank, deque()).append(offer)
            if len(waiting) == workers:
                offers = [waiting[rank].popleft() for rank in range(workers)]
                del self._waiting[key]
                if left := {rank: later for rank, later in waiting.items() if later}:
                    self._waiting[key] = left
                self._commit(offers)
        elif request.problem or not request.abandoned:  # else its worker has raised an exception
            self._commit([offer])
        for work in self._announced.pop((request.rank, request.id), ("", []))[1]:
            work()

    def locate(self, request: m.Locate, reply: Reply) -> None:
        location = staging = ""
        with contextlib.suppress(Exception):  # the node then uses the link, and a save says what is wrong
            location, staging = self._checkpoints.where, self._checkpoints.staging()
        reply(m.Located(*request.key, location, staging))

    def make_room(self, request: m.MakeRoom, reply: Reply) -> None:
        reply(m.RoomMade(*request.key, self._make_room(request.series)))

    def end(self) -> None:
        offers = [each for ranks in self._waiting.values() for queue in ranks.values() for each in queue]
        if spools := [*self._arriving.values(), *(offer.spool for offer in offers)]:
            self._tell(f"a checkpoint was cut short. {STAYS}")
        for spool in spools:
            spool.close()
        self._checkpoints.end_attempt()

    def _make_room(self, series: str) -> bool:
        self._loads.close_files()  # an open file keeps its space
        return self._checkpoints.make_room(series, self._loads.in_use())

    def _commit(self, offers: list[_Offer]) -> None:
        first, name = offers[0].request, None
        try:
            parts, carried = [each.part() for each in offers], [each.request.carried for each in offers]
            name = self._checkpoints.commit(
                parts, first, list(map(json.loads, carried)), lambda: self._make_room(first.series)
            )
        except Exception as error:  # each of fsspec's file systems has errors of its own
            where, reason = self._checkpoints.where, self._checkpoints.reason(error)
            self._tell(f"a checkpoint could not be stored in {where}: {reason}. {STAYS}")
            for staged in filter(None, (each.request.staged for each in offers)):
                self._checkpoints.unstage(staged)
        for request, spool, reply in offers:
            spool.close()
            reply(m.Saved(*request.key, name is not None))
        if name is not None:
            self._loads.committed(first.series, name)
            self._checkpoints.prune(first.series, self._loads.in_use())
