"""Everything that controller, agents, supervisors and workers say to each other.

One attempt of a job, on one node:

    down  Prepare       Chunk(payload, tables)* Start                Release? Stop?
    up            Ready                       Started (Chunk | Finished | Failed)* Ended

While its workers run:

    down  Poll                 CountStops         StopAt
    up         Polled   Notice            Counted

A thread that stands in a debugger:

    down          Chunk(debugger)*  Unattended?
    up    Paused  Chunk(debugger)*               Resumed

A save and a load. A node that reaches the storage itself sends no chunks and no `Load`:

    down         Located                         Saved        Found      Chunk* Loaded         Loaded
    up    Locate         Chunk(checkpoint)* Save         Find       Load               Confirm        Forget

Around the attempts of a job on other machines:

    down  Probe          Prepare               Chunk(code)* ...  Collect             Clear
    up           Probed          MissingFiles                            Collected

Before a node opens an attempt, for its data and its packages:

    down  Prepare                            WheelsFound     Chunk(contents)*
    up            Supplying*  WheelsWanted               Fetch

The files that the job writes, in either direction. Only a node is told whether they are stored:

    from the sender    Offer+          Output* Sent
    from the receiver          Wanted                Stored
"""

from __future__ import annotations

import json
from dataclasses import field
from typing import Any, ClassVar

from torchgang._spec.frozen import frozen

STDOUT, STDERR, PAYLOAD, RESULT, EXCEPTION = "stdout", "stderr", "payload", "result", "exception"
CODE, CHECKPOINT, TABLES, METRICS, TIMELINE = "code", "checkpoint", "tables", "metrics", "timeline"
CONTENTS = "contents"
# Between a running worker and its job's owner, in both directions. No record keeps them.
CONVERSATIONS = SESSION, DEBUGGER = "session", "debugger"
# Each has a window of its own: what workers print, all other chunks, and the files that a job writes.
OUTPUT, DATA, FILES = "output", "data", "files"
WINDOW = 8 * 2**20  # the size of each but the first, which `Prepare` gives
INTERRUPT = "interrupt"  # for a Stop: SIGTERM for a worker that handles it, else SIGINT, which unwinds it
BEGIN, END = -1, -2  # marks around a stretch of a checkpoint's part, whose CRC the node works out
KEPT_DAYS = 7  # for which a node keeps the new files that did not go back


class ProtocolError(Exception):
    """The peer sent something that is no torchgang frame."""


_TYPES: dict[str, type] = {}


class Encodable:
    def __init_subclass__(cls) -> None:
        _TYPES[cls.__name__] = cls


@frozen
class Program(Encodable):
    """What every worker of a job runs."""

    kind: str  # function, script, module, run_path or executable
    name: str
    cwd: str
    sys_path: list[str] = field(default_factory=list)
    argv: list[str] = field(default_factory=list)  # a function's sys.argv
    python: str | None = None  # another interpreter than the agent's
    backend: str | None = None
    root: str = ""  # on a node, the folder that stands for the caller's "/"
    linked: bool = False  # below the root, links to the caller's own files stand for copies
    umask: int | None = None
    limits: dict[str, list[int]] = field(default_factory=dict)  # by the name of each in `resource`
    affinity: list[int] = field(default_factory=list)
    scored: bool = False  # the numbers that a function returns are reported too


@frozen
class Beacon(Encodable):
    """A port that answers with the token, so that a peer can tell which addresses lead to this machine."""

    port: int
    token: str
    addresses: dict[str, str]  # and their interfaces, best first


@frozen
class Machine(Encodable):
    """What a remote agent has found where it runs."""

    id: str
    python: str
    python_version: str
    has_torch: bool
    cpus: int
    memory: int
    gpus: list[str]
    variables: list[str]  # names alone: the values stay on the node
    beacon: Beacon
    gpu_uuids: list[str] = field(default_factory=list)  # of `gpus`
    other_gpus: str = ""  # the kind of those that cannot be handed out


@frozen
class Terminal(Encodable):
    """What the caller's streams are, so that a worker's own can be made alike."""

    ttys: list[str] = field(default_factory=list)
    rows: int = 24
    columns: int = 80
    merged: bool = False  # stderr is stdout, which keeps their order exact


@frozen
class WorkerPlan(Encodable):
    rank: int
    env: dict[str, str]  # on top of the job's
    args: list[str] = field(default_factory=list)
    returns: bool = False
    group_timeout: float | None = None  # the default of its process groups, in the place of torch's
    post_mortem: bool = False


@frozen
class Failure(Encodable):
    kind: str
    summary: str
    rank: int | None = None
    traceback: str = ""
    exit_code: int | None = None
    secondary: bool = False  # only says that a peer went away
    late: bool = False  # happened after the order to stop
    note: str = ""  # what else was seen, for the user


