"""A job's events as frames, for an owner that is not where the controller is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torchgang._control.plans import Outcome, Report
from torchgang._protocol.frames import frame
from torchgang._protocol.messages import (
    Chunk,
    Collected,
    Failed,
    Failure,
    Finished,
    Message,
    MissingFiles,
    Output,
    Started,
)
from torchgang._runtime.placement import Observer
from torchgang._spec.options import State


@dataclass(frozen=True)
class Waited(Message):
    reason: str


@dataclass(frozen=True)
class Told(Message):
    text: str


@dataclass(frozen=True)
class Begun(Message):
    attempt: int
    workers: int


@dataclass(frozen=True)
class Kept(Message):
    """The body is a piece of a checkpoint's file."""

    name: str


@dataclass(frozen=True)
class Concluded(Message):
    state: str
    attempt: int
    reports: list[tuple[Failure, str | None, str]]
    plan: str | None  # None: the job is over

    @classmethod
    def of(cls, outcome: Outcome, plan: str | None) -> Concluded:
        reports = [(report.failure, report.host, report.python) for report in outcome.reports]
        return cls(outcome.state.value, outcome.attempt, reports, plan)

    def outcome(self) -> Outcome:
        return Outcome(State(self.state), self.attempt, tuple(Report(*parts) for parts in self.reports))


class Journal:
    """An `Observer` that writes down what it sees."""

    def __init__(self, write: Callable[[bytes], object], on_done: Callable[[], object]) -> None:
        self._write, self._on_done = write, on_done
        self.outcome: Outcome | None = None

    def keep(self, name: str, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._write(frame(Kept(name), piece))

    def waiting(self, reason: str) -> None:
        self._write(frame(Waited(reason)))

    def started(self, message: Started) -> None:
        self._write(frame(message))

    def rank_ended(self, message: Finished | Failed) -> None:
        pass  # the outcome says it

    def chunk(self, message: Chunk, body: bytes) -> None:
        self._write(frame(message, body))

    def tell(self, text: str) -> None:
        self._write(frame(Told(text)))

    def seen(self, stacks: str | None) -> None:
        pass  # no one can ask

    def began(self, attempt: int, workers: int) -> None:
        self._write(frame(Begun(attempt, workers)))

    def retrying(self, failed: Outcome, plan: str) -> None:
        self._write(frame(Concluded.of(failed, plan)))

    def settled(self, message: MissingFiles) -> None:
        self._write(frame(replace(message, digests=[])))

    def output(self, message: Output, body: bytes) -> None:
        self._write(frame(message, body))

    def collected(self, message: Collected) -> bool:
        self._write(frame(message))
        return False  # the journal may never reach the owner

    def done(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._write(frame(Concluded.of(outcome, None)))
        self._on_done()


def replay(message: Message, body: bytes, observer: Observer) -> Outcome | None:
    """Pass on one entry. The last one, the job's outcome, is returned instead."""
    if isinstance(message, Waited):
        observer.waiting(message.reason)
    elif isinstance(message, Told):
        observer.tell(message.text)
    elif isinstance(message, Begun):
        observer.began(message.attempt, message.workers)
    elif isinstance(message, Started):
        observer.started(message)
    elif isinstance(message, Chunk):
        observer.chunk(message, body)
    elif isinstance(message, MissingFiles):
        observer.settled(message)
    elif isinstance(message, Output):
        observer.output(message, body)
    elif isinstance(message, Collected):
        observer.collected(message)
    elif isinstance(message, Concluded):
        if message.plan is None:
            return message.outcome()
        observer.retrying(message.outcome(), message.plan)
    return None
