"""Serving one job's saves and loads. Disks and storage are touched only in a thread of its own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

from torchgang._checkpoint.store import Checkpoints, Found, PartFile
from torchgang._os.reactor import Callback, Reactor, Timer
from torchgang._protocol import messages as m
from torchgang._protocol.frames import pieces
from torchgang._protocol.messages import CHECKPOINT, CheckpointMessage, Chunk, Find, Load, Loaded, Save, Saved
from torchgang._protocol.window import Sender

LONGEST_SILENCE = 60.0  # of storage, after which a job that has ended stops waiting for it
_SILENCE_TO_TELL, _WAIT_TO_TELL = 30, 2  # seconds: while the job runs, and at its end
_STAYS = "The one before it stands"

_Offer = tuple[Save, IO[bytes] | OSError, Sender]


class CheckpointService:
    """Its methods are for the reactor's thread."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        reactor: Reactor,
        tell: Callable[[str], object],
        on_error: Callable[[Exception], object],
    ) -> None:
        self._workers = 1
        self.longest_silence = LONGEST_SILENCE
        self._checkpoints, self._reactor, self._tell = checkpoints, reactor, tell
        self._executor = reactor.executor("checkpoints", on_error)
        self._blocking = _Blocking(checkpoints, reactor.post, tell)
        self._used = False
        self._tasks = self._silence = self._moved = self._closing_for = 0
        self._timer: Timer | None = None
        self._on_closed: Callback | None = None

    def begin_attempt(self, workers: int) -> None:
        self._workers = workers

    def receive(self, chunk: Chunk, body: bytes, then: Callback | None = None) -> None:
        self._run(functools.partial(self._blocking.receive, chunk.rank, body), then)

    def answer(self, request: CheckpointMessage, sender: Sender) -> None:
        if isinstance(request, Save):
            self._run(functools.partial(self._blocking.save, request, sender, self._workers))
        elif isinstance(request, Find):
            self._run(functools.partial(self._blocking.find, request, sender, self._workers))
        elif isinstance(request, Load):
            self._run(functools.partial(self._blocking.load, request, sender))

    def drop_internal(self) -> None:
        """The job has succeeded, and no other can resume from its folder."""
        if self._used:
            self._run(self._checkpoints.drop_internal)

    def end_attempt(self) -> None:
        if self._used:
            self._run(self._blocking.end_attempt)

    def close(self, then: Callback) -> None:
        """`then` is called once all has been stored, or no byte has moved for `longest_silence`."""
        self._on_closed, self._silence = then, 0
        if self._used or self._checkpoints.is_open:
            self._run(self._checkpoints.release)
        else:
            self._finish()

    def _run(self, work: Callback, then: Callback | None = None) -> None:
        self._used, self._tasks = True, self._tasks + 1
        self._timer = self._timer or self._reactor.later(1, self._watch)
        self._executor.run(work)
        self._executor.after_all(functools.partial(self._task_done, then))

    def _task_done(self, then: Callback | None) -> None:
        self._tasks, self._silence = self._tasks - 1, 0
        if then:
            then()
        if not self._tasks:
            self._finish()

    def _watch(self) -> None:
        """Once a second, while there is work."""
        self._timer = self._reactor.later(1, self._watch) if self._tasks else None
        moved, self._moved = self._moved != self._checkpoints.pieces_moved, self._checkpoints.pieces_moved
        self._silence = 0 if moved or not self._tasks else self._silence + 1
        self._closing_for += bool(self._on_closed)
        storage = f"the checkpoint storage at {self._checkpoints.where}"
        if self._on_closed and self._silence >= self.longest_silence:
            self._tell(f"gave up on {storage}, which does not answer. Its newest whole checkpoint stands")
            self._finish()
        elif self._closing_for == _WAIT_TO_TELL:
            self._tell(f"waiting for {storage}")
        elif self._silence == _SILENCE_TO_TELL:
            self._tell(f"waiting for {storage}, which has not answered for {self._silence} s")

    def _finish(self) -> None:
        if then := self._on_closed:
            self._on_closed = None
            self._executor.close()
            if self._timer:
                self._timer.cancel()
            then()


