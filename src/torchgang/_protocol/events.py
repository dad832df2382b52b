"""The stream of a job's events, which feeds its record, its display and its trackers.

An event is a message and a body, so it can be sent or stored as a frame. Besides those below, the
stream has these messages of the nodes: `Started`, `Chunk`, `Finished`, `Failed`, `MissingFiles`,
`Offer`, `Output`, `Sent` and `Collected`. It ends with `Done`.
"""

from collections.abc import Callable
from typing import Any

from torchgang._protocol.messages import Encodable, Failure, Message, Pause
from torchgang._spec.frozen import frozen
from torchgang._spec.status import State

Subscriber = Callable[[Message, bytes], object]


@frozen
class Report(Encodable):
    """A failure, and the host that it was heard from."""

    failure: Failure
    host: str | None = None
    python: str = ""  # the interpreter of a remote node


@frozen
class Outcome(Encodable):
    state: State
    attempt: int
    reports: tuple[Report, ...] = ()  # of the last attempt, the root cause first

    def __post_init__(self) -> None:
        vars(self).update(state=State(self.state), reports=tuple(self.reports))  # JSON has neither type


def failed(failure: Failure, attempt: int = 0) -> Outcome:
    return Outcome(State.FAILED, attempt, (Report(failure),))


@frozen
class JobEvent(Message):
    job: str


@frozen
class Waiting(JobEvent):
    reason: str


@frozen
class Began(JobEvent):
    attempt: int
    workers: int


@frozen
class Notice(JobEvent):
    """A line for the user."""

    text: str


@frozen
class Stacks(JobEvent):
    stacks: str | None  # None: no worker runs


@frozen
class PauseBegan(JobEvent):
    attempt: int
    pause: Pause


@frozen
class PauseEnded(JobEvent):
    id: str


@frozen
class Retrying(JobEvent):
    failed: Outcome
    plan: str  # what happens next, for the user


@frozen
class CheckpointFile(JobEvent):
    """The body is a piece of a file, from a controller that could not reach the job's record."""

    name: str


@frozen
class OnLoginNode(JobEvent):
    """The first event of a job that a gateway runs. It comes again if checkpoints stay there."""

    record: str  # the folder of its record there
    checkpoints: str  # their folder on the cluster, or their URL
    has_checkpoints: bool = False
    login: dict[str, Any] | None = None  # how to get there, which the caller adds


@frozen
class Done(JobEvent):
    outcome: Outcome
