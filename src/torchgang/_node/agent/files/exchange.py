"""A node's end of the exchanges of one job's files. It runs in the loop, and reads and writes in a thread."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from torchgang._node.agent.files.arrival import Arrival
from torchgang._node.agent.files.changes import Batch, Changes
from torchgang._node.agent.workspace import Workspace
from torchgang._os.reactor import Callback, Reactor, Timer
from torchgang._protocol import messages as m
from torchgang._protocol.link import Link
from torchgang._protocol.offers import FILE_WINDOW, offer_frames, some
from torchgang._protocol.window import Receipts, Sender
from torchgang._spec.patterns import EVERYTHING, is_asked_for

_PAUSE = 1.0  # between two looks, and at least 20 times what a look costs
_LONGEST_PAUSE = 30.0  # after the caller has refused files
_TRIES = 3

T = TypeVar("T")


class Exchange:
    def __init__(
        self,
        job: str,
        workspace: Workspace,
        reactor: Reactor,
        link: Link,
        fail: Callable[[m.Prepare, m.Failure], None],
    ) -> None:
        self.workspace = workspace
        self._job, self._reactor, self._link, self._fail = job, reactor, link, fail
        self._thread = reactor.executor("files", _reraise)
        self._changes, self._rounds = Changes(workspace), itertools.count()
        self._order: m.Prepare | None = None
        self._sharing = m.Sharing(0, live=False, incoming=False, named=[], most_bytes=0)
        self._writer = (0, 0)  # the latest attempt that has started here, and this node's number in it
        self._unfinished: set[int] = set()  # its ranks that have not come to an orderly end
        self._timer: Timer | None = None
        self._running = self._busy = self._hurried = self._has_unsent = False
        self._refusals = 0
        self._queued: list[Callback] = []  # what waits for the upload that is under way
        self._only: list[str] = [EVERYTHING]
        self._upload: tuple[Batch, Sender, Callable[[bool], object]] | None = None
        self._offered: list[m.FileState] = []
        self._arrival: tuple[int, Arrival, Receipts] | None = None
        self._awaits_files = False
        self._on_arrival: Callback | None = None

    # An attempt

    def prepare(self, order: m.Prepare, announce: Callback) -> None:
        assert order.sharing is not None
        self._order, self._sharing = order, order.sharing
        if order.sharing.live:
            self.workspace.named, self._changes.most_bytes = order.sharing.named, order.sharing.most_bytes
        self._awaits_files, self._on_arrival, self._arrival = order.sharing.incoming, None, None
        if not self.workspace.is_filled:
            self._writer = max(0, order.attempt - 1), order.sharing.node
        left = self.workspace.left_by_lost_agent()
        if left and self._awaits_files and left[0] == order.attempt - 1:
            self._writer, self._unfinished = (left[0], left[1]), {-1}
            self._flush(
                m.Collect(self._job, left[0], left[1], [EVERYTHING], last=False), lambda: None, left[2]
            )
        if self._awaits_files:
            self._when_free(lambda: self._order is order and announce())
        else:
            announce()

    def when_supplied(self, then: Callback) -> None:
        if self._awaits_files:
            self._on_arrival = then
        else:
            then()

    def start(self, order: m.Start) -> None:
        self.workspace.fill()
        self.workspace.note_start(order.attempt, self._sharing.node)
        if self._writer[1] != self._sharing.node:  # what its earlier ranks wrote is not of its new limit
            known = self.workspace.known
            known.update({path: each._replace(is_received=True) for path, each in known.items()})
        self._writer = order.attempt, self._sharing.node
        self._unfinished, self._running = {worker.rank for worker in order.workers}, self._sharing.live
        self._changes.forget_writers()
        self._look_after(_PAUSE)

    def watch(self, message: m.Message) -> None:
        """See how the workers end. Once one fails, a closed file is no longer known to be whole."""
        if isinstance(message, m.Finished):
            self._unfinished.discard(message.rank)
        elif isinstance(message, m.Failed | m.Stop):
            self._running = False
            if isinstance(message, m.Failed) and message.failure.kind == "exception":
                self._unfinished -= set() if message.failure.late else {message.failure.rank}

    def end(self, then: Callable[[bool], object]) -> None:
        """`then` is told whether the job has written anything here."""
        self._running, self._arrival, self._on_arrival = False, None, None
        has_run, self._awaits_files = self.workspace.is_filled and not self._awaits_files, False
        if self._changes.any or not (self._sharing.live and has_run):
            then(self._changes.any)
        else:
            self._thread.run(self._changes.check, then)

    def collect(self, order: m.Collect) -> None:
        def report() -> None:
            self._thread.run(functools.partial(self._summary, order), self._link.send)

        def send_the_rest() -> None:
            """With no `outputs`, all of the first node's files are results. What is large goes last."""
            if order.last and order.node == 0 and EVERYTHING in order.patterns and self.workspace.local:
                self._changes.lift_limit()
                self._when_free(functools.partial(self._flush, order, report))
            else:
                report()

        self._hurried, self._only = False, order.patterns
        if self._upload:
            self._drop_if_unwanted(self._upload[0])
        self._when_free(functools.partial(self._flush, order, send_the_rest))

    def hurry(self) -> None:
        """Send no more files."""
        self._hurried = True
        if self._upload:
            self._upload[0].abandoned = True

    def clear(self, delivered: bool) -> None:
        self._running = False
        self._thread.close()
        self.workspace.clear(self._only if delivered else ())

    def resume(self, acknowledged: int = 0) -> None:
        if self._upload:
            self._upload[1].resume(acknowledged)

    def hear(self, message: m.FileMessage, body: bytes) -> None:
        if isinstance(message, m.Wanted | m.Stored) and self._upload:
            batch, sender, then = self._upload
            if isinstance(message, m.Wanted) and message.offsets is not None:
                sender.stream(self._changes.contents(batch, message))
                return
            stored, self._upload = isinstance(message, m.Stored) and message.stored, None
            settle = functools.partial(self._changes.settle, batch, stored)
            self._thread.run(settle, lambda _: then(stored and not batch.withdrawn))
        elif self._order and self._awaits_files and message.attempt == self._order.attempt:
            self._receive(message, body)

    # To the caller

    def _look_after(self, pause: float) -> None:
        if self._timer:
            self._timer.cancel()
        if self._running:
            self._timer = self._reactor.later(pause, self._look)

    def _look(self) -> None:
        def send(batch: Batch) -> None:
            batch.abandoned = not self._running  # a worker may have died during the look
            self._send(batch, done, can_wait=True)

        def done(stored: bool) -> None:
            self._refusals = 0 if stored else min(self._refusals + 1, 10)
            self._free()
            self._look_after(max(20 * self._changes.cost, min(_LONGEST_PAUSE, _PAUSE * 1.5**self._refusals)))

        if self._running and not self._busy:
            self._busy = True
            self._thread.run(self._changes.while_running, send)
        else:
            self._look_after(_PAUSE)

    def _flush(self, order: m.Collect, then: Callback, since_ns: int = 0, tries: int = _TRIES) -> None:
        def send(found: tuple[Batch, list[str]]) -> None:
            if found[1] and not order.last:
                text = f"the next attempt does not get the last, unfinished save of {some(found[1])}"
                self._link.send(m.Remark(self._job, order.attempt, text))
            self._send(found[0], done, doubtful=bool(since_ns))

        def done(stored: bool) -> None:
            is_due = self._sharing.live and order.patterns == self._only  # or the job has ended meanwhile
            if is_due and not (stored or self._hurried) and tries > 1:
                self._flush(order, then, since_ns, tries - 1)
                return
            self._has_unsent = not stored
            then()
            self._free()

        self._busy = True
        if self._hurried:
            done(False)
        else:
            sudden = bool(self._unfinished)
            self._thread.run(lambda: self._changes.after_attempt(order, sudden, since_ns), send)

    def _send(
        self, batch: Batch, then: Callable[[bool], object], can_wait: bool = False, doubtful: bool = False
    ) -> None:
        if not batch.changes or batch.abandoned or (self._hurried and not can_wait):
            settle = functools.partial(self._changes.settle, batch, False)
            self._thread.run(settle, lambda _: then(not batch.changes))
            return
        files = [change.state for change in batch.changes]
        offer = m.Offer(self._job, *self._writer, next(self._rounds), files, False, can_wait, doubtful)
        sender = Sender(self._link, self._thread, FILE_WINDOW, shares_link=True)
        self._upload = batch, sender, then
        sender.stream(offer_frames(offer))

    def _drop_if_unwanted(self, batch: Batch) -> None:
        """The job's end does not wait for files that only a restart would need."""
        if EVERYTHING not in self._only:
            batch.abandoned |= not all(is_asked_for(each.state.name, self._only) for each in batch.changes)

    def _when_free(self, action: Callback) -> None:
        if self._busy:
            self._queued.append(action)
        else:
            action()

    def _free(self) -> None:
        self._busy = False
        while self._queued and not self._busy:
            self._queued.pop(0)()

    def _summary(self, order: m.Collect) -> m.Collected:
        summary = m.Collected(self._job, order.attempt, order.node, self.workspace.root, last=order.last)
        if not order.last:
            return summary
        staying = self.workspace.staying(order.patterns)
        return replace(summary, staying=len(staying), examples=staying[:3], strayed=self.workspace.strayed())

    # From the caller

    def _receive(self, message: m.FileMessage, body: bytes) -> None:
        key = message.job, message.attempt, message.node, message.round
        if isinstance(message, m.Offer):
            if not self._arrival or self._arrival[0] != message.round:
                self._offered = []
                self._arrival = (
                    message.round,
                    Arrival(self.workspace, self._offered, self._has_unsent),
                    Receipts(),
                )
            self._offered += message.files
            if not message.more:
                self._work(self._arrival[1].wanted, lambda offsets: self._link.send(m.Wanted(*key, offsets)))
        elif self._arrival and self._arrival[0] == message.round:
            _, arrival, receipts = self._arrival
            if isinstance(message, m.Output):
                update = receipts.add(message, body, m.FILES)
                receive = functools.partial(arrival.receive, message, body)
                self._work(receive, lambda _: self._link.send(update) if update else None)
            else:
                self._work(arrival.finish, self._arrived)

    def _work(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """A step of the present arrival."""
        arrival, order = self._arrival, self._order
        assert order is not None

        def guarded() -> Callback:
            try:
                return functools.partial(then, work())
            except OSError as error:
                failure = m.Failure("placement", f"its working folder cannot be set up: {error}")
                return functools.partial(self._fail, order, failure)

        self._thread.run(guarded, lambda step: step() if self._arrival is arrival else None)

    def _arrived(self, changed: str | None) -> None:
        assert self._order is not None
        self._arrival = None
        if changed:  # a false start, after which the caller lists it anew
            self._fail(self._order, m.Failure("node_lost", f"{changed} has changed while it was sent there"))
            return
        self._awaits_files = False
        if self._on_arrival:
            self._on_arrival()


def _reraise(error: Exception) -> None:
    raise error
