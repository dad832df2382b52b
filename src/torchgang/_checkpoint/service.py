"""Serving one job's saves and loads. Disks and storage are touched only in a thread of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

from torchgang._checkpoint.loads import Loads
from torchgang._checkpoint.saves import Saves
from torchgang._checkpoint.store import LONGEST_SILENCE, SILENCE_TO_TELL, WAIT_TO_TELL, Checkpoints
from torchgang._os.reactor import Callback, Reactor, Timer
from torchgang._protocol import messages as m
from torchgang._protocol.window import Sender


class CheckpointService:
    """Its methods are for the reactor's thread."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        reactor: Reactor,
        tell: Callable[[str], object],
        on_error: Callable[[Exception], object],
        on_progress: Callback = lambda: None,
        on_refused: Callable[[m.Save], object] = lambda _: None,
    ) -> None:
        """`on_progress` is called now and then while storage is at work, `on_refused` if it has failed."""
        self._on_progress, self._on_refused = on_progress, on_refused
        self._workers = 1
        self.longest_silence = LONGEST_SILENCE
        self._checkpoints, self._reactor, self._tell = checkpoints, reactor, tell
        self._executor = reactor.executor("checkpoints", on_error)
        self._loads, self._saves = self._for_an_attempt()
        self._used = self._closed = False
        self._tasks = self._silence = self._moved = self._closing_for = 0
        self._timer: Timer | None = None
        self._on_closed: Callback | None = None

    def begin_attempt(self, workers: int) -> None:
        self._workers = workers

    def receive(self, chunk: m.Chunk, body: bytes, then: Callback | None = None) -> None:
        self._run(functools.partial(self._saves.receive, chunk.rank, body), then)

    def answer(self, request: m.CheckpointMessage, sender: Sender) -> None:
        def reply(message: m.CheckpointMessage, bodies: Iterator[bytes] | None = None) -> None:
            self._reactor.post(functools.partial(_send, sender, message, bodies))
            if isinstance(request, m.Save) and message == m.Saved(*request.key, False):
                self._reactor.post(functools.partial(self._on_refused, request))

        loads, saves, workers = self._loads, self._saves, self._workers
        match request:
            case m.Save():
                self._run(lambda: saves.save(request, reply, workers))
            case m.Announce():
                self._run(lambda: saves.announce(request))
            case m.Locate():
                self._run(lambda: saves.locate(request, reply))
            case m.MakeRoom():
                self._run(lambda: saves.make_room(request, reply))
            case m.Find():
                find = functools.partial(loads.find, request, reply, workers)
                self._run(functools.partial(saves.after_announced, request.series, find))
            case m.Load():
                self._run(lambda: loads.load(request, reply))
            case m.Confirm():
                self._run(lambda: loads.confirm(request, reply))
            case m.Forget():
                self._run(lambda: loads.forget(request))

    def drop_internal(self) -> None:
        """The job has succeeded, and no other can resume from its folder."""
        if self._used:
            self._run(self._checkpoints.drop_internal)

    def end_attempt(self) -> None:
        if self._used:
            self._run(self._loads.end)
            self._run(self._saves.end)
            self._loads, self._saves = self._for_an_attempt()

    def close(self, then: Callback) -> None:
        """`then` is called once all has been stored, or no byte has moved for `longest_silence`."""
        self._on_closed, self._silence = then, 0
        if self._used or self._checkpoints.is_open:
            self._run(self._checkpoints.release)
        else:
            self._finish()

    def _for_an_attempt(self) -> tuple[Loads, Saves]:
        """Their methods are for the executor's thread."""

        def tell(text: str) -> None:
            self._reactor.post(functools.partial(self._tell, text))

        def later(work: Callback) -> None:
            self._reactor.post(lambda: None if self._closed else self._run(work))

        loads = Loads(self._checkpoints, tell, later)
        return loads, Saves(self._checkpoints, loads, tell)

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
        if moved and self._tasks:
            self._on_progress()
        self._closing_for += bool(self._on_closed)
        storage = f"the checkpoint storage at {self._checkpoints.where}"
        if self._on_closed and self._silence >= self.longest_silence:
            self._tell(f"gave up on {storage}, which does not answer. Its newest whole checkpoint stands")
            self._finish()
        elif self._closing_for == WAIT_TO_TELL:
            self._tell(f"waiting for {storage}")
        elif self._silence == SILENCE_TO_TELL:
            self._tell(f"waiting for {storage}, which has not answered for {self._silence} s")

    def _finish(self) -> None:
        if then := self._on_closed:
            self._on_closed, self._closed = None, True
            self._executor.close()
            if self._timer:
                self._timer.cancel()
            then()


def _send(sender: Sender, reply: m.CheckpointMessage, bodies: Iterator[bytes] | None) -> None:
    if bodies:
        chunk = m.Chunk(reply.job, reply.attempt, m.CHECKPOINT, reply.rank)
        sender.stream(zip(itertools.repeat(chunk), bodies))
    sender.send(reply)
