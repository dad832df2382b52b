"""What goes into the controller, and what comes out."""

from torchgang._control.plans import JobPlan
from torchgang._protocol.events import JobEvent
from torchgang._protocol.messages import AttemptMessage, Failure, Machine
from torchgang._spec.frozen import frozen


@frozen
class Replacements:
    """How a pool's engine can give a job other machines. By default it cannot."""

    heeds_avoid: bool = False  # it may put a node elsewhere, if that is asked for anew
    hosts: tuple[tuple[str, float], ...] = ()  # or its nodes are these hosts, each for so many workers


@frozen
class Submitted:
    plan: JobPlan
    is_fed: bool = False  # the engine brings each node data of its own


@frozen
class CancelRequested:
    job: str
    signal: str = "SIGTERM"


@frozen
class Aborted:
    """The job cannot go on, for a reason outside its nodes."""

    job: str
    failure: Failure


@frozen
class NodeUp:
    node: str
    incarnation: int
    host: str
    machine: Machine | None = None


@frozen
class NodePending:
    node: str
    incarnation: int
    reason: str


@frozen
class LinkClosed:
    """A node is gone. `NodeDown` follows, when its engine has said why."""

    node: str
    incarnation: int


@frozen
class NodeDown:
    node: str
    incarnation: int
    reason: str
    afterlife: float = 0.0  # seconds for which its workers may still run
    kind: str = "node_lost"


@frozen
class StacksRequested:
    job: str


@frozen
class Attended:
    """Someone is debugging the job."""

    job: str


@frozen
class Heard:
    node: str
    incarnation: int
    message: AttemptMessage


@frozen
class Tick:
    """Time has passed."""


NodeInput = NodeUp | NodePending | LinkClosed | NodeDown | Heard
Input = Submitted | CancelRequested | StacksRequested | Attended | Aborted | NodeInput | Tick


@frozen
class Place:
    """An agent that the node still has is given up."""

    node: str
    incarnation: int
    alone: bool = False  # it is of use without the others that are placed with it
    avoid: frozenset[str] = frozenset()  # bad hosts


@frozen
class Send:
    node: str
    message: AttemptMessage


Effect = Place | Send | JobEvent
