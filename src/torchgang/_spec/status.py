"""The state of a job."""

import enum
from dataclasses import dataclass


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