class _Blocking:
    """The part that may block."""

    def __init__(
        self, checkpoints: Checkpoints, post: Callable[[Callback], object], tell: Callable[[str], object]
    ) -> None:
        self._checkpoints, self._post = checkpoints, post
        self._tell: Callable[[str], object] = lambda text: post(functools.partial(tell, text))
        self._arriving: dict[int, IO[bytes] | OSError] = {}
        self._waiting: dict[tuple[str, str], dict[int, deque[_Offer]]] = {}  # for the other ranks' parts
        self._found: dict[str, Found | None] = {}
        self._lent: dict[str, Found] = {}  # its files close with their last reference
        self._announced = ""

    def receive(self, rank: int, data: bytes) -> None:
        try:
            if rank not in self._arriving:
                self._arriving[rank] = tempfile.TemporaryFile()  # noqa: SIM115 (closed by _commit)
            if not isinstance(spool := self._arriving[rank], OSError):
                spool.write(data)
                spool.flush()
        except OSError as error:
            _close(self._arriving.get(rank))
            self._arriving[rank] = OSError(f"{error.strerror} in {tempfile.gettempdir()}, where it waits")

    def save(self, request: Save, sender: Sender, workers: int) -> None:
        spool = self._arriving.pop(request.rank, OSError("nothing of it arrived"))
        if request.abandoned:
            _close(spool)
            spool = OSError(f"rank {request.rank} could not write its part")
        if request.per_rank:
            waiting = self._waiting.pop(key := (request.series, request.label), {})
            waiting.setdefault(request.rank, deque()).append((request, spool, sender))
            if len(waiting) == workers:
                self._commit([waiting[rank].popleft() for rank in range(workers)])
            if left := {rank: later for rank, later in waiting.items() if later}:
                self._waiting[key] = left
        elif not request.abandoned:
            self._commit([(request, spool, sender)])

    def find(self, request: Find, sender: Sender, workers: int) -> None:
        key, where = (request.job, request.attempt, request.rank, request.id), self._checkpoints.where
        reply = m.Found(*key)
        try:
            if request.series not in self._found:
                self._found[request.series] = self._checkpoints.newest(self._tell, request.series)
        except Exception as error:  # each of fsspec's file systems has errors of its own
            reply = m.Found(*key, problem=f"{where}: {self._checkpoints.reason(error)}")
        if found := self._found.get(request.series):
            self._lent[found.name] = found
            checksums, carried = [each for _, each in found.parts], list(map(json.dumps, found.carried))
            reply = m.Found(*key, found.name, "", found.label, found.per_rank, checksums, carried, workers)
            if self._announced != found.name and request.attempt:
                self._announced = found.name
                self._tell(f"resuming from {where}/{found.name}")
        self._post(functools.partial(sender.send, reply))

    def load(self, request: Load, sender: Sender) -> None:
        reply = Loaded(request.job, request.attempt, request.rank, request.id)
        bodies = pieces(self._lent[request.name].parts[request.index][0])
        self._post(functools.partial(_answer, sender, reply, bodies))

    def end_attempt(self) -> None:
        queues = (offers for waiting in self._waiting.values() for offers in waiting.values())
        if spools := [*self._arriving.values(), *(spool for offers in queues for _, spool, _ in offers)]:
            self._tell(f"a checkpoint was cut short. {_STAYS}")
        for spool in spools:
            _close(spool)
        self._arriving, self._waiting, self._found, self._lent, self._announced = {}, {}, {}, {}, ""

    def _commit(self, offers: list[_Offer]) -> None:
        first, parts, stored = offers[0][0], list[PartFile](), False
        try:
            for _, spool, _ in offers:
                if isinstance(spool, OSError):
                    raise spool
                digest = hashlib.sha256()
                for piece in pieces(spool):
                    digest.update(piece)
                parts.append((spool, digest.hexdigest()))
            self._checkpoints.commit(parts, first, [json.loads(each.carried) for each, _, _ in offers])
            stored = True
            self._found.pop(first.series, None)
        except Exception as error:
            where, reason = self._checkpoints.where, self._checkpoints.reason(error)
            self._tell(f"a checkpoint could not be stored in {where}: {reason}. {_STAYS}")
        for request, spool, sender in offers:
            _close(spool)
            reply = Saved(request.job, request.attempt, request.rank, request.id, stored)
            self._post(functools.partial(sender.send, reply))


def _answer(sender: Sender, reply: Loaded, bodies: Iterator[bytes]) -> None:
    sender.stream(zip(itertools.repeat(Chunk(reply.job, reply.attempt, CHECKPOINT, reply.rank)), bodies))
    sender.send(reply)


def _close(spool: IO[bytes] | OSError | None) -> None:
    if spool is not None and not isinstance(spool, OSError):
        with contextlib.suppress(OSError):
            spool.close()
