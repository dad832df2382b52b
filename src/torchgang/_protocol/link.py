"""A framed connection that never blocks, and in which bulk never delays control."""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol.frames import MAX_BODY, Decoder, frame
from torchgang._protocol.messages import Heartbeat, Message, ProtocolError, Stop

_CONGESTED = 4 * MAX_BODY


class Connection(Protocol):
    """What a link needs of a socket."""

    @property
    def fileno(self) -> Callable[[], int]: ...
    @property
    def setblocking(self) -> Callable[[bool], None]: ...
    @property
    def close(self) -> Callable[[], None]: ...
    def recv(self, size: int, /) -> bytes: ...
    def send(self, data: memoryview, /) -> int: ...


class Pipes:
    """Two descriptors as one connection, such as the standard streams that sshd hands out."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self.outgoing = incoming, outgoing

    def fileno(self) -> int:
        return self._incoming

    def setblocking(self, blocking: bool) -> None:
        os.set_blocking(self._incoming, blocking)
        os.set_blocking(self.outgoing, blocking)

    def close(self) -> None:
        os.close(self._incoming)
        os.close(self.outgoing)

    def recv(self, size: int, /) -> bytes:
        return os.read(self._incoming, size)

    def send(self, data: memoryview, /) -> int:
        return os.write(self.outgoing, data)


class PatientSocket(socket.socket):
    """A connection on which a link bears more silence: always up to `patience`, and any that is excused."""

    def __init__(self, plain: socket.socket, patience: float = 0.0) -> None:
        super().__init__(fileno=plain.detach())
        self.has_given_up = False
        self._patience, self._excused_until = patience, 0.0

    def excuse(self, seconds: float) -> None:
        self._excused_until = time.monotonic() + seconds

    def bears(self, silence: float) -> bool:
        self.has_given_up = silence > self._patience and time.monotonic() >= self._excused_until
        return not self.has_given_up

    def dup(self) -> socket.socket:  # type: ignore[override]
        return socket.socket(fileno=os.dup(self.fileno()))


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_BODY)
    return pair


def take_stream(fd: int) -> int:
    """Move a standard stream to where no child inherits it."""
    moved = os.dup(fd)
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), fd)
    return moved


class Link:
    """`on_close` is called once, when the peer goes away or sends garbage; not after `close`.

    A sender of bulk must stop while `congested`, and go on when `on_drain` is called.
    """

    def __init__(
        self,
        reactor: Reactor,
        connection: Connection,
        on_message: Callable[[Message, bytes], object],
        on_close: Callback,
        on_drain: Callback = lambda: None,
    ) -> None:
        connection.setblocking(False)
        self.closed = False
        self.timed_out = False
        self._reactor = reactor
        self._socket = connection
        self._on_message, self._on_close, self._on_drain = on_message, on_close, on_drain
        self._decoder = Decoder()
        self._control: deque[bytes] = deque()
        self._bulk: deque[bytes] = deque()
        self._bulk_bytes = 0
        self._sending = memoryview(b"")
        self._paused = False
        self._stalled = False
        self._silent_beats = 0
        self._is_urgent = False  # a stop is on its way, which must not wait out an outage
        self._rewatch()

    @property
    def congested(self) -> bool:
        return self._bulk_bytes > _CONGESTED

    @property
    def flushed(self) -> bool:
        return not self._stalled

    @property
    def is_silent(self) -> bool:
        """Whether the peer has missed more beats than jitter explains."""
        return self._silent_beats > 2

    def send(self, message: Message, body: bytes = b"") -> None:
        self._is_urgent |= isinstance(message, Stop)
        self.send_frame(frame(message, body), message.bulk)

    def send_frame(self, data: bytes, bulk: bool) -> None:
        if self.closed:
            return
        if bulk:
            self._bulk.append(data)
            self._bulk_bytes += len(data)
        else:
            self._control.append(data)
        if not self._stalled:
            self._write()

    def beat(self, every: float, most_silent: int) -> None:
        """Show a sign of life at that interval, and close after so many with none from the peer.

        Intervals are counted, not timed, so that a stall of this process is not blamed on the peer.
        """
        if self.closed:
            return
        self._silent_beats += 1
        if self._silent_beats > most_silent and not self._bears(self._silent_beats * every):
            self.timed_out = True
            self.close()
            self._on_close()
        else:
            self.send(Heartbeat())
            self._reactor.later(every, lambda: self.beat(every, most_silent))

    def _bears(self, silence: float) -> bool:
        return isinstance(self._socket, PatientSocket) and not self._is_urgent and self._socket.bears(silence)

    def pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._rewatch()

    def drain(self) -> None:
        """Deliver all that has already arrived, paused or not."""
        while not self.closed and self._read():
            pass

    def close(self) -> None:
        if not self.closed:
            self._watch(None, None)
            self.abandon()

    def abandon(self) -> None:
        """Close this copy of the socket alone. After a fork the selector is still the parent's."""
        self.closed = True
        self._socket.close()
        self._discard()

    def _discard(self) -> None:
        self._control.clear()
        self._bulk.clear()
        self._bulk_bytes, self._sending, self._stalled = 0, memoryview(b""), False

    def _read(self) -> bool:
        try:
            data = self._socket.recv(MAX_BODY // 4)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._silent_beats, self._is_urgent = 0, False
        try:
            for message, body in self._decoder.feed(data):
                if not isinstance(message, Heartbeat):
                    self._on_message(message, body)
                if self.closed:
                    return False
        except ProtocolError:
            data = b""
        if not data:
            self.close()
            self._on_close()
        return bool(data)

    def _write(self) -> None:
        was_stalled = self._stalled
        try:
            # A turn is bounded, so that a fast reader of a long stream cannot hold the loop.
            for _ in range(16):
                if not self._sending and not self._take_next():
                    break
                self._sending = self._sending[self._socket.send(self._sending) :]
        except BlockingIOError:
            pass
        except OSError:
            self._discard()  # the reading side still gets the peer's last words, then the end
        self._stalled = bool(self._sending or self._control or self._bulk)
        if self._stalled != was_stalled:
            self._rewatch()
        if was_stalled and not self.congested:
            self._on_drain()

    def _take_next(self) -> bool:
        if self._control:
            self._sending = memoryview(self._control.popleft())
        elif self._bulk:
            self._sending = memoryview(self._bulk.popleft())
            self._bulk_bytes -= len(self._sending)
        else:
            self._sending = memoryview(b"")  # an empty slice would keep its whole frame
        return bool(self._sending)

    def _rewatch(self) -> None:
        if not self.closed:
            self._watch(None if self._paused else self._read, self._write if self._stalled else None)

    def _watch(self, readable: Callback | None, writable: Callback | None) -> None:
        if isinstance(self._socket, Pipes):
            self._reactor.watch(self._socket.outgoing, None, writable)
            writable = None
        self._reactor.watch(self._socket.fileno(), readable, writable)
