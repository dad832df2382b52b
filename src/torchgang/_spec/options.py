"""Frozen, validated descriptions of what to run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from torchgang._spec.checks import device_name, number, positive, refuse, suggest, switch, whole
from torchgang._spec.errors import UsageError
from torchgang._spec.paths import check_path, location
from torchgang._spec.sizes import parse_size
from torchgang._spec.trackers import check_trackers

# Set for each worker by the controller, so never inherited and never the user's to give.
RANK_VARIABLES = frozenset(
    {
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "GROUP_RANK",
        "GROUP_WORLD_SIZE",
        "ROLE_NAME",
        "ROLE_RANK",
        "ROLE_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_RESTART_COUNT",
        "TORCHELASTIC_MAX_RESTARTS",
        "TORCHELASTIC_USE_AGENT_STORE",
        "TORCHELASTIC_ERROR_FILE",
        "TORCHGANG_ROLES",
    }
)
STOP_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"  # those that a command passes on to its job
_DISRUPTIONS = 20
BACKENDS = ("gloo", "nccl", "auto", "rpc")


@dataclass(frozen=True)
class Module:
    name: str


def module(name: str, /) -> Module:
    """A target that runs like `python -m name`."""
    if not isinstance(name, str) or not all(name.split(".")) or os.sep in name or name.endswith(".py"):
        raise UsageError(f"module({name!r}): give a dotted name such as 'pkg.train', not a path.")
    return Module(name)


@dataclass(frozen=True)
class JobOptions:
    """The options of a `Gang`. An instance is always valid."""

    workers: int = 1  # of an elastic job, the most
    workers_per_node: int | None = None
    cpus_per_worker: float | None = None
    gpus_per_worker: float | None = None
    memory_per_worker: int | None = None
    backend: str | None = None
    max_restarts: int = 0
    timeout: float | None = None
    grace_period: float = 30.0
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # values may be secrets
    warm: bool | None = None
    code: tuple[str, ...] | Literal[False] | None = None
    outputs: tuple[str, ...] | None = None
    fewest_workers: int | None = None  # set for an elastic job
    max_disruptions: int | None = None
    hang_timeout: float | None = None
    checkpoint_dir: str | None = field(default=None, repr=False)  # a URL may hold a password
    keep_checkpoints: int = 3
    force_resume: bool = False
    detach: bool = False
    log_to: tuple[str, ...] | None = None
    map_location: str | None = None

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not None or option.default is not None:
                object.__setattr__(self, option.name, _CHECKS[option.name](option.name, value))
        if self.backend == "nccl" and self.gpus_per_worker is not None and self.gpus_per_worker < 1:
            refuse(
                "gpus_per_worker", self.gpus_per_worker, "NCCL needs a whole GPU a rank. Use backend='auto'"
            )
        if self.code is False and self.outputs:
            refuse("outputs", self.outputs, "with code=False files stay where they are written. Leave it out")

    def updated(self, changes: Mapping[str, Any]) -> JobOptions:
        for name in changes:
            if name not in OPTIONS:
                raise UsageError(f"{name!r} is not an option. {suggest(name, ['on', 'profile', *OPTIONS])}")
        if "workers" in changes:
            changes = {**changes, **_worker_range(changes["workers"])}
        return replace(self, **changes)

    @property
    def disruptions_allowed(self) -> int:
        """By default a job runs again only if its options show that it is written for that."""
        if self.max_disruptions is not None:
            return self.max_disruptions
        return _DISRUPTIONS if self.max_restarts or self.fewest_workers or self.checkpoint_dir else 0

    def node_sizes(self) -> list[int]:
        """The number of workers on each node. Only the last node may have fewer."""
        size = self.workers_per_node or self.workers
        return [min(size, self.workers - first) for first in range(0, self.workers, size)]


def _worker_range(value: object) -> dict[str, object]:
    if not isinstance(value, tuple | list):
        return {"fewest_workers": None}
    if len(value) != 2 or whole("workers", value[0]) > whole("workers", value[1]):
        refuse("workers", value, "give a number, or (fewest, most)")
    return {"workers": value[1], "fewest_workers": value[0] if value[0] < value[1] else None}


def _gpus(name: str, value: object) -> float:
    amount = number(name, value)
    if amount > 1 and not amount.is_integer():
        refuse(name, value, "give a whole number, or a fraction below 1 to share a GPU")
    return amount


def _backend(name: str, value: object) -> object:
    value = value.lower() if isinstance(value, str) else value
    if value not in BACKENDS:
        refuse(
            name, value, "give 'gloo', 'nccl', 'auto' or 'rpc', or None to call init_process_group yourself"
        )
    return value


def _environment(name: str, value: object) -> dict[str, str]:
    """No message here shows a value, which may be a secret."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} is a {type(value).__name__}: give a dict of names and values.")
    checked = {}
    for key, text in value.items():
        if not isinstance(key, str) or not key or "=" in key or "\0" in key:
            raise UsageError(f"{name} has a key that is no variable name: give a text without '='.")
        if key in RANK_VARIABLES:
            raise UsageError(f"{name}[{key!r}]: torchgang sets this variable for each worker. Leave it out.")
        if isinstance(text, bool) or not isinstance(text, str | int | float | os.PathLike):
            raise UsageError(f"{name}[{key!r}] is a {type(text).__name__}: give a text, a number or a path.")
        checked[key] = os.fsdecode(text) if isinstance(text, os.PathLike) else str(text)
        if "\0" in checked[key]:
            raise UsageError(f"{name}[{key!r}] holds a NUL character, which no variable can. Remove it.")
    return checked


def _paths(name: str, value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, list | tuple | set | frozenset) or not all(
        isinstance(item, str | os.PathLike) and os.fspath(item) and "\0" not in os.fsdecode(item)
        for item in items
    ):
        refuse(name, value, "give a path, or a list of paths")
    return tuple(check_path(name, os.fsdecode(item)) for item in items)


def _outputs(name: str, value: object) -> tuple[str, ...]:
    patterns = _paths(name, value)
    if any(pattern.startswith(("/", "~")) for pattern in patterns):
        refuse(name, value, "give paths from the working folder, such as 'model.pt' or 'runs/*.json'")
    return tuple(map(os.path.normpath, patterns))


_CHECKS: dict[str, Any] = {
    "workers": whole,
    "workers_per_node": whole,
    "cpus_per_worker": positive,
    "gpus_per_worker": _gpus,
    "memory_per_worker": parse_size,
    "backend": _backend,
    "max_restarts": lambda name, value: whole(name, value, least=0),
    "timeout": positive,
    "grace_period": number,
    "env": _environment,
    "warm": switch,
    "code": lambda name, value: value if value is False else _paths(name, value),
    "outputs": _outputs,
    "fewest_workers": whole,
    "max_disruptions": lambda name, value: whole(name, value, least=0),
    "hang_timeout": positive,
    "checkpoint_dir": location,
    "keep_checkpoints": whole,
    "force_resume": switch,
    "detach": switch,
    "log_to": check_trackers,
    "map_location": device_name,
}
OPTIONS = tuple(name for name in _CHECKS if name != "fewest_workers")
