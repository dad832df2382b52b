"""What all engines for other machines have in common."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from torchgang._control.gpus import gpus_needed
from torchgang._control.plans import NodePlan, Resources
from torchgang._protocol.startup import LINK_TIMEOUT, AgentSettings
from torchgang._runtime.placement import Timeouts
from torchgang._spec.checks import positive, refuse
from torchgang._spec.errors import UsageError
from torchgang._spec.options import JobOptions
from torchgang._spec.paths import check_path
from torchgang._spec.settings import setting
from torchgang.engines._base import Engine

_PATH_OPTIONS = ("python", "scratch", "hostfile", "config", "kubeconfig")


@dataclass(frozen=True, kw_only=True)
class RemoteEngine(Engine):
    python: str | None = None
    interface: str | None = None
    ports: Sequence[int] | str | None = None
    scratch: str | None = None
    start_timeout: float = 600.0

    def __post_init__(self) -> None:
        for name in ("python", "interface", "scratch"):
            self._settle(name, text_option(name, getattr(self, name)))
        self._settle("start_timeout", positive("start_timeout", self.start_timeout))
        self._settle("ports", None if self.ports is None else _port_range(self.ports))

    def _settle(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def rejoin_timeout(self) -> float:
        return self.start_timeout

    def _briefing(self) -> AgentSettings:
        return AgentSettings(self._patience().link, self.interface, self._port_list())

    def _port_list(self) -> list[int] | None:
        return None if self.ports is None else list(map(int, self.ports))

    def _patience(self) -> Timeouts:
        if (link := setting("TORCHGANG_LINK_TIMEOUT", LINK_TIMEOUT)) < 1:
            raise UsageError(f"TORCHGANG_LINK_TIMEOUT={link:g}: give a number of seconds, 1 or more.")
        return Timeouts(self.start_timeout, link)


def requested_nodes(options: JobOptions, size: int, image: str | None = None) -> tuple[NodePlan, ...]:
    """Nodes of so many workers, for a scheduler. A smaller last one asks for as much as the others."""
    size = min(size, options.workers)
    request = Resources(
        cpus=options.cpus_per_worker and round(options.cpus_per_worker * size, 3),
        gpus=gpus_needed(size, options.gpus_per_worker or 0),
        memory=(options.memory_per_worker or 0) * size or None,
        image=image,
        grace=options.grace_period,
        elastic=options.fewest_workers is not None,
        gpu_part=part if (part := round(size * (options.gpus_per_worker or 0), 4)) < 1 else 0,
    )
    return tuple(
        NodePlan(f"node-{number}", min(size, options.workers - first), resources=request)
        for number, first in enumerate(range(0, options.workers, size))
    )


def python_choices(python: str | None, has_setup: bool) -> list[str]:
    """The interpreters that a node tries, in order."""
    return [python] if python else ["python3"] if has_setup else [sys.executable, "python3"]


def words_option(name: str, value: object) -> tuple[str, ...]:
    words = [value] if isinstance(value, str) else () if value is None else value
    if not isinstance(words, list | tuple) or not all(
        isinstance(word, str) and word and "\0" not in word for word in words
    ):
        raise UsageError(f"{name} is a {type(value).__name__}, or has an empty entry: give a list of texts.")
    return tuple(words)


def text_option(name: str, value: object) -> str | None:
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if text is not None and (not isinstance(text, str) or not text or "\0" in text):
        refuse(name, value, "give a text, or leave it out")
    return check_path(name, text) if text and name in _PATH_OPTIONS else text


def _port_range(value: object) -> tuple[int, int]:
    bounds = value
    if isinstance(value, range) and value:
        bounds = value[0], value[-1]
    elif isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+)\s*[-:,]\s*(\d+)\s*", value)):
        bounds = int(match[1]), int(match[2])
    if not (
        isinstance(bounds, list | tuple)
        and [type(port) for port in bounds] == [int, int]
        and 0 < bounds[0] < bounds[1] < 65536
    ):
        refuse("ports", value, "give the lowest and the highest of a range, such as (29500, 29600)")
    return bounds[0], bounds[1]