@frozen
class View(Encodable):
    """What a rank is doing."""

    rank: int
    state: str = ""  # if its own thread could not say: finished, failed, stopped, silent or foreign
    place: str = ""  # the innermost line of the user's own code
    stack: str = ""
    call: str = ""  # the collective that it waits in
    number: int | None = None
    group: str = ""
    members: list[int] | None = None  # None: all ranks
    waited: float = 0.0
    transferring: bool = False  # a checkpoint
    in_collective: bool = False  # at this moment, however briefly
    apart: bool = False  # it has no process group
    cpu: float = 0.0  # seconds, with those of its children
    memory: int = 0  # resident, without its children's


@frozen
class Pause(Encodable):
    """A thread that waits for a debugger. It stays one pause while the user steps."""

    id: str
    rank: int
    place: str  # the innermost line of the user's own code
    inside: str = ""  # which thread or child process, unless it is the rank's main thread
    after_failure: bool = False


@frozen
class Sharing(Encodable):
    """What a node does about the job's files during an attempt."""

    node: int  # its number
    live: bool  # it sends them as they are written
    incoming: bool  # it is ready only when it has those that the caller offers
    named: list[str]  # the job's `outputs`
    most_bytes: int  # that it may share of other files


@frozen
class DataPlan(Encodable):
    """A job's `data`, by whole paths on the caller's machine."""

    sent: list[str]
    mapped: dict[str, str]  # to the nodes' own paths
    listing: str = ""  # the digest of a packed `FileTree` of what is sent
    listing_size: int = 0


@frozen
class Packages(Encodable):
    """A job's `packages`, as uv takes them."""

    # requirements.txt, and perhaps constraints.txt, pyproject.toml, and torch.txt with what they ask of torch
    files: dict[str, str] = field(repr=False)
    variables: dict[str, str] = field(repr=False)  # for uv alone
    secrets: list[str] = field(repr=False)  # texts in those that no message may show
    names: list[str]  # for the user
    wheels: dict[str, tuple[str, int]]  # the digest and size of each file that `files` expects in ./wheels
    has_caller: bool  # on another machine, which may reach what the node cannot


FILE, LINK, GONE, CUT, LOCAL = "file", "link", "gone", "cut", "local"


@frozen
class FileState(Encodable):
    """A path in the job's folder, as its sender has it."""

    name: str  # from the working folder
    kind: str = FILE  # or a LINK to a folder, GONE, CUT short by a failure, or an area that is LOCAL
    digest: str = ""  # of a link, its target
    size: int = 0
    mode: int = 0o644
    mtime_ns: int = 0
    base: str = ""  # the digest of an earlier version, with which this one begins


class Message(Encodable):
    # Other messages overtake those that are in the bulk lane.
    bulk: ClassVar[bool] = False


@frozen
class Hello(Message):
    version: str
    host: str
    machine: Machine | None = None


@frozen
class Heartbeat(Message):
    """The sender is still there."""


@frozen
class Dismissed(Message):
    """The link is about to close, and no controller will want this agent again."""


@frozen
class Assignment(Message):
    """From a supervisor to one of its workers."""

    job: str
    attempt: int
    program: Program
    worker: WorkerPlan
    payload_fd: int
    pulse_fd: int
    dump_fd: int
    buffer_fd: int  # for the parts of checkpoints
    pause_fd: int  # for the links of pauses
    tables: str = ""  # the path of the node's file of them

    @property
    def fds(self) -> tuple[int, ...]:
        return self.payload_fd, self.pulse_fd, self.dump_fd, self.buffer_fd, self.pause_fd


@frozen
class AttemptMessage(Message):
    job: str
    attempt: int


@frozen
class Probe(AttemptMessage):
    beacons: list[Beacon]


@frozen
class Probed(AttemptMessage):
    problems: dict[str, dict[str, str]]  # by token and address. Empty where the beacon answered


@frozen
class Prepare(AttemptMessage):
    program: Program
    env: dict[str, str] = field(repr=False)
    warm: bool
    grace: float
    terminal: Terminal
    store_host: str | None = None  # set on the node that serves the store
    store_port: int = 0
    replaceable: bool = False  # another attempt may follow the loss of this node
    inherit: list[str] = field(default_factory=list)  # the agent adds these of its own variables to `env`
    manifest: str = ""  # of the code that travels, if any does
    ports: list[int] | None = None  # the lowest and highest for the store
    nccl_interface: str = ""  # for NCCL_SOCKET_IFNAME, unless the node's own settings name one
    window: int = 1 << 62  # the bytes of output that may be on their way before a `WindowUpdate`
    auto_resume: bool = False
    sharing: Sharing | None = None  # set with `manifest`
    data: DataPlan | None = None
    packages: Packages | None = None
    environment: str = ""  # the agent sets it to the folder that it has built for `packages`


