"""Serving one job's saves and loads. Storage may be slow, so it is touched only in a thread of its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import queue
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

from torchgang._checkpoint.store import Checkpoints, Found, Part
from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol.frames import pieces
from torchgang._protocol.link import Link
from torchgang._protocol.messages import CHECKPOINT, Chunk, Load, Loaded, Save, Saved

_STAYS = "The one before it stands"
_Offer = tuple[Save, IO[bytes] | OSError, Link]


class CheckpointService:
    """Its methods are for the reactor's thread."""

    def __init__(self, checkpoints: Checkpoints, reactor: Reactor, tell: Callable[[str], object]) -> None:
        self.workers = 1
        self._checkpoints, self._post, self._tell = checkpoints, reactor.post, tell
        self._arriving: dict[int, IO[bytes] | OSError] = {}
        self._waiting: dict[int, deque[_Offer]] = {}  # for the other ranks' parts
        self._tasks: queue.SimpleQueue[Callback | None] | None = None
        self._found: tuple[Found | None] | None = None  # the thread's own, as is the next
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

    def save(self, request: Save, link: Link) -> None:
        spool = self._arriving.pop(request.rank, OSError("nothing of it arrived"))
        if not request.digest:
            _close(spool)
            spool = OSError(f"rank {request.rank} could not write its part")
        if request.per_rank:
            self._waiting.setdefault(request.rank, deque()).append((request, spool, link))
            if len(self._waiting) == self.workers:
                offers = [self._waiting[rank].popleft() for rank in range(self.workers)]
                self._waiting = {rank: later for rank, later in self._waiting.items() if later}
                self._run(functools.partial(self._commit, offers))
        elif request.digest:
            self._run(functools.partial(self._commit, [(request, spool, link)]))

    def load(self, request: Load, link: Link) -> None:
        self._run(functools.partial(self._fetch, request, link, self.workers))

    def end_attempt(self) -> None:
        spools = [
            *self._arriving.values(),
            *(spool for offers in self._waiting.values() for _, spool, _ in offers),
        ]
        if spools:
            self._tell(f"a checkpoint was cut short. {_STAYS}")
        for spool in spools:
            _close(spool)
        self._arriving, self._waiting = {}, {}
        if self._tasks:
            self._run(self._forget)

    def close(self, then: Callback) -> None:
        """`then` is called once all that was asked for has been stored."""

        def finish() -> None:
            self._forget()
            self._checkpoints.release()
            self._post(then) if self._tasks else then()

        if self._tasks or "://" in self._checkpoints.policy.location:
            self._run(finish)
        else:
            finish()
        if self._tasks:
            self._tasks.put(None)

    def _run(self, task: Callback) -> None:
        if self._tasks is None:
            tasks: queue.SimpleQueue[Callback | None] = queue.SimpleQueue()
            try:
                threading.Thread(target=_serve, args=[tasks], name="torchgang-vault", daemon=True).start()
            except RuntimeError:  # Python is exiting, and a worker saves as it is stopped
                task()
                return
            self._tasks = tasks
        self._tasks.put(task)

    def _commit(self, offers: list[_Offer]) -> None:
        first, parts, stored = offers[0][0], list[Part](), False
        try:
            for request, spool, _ in offers:
                if isinstance(spool, OSError):
                    raise spool
                parts.append((spool, request.digest))
            carried = [json.loads(request.carried) for request, _, _ in offers]
            self._checkpoints.commit(parts, first.per_rank, first.job, first.attempt, carried)
            stored = True
            self._found = None
        except Exception as error:
            where, reason = self._checkpoints.where, self._checkpoints.reason(error)
            self._tell_later(f"a checkpoint could not be stored in {where}: {reason}. {_STAYS}")
        for request, spool, link in offers:
            _close(spool)
            if request.digest:  # else its rank has gone on
                reply = Saved(request.job, request.attempt, request.rank, stored)
                self._post(functools.partial(link.send, reply))

    def _fetch(self, request: Load, link: Link, workers: int) -> None:
        key = request.job, request.attempt, request.rank
        reply, bodies = Loaded(*key), iter(list[bytes]())
        try:
            self._found = self._found or (self._checkpoints.newest(self._tell_later),)
        except Exception as error:
            reply = Loaded(*key, problem=f"{self._checkpoints.where}: {self._checkpoints.reason(error)}")
        if found := self._found and self._found[0]:
            if found.per_rank and len(found.parts) != workers:
                sizes = f"by each of {len(found.parts)} ranks, and there are now {workers}"
                reply = Loaded(
                    *key, problem=f"{found.name} was saved {sizes}. Save without per_rank to resize"
                )
            else:
                index = request.rank if found.per_rank else 0
                file, digest = found.parts[index]
                reply = Loaded(*key, digest, carried=json.dumps(found.carried[index]))
                bodies = bodies if digest == request.have else pieces(file)
                if self._announced != found.name and request.attempt:
                    self._announced = found.name
                    self._tell_later(f"resuming from {self._checkpoints.where}/{found.name}")
        self._post(functools.partial(_answer, link, reply, bodies))

    def _forget(self) -> None:
        """Files close with their last reference, which may be that of a transfer."""
        self._found, self._announced = None, ""

    def _tell_later(self, text: str) -> None:
        self._post(functools.partial(self._tell, text))


def _serve(tasks: queue.SimpleQueue[Callback | None]) -> None:
    for task in iter(tasks.get, None):
        task()


def _answer(link: Link, reply: Loaded, bodies: Iterator[bytes]) -> None:
    link.stream(zip(itertools.repeat(Chunk(reply.job, reply.attempt, CHECKPOINT, reply.rank)), bodies))
    link.send(reply)


def _close(spool: object) -> None:
    with contextlib.suppress(OSError, AttributeError):
        spool.close()  # type: ignore[attr-defined]
