"""What passes between a pool and its engine, and between a pool and a job's owner."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Protocol

from torchgang._control.plans import JobPlan, Resources
from torchgang._protocol.frames import pieces
from torchgang._protocol.link import Connection
from torchgang._protocol.messages import (
    Chunk,
    Failure,
    FileState,
    Message,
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
    avoid: frozenset[str] = frozenset()  # bad hosts, by the names that their agents have given


# Starts agents, and gives a `Release` for each. Nodes that are needed together come in one call. A pool
# has one thread for these calls, which should not wait until the agents are up.
Placer = Callable[[Sequence[NodeRequest]], Sequence["Release"]]
# Frees what is left of an agent once its link is closed. With False, it is called in the same thread.
# With True, the agent has closed the link. Such calls come side by side, and may wait a few seconds to
# say how the agent ended: as a Failure, if they know the kind.
Release = Callable[[bool], str | Failure]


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
    paths: dict[str, str] = field(default_factory=dict)  # by digest: contents that are read where they lie
    # Gets packages, or uv, for a node that cannot. It blocks, and takes and returns JSON's values. The answer
    # has "files", with the digest and size of each name, and else a "problem". Those are in `paths` by then.
    fetch_wheels: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    on_close: list[Callable[[], object]] = field(default_factory=list)

    def content(self, digest: str) -> Iterator[bytes]:
        """Read a file that travels, in pieces."""
        if self.contents and digest in self.places:
            yield from pieces(self.contents, *self.places[digest])
        else:
            with open(self.paths[digest], "rb") as file:
                yield from pieces(file)

    def close(self) -> None:
        for file in filter(None, (*self.payloads, self.contents, *(table.file for table in self.tables))):
            file.close()
        while self.on_close:
            self.on_close.pop()()


class JobOwner(Protocol):
    """The caller's side of a job. It is called in a thread of the job's own, so it may block."""

    def publish(self, event: Message, body: bytes = b"") -> None:
        """Take the next event of the job's stream. An error ends the job."""

    def wanted_files(self, node: int) -> list[int] | None:
        """The answer to the offer that the node has just made, as in `Wanted`."""

    def has_stored_files(self, node: int) -> bool:
        """Whether what the node has just sent is safe."""

    def shared_files(self, nodes: Sequence[int]) -> Mapping[int, Sequence[tuple[FileState, str]]]:
        """What each node's folder must hold beyond the code, with the paths of the contents here."""


@dataclass(frozen=True)
class Timeouts:
    """Seconds that remote agents get to start, and to stay silent."""

    start: float
    link: float


class Pool(Protocol):
    """Its methods may be called from any thread, and return at once."""

    def submit(self, plan: JobPlan, inputs: JobInputs, owner: JobOwner, idle_time: float) -> None:
        """Run a job, and close `inputs` when it is done. Agents stay for `idle_time` after it."""

    def cancel(self, job: str, signal: str) -> None: ...

    def look(self, job: str) -> None:
        """Ask for the stacks of its workers. They come as an event."""

    def write(self, to: Chunk, data: bytes) -> None:
        """Add to one of a worker's `CONVERSATIONS`. Nothing is sent unless it runs."""

    def hold(self, change: int) -> None:
        """Agents stay for as long as the changes add up to more than zero."""

    def retire(self) -> threading.Event:
        """End the pool once its jobs are done. The event is set when it has ended."""

    def abandon(self) -> None:
        """In a forked child: let go of the links, or the agents would miss the parent's death."""