@frozen
class SupplyMessage(AttemptMessage):
    """From a node that is getting an attempt's data or packages."""


@frozen
class Supplying(SupplyMessage):
    step: str  # the same on all nodes
    text: str  # for the user


@frozen
class WheelsWanted(SupplyMessage):
    number: int
    request: dict[str, Any]  # for `JobInputs.fetch_wheels`


@frozen
class WheelsFound(AttemptMessage):
    number: int
    answer: dict[str, Any]


@frozen
class Fetch(SupplyMessage):
    """The contents come in order, each ended by an empty chunk. Their `rank` is this number."""

    number: int
    digests: list[str]


@frozen
class MissingFiles(AttemptMessage):
    """Where the job's folder is on a node, and the contents that it lacks. They come as one stream."""

    host: str
    root: str
    digests: list[str]


@frozen
class Ready(AttemptMessage):
    supervisor_pid: int
    store_port: int


@frozen
class Chunk(AttemptMessage):
    """The frame's body is the next piece of a stream."""

    bulk = True
    stream: str
    rank: int = 0


@frozen
class WindowUpdate(AttemptMessage):
    """The receiver has dealt with so many more bytes, so the sender may send as many again."""

    size: int
    window: str = OUTPUT


@frozen
class Start(AttemptMessage):
    bulk = True  # follows the payload
    workers: list[WorkerPlan] = field(repr=False)
    role: int = 0


@frozen
class Started(AttemptMessage):
    ranks: list[int]
    pids: list[int]
    host: str = ""


@frozen
class Finished(AttemptMessage):
    """The rank's code has ended well."""

    rank: int


@frozen
class UsesCuda(AttemptMessage):
    """From a worker to its supervisor: it has started CUDA."""


@frozen
class Release(AttemptMessage):
    """Every rank has finished, so none needs the store or its peers' sockets any more."""


@frozen
class Failed(AttemptMessage):
    failure: Failure


@frozen
class Stop(AttemptMessage):
    signal: str = "SIGTERM"


@frozen
class Ended(AttemptMessage):
    """Nothing of the attempt runs on this node, and all its output has been sent."""

    bulk = True
    wrote: bool = False  # the job has changed its folder there
    keeps: bool = False  # and a part of that is too large to follow its ranks


@frozen
class Poll(AttemptMessage):
    round: int
    deep: bool  # with stacks, even from ranks that do not answer


@frozen
class Polled(AttemptMessage):
    round: int
    views: list[View]


@frozen
class Paused(AttemptMessage):
    pause: Pause


@frozen
class Unattended(AttemptMessage):
    """The debuggers have gone. A pause whose thread runs, as in a long step, ends itself."""


@frozen
class Resumed(AttemptMessage):
    bulk = True  # follows the debugger's last words
    id: str


@frozen
class Remark(AttemptMessage):
    """For the user."""

    text: str


@frozen
class Preemption(AttemptMessage):
    """The node is about to be taken away."""

    signal: str


@frozen
class CountStops(AttemptMessage):
    """Each rank says how often it has called `should_stop`, and its next call waits for `StopAt`."""


@frozen
class Counted(AttemptMessage):
    rank: int
    calls: int
    undisturbed: bool = False  # it has returned, and knew of no notice


@frozen
class StopAt(AttemptMessage):
    call: int


@frozen
class CheckpointMessage(AttemptMessage):
    rank: int
    id: int  # a reply has that of its request

    @property
    def key(self) -> tuple[str, int, int, int]:
        return self.job, self.attempt, self.rank, self.id


@frozen
class Announce(CheckpointMessage):
    """A `Save` with this id will follow, for which its rank does not wait. Other ranks' loads must."""

    series: str


@frozen
class Filled(CheckpointMessage):
    """From a worker to its supervisor: the buffer has so much of a part. With an id, it awaits `Drained`."""

    series: str
    per_rank: bool
    size: int
    full: bool  # the part goes on at the buffer's start
    # Rising positions in the part, each with BEGIN, END, or the number of the stretch whose CRC goes there.
    marks: list[list[int]]


@frozen
class Drained(CheckpointMessage):
    """The worker may write into its buffer again."""


@frozen
class Locate(CheckpointMessage):
    """A node asks where the storage is, to see whether it reaches that itself."""


@frozen
class Located(CheckpointMessage):
    location: str  # without its secrets
    staging: str  # the attempt's folder there for parts. Empty: it could not be made


@frozen
class MakeRoom(CheckpointMessage):
    series: str


@frozen
class RoomMade(CheckpointMessage):
    removed: bool


