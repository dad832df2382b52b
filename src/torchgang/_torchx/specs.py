"""An app as plain data, with TorchX's names and order of fields."""

from __future__ import annotations

import copy
import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import Template
from typing import Any

from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError

IMAGE = ""  # stands for the engine's own, from `-cfg image=...` or a config file
MISSING = "<MISSING>"
GiB = 1024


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
