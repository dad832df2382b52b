"""The link to a listener, which the controller dials again when its connection is cut."""

from __future__ import annotations

import functools
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from ssl import SSLContext, SSLError

from torchgang._protocol import tls
from torchgang._protocol.link import Connection, PatientSocket, socket_pair
from torchgang._protocol.resumable import Resumable

GREETING = struct.Struct("!?8s")  # whether the link is a new one, and its token
WELCOME = struct.Struct("!255s")  # the listener's host
_ANSWER_TIME = 10.0
_REFUSALS = 3  # in a row. One could come from a relay that is going down itself
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_transports: weakref.WeakSet[tls.Tls] = weakref.WeakSet()


class Outage(OSError):
    """The way to a listener is down, which says nothing of the listener."""


class ListenerLink:
    """A new agent, through `connection`. Raises OSError if `plain` does not lead to that listener.

    `redial` connects to the same listener. It raises `ConnectionError` if that is gone, and `Outage` for
    as long as the node's silence is to be excused.
    """

    def __init__(
        self,
        plain: socket.socket,
        client: SSLContext,
        number: int,
        timeout: float,
        redial: Callable[[], socket.socket],
    ) -> None:
        self._greet = functools.partial(_greet, client, number, os.urandom(8))
        self._redial, self._timeout = redial, timeout
        transport, self.host = self._greet(plain, is_new=True)
        ours, theirs = socket_pair()
        self.connection = PatientSocket(theirs)
        # Half of the node's time is left for getting a connection in the place of a silent one.
        self._stream = Resumable(ours, timeout / 2, self._on_cut)
        self._stream.attach(transport)

    def close(self) -> None:
        """Stop at once. Closing `connection` instead lets the agent hear the rest, and the end."""
        self._stream.close()

    def _on_cut(self) -> None:
        try:
            threading.Thread(target=self._restore, name="torchgang-redial", daemon=True).start()
        except RuntimeError:  # Python is exiting
            self.close()

    def _restore(self) -> None:
        pause, refusals = _FIRST_PAUSE, 0
        while refusals < _REFUSALS:
            try:
                self._stream.attach(self._greet(self._redial(), is_new=False)[0])
                return
            except Outage:
                self.connection.excuse(self._timeout + _ANSWER_TIME)  # the next try may take as long
                refusals = 0
            except (ConnectionError, SSLError):
                refusals += 1
            except OSError:
                refusals = 0
            if self._stream.ended.wait(pause):
                return
            pause = min(_LONGEST_PAUSE, 2 * pause)
        self.close()


def dialer(host: str, port: int) -> Callable[[], socket.socket]:
    """Make a `redial` for a listener that is reached directly."""
    return functools.partial(socket.create_connection, (host, port), 2.0)


def receive(connection: Connection, size: int) -> bytes:
    """Wait for so many bytes of a connection that does not block."""
    data, poll = b"", select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    while len(data) < size:
        try:
            if not (more := connection.recv(size - len(data))):
                raise ConnectionResetError("it has hung up")
            data += more
        except BlockingIOError:
            if not poll.poll(_ANSWER_TIME * 1000):
                raise TimeoutError from None
    return data


def _greet(
    client: SSLContext, number: int, token: bytes, plain: socket.socket, is_new: bool
) -> tuple[Connection, str]:
    _transports.add(transport := tls.secure(plain, client, number))
    try:
        transport.send(memoryview(GREETING.pack(is_new, token)))
        transport.setblocking(False)
        return transport, receive(transport, WELCOME.size).rstrip(b"\0").decode(errors="replace")
    except OSError:
        transport.close()
        raise


def _let_go_after_fork() -> None:
    """A child that outlived its parent would have the listeners take a dead caller for a sleeping one."""
    for transport in list(_transports):
        transport.close()


os.register_at_fork(after_in_child=_let_go_after_fork)
