"""In the place of `torchx.specs.api`: an app and its status as plain data, with TorchX's names and fields."""

from __future__ import annotations

import copy
import enum
import importlib.metadata
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from string import Template
from typing import Any, NamedTuple

from torchgang._client import launcher
from torchgang._client.request import JobRequest
from torchgang._spec.checks import suggest
from torchgang._spec.errors import Error, UsageError
from torchgang.compat.torchx.specs._sizes import AWS, EFA, GENERIC, INSTANCE_TYPE, NEURON, USABLE_MB_OF_A_GIB

__all__ = [
    "MISSING",
    "NONE",
    "NULL_RESOURCE",
    "AppDef",
    "AppDryRunInfo",
    "AppHandle",
    "AppState",
    "AppStatus",
    "AppStatusError",
    "BindMount",
    "DeviceMount",
    "GiB",
    "MalformedAppHandleException",
    "ReplicaState",
    "ReplicaStatus",
    "Resource",
    "RetryPolicy",
    "Role",
    "RoleStatus",
    "UnknownAppException",
    "VolumeMount",
    "get_named_resources",
    "is_terminal",
    "macros",
    "make_app_handle",
    "named_resources",
    "parse_app_handle",
    "parse_mounts",
    "resource",
]

IMAGE = ""  # stands for the engine's own, from `-cfg image=...` or a config file
MISSING = "<MISSING>"
NONE = "<NONE>"
GiB = 1024
AppHandle = str


@dataclass
class Resource:
    """Of one replica. A number below 1 asks for nothing."""

    cpu: int
    gpu: int
    memMB: int
    capabilities: dict[str, Any] = field(default_factory=dict)
    devices: dict[str, int] = field(default_factory=dict)
    tags: dict[str, object] = field(default_factory=dict)

    @staticmethod
    def copy(original: Resource, **capabilities: Any) -> Resource:
        return replace(original, capabilities={**original.capabilities, **capabilities})


NULL_RESOURCE = Resource(-1, -1, -1)


class _UnknownResource(UsageError, KeyError):
    __str__ = UsageError.__str__


