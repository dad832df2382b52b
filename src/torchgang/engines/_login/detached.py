"""Detached jobs behind a login node. The record here is a copy of the one that the head keeps there."""

import contextlib
import json
import socket
from collections.abc import Mapping
from typing import Any

from torchgang._spec.errors import Error
from torchgang._spec.status import State
from torchgang.engines._login import sending, session
from torchgang.engines._login.calls import in_background
from torchgang.engines._login.session import Login
from torchgang.engines._shared.detached import HeadRequest, SchedulerEngine, SchedulerStatus


def submit_head(login: Login, engine: SchedulerEngine, request: HeadRequest) -> dict[str, Any]:
    """`engine` is the one that runs there."""
    gateway = session.held_session(login, engine.agent_settings().ports)
    gateway.listeners.add(request.tell)
    try:
        parcel, bulk = sending.send(gateway, request.plan, request.inputs, request.for_owner, request.tell)
        place: dict[str, Any] = gateway.calls.ask("detach", engine, parcel, bulk=bulk)
    except KeyboardInterrupt:  # the caller drops its record, so no one would know of the job
        gateway.calls.ask("remove", request.plan.id)
        raise
    finally:
        gateway.listeners.discard(request.tell)
        gateway.release()
    return {**place, "login": gateway.for_record, "own_record": True}


class LoginJob:
    def __init__(self, place: Mapping[str, Any]) -> None:
        self._login, self._id = Login.from_json(place["login"]), place["id"]

    def status(self) -> SchedulerStatus:
        if (reason := self._ask("reason")) is None:
            return SchedulerStatus(f"{self._login.destination} no longer has its record", State.FAILED)
        return SchedulerStatus(reason, head_runs=True)

    def remove(self) -> None:
        self._ask("remove")

    def connect(self) -> socket.socket | None:
        if self._ask("reason") is None:
            return None
        ours, theirs = socket.socketpair()
        in_background(self._carry, ours)
        return theirs

    def _ask(self, name: str) -> Any:
        return session.ask(self._login, name, self._id, is_unasked=True)

    def _carry(self, mirror: socket.socket) -> None:
        with contextlib.suppress(Error, OSError), mirror, mirror.makefile("rb") as requests:
            for request in map(json.loads, requests):
                calls = session.session(self._login, is_unasked=True).calls
                for piece in calls.stream("mirror", self._id, request):
                    mirror.sendall(piece)
