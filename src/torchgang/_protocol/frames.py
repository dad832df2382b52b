"""A frame is two lengths, a JSON message, and an opaque body."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import IO

from torchgang._protocol.messages import Message, ProtocolError, decode, encode

MAX_MESSAGE = 16 << 20
MAX_BODY = 1 << 20
_LENGTHS = struct.Struct("!II")

Frame = tuple[Message, bytes]


def frame(message: Message, body: bytes | memoryview = b"") -> bytes:
    head = encode(message)
    _check(len(head), len(body))
    return b"".join((_LENGTHS.pack(len(head), len(body)), head, body))


def _check(head: int, body: int) -> None:
    if head > MAX_MESSAGE or body > MAX_BODY:
        raise ProtocolError(f"oversized frame ({head} + {body} bytes)")


class Decoder:
    """Turns bytes, cut anywhere, into frames. It raises nothing but `ProtocolError`."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def missing(self) -> int:
        """So many bytes can be fed without going past the end of the next frame."""
        known = sum(_LENGTHS.unpack_from(self._buffer)) if len(self._buffer) >= _LENGTHS.size else 0
        return int(_LENGTHS.size + known - len(self._buffer))

    def feed(self, data: bytes) -> Iterator[Frame]:
        self._buffer += data
        while len(self._buffer) >= _LENGTHS.size:
            head, body = _LENGTHS.unpack_from(self._buffer)
            _check(head, body)
            middle = _LENGTHS.size + head
            if len(self._buffer) < middle + body:
                return
            with memoryview(self._buffer) as view:
                parts = bytes(view[_LENGTHS.size : middle]), bytes(view[middle : middle + body])
            del self._buffer[: middle + body]
            yield decode(parts[0]), parts[1]


def pieces(file: IO[bytes], offset: int = 0, size: int = 1 << 62) -> Iterator[bytes]:
    """Bodies for frames. They end early if the file is closed."""
    end = offset + size
    while not file.closed and (piece := os.pread(file.fileno(), min(MAX_BODY, end - offset), offset)):
        offset += len(piece)
        yield piece