@frozen
class Save(CheckpointMessage):
    """The rank's chunks since its last `Save` are a part. Parts with one series and label belong together."""

    bulk = True
    per_rank: bool = False
    series: str = ""
    label: str = ""
    carried: str = "{}"  # torchgang's own state, as JSON
    abandoned: bool = False  # forget the chunks
    problem: str = ""  # why, if its worker does not know
    checksum: str = ""  # chunks need none
    staged: str = ""  # in the place of chunks: a file in the staging folder


@frozen
class Saved(CheckpointMessage):
    stored: bool


@frozen
class StillStoring(AttemptMessage):
    """The controller is slow to answer because it is storing earlier parts, and bytes do move."""


@frozen
class HurrySaves(AttemptMessage):
    """The job is being cancelled, and a node's saves have so long to leave it."""

    seconds: float


@frozen
class Find(CheckpointMessage):
    """What is found is held, and so not deleted, until a `Forget` with the same id."""

    bulk = True  # follows the rank's saves
    series: str = ""
    first: bool = False  # the rank has neither loaded nor saved in this series
    moment: int = 0  # the collectives that it has been through


@frozen
class Found(CheckpointMessage):
    name: str = ""  # empty: there is no checkpoint
    problem: str = ""
    label: str = ""
    per_rank: bool = False
    checksums: list[str] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)
    workers: int = 0  # of this attempt


@frozen
class Load(CheckpointMessage):
    hold: int  # the id of the `Find`
    name: str
    index: int
    checksum: str
    per_rank: bool
    early: int = 0  # the id for a further `Loaded`, which may have the path before that is verified


@frozen
class Confirm(CheckpointMessage):
    """The rank has these parts. `Loaded` comes once all others are known to be whole too."""

    hold: int
    indices: list[int]


@frozen
class Loaded(CheckpointMessage):
    bulk = True
    problem: str = ""
    path: str = ""  # set on the node
    damaged: bool = False


@frozen
class Forget(CheckpointMessage):
    pass


@frozen
class OpenSnapshots(AttemptMessage):
    """From a worker to its agent."""

    rank: int
    series: str


@frozen
class SnapshotFiles(AttemptMessage):
    rank: int
    node: str  # the same for workers that can open each other's paths
    paths: list[str]


@frozen
class HeldSnapshot(Encodable):
    series: str
    label: str
    ranks: int  # of which this is one
    ended: bool  # the loop has


@frozen
class SnapshotsHeld(AttemptMessage):
    """What the agent has, as an attempt ends."""

    snapshots: list[HeldSnapshot]
    has_new: bool  # from this attempt


@frozen
class StoreSnapshots(AttemptMessage):
    """The job is over. Send these as the parts of checkpoints."""

    labels: dict[str, str]  # by series


@frozen
class DropSnapshots(AttemptMessage):
    series: str = ""  # empty: all of the job's


@frozen
class Collect(AttemptMessage):
    """An attempt is over. Send what is left of the new files that are asked for."""

    node: int
    patterns: list[str]
    most_bytes: int | None = None
    last: bool = True  # no attempt follows
    succeeded: bool = False


@frozen
class FileMessage(AttemptMessage):
    """A part of one exchange of files. `attempt` is the one that wrote them, or that needs them."""

    node: int
    round: int


@frozen
class Offer(FileMessage):
    """Changes that are made together or not at all."""

    bulk = True
    files: list[FileState]
    more: bool = False  # the list goes on in another
    can_wait: bool = False  # it would be made again
    doubtful: bool = False  # no one has seen how the writers ended


@frozen
class Wanted(FileMessage):
    offsets: list[int] | None  # from where each file is needed, or -1. None: not now


@frozen
class Output(FileMessage):
    """The frame's body is the next piece of a file of the offer."""

    bulk = True
    index: int
    offset: int


@frozen
class Sent(FileMessage):
    bulk = True
    withdrawn: list[int] = field(default_factory=list)  # these have changed meanwhile, or belong to such


@frozen
class Stored(FileMessage):
    stored: bool


@frozen
class Collected(AttemptMessage):
    bulk = True
    node: int
    root: str = ""
    staying: int = 0
    examples: list[str] = field(default_factory=list)
    strayed: bool = False  # the job has made the caller's working folder itself, outside the root
    last: bool = True


@frozen
class Clear(AttemptMessage):
    delivered: bool  # the caller still has what it said was stored


def encode(message: Message) -> bytes:
    # A key with "=" cannot be mistaken for an environment variable.
    return json.dumps(message, default=lambda part: {"=": type(part).__name__, **vars(part)}).encode()


def decode(data: bytes) -> Message:
    try:
        message = json.loads(data, object_hook=_build)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"unreadable message ({type(error).__name__})") from None
    if not isinstance(message, Message):
        raise ProtocolError("not a message")
    return message


def _build(values: dict[str, Any]) -> object:
    return _TYPES[values.pop("=")](**values) if "=" in values else values
