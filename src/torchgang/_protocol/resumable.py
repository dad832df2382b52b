"""A byte stream that outlives the connections that carry it, as when a laptop sleeps."""

from __future__ import annotations

import functools
import socket
from collections import deque

from torchgang._os.reactor import Callback, Reactor
from torchgang._os.sync import SafeEvent
from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.link import Connection, Link
from torchgang._protocol.messages import WINDOW, Message
from torchgang._protocol.startup import BEATS
from torchgang._spec.frozen import frozen

_SEGMENT_COST = 1024  # so that a sender keeps no more than a thousand small ones


@frozen
class Segment(Message):
    """The body is the next part of the stream. An empty one is its end."""

    bulk = True
    number: int


@frozen
class Delivered(Message):
    count: int  # of segments


class Resumable:
    """One end of the stream. It joins `local` to the other end's, and keeps what that has yet to take.

    Its methods are for any thread. `on_cut` is called in its own, when a transport has closed or has been
    silent for `timeout` seconds. The owner then attaches another at both ends, or closes it.
    """

    def __init__(self, local: socket.socket, timeout: float, on_cut: Callback) -> None:
        local.setblocking(False)
        self.ended = SafeEvent()
        self._local, self._timeout, self._on_cut = local, timeout, on_cut
        self._link: Link | None = None
        self._unconfirmed: deque[tuple[Segment, bytes]] = deque()
        self._undelivered: deque[memoryview] = deque()
        self._sent = self._received = self._unconfirmed_bytes = self._unreported_bytes = 0
        self._has_read_all = False
        self._reactor = Reactor()
        self._watch()
        self._reactor.start(self._run)

    def attach(self, transport: Connection, then: Callback = lambda: None) -> None:
        """Go on over this connection, in the place of any other. After `then`, a cut is this one's."""
        self._reactor.post(functools.partial(self._attach, transport, then))

    def close(self) -> None:
        """End it at once. Closing the peer of `local` ends it too, once the other end has all."""
        self._reactor.post(self._reactor.stop)

    def _run(self) -> None:
        try:
            self._reactor.run()
        finally:
            if self._link:
                self._link.close()
            self._local.close()
            self._reactor.close()
            self.ended.set()

    def _attach(self, transport: Connection, then: Callback) -> None:
        if self._link:
            self._link.close()
        then()
        self._link = link = Link(self._reactor, transport, self._hear, self._lose)
        self._confirm()
        for segment, data in self._unconfirmed:
            link.send(segment, data)
        link.beat(self._timeout / BEATS, BEATS)

    def _lose(self) -> None:
        self._link = None
        if all(self._undelivered):  # else the other end has said its last, and has left
            self._on_cut()

    def _hear(self, message: Message, body: bytes) -> None:
        if isinstance(message, Delivered):
            while self._unconfirmed and self._unconfirmed[0][0].number < message.count:
                self._unconfirmed_bytes -= len(self._unconfirmed.popleft()[1])
            if self._has_read_all and not self._unconfirmed:
                self._finish()
        elif isinstance(message, Segment) and message.number == self._received:
            self._received += 1
            self._undelivered.append(memoryview(body))
            self._unreported_bytes += len(body) + _SEGMENT_COST
            self._write()
        elif isinstance(message, Segment) and message.number > self._received and self._link:
            self._link.close()  # a failed write has dropped one, which the next connection brings
            self._lose()
        self._watch()

    def _read(self) -> None:
        try:
            data = self._local.recv(MAX_BODY // 4)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        segment, self._sent, self._has_read_all = Segment(self._sent), self._sent + 1, not data
        self._unconfirmed.append((segment, data))
        self._unconfirmed_bytes += len(data)
        if self._link:
            self._link.send(segment, data)
        self._watch()

    def _write(self) -> None:
        while self._undelivered:
            data = self._undelivered[0]
            try:
                rest = data[self._local.send(data) :] if data else data
            except BlockingIOError:
                break
            except OSError:  # no one reads any more
                rest = data[:0]
            if rest:
                self._undelivered[0] = rest
                continue
            self._undelivered.popleft()
            if not data:
                self._confirm()
                self._finish()
        if self._unreported_bytes > WINDOW // 8:
            self._confirm()
        self._watch()

    def _confirm(self) -> None:
        """Seldom, since under Nagle's rule each small packet holds up the next for a round trip."""
        if self._link:
            self._link.send(Delivered(self._received - len(self._undelivered)))
        self._unreported_bytes = sum(len(data) + _SEGMENT_COST for data in self._undelivered)

    def _finish(self) -> None:
        if self._link:
            self._link.close()
        self._reactor.stop()

    def _watch(self) -> None:
        has_room = not self._has_read_all and self._unconfirmed_bytes < WINDOW
        readable, writable = self._read if has_room else None, self._write if self._undelivered else None
        self._reactor.watch(self._local.fileno(), readable, writable)
