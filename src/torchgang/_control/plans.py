"""What goes into the controller, and what comes out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torchgang._protocol.manifests import Code
from torchgang._protocol.messages import AttemptMessage, Failure, Machine, Program, Terminal
from torchgang._spec.frozen import frozen
from torchgang._spec.options import STOP_SIGNALS, JobOptions, State


@dataclass(frozen=True)
class Resources:
    """What a scheduler is asked for, for one node. None leaves it to the scheduler."""

    cpus: float | None = None
    gpus: int = 0
    memory: int | None = None
    image: str | None = None
    grace: float = 30.0
    elastic: bool = False
    devices: tuple[str, ...] = ()  # the very GPUs, where the engine must choose them itself
    gpu_part: float = 0  # set where the node needs less than all of its one GPU

    def covers(self, other: Resources) -> bool:
        amounts = ((self.cpus, other.cpus), (self.gpus, other.gpus), (self.memory, other.memory))
        return self.image == other.image and all((mine or 0) >= (theirs or 0) for mine, theirs in amounts)


@frozen
class NodePlan:
    """An engine gives the name and the workers. For a remote node, its agent supplies most of the rest."""

    name: str
    workers: int
    machine: str = ""  # nodes of one machine share its GPUs and CPUs
    address: str = ""  # where the job's other nodes reach this one
    gpus: tuple[str, ...] = ()  # the devices that the job may choose from
    interface: str | None = None
    cpus: float | None = None  # its share of the machine, where the engine sets one
    variables: tuple[str, ...] = ()  # those of the agent's own that workers get
    python: str = ""
    role: int = 0  # of an app
    resources: Resources = field(default_factory=Resources)
    gpu_uuids: tuple[str, ...] = ()  # of `gpus`, if they are known


@frozen
class Variant:
    """What one worker gets beyond its role."""

    args: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)


@frozen
class RolePlan:
    name: str
    options: JobOptions  # the job's, with the role's own workers, resources and variables
    program: Program
    args: tuple[str, ...] = ()
    warm: bool = False
    daemon: bool = False
    variants: tuple[Variant, ...] = ()  # one for each worker, or none


@frozen
class Torchrun:
    """The job came from a torchrun command line, so workers see exactly torchrun's variables."""

    run_id: str
    role: str = "default"
    master_addr: str | None = None
    master_port: int = 0
    log_dirs: tuple[str, ...] = ()  # one for each node, or none
    virtual_local_rank: bool = False
    signals: str = STOP_SIGNALS


@frozen
class JobPlan:
    id: str
    options: JobOptions
    nodes: tuple[NodePlan, ...]
    program: Program
    args: tuple[str, ...] = ()
    inherited: Mapping[str, str] = field(default_factory=dict, repr=False)
    terminal: Terminal = field(default_factory=Terminal)
    warm: bool = False
    returning: int = 0  # so many ranks, from 0, send their value back
    ranked: bool = True  # False: no rank variables and no store, as with torch's own spawn
    caller_stops: bool = False  # when a rank fails, the others run on until the caller cancels
    torchrun: Torchrun | None = None
    remote: bool = False
    code: Code | None = None
    manifest: str = field(default="", repr=False)  # the same, packed
    most_unasked_bytes: int | None = None  # of new files that come back although `outputs` does not name them
    python_version: str | None = None  # what nodes must have, because the payload holds bytecode
    hang_warning: float = 60.0  # 0: never
    most_log_bytes: int = 1 << 62  # of output in the record, and again of metrics
    rejoin_timeout: float = 600.0  # how long a restart waits for nodes
    first_attempt: int = 0
    node_rank_variable: str | None = None  # set to the node's number, beside GROUP_RANK
    local_rank_flag: str | None = None  # goes before a script's own arguments, with the local rank
    first_host_variable: str | None = None  # set to the first node's address
    roles: tuple[RolePlan, ...] = ()  # of an app. Their ranks, and their nodes, are in this order
    earlier_endings: tuple[str, ...] = ()  # the kinds that ended attempts under an earlier controller

    @property
    def window(self) -> int:
        """The news of a failure waits behind its node's output, so little of that is under way."""
        return min(8 << 20, max(16 << 10, (16 << 20) // len(self.nodes)))

    def role_of(self, node: NodePlan) -> RolePlan:
        """A job that is no app is one role."""
        if self.roles:
            return self.roles[node.role]
        name = self.torchrun.role if self.torchrun else "default"
        return RolePlan(name, self.options, self.program, self.args, self.warm)

    def role_ranks(self) -> list[range]:
        sizes = [role.options.workers for role in self.roles] or [self.options.workers]
        return [range(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


@frozen
class Report:
    """A failure, and the host that it was heard from."""

    failure: Failure
    host: str | None = None
    python: str = ""  # the interpreter of a remote node


@frozen
class Outcome:
    state: State
    attempt: int
    reports: tuple[Report, ...] = ()  # of the last attempt, the root cause first


# Events


@frozen
class Submitted:
    plan: JobPlan


@frozen
class CancelRequested:
    job: str
    signal: str = "SIGTERM"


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
class Heard:
    node: str
    incarnation: int
    message: AttemptMessage


@frozen
class Tick:
    """Time has passed."""


Event = Submitted | CancelRequested | StacksRequested | NodeUp | NodePending | NodeDown | Heard | Tick


# Effects


@frozen
class Place:
    node: str
    incarnation: int
    alone: bool = False  # it is of use without the others that are placed with it


@frozen
class Send:
    node: str
    message: AttemptMessage


@frozen
class Waiting:
    job: str
    reason: str


@frozen
class Retrying:
    job: str
    failed: Outcome
    plan: str  # what happens next, for the user


@frozen
class Began:
    job: str
    attempt: int
    workers: int


@frozen
class Tell:
    job: str
    text: str


@frozen
class Seen:
    job: str
    stacks: str | None  # None: no worker runs


@frozen
class Done:
    job: str
    outcome: Outcome


News = Waiting | Began | Tell | Seen | Retrying | Done
Effect = Place | Send | News
