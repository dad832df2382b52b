"""Finding out which of a peer's addresses lead to it."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
from collections.abc import Callable, Sequence

from torchgang._os import network
from torchgang._os.reactor import Reactor
from torchgang._protocol.messages import Beacon

_TIMEOUT = 8.0
_AFTER_FIRST_ANSWERS = 0.25  # how long better addresses are awaited, once every peer is reached somehow

Problems = dict[str, dict[str, str]]


def open_beacon(reactor: Reactor, addresses: dict[str, str], ports: Sequence[int] | None) -> Beacon:
    """The beacon reads nothing, so there is nothing that a stranger could tell it."""
    listener = network.listen(None, ports)
    listener.setblocking(False)
    beacon = Beacon(listener.getsockname()[1], os.urandom(8).hex(), addresses)

    def answer() -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as visitor:
            visitor.send(beacon.token.encode(), socket.MSG_DONTWAIT)

    reactor.watch(listener.fileno(), answer)
    return beacon


class Prober:
    """Dials every address of every beacon at once. `on_done` is called once, from the reactor."""

    def __init__(
        self, reactor: Reactor, beacons: Sequence[Beacon], on_done: Callable[[Problems], object]
    ) -> None:
        self._reactor, self._on_done = reactor, on_done
        self._problems = {beacon.token: dict.fromkeys(beacon.addresses, "no answer") for beacon in beacons}
        self._open: set[socket.socket] = set()
        self._timers = [reactor.later(_TIMEOUT, self._finish)]
        for beacon in beacons:
            for address in beacon.addresses:
                try:
                    self._dial(beacon, address)
                except OSError as error:
                    self._problems[beacon.token][address] = str(error.strerror)
        if not self._open:
            self._timers.append(reactor.later(0, self._finish))

    def _dial(self, beacon: Beacon, address: str) -> None:
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        connection.setblocking(False)
        if (code := connection.connect_ex((address, beacon.port))) not in (0, errno.EINPROGRESS):
            connection.close()
            raise OSError(code, os.strerror(code))
        self._open.add(connection)
        self._reactor.watch(connection.fileno(), functools.partial(self._read, connection, beacon, address))

    def _read(self, connection: socket.socket, beacon: Beacon, address: str) -> None:
        try:
            problem = "" if connection.recv(64) == beacon.token.encode() else "another machine answered"
        except BlockingIOError:
            return
        except OSError as error:
            problem = str(error.strerror)
        self._problems[beacon.token][address] = problem
        self._close(connection)
        if not self._open:
            self._finish()
        elif all("" in found.values() for found in self._problems.values()):
            self._timers.append(self._reactor.later(_AFTER_FIRST_ANSWERS, self._finish))

    def _close(self, connection: socket.socket) -> None:
        self._open.remove(connection)
        self._reactor.watch(connection.fileno())
        connection.close()

    def _finish(self) -> None:
        for timer in self._timers:
            timer.cancel()
        for connection in list(self._open):
            self._close(connection)
        self._on_done(self._problems)
