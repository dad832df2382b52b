"""Calls to a gateway, side by side over one byte stream: both ends.

A call sends its pickled arguments and then any bulk, and gets pieces back. What comes back is never a pickle.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import pickle
import queue
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from torchgang._protocol.frames import MAX_BODY, Decoder, Frame, frame
from torchgang._protocol.messages import Message
from torchgang._protocol.startup import read_sized, sized
from torchgang._spec.errors import Error, PlacementError, UsageError, log_error
from torchgang._spec.frozen import frozen

_AHEAD, _TAKEN_AT_ONCE = 8, 4  # pieces that may be on their way in each direction of a call

# Gets a call's name, its arguments and its bulk. Returns an iterator of bytes, or a value for JSON.
Handler = Callable[[str, tuple[Any, ...], IO[bytes]], object]


class Disconnected(PlacementError):
    """The gateway is gone for good, and its calls with it."""


@frozen
class CallPiece(Message):
    """The body is the next piece. An empty one is the last."""

    call: int
    opens: str = ""  # the call's name, with its first piece


@frozen
class CallTaken(Message):
    call: int


@frozen
class CallAborted(Message):
    call: int
    text: str = ""
    is_usage: bool = False


@dataclass
class _Call:
    arrived: queue.SimpleQueue[bytes | Error] = field(default_factory=queue.SimpleQueue)
    room: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_AHEAD))
    is_over: bool = False


class Calls:
    """Only the end with a `handler` takes calls. Its methods are for any thread."""

    def __init__(self, stream: socket.socket, handler: Handler | None = None) -> None:
        self.lost = ""  # why, once no more calls can be made
        self._stream, self._handler = stream, handler
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count()
        # One thread writes, so an interrupt in another cuts no frame short.
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        for work in (self._read, self._write):
            in_background(work)

    @property
    def in_use(self) -> bool:
        return bool(self._calls)

    def ask(self, name: str, *args: object, bulk: Iterable[bytes] = ()) -> Any:
        return json.loads(b"".join(self.stream(name, *args, bulk=bulk)))

    def stream(self, name: str, *args: object, bulk: Iterable[bytes] = ()) -> Iterator[bytes]:
        """Raises the gateway's error as an `Error`, or what reading `bulk` has raised."""
        number, request = next(self._numbers), sized(pickle.dumps(args, 5))
        call = self._calls[number] = _Call()
        try:
            if self.lost:
                raise Disconnected(self.lost)
            if bulk or len(request) > MAX_BODY:
                in_background(self._request, number, call, name, itertools.chain([request], bulk))
            else:
                self._send_whole(number, request, name)
            yield from self._receive(number, call)
        except BaseException:
            self._send(CallAborted(number))
            raise
        finally:
            self._end(number, Error())

    def close(self, reason: str) -> None:
        self.lost = self.lost or reason
        for number in list(self._calls):
            self._end(number, Disconnected(self.lost))
        self._outgoing.put(b"")

    def _request(self, number: int, call: _Call, name: str, pieces: Iterable[bytes]) -> None:
        try:
            self._send_all(number, call, pieces, name)
        except Exception as error:  # or the call would never end
            self._end(number, error if isinstance(error, Error) else PlacementError(str(error)))

    def _answer(self, number: int, call: _Call, name: str) -> None:
        assert self._handler is not None
        try:
            bulk = io.BufferedReader(_Reader(self._receive(number, call)))
            args = pickle.loads(read_sized(bulk.read))
            answer = self._handler(name, args, bulk)
            if isinstance(answer, Iterator):
                self._send_all(number, call, answer)
            elif len(data := json.dumps(answer).encode()) > MAX_BODY:
                self._send_all(number, call, [data])
            else:
                self._send_whole(number, data)
        except Exception as error:
            log_error(f"answer the call {name}")
            text = str(error) if isinstance(error, Error) else f"on {socket.gethostname()}: {error!r}"
            self._send(CallAborted(number, text, isinstance(error, UsageError)))
        self._end(number, Error())

    def _send_all(self, number: int, call: _Call, pieces: Iterable[bytes], name: str = "") -> None:
        cut = (data[at : at + MAX_BODY] for data in pieces for at in range(0, len(data), MAX_BODY))
        for piece in itertools.chain(cut, [b""]):
            call.room.acquire()
            if call.is_over:
                return
            self._send(CallPiece(number, name), piece)
            name = ""

    def _send_whole(self, number: int, data: bytes, name: str = "") -> None:
        """In one packet, as a second would wait for a round trip."""
        self._outgoing.put(frame(CallPiece(number, name), data) + frame(CallPiece(number)))

    def _receive(self, number: int, call: _Call) -> Iterator[bytes]:
        for count, piece in enumerate(iter(call.arrived.get, b""), 1):
            if isinstance(piece, Error):
                raise piece
            if count % _TAKEN_AT_ONCE == 0:
                self._send(CallTaken(number))
            yield piece

    def _end(self, number: int, error: Error) -> None:
        if call := self._calls.pop(number, None):
            call.is_over = True
            call.room.release()
            call.arrived.put(error)

    def _send(self, message: Message, body: bytes = b"") -> None:
        if not self.lost:
            self._outgoing.put(frame(message, body))

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._outgoing.get():
                self._stream.sendall(data)
            self._stream.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        try:
            with self._stream, contextlib.suppress(OSError):
                for message, body in frames(iter(lambda: self._stream.recv(MAX_BODY), b"")):
                    self._hear(message, body)
        finally:
            self.close("the connection has ended")

    def _hear(self, message: Message, body: bytes) -> None:
        match message:
            case CallPiece(number, name):
                if name and self._handler:
                    self._calls[number] = _Call()
                    in_background(self._answer, number, self._calls[number], name)
                if call := self._calls.get(number):
                    call.arrived.put(body)
            case CallTaken(number) if call := self._calls.get(number):
                call.room.release(_TAKEN_AT_ONCE)
            case CallAborted(number, text, is_usage):
                self._end(number, (UsageError if is_usage else PlacementError)(text))


def frames(pieces: Iterable[bytes]) -> Iterator[Frame]:
    decoder = Decoder()
    for piece in pieces:
        yield from decoder.feed(piece)


class _Reader(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def in_background(work: Callable[..., object], *args: object) -> threading.Thread:
    (thread := threading.Thread(target=work, args=args, name="torchgang-login", daemon=True)).start()
    return thread
