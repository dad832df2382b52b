"""What passes between a pool and its engine, and between a pool and a job's owner."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Protocol

from torchgang._control.plans import JobPlan, Outcome, Resources
from torchgang._protocol.link import Connection
from torchgang._protocol.messages import (
    Chunk,
    Collected,
    Failed,
    Failure,
    Finished,
    MissingFiles,
    Output,
    Started,
)
from torchgang._serialize.tables import Table

if TYPE_CHECKING:
    from torchgang._checkpoint.store import Checkpoints


@dataclass(frozen=True)
class NodeRequest:
    """A node that needs an agent. The engine answers through these calls, from any thread."""

    node: str
    fill: Callable[[Connection], None]
    wait: Callable[[str], None]  # with the reason
    give_up: Callable[[str], None]
    alone: bool = False  # it is of use without the others of the same call
    resources: Resources = field(default_factory=Resources)
    feed: Any = None  # that of the job's inputs, if this node is to get it


# Frees what is left of an agent once its link is closed. Called with True, when it was the agent that
# closed it, it may wait a moment to say how the agent ended: as a Failure, if it knows the kind.
Release = Callable[[bool], str | Failure]
# Starts agents without waiting for them. Seats that are needed together come in one call.
Placer = Callable[[Sequence[NodeRequest]], Sequence[Release]]


@dataclass
class JobInputs:
    """A job's bulk. Its files have no name."""

    checkpoints: Checkpoints
    payloads: Sequence[IO[bytes] | None] = (None,)  # of each role
    contents: IO[bytes] | None = None  # of the files that travel
    places: dict[str, tuple[int, int]] = field(default_factory=dict)  # the offset and size of each digest
    tables: Sequence[Table] = ()
    feeds: dict[str, Any] = field(default_factory=dict)  # by node: data that the engine itself brings there
    # Gives new values for inherited variables that expire, such as a token. It may block.
    renew_login: Callable[[], Mapping[str, str]] | None = None

    def close(self) -> None:
        for file in filter(None, (*self.payloads, self.contents, *(table.file for table in self.tables))):
            file.close()


class Observer(Protocol):
    """The owner's side of a job. It is called in the pool's thread, and must not block."""

    def waiting(self, reason: str) -> None: ...
    def started(self, message: Started) -> None: ...
    def rank_ended(self, message: Finished | Failed) -> None: ...
    def chunk(self, message: Chunk, body: bytes) -> None: ...
    def tell(self, text: str) -> None: ...
    def seen(self, stacks: str | None) -> None: ...
    def began(self, attempt: int, workers: int) -> None: ...
    def retrying(self, failed: Outcome, plan: str) -> None: ...
    def settled(self, message: MissingFiles) -> None: ...
    def output(self, message: Output, body: bytes) -> None: ...
    def collected(self, message: Collected) -> bool:
        """Returns whether the node may delete the files that it has sent."""

    def done(self, outcome: Outcome) -> None: ...


class Pool(Protocol):
    """Its methods may be called from any thread, and return at once."""

    def submit(self, plan: JobPlan, inputs: JobInputs, observer: Observer, idle_time: float) -> None:
        """Run a job, and close `inputs` when it is done. Agents stay for `idle_time` after it."""

    def cancel(self, job: str, signal: str) -> None: ...

    def look(self, job: str) -> None:
        """Ask for the stacks of its workers. They go to its observer."""

    def hold(self, change: int) -> None:
        """Agents stay for as long as the changes add up to more than zero."""

    def retire(self) -> threading.Event:
        """End the pool once its jobs are done. The event is set when it has ended."""

    def abandon(self) -> None:
        """In a forked child: let go of the links, or the agents would miss the parent's death."""
