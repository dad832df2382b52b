"""Agents below a framework's processes. Links go through its calls, so no node dials the caller."""

from __future__ import annotations

import abc
import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torchgang._protocol.link import socket_pair
from torchgang._spec.errors import logged
from torchgang.engines import NodeRequest, Pool, Release, RemoteEngine, Resources
from torchgang.engines._shared.bundle import READY, bundle, source
from torchgang.engines._shared.grouping import gangs

Call = Callable[..., Any]  # takes a method of `AgentParent` by name, and its arguments. It waits
_MOST_AT_ONCE = 4 << 20
_QUIET_WAIT = 2.0
_EXIT_TIME = 7.0
_AVOIDING_WAIT = 10.0  # for room away from bad hosts, where the cluster cannot grow


class Reservation(abc.ABC):
    """Room for nodes that are needed together. Its methods may block."""

    grows = False  # the cluster adds machines for it

    def heals(self, index: int, avoid: frozenset[str], ending: str) -> bool:
        """Tell whether a node that has ended so can have a good place again, within this reservation."""
        return False

    @abc.abstractmethod
    def take(self, timeout: float) -> str | None:
        """Try to get all the room. Return None once it is there, else what it waits for."""

    @abc.abstractmethod
    def open(self, index: int) -> tuple[Call, dict[str, str], Callable[[], object]]:
        """Start a node's `AgentParent`. Return how to call it, its agent's variables, and how to end it."""

    @abc.abstractmethod
    def free(self) -> None:
        """Give back all the room."""

    @abc.abstractmethod
    def explain(self, error: Exception) -> str:
        """Turn one of the framework's errors into a reason."""


@functools.cache
def by_value(name: str) -> dict[str, Any]:
    """Load a module of this package, such that a node without torchgang can unpickle its contents."""
    names: dict[str, Any] = {"__name__": "torchgang_by_value"}
    exec(compile(source(f"engines/{name}.py"), f"<torchgang {name}>", "exec"), names)
    return names


def open_hosted(
    engine: RemoteEngine,
    reserve: Callable[[Sequence[Resources], frozenset[str]], Reservation],
    on_ray: bool = False,
) -> Pool:
    """`reserve` gets what each node needs, and the hosts to avoid."""
    order = {
        "on_ray": on_ray,
        "python": engine.python,
        "arguments": engine.agent_command()[1:],
        "ready": READY,
        "input": bundle().agent_input(engine.agent_settings()),
    }
    groups: list[_Group] = []

    def place(requests: Sequence[NodeRequest]) -> list[Release]:
        groups[:] = [group for group in groups if not group.freed.is_set()]
        releases: dict[str, Release] = {}
        for request in requests:
            if release := next(filter(None, (group.take_back(request) for group in groups)), None):
                releases[request.node] = release
        for gang in gangs([request for request in requests if request.node not in releases]):
            avoid = frozenset(host for request in gang for host in request.avoid)
            groups.append(
                group := _Group(gang, reserve([request.resources for request in gang], avoid), order)
            )
            releases.update((request.node, group.admit(request)) for request in gang)
            _in_background(group.run)
        return [releases[request.node] for request in requests]

    def close() -> None:
        deadline = time.monotonic() + 3 * _EXIT_TIME
        for group in groups:
            group.freed.wait(max(0, deadline - time.monotonic()))

    return engine.open_pool(place, close)


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="torchgang-host", daemon=True).start()


