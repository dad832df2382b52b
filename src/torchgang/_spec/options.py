"""Frozen, validated descriptions of what to run."""

from __future__ import annotations

import enum
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

from torchgang._spec.errors import UsageError

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device"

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


class State(str, enum.Enum):
    """Where a job stands. More states may be added."""

    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Status:
    """A job's state at one moment, its attempt (from 0), and why it waits or has failed."""

    state: State
    attempt: int = 0
    reason: str | None = None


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


def suggest(word: str, known: Iterable[str]) -> str:
    import difflib

    known = list(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def parse_size(name: str, value: object) -> int:
    """Bytes, from a number or a text such as '4GiB'."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?\s*", value.upper())
        if match is None:
            refuse(name, value, "give a number of bytes, or a size such as '4GiB' or '500MB'")
        number, letter, binary = match.groups()
        return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(letter or " "))
    return int(_number(name, value))


def show_size(size: float) -> str:
    if 0 < size < 2**20:
        return f"{size / 2**10:.3g} KiB" if size < 1000 << 10 else "1 MiB"
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def refuse(name: str, value: object, fix: str) -> NoReturn:
    raise UsageError(f"{name}={value!r}: {fix}.")


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        refuse(name, value, f"give a whole number, {least} or more")
    return int(value)


def _worker_range(value: object) -> dict[str, object]:
    if not isinstance(value, tuple | list):
        return {"fewest_workers": None}
    if len(value) != 2 or whole("workers", value[0]) > whole("workers", value[1]):
        refuse("workers", value, "give a number, or (fewest, most)")
    return {"workers": value[1], "fewest_workers": value[0] if value[0] < value[1] else None}


def check_path(name: str, path: str) -> str:
    """Refuses Spark's spellings of a path, which Python would take for a folder such as `dbfs:`."""
    found = re.match(r"(?is)(dbfs|file|hdfs|s3a?|gs|abfss?|wasbs?):(/+)(.*)", path)
    if found is None:
        return path
    scheme, is_url, rest = found[1].lower(), len(found[2]) > 1, found[3]
    if scheme == "dbfs" and rest.partition("/")[0] == "Volumes":
        meant = f"/{rest}"
    elif is_url:
        return path
    else:
        meant = {"dbfs": f"/dbfs/{rest}", "file": f"/{rest}"}.get(scheme, f"{scheme}://{rest}")
    raise UsageError(
        f"{name} begins with '{found[1]}:/', which Python takes for a folder of that name. "
        f"Write {without_secrets(meant)!r}."
    )


def _location(name: str, value: object) -> str:
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise UsageError(f"{name} is a {type(value).__name__}, or empty: give a folder or a URL.")
    check_path(name, text)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def without_secrets(location: str, text: str | None = None) -> str:
    """The URL, or a text about it, less its password and its query."""
    text = location if text is None else text
    if "://" in location:
        for secret in re.findall(r"://[^/@:]*(:(?!\d+/).+)@", location) + re.findall(r"\?.+", location):
            text = text.replace(secret, "")
    return text


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        refuse(name, value, "give a finite number, 0 or more")
    return float(value)


def positive(name: str, value: object) -> float:
    if _number(name, value) == 0:
        refuse(name, value, "give a number above 0, or leave it out")
    return _number(name, value)


def _gpus(name: str, value: object) -> float:
    amount = _number(name, value)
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


def device_name(name: str, value: object) -> str | None:
    """From a text or a `torch.device`."""
    text = str(value).strip().lower()
    if value is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        refuse(name, value, "give 'cpu', 'cuda' or a GPU such as 'cuda:1'")
    return None if value is None else text


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, value, "give True or False")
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


def _trackers(name: str, value: object) -> tuple[str, ...]:
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, str) and re.fullmatch(r"(?i)(mlflow|tensorboard)(:[^\0]+)?", entry)
        for entry in entries
    ):
        refuse(
            name, value, "give 'mlflow', 'mlflow:EXPERIMENT', 'tensorboard', 'tensorboard:FOLDER' or a list"
        )
    checked = []
    for entry in entries:
        kind, colon, where = entry.partition(":")
        kind = kind.lower()
        if kind == "tensorboard" and "://" in check_path(name, where):
            raise UsageError(f"{name}: TensorBoard's events go to a folder, not to a URL. Give a path.")
        checked.append(
            kind + colon + where if kind == "mlflow" else f"{kind}:{_location(name, where or 'runs')}"
        )
    return tuple(dict.fromkeys(checked))


_CHECKS: dict[str, Any] = {
    "workers": whole,
    "workers_per_node": whole,
    "cpus_per_worker": positive,
    "gpus_per_worker": _gpus,
    "memory_per_worker": parse_size,
    "backend": _backend,
    "max_restarts": lambda name, value: whole(name, value, least=0),
    "timeout": positive,
    "grace_period": _number,
    "env": _environment,
    "warm": switch,
    "code": lambda name, value: value if value is False else _paths(name, value),
    "outputs": _outputs,
    "fewest_workers": whole,
    "max_disruptions": lambda name, value: whole(name, value, least=0),
    "hang_timeout": positive,
    "checkpoint_dir": _location,
    "keep_checkpoints": whole,
    "force_resume": switch,
    "detach": switch,
    "log_to": _trackers,
    "map_location": device_name,
}
OPTIONS = tuple(name for name in _CHECKS if name != "fewest_workers")
