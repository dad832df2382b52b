"""One job's traffic: its inputs and checkpoints to the nodes, and its events to its owner.

All that touches a disk runs in threads of the job's own. A node may send more only when they
have dealt with what it sent before, so a slow disk slows that job alone, and fills no memory.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torchgang._checkpoint.service import CheckpointService
from torchgang._control.controller import internal_failure
from torchgang._control.plans import JobPlan
from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol import messages as m
from torchgang._protocol.events import Began, Done, JobEvent, Notice, Retrying, failed
from torchgang._protocol.frames import MAX_BODY, pieces
from torchgang._protocol.link import Link
from torchgang._protocol.window import Receipts, Sender
from torchgang._runtime.files import FileTraffic
from torchgang._runtime.placement import JobInputs, JobOwner
from torchgang._runtime.renewal import Renewal
from torchgang._runtime.snapshots import HeldSnapshots
from torchgang._runtime.supplies import SupplyTraffic
from torchgang._runtime.timeline import Timeline
from torchgang._serialize import tables
from torchgang._spec.status import State


@dataclass
class _Flow:
    """A node, during one attempt."""

    sender: Sender
    receipts: Receipts


class Transfers:
    """Its methods are for the reactor's thread. None raises: an error goes to `abort`, and ends this job."""

    def __init__(
        self,
        plan: JobPlan,
        inputs: JobInputs,
        owner: JobOwner,
        reactor: Reactor,
        abort: Callable[[Exception], object],
        time_left: Callable[[], float],
    ) -> None:
        self.plan, self._time_left, self._later = plan, time_left, reactor.later
        self._inputs, self._owner, self._post, self._abort = inputs, owner, reactor.post, abort
        self._disk = reactor.executor("job", self._fail)
        self._reader = reactor.executor("inputs", abort)  # it may hang on storage, so nothing waits for it
        self._peers: dict[Link, _Flow] = {}
        self._links: dict[tuple[int, int], Link] = {}  # by the attempt and rank of each worker that runs
        self._timeline = Timeline(self._publish_timeline)
        self._snapshots = HeldSnapshots(reactor, self._tell)
        self._checkpoints = CheckpointService(
            inputs.checkpoints, reactor, self._tell, abort, self._note_storing, self._snapshots.refused
        )
        self._files = FileTraffic(owner, self._disk, self._reader, self._publish)
        self._supplies = SupplyTraffic(inputs, reactor, self._publish, abort)
        self._renewal = inputs.renew_login and Renewal(
            inputs.renew_login, plan.inherited, reactor, self._send
        )
        self.over = self._closed = False
        self._attempt, timeout = 0, plan.options.timeout
        self._timer = None if timeout is None else reactor.later(timeout, self._time_out)
        self._error: Exception | None = None  # the first of the job's thread

    def send(self, message: m.AttemptMessage, link: Link) -> None:
        if self._renewal:
            self._renewal.send(message, link)
        else:
            self._send(message, link)

    def receive(self, message: m.AttemptMessage, body: bytes, link: Link, host: str) -> bool:
        """Return whether the controller should hear the message too."""
        if self.over and not self._snapshots.are_arriving:
            return False
        try:
            self._snapshots.hear(message, link)
            self._timeline.hear(message, host)
            self._receive(message, body, link)
        except Exception as error:
            self._post(functools.partial(self._abort, error))
        is_traffic = isinstance(message, m.Chunk | m.FileMessage | m.SupplyMessage | m.WindowUpdate)
        return not self.over and not is_traffic

    def write(self, to: m.Chunk, data: bytes) -> None:
        if link := self._links.get((to.attempt, to.rank)):
            self._peer(link).sender.stream(
                (to, data[at : at + MAX_BODY]) for at in range(0, len(data), MAX_BODY)
            )

    def resume(self, link: Link) -> None:
        self._files.resume(link)
        if link in self._peers:
            self._peers[link].sender.resume()

    def publish(self, event: JobEvent) -> None:
        if isinstance(event, Began):
            self._once_recorded(self._checkpoints.begin_attempt, event.workers)
            self._snapshots.begin_attempt(event.workers)
            self._attempt = event.attempt
            self._timeline.begin(event.attempt, event.workers)
        elif isinstance(event, Retrying):
            self._end_attempt()
        self._publish(event)

    def hurry(self, at_once: bool) -> None:
        """Storage that is silent gets no longer than the workers."""
        self._snapshots.hurry(at_once)
        grace = 0 if at_once else self.plan.options.grace_period
        self._checkpoints.longest_silence = min(self._checkpoints.longest_silence, max(2, grace))
        self._snapshots.longest_silence = self._checkpoints.longest_silence
        self._tell_nodes(m.HurrySaves(self.plan.id, self._attempt, 0 if at_once else max(2, grace)))

    def finish(self, done: Done, on_nodes_free: Callback, on_finished: Callback) -> None:
        """Publish the last event, once all before it and the last checkpoint are stored."""

        def conclude() -> None:
            on_nodes_free()
            outcome = done.outcome
            if self._error and outcome.state is State.SUCCEEDED:  # too late for the controller to know
                outcome = failed(internal_failure(self._error), outcome.attempt)
            self._publish(Done(done.job, outcome), then=on_finished)
            self._closed = True
            self._disk.close()
            self._reader.close()
            self._supplies.close()

        def close_inputs() -> None:
            self._disk.run(self._inputs.close)
            self._disk.after_all(conclude)

        def close_checkpoints() -> None:
            self._end_attempt()
            if done.outcome.state is State.SUCCEEDED and not self.plan.options.checkpoint_dir:
                self._once_recorded(self._checkpoints.drop_internal)
            self._once_recorded(self._checkpoints.close, close_inputs)

        self.over = True
        if self._timer:
            self._timer.cancel()
        if any(report.failure.kind == "timeout" for report in done.outcome.reports):
            self.hurry(at_once=False)
        self._end_attempt()
        has_failed = done.outcome.state is State.FAILED
        self._snapshots.finish(has_failed, bool(self.plan.options.checkpoint_dir), close_checkpoints)

    def _time_out(self) -> None:
        if (left := self._time_left()) > 0.1:  # a debugger has held the clock
            self._timer = self._later(left, self._time_out)
        else:
            self.hurry(at_once=False)

    def _note_storing(self) -> None:
        self._snapshots.note_progress()
        self._tell_nodes(m.StillStoring(self.plan.id, self._attempt))

    def _tell_nodes(self, message: m.AttemptMessage) -> None:
        for link in self._peers:
            link.send(message)

    def _once_recorded(self, action: Callable[..., object], *args: object) -> None:
        """So that the record has every report that came before a checkpoint, as a resumed trial needs."""
        self._disk.after_all(functools.partial(action, *args))

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._abort(error)

    def _end_attempt(self) -> None:
        for peer in self._peers.values():
            peer.sender.close()
        self._peers, self._links = {}, {}
        self._files.end_attempt()
        self._timeline.end()
        self._once_recorded(self._checkpoints.end_attempt)

    def _peer(self, link: Link) -> _Flow:
        if link not in self._peers:
            self._peers[link] = _Flow(Sender(link, self._reader), Receipts(self.plan.window))
        return self._peers[link]

    def _send(self, message: m.AttemptMessage, link: Link) -> None:
        try:
            if isinstance(message, m.Prepare):
                self._files.expect(message, link)
            if isinstance(message, m.Prepare) and link in self._peers:  # after a false start
                self._peers.pop(link).sender.close()
            if isinstance(message, m.Start) and (payload := self._inputs.payloads[message.role]):
                self._stream(message, m.PAYLOAD, pieces(payload), link)
                self._send_tables(message, link)
            self._peer(link).sender.send(message)
        except Exception as error:
            self._post(functools.partial(self._abort, error))

    def _stream(self, about: m.AttemptMessage, name: str, bodies: Iterable[bytes], link: Link) -> None:
        self._peer(link).sender.stream(zip(itertools.repeat(m.Chunk(about.job, about.attempt, name)), bodies))

    def _send_tables(self, start: m.Start, link: Link) -> None:
        first, count = start.workers[0], len(start.workers)
        rank = int(first.env.get("ROLE_RANK", first.rank))
        ranks = int(first.env.get("ROLE_WORLD_SIZE", count))
        for table in self._inputs.tables:
            if table.role == start.role:
                bodies = tables.for_node(table, range(rank, rank + count), ranks, self.plan.remote)
                self._stream(start, m.TABLES, bodies, link)

    def _receive(self, message: m.AttemptMessage, body: bytes, link: Link) -> None:
        match message:
            case m.Chunk(stream=m.CHECKPOINT):
                receipt = self._receipt(message, body, m.DATA, link)
                self._once_recorded(self._checkpoints.receive, message, body, receipt)
            case m.Chunk():
                window = m.OUTPUT if message.stream in (m.STDOUT, m.STDERR) else m.DATA
                self._publish(message, body, self._receipt(message, body, window, link))
            case m.FileMessage() | m.WindowUpdate(window=m.FILES):
                self._files.hear(message, body, link)
            case m.WindowUpdate():
                self._peer(link).sender.resume(message.size)
            case m.CheckpointMessage():
                self._once_recorded(self._checkpoints.answer, message, self._peer(link).sender)
            case m.Started():
                self._links.update(((message.attempt, rank), link) for rank in message.ranks)
                self._publish(message)
            case m.Finished() | m.Failed():
                self._publish(message)
            case m.SupplyMessage():
                self._supplies.hear(message, self._peer(link).sender)
            case m.Remark():
                self._tell(message.text)
            case m.MissingFiles():
                self._publish(message)
                self._files.announced(link)
                bodies = (body for digest in message.digests for body in self._inputs.content(digest))
                self._stream(message, m.CODE, bodies, link)
            case m.Collected(job, attempt, last=True):
                self._publish(message, then=lambda: link.send(m.Clear(job, attempt, self._keeps_files)))
            case m.Collected():
                self._publish(message)

    @property
    def _keeps_files(self) -> bool:
        """An event log may never reach the job's owner."""
        return self.plan.shares_files and not self._error

    def _receipt(self, message: m.AttemptMessage, body: bytes, window: str, link: Link) -> Callback | None:
        """What to call once the body has been dealt with."""
        update = self._peer(link).receipts.add(message, body, window)
        return functools.partial(link.send, update) if update else None

    def _publish(self, event: m.Message, body: bytes = b"", then: Callback | None = None) -> None:
        if not self._closed:
            self._disk.run(functools.partial(self._owner.publish, event, body))
            if then:
                self._disk.after_all(then)

    def _publish_timeline(self, attempt: int, lines: bytes) -> None:
        self._publish(m.Chunk(self.plan.id, attempt, m.TIMELINE), lines)

    def _tell(self, text: str) -> None:
        self._publish(Notice(self.plan.id, text))
