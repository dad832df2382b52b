"""What passes between an engine and a detached job.

Such a job has a head: a process that takes the caller's place, runs the controller and keeps the record.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from typing import ClassVar, Protocol

from torchgang._control.plans import JobPlan
from torchgang._runtime.placement import Pool
from torchgang._spec.options import State


class Site:
    """How a head gets its agents. It is pickled, and opened where the head runs."""

    # SIGTERM means that the scheduler takes the machines, and may start the head again later.
    may_return: ClassVar[bool] = False
    # False: the head's record is its own, and followers copy it.
    shares_files: ClassVar[bool] = True

    def open(self) -> Pool:
        raise NotImplementedError

    def was_cancelled(self, spool: Path) -> bool:
        """Whether a person has ended the job through the scheduler."""
        return False

    def preempted(self, tell: Callable[[str], None]) -> None:
        """An attempt has ended after a notice, and another is due. It must not block."""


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
