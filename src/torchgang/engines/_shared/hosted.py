"""Agents below a framework's processes. Links go through its calls, so no node dials the caller."""

from __future__ import annotations

import abc
import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torchgang._control.plans import Resources
from torchgang._protocol.link import socket_pair
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import NodeRequest, Pool, Release
from torchgang.engines._shared.bundle import READY, bundle, source
from torchgang.engines._shared.remote import RemoteEngine

Call = Callable[..., Any]  # takes the name of a `Host`'s method and its arguments, and waits for its value
_MOST_AT_ONCE = 4 << 20
_QUIET_WAIT = 2.0
_EXIT_TIME = 7.0


class Reservation(abc.ABC):
    """Room for nodes that are needed together. Its methods may block."""

    # True: the framework finds another place for a lost node, within this reservation.
    heals: ClassVar[bool] = False

    @abc.abstractmethod
    def take(self, patience: float) -> str | None:
        """Returns None once all the room is there, else what it waits for."""

    @abc.abstractmethod
    def open(self, index: int) -> tuple[Call, dict[str, str], Callable[[], object]]:
        """A node's `Host`, more variables for its agent, and what ends that host."""

    @abc.abstractmethod
    def free(self) -> None: ...

    @abc.abstractmethod
    def explain(self, error: Exception) -> str: ...


@functools.cache
def by_value(name: str) -> dict[str, Any]:
    """The contents of a module of this package, such that a node without torchgang can unpickle them."""
    names: dict[str, Any] = {"__name__": "torchgang_by_value"}
    exec(compile(source(f"engines/{name}.py"), f"<torchgang {name}>", "exec"), names)
    return names


def open_pool(engine: RemoteEngine, reserve: Callable[[Sequence[Resources]], Reservation]) -> Pool:
    order = {
        "python": engine.python,
        "arguments": bundle().arguments("remote-agent", engine.scratch),
        "ready": READY,
        "input": bundle().agent_input(engine._briefing()),
    }
    groups: list[_Group] = []

    def place(seats: Sequence[NodeRequest]) -> list[Release]:
        groups[:] = [group for group in groups if not group.freed.is_set()]
        homes = {seat.node: group for seat in seats for group in groups if group.has_room_for(seat)}
        new = [seat for seat in seats if seat.node not in homes]
        for batch in [[seat] for seat in new if seat.alone] + [[seat for seat in new if not seat.alone]]:
            if batch:
                groups.append(_Group(batch, reserve([seat.resources for seat in batch]), order))
                homes.update((seat.node, groups[-1]) for seat in batch)
        releases = [homes[seat.node].admit(seat) for seat in seats]
        for group in {homes[seat.node] for seat in new}:
            _in_background(group.run)
        return releases

    def close() -> None:
        deadline = time.monotonic() + 3 * _EXIT_TIME
        for group in groups:
            group.freed.wait(max(0, deadline - time.monotonic()))

    return ControlLoop(place, engine._patience(), close)


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="torchgang-host", daemon=True).start()


class _Group:
    """A reservation, which is held until the last of its agents has been released."""

    def __init__(self, seats: Sequence[NodeRequest], reservation: Reservation, order: dict[str, Any]) -> None:
        self.reservation, self.order = reservation, order
        self.decided, self.freed = threading.Event(), threading.Event()
        self.taken = False
        self._seats = seats
        self._unwanted = threading.Event()
        self._relays: dict[str, _Relay] = {}

    def has_room_for(self, seat: NodeRequest) -> bool:
        relay = self._relays.get(seat.node)
        same = relay is not None and relay.seat.resources == seat.resources
        return same and self.reservation.heals and not self._unwanted.is_set()

    def admit(self, seat: NodeRequest) -> Release:
        index = [each.node for each in self._seats].index(seat.node)
        relay = self._relays[seat.node] = _Relay(self, seat, index)

        def release(lost: bool) -> str:
            ending = relay.release(lost)
            if not self.taken or all(each.released.is_set() for each in self._relays.values()):
                self._unwanted.set()
            return ending

        return release

    def run(self) -> None:
        problem, start = "the nodes that it was asked for with were given up", time.monotonic()
        try:
            while not self._unwanted.is_set() and not self.taken:
                reason = self.reservation.take(0.25)
                self.taken = reason is None
                for seat in self._seats if reason and time.monotonic() > start + _QUIET_WAIT else ():
                    seat.wait(reason or "")
        except Exception as error:
            problem = self.reservation.explain(error)
        self.decided.set()
        if self.taken:
            self._unwanted.wait()
            deadline = time.monotonic() + _EXIT_TIME
            for relay in list(self._relays.values()):
                relay.ended.wait(max(0, deadline - time.monotonic()))
        else:
            self._unwanted.set()
            for seat in self._seats:
                seat.give_up(problem)
        with contextlib.suppress(Exception):  # the cluster may be gone
            self.reservation.free()
        self.freed.set()


class _Relay:
    """Moves one link's bytes. Its threads start at once, as none can while Python exits."""

    def __init__(self, group: _Group, seat: NodeRequest, index: int) -> None:
        self.seat = seat
        self.released, self.ended = threading.Event(), threading.Event()
        self._group, self._index = group, index
        self._ending = "its agent ended"
        self._silent = threading.Event()
        self._end_host: Callable[[], object] = lambda: None
        self._running = False
        _in_background(self._run)
        _in_background(self._clean_up)

    def release(self, lost: bool) -> str:
        self.released.set()
        return self._ending

    def _run(self) -> None:
        group = self._group
        group.decided.wait()
        try:
            if not group.taken or self.released.is_set():
                return
            call, env, self._end_host = group.reservation.open(self._index)
            if self.released.is_set():
                self._end_host()
            elif problem := call("start", {**group.order, "env": env}):
                self.seat.give_up(problem)
            else:
                self._relay(call)
        except Exception as error:
            self.seat.give_up(group.reservation.explain(error))
        finally:
            self._silent.set()

    def _relay(self, call: Call) -> None:
        ours, theirs = socket_pair()
        self._running = True
        _in_background(functools.partial(self._send_down, call, ours.dup()))
        self.seat.fill(theirs)
        with ours:
            try:
                while data := call("read"):
                    with contextlib.suppress(OSError):
                        ours.sendall(data)
                self._ending = call("finish")
            except Exception as error:
                self._ending = self._group.reservation.explain(error)
            with contextlib.suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)

    def _send_down(self, call: Call, ours: socket.socket) -> None:
        with ours:
            try:
                while data := _gather(ours):
                    call("write", data)
                call("finish")
            except Exception as error:
                self._ending = self._group.reservation.explain(error)
                with contextlib.suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)
                self._silent.set()

    def _clean_up(self) -> None:
        self.released.wait()
        if self._running:
            self._silent.wait(_EXIT_TIME - 1)
        with contextlib.suppress(Exception):
            self._end_host()
        self.ended.set()


def _gather(connection: socket.socket) -> bytes:
    data = bytearray()
    with contextlib.suppress(OSError):
        data += connection.recv(_MOST_AT_ONCE)
        while len(data) < _MOST_AT_ONCE and (more := connection.recv(_MOST_AT_ONCE, socket.MSG_DONTWAIT)):
            data += more
    return bytes(data)