class _Named(Mapping[str, Resource]):
    """Packages add to it through the entry-point group `torchx.named_resources`."""

    def __getitem__(self, name: str) -> Resource:
        for entry in importlib.metadata.entry_points(group="torchx.named_resources", name=name):
            added: Resource = entry.load()()
            return added
        if name in ("NULL", "MISSING"):
            return NULL_RESOURCE
        if name in GENERIC:
            cpus, gpus, memory = GENERIC[name]
            return Resource(cpus, gpus, int(memory * GiB))
        if not name.startswith("aws_") or (instance := name.removeprefix("aws_")) not in AWS:
            raise _UnknownResource(f"There is no resource named {name!r}. {suggest(name, self)}")
        cpus, gpus, memory, adapters, chips = AWS[instance]
        devices = {device: count for device, count in ((EFA, adapters), (NEURON, chips)) if count}
        return Resource(cpus, gpus, memory * USABLE_MB_OF_A_GIB, {INSTANCE_TYPE: instance}, devices)

    def __iter__(self) -> Iterator[str]:
        added = importlib.metadata.entry_points(group="torchx.named_resources").names
        return iter(dict.fromkeys([*GENERIC, *(f"aws_{name}" for name in AWS), *added]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


named_resources: Mapping[str, Resource] = _Named()


def get_named_resources(res: str) -> Resource:
    return named_resources[res]


def resource(
    cpu: int | None = None, gpu: int | None = None, memMB: int | None = None, h: str | None = None
) -> Resource:
    """The name `h` beats the numbers."""
    return named_resources[h] if h else Resource(cpu or 2, gpu or 0, memMB or GiB)


class RetryPolicy(str, enum.Enum):
    """All of them restart the whole app."""

    REPLICA = "REPLICA"
    APPLICATION = "APPLICATION"
    ROLE = "ROLE"
    HOT_SPARE = "HOT_SPARE"


@dataclass
class BindMount:
    src_path: str
    dst_path: str
    read_only: bool = False


@dataclass
class VolumeMount:
    src: str
    dst_path: str
    read_only: bool = False


@dataclass
class DeviceMount:
    src_path: str
    dst_path: str
    permissions: str = "rwm"


Mount = BindMount | VolumeMount | DeviceMount


@dataclass
class Role:
    """Replicas of one command. Each is one process, and gets no rank variables."""

    name: str
    image: str
    min_replicas: int | None = None
    base_image: str | None = None
    entrypoint: str = MISSING
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    num_replicas: int = 1
    max_retries: int = 0
    retry_policy: RetryPolicy = RetryPolicy.APPLICATION
    resource: Resource = field(default_factory=lambda: NULL_RESOURCE)
    port_map: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass
class AppDef:
    name: str
    roles: list[Role] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)


class macros:
    """Replaced in a role's args, and in the values of its env and metadata."""

    img_root = "${img_root}"
    base_img_root = "${base_img_root}"
    app_id = "${app_id}"
    replica_id = "${replica_id}"
    rank0_env = "${rank0_env}"  # the name of the variable that holds the first replica's address

    @dataclass
    class Values:
        img_root: str
        app_id: str
        replica_id: str
        rank0_env: str
        base_img_root: str = "DEPRECATED"

        def substitute(self, arg: str) -> str:
            return Template(arg).safe_substitute(vars(self))

        def apply(self, role: Role) -> Role:
            filled = copy.deepcopy(role)
            filled.args, filled.env, filled.metadata = self._fill([role.args, role.env, role.metadata])
            return filled

        def _fill(self, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: self._fill(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return [self._fill(inner) for inner in value]
            return self.substitute(value) if isinstance(value, str) else value


_MOUNT_KEYS = {
    **{name: name for name in ("type", "src", "dst", "readonly", "perm")},
    "source": "src",
    "destination": "dst",
    "target": "dst",
    "read_only": "readonly",
}


def parse_mounts(opts: Sequence[str]) -> list[Mount]:
    """From words such as type=bind, src=/data, dst=/data and readonly. Each `type` begins a mount."""
    described: list[dict[str, str]] = []
    for key, _, value in (word.partition("=") for word in opts):
        if key not in _MOUNT_KEYS:
            raise UsageError(f"{key!r} is no option of a mount. {suggest(key, _MOUNT_KEYS)}")
        if key == "type":
            described.append({})
        if not described:
            raise UsageError("A mount begins with its type, as in type=bind,src=/data,dst=/data.")
        described[-1][_MOUNT_KEYS[key]] = value
    return [_mount(facts) for facts in described]


def _mount(facts: dict[str, str]) -> Mount:
    kind, source = facts["type"], facts.get("src")
    target = facts.get("dst", source if kind == "device" else None)
    if kind not in ("bind", "volume", "device") or not source or not target:
        raise UsageError(f"The mount {facts} needs a type (bind, volume or device), a src and a dst.")
    if kind == "bind":
        return BindMount(os.path.expanduser(source), target, "readonly" in facts)
    if kind == "volume":
        return VolumeMount(source, target, "readonly" in facts)
    if set(permissions := facts.get("perm", "rwm")) - set("rwm"):
        raise UsageError(f"perm={permissions}: give some of the letters r, w and m.")
    return DeviceMount(source, target, permissions)


@dataclass(frozen=True)
class AppDryRunInfo:
    """An app that is ready for `schedule`. It prints as the script, manifest or commands to be sent."""

    _app: AppDef
    _scheduler: str
    _new_request: Callable[[], JobRequest]

    @property
    def request(self) -> str:
        job = self._new_request()
        return launcher.describe(job.engine, job.options, job.target)

    def __repr__(self) -> str:
        return self.request


class AppState(int, enum.Enum):
    UNSUBMITTED = 0
    SUBMITTED = 1
    PENDING = 2
    RUNNING = 3
    SUCCEEDED = 4
    FAILED = 5
    CANCELLED = 6
    UNKNOWN = 7

    def __str__(self) -> str:
        return self.name


ReplicaState = AppState


def is_terminal(state: AppState) -> bool:
    return state in (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)


@dataclass
class ReplicaStatus:
    id: int
    state: AppState
    role: str
    hostname: str
    structured_error_msg: str = NONE


@dataclass
class RoleStatus:
    role: str
    replicas: list[ReplicaStatus]


@dataclass
class AppStatus:
    state: AppState
    num_restarts: int = 0
    msg: str = ""
    structured_error_msg: str = NONE
    ui_url: str | None = None
    roles: list[RoleStatus] = field(default_factory=list)

    def is_terminal(self) -> bool:
        return is_terminal(self.state)

    def raise_for_status(self) -> None:
        if self.state != AppState.SUCCEEDED:
            raise AppStatusError(self, f"The app has not succeeded.\n{self.format()}")

    def format(self, filter_roles: Sequence[str] | None = None) -> str:
        replicas = (replica for role in self._roles(filter_roles) for replica in role.replicas)
        lines = [f"State: {self.state}", f"Num Restarts: {self.num_restarts}", "Roles:"]
        lines += [f"  {replica.role}[{replica.id}]: {replica.state}" for replica in replicas]
        return "\n    ".join(["AppStatus:", *lines, f"Msg: {self.msg}"])

    def to_json(self, filter_roles: Sequence[str] | None = None) -> dict[str, Any]:
        return {
            "state": str(self.state),
            "num_restarts": self.num_restarts,
            "roles": [asdict(role) for role in self._roles(filter_roles)],
            "msg": self.msg,
            "structured_error_msg": self.structured_error_msg,
            "url": self.ui_url,
        }

    def _roles(self, names: Sequence[str] | None) -> list[RoleStatus]:
        return [role for role in self.roles if not names or role.role in names]


class AppStatusError(Error):
    def __init__(self, status: AppStatus, *args: object) -> None:
        super().__init__(*args)
        self.status = status


class MalformedAppHandleException(UsageError):
    pass


class UnknownAppException(UsageError):
    pass


@dataclass(frozen=True)
class ListAppResponse:
    app_id: str
    state: AppState
    app_handle: AppHandle
    name: str


class ParsedAppHandle(NamedTuple):
    scheduler_backend: str
    session_name: str
    app_id: str


def make_app_handle(scheduler_backend: str, session_name: str, app_id: str) -> AppHandle:
    return f"{scheduler_backend}://{session_name}/{app_id}"


def parse_app_handle(app_handle: AppHandle) -> ParsedAppHandle:
    if not (parts := re.fullmatch(r"([^:/]+)://([^/]*)/([^/]+)", app_handle)):
        raise MalformedAppHandleException(f"{app_handle!r} is no handle. Give SCHEDULER://SESSION/ID.")
    return ParsedAppHandle(*parts.groups())
