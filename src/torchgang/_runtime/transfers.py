"""One job's traffic that the controller need not decide on: code, output, results and checkpoints."""

from __future__ import annotations

import itertools
from collections import Counter

from torchgang._checkpoint.service import CheckpointService
from torchgang._control.plans import Began, Done, JobPlan, News, Retrying, Seen, Tell, Waiting
from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol.frames import pieces
from torchgang._protocol.link import Link
from torchgang._protocol.messages import (
    CHECKPOINT,
    CODE,
    PAYLOAD,
    STDERR,
    STDOUT,
    TABLES,
    TIMELINE,
    AttemptMessage,
    Chunk,
    Clear,
    Collected,
    Failed,
    Finished,
    Load,
    MissingFiles,
    Output,
    Remark,
    Save,
    Start,
    Started,
    WindowUpdate,
)
from torchgang._runtime.placement import JobInputs, Observer
from torchgang._runtime.renewal import Renewal
from torchgang._runtime.timeline import Timeline
from torchgang._serialize import tables

_LONGEST_LAST_SAVE = 60.0


class Transfers:
    def __init__(self, observer: Observer, inputs: JobInputs, reactor: Reactor, plan: JobPlan) -> None:
        self._remote, self._window = plan.remote, plan.window
        self._taken: Counter[tuple[Link, str]] = Counter()
        self._chronicle = Timeline(
            lambda attempt, data: observer.chunk(Chunk(plan.id, attempt, TIMELINE), data)
        )
        self.ending = False
        self._observer, self._inputs, self._reactor = observer, inputs, reactor
        self._vault = CheckpointService(inputs.checkpoints, reactor, observer.tell)
        self._renewal = inputs.renew_login and Renewal(
            inputs.renew_login, plan.inherited, reactor, self._send
        )

    def send(self, message: AttemptMessage, link: Link) -> None:
        if self._renewal:
            self._renewal.send(message, link)
        else:
            self._send(message, link)

    def _send(self, message: AttemptMessage, link: Link) -> None:
        if isinstance(message, Start) and (payload := self._inputs.payloads[message.role]):
            chunk = Chunk(message.job, message.attempt, PAYLOAD)
            link.stream(zip(itertools.repeat(chunk), pieces(payload)))
            self._send_tables(message, link)
        link.send(message)

    def _send_tables(self, start: Start, link: Link) -> None:
        first, count = start.workers[0], len(start.workers)
        rank, ranks = (
            int(first.env.get("ROLE_RANK", first.rank)),
            int(first.env.get("ROLE_WORLD_SIZE", count)),
        )
        for table in self._inputs.tables:
            if table.role == start.role:
                bodies = tables.for_node(table, range(rank, rank + count), ranks, self._remote)
                link.stream(zip(itertools.repeat(Chunk(start.job, start.attempt, TABLES)), bodies))

    def take(self, message: AttemptMessage, body: bytes, link: Link, host: str) -> bool:
        """Returns whether the controller should hear the message too."""
        self._chronicle.hear(message, host)
        if isinstance(message, Chunk):
            if message.stream == CHECKPOINT:
                self._vault.receive(message.rank, body)
            else:
                self._observer.chunk(message, body)
            self._acknowledge(message, len(body), link)
        elif isinstance(message, Output):
            self._observer.output(message, body)
        elif isinstance(message, Started):
            self._observer.started(message)
        elif isinstance(message, Remark):
            self._observer.tell(message.text)
        elif isinstance(message, Load):
            self._vault.load(message, link)
        elif isinstance(message, MissingFiles):
            self._observer.settled(message)
            if contents := self._inputs.contents:
                wanted = (
                    part for name in message.digests for part in pieces(contents, *self._inputs.places[name])
                )
                link.stream(zip(itertools.repeat(Chunk(message.job, message.attempt, CODE)), wanted))
        else:
            if isinstance(message, Save):
                self._vault.save(message, link)
            elif isinstance(message, Collected):
                link.send(Clear(message.job, message.attempt, self._observer.collected(message)))
            elif isinstance(message, Finished | Failed):
                self._observer.rank_ended(message)
            return True
        return False

    def _acknowledge(self, chunk: Chunk, size: int, link: Link) -> None:
        key = link, "output" if chunk.stream in (STDOUT, STDERR) else "data"
        self._taken[key] += size
        if self._taken[key] >= self._window // 2:
            link.send(WindowUpdate(chunk.job, chunk.attempt, self._taken.pop(key), key[1]))

    def report(self, news: News, when_done: Callback) -> None:
        if isinstance(news, Waiting):
            self._observer.waiting(news.reason)
        elif isinstance(news, Tell):
            self._observer.tell(news.text)
        elif isinstance(news, Seen):
            self._observer.seen(news.stacks)
        elif isinstance(news, Began):
            self._vault.workers = news.workers
            self._chronicle.begin(news.attempt, news.workers)
            self._observer.began(news.attempt, news.workers)
        else:
            self._taken.clear()
            self._chronicle.end()
            self._vault.end_attempt()
            if isinstance(news, Retrying):
                self._observer.retrying(news.failed, news.plan)
            else:
                self._end(news, when_done)

    def _end(self, news: Done, when_done: Callback) -> None:
        self.ending = True
        self._inputs.close()

        def finish() -> None:
            if timer.callback:
                timer.cancel()
                when_done()
                self._observer.done(news.outcome)

        # Storage that hangs must not keep the caller for ever.
        timer = self._reactor.later(_LONGEST_LAST_SAVE, finish)
        self._vault.close(finish)