class _Group:
    """A reservation, which is held until the last of its agents has been released."""

    def __init__(
        self, requests: Sequence[NodeRequest], reservation: Reservation, order: dict[str, Any]
    ) -> None:
        self.reservation, self.order = reservation, order
        self.decided, self.freed = threading.Event(), threading.Event()
        self.taken = False
        self._requests = requests
        self._unwanted = threading.Event()
        self._relays: dict[str, _Relay] = {}
        self._lock = threading.Lock()  # a node may be released while another is taken back

    def take_back(self, request: NodeRequest) -> Release | None:
        """Give a lost node its place again, if this reservation can."""
        relay = self._relays.get(request.node)
        if relay is None or relay.request.resources != request.resources or self._unwanted.is_set():
            return None
        if not self.reservation.heals(relay.index, request.avoid, relay.ending):
            return None
        with self._lock:
            return None if self._unwanted.is_set() else self.admit(request)

    def admit(self, request: NodeRequest) -> Release:
        index = [each.node for each in self._requests].index(request.node)
        relay = self._relays[request.node] = _Relay(self, request, index)

        def release(lost: bool) -> str:
            with self._lock:
                relay.released.set()
                if not self.taken or all(each.released.is_set() for each in self._relays.values()):
                    self._unwanted.set()
            return relay.ending

        return release

    def run(self) -> None:
        problem, start = "the nodes that it was asked for with were given up", time.monotonic()
        is_choosy = any(request.avoid for request in self._requests) and not self.reservation.grows
        try:
            while not self._unwanted.is_set() and not self.taken:
                reason = self.reservation.take(0.25)
                self.taken = reason is None
                if reason and is_choosy and time.monotonic() > start + _AVOIDING_WAIT:
                    problem = "the other machines have no room"
                    break
                if reason and time.monotonic() > start + _QUIET_WAIT:
                    for request in self._requests:
                        request.wait(reason)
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
            for request in self._requests:
                request.give_up(problem)
        with logged("free a reservation"):  # the cluster may be gone
            self.reservation.free()
        self.freed.set()


class _Relay:
    """Moves one link's bytes. Its threads start at once, as none can while Python exits."""

    def __init__(self, group: _Group, request: NodeRequest, index: int) -> None:
        self.request = request
        self.released, self.ended = threading.Event(), threading.Event()
        self._group, self.index = group, index
        self.ending = "its agent ended"
        self._silent = threading.Event()
        self._end_host: Callable[[], object] = lambda: None
        self._running = False
        _in_background(self._run)
        _in_background(self._clean_up)

    def _run(self) -> None:
        group = self._group
        group.decided.wait()
        try:
            if not group.taken or self.released.is_set():
                return
            call, env, self._end_host = group.reservation.open(self.index)
            if self.released.is_set():
                self._end_host()
            elif problem := call("start", {**group.order, "env": env}):
                self.request.give_up(problem)
            else:
                self._relay(call)
        except Exception as error:
            self.request.give_up(group.reservation.explain(error))
        finally:
            self._silent.set()

    def _relay(self, call: Call) -> None:
        ours, theirs = socket_pair()
        self._running = True
        _in_background(functools.partial(self._send_down, call, ours.dup()))
        self.request.fill(theirs)
        with ours:
            try:
                while data := call("read"):
                    with contextlib.suppress(OSError):
                        ours.sendall(data)
                self.ending = call("finish")
            except Exception as error:
                self.ending = self._group.reservation.explain(error)
            with contextlib.suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)

    def _send_down(self, call: Call, ours: socket.socket) -> None:
        with ours:
            try:
                while data := _gather(ours):
                    call("write", data)
                call("finish")
            except Exception as error:
                self.ending = self._group.reservation.explain(error)
                with contextlib.suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)
                self._silent.set()

    def _clean_up(self) -> None:
        self.released.wait()
        if self._running:
            self._silent.wait(_EXIT_TIME - 1)
        with logged("end an agent's parent"):
            self._end_host()
        self.ended.set()


def _gather(connection: socket.socket) -> bytes:
    data = bytearray()
    with contextlib.suppress(OSError):
        data += connection.recv(_MOST_AT_ONCE)
        while len(data) < _MOST_AT_ONCE and (more := connection.recv(_MOST_AT_ONCE, socket.MSG_DONTWAIT)):
            data += more
    return bytes(data)
