"""What passes between an engine and a detached job.

Such a job has a head: a process that takes the caller's place, runs the controller and keeps the record.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from typing import Protocol

from torchgang._control.plans import JobPlan
from torchgang._runtime.head import Site
from torchgang._spec.status import State


@dataclass(frozen=True)
class Departure:
    plan: JobPlan
    spool: Path  # a private folder that may be made. It is removed when the job ends
    commission: Callable[[Site], Iterator[bytes]]  # all that the head reads first
    tell: Callable[[str], None]


@dataclass(frozen=True)
class Standing:
    """What the scheduler says of a job whose record does not show an end."""

    reason: str = ""  # why it waits, or how it ended
    ending: State | None = None
    kind: str = "node_lost"  # of a failure
    head_runs: bool = False  # and has a record of its own, which may hold a result


class SchedulerJob(Protocol):
    """A detached job in a scheduler, as its followers reach it. Its methods raise `Error`."""

    def standing(self) -> Standing: ...

    def remove(self) -> None:
        """End it by force, and free all that it holds."""

    def connect(self) -> socket | None:
        """To the head, if it keeps a record of its own."""
