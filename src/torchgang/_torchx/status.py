"""Handles, and what the runner says about an app."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from torchgang._spec.errors import Error, UsageError

NONE = "<NONE>"
AppHandle = str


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
