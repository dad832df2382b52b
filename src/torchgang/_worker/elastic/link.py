"""How a worker that torch's elastic agent has started reaches the supervisor of its checkpoints."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import IO

from torchgang._protocol.frames import MAX_BODY, Decoder, frame
from torchgang._protocol.messages import Chunk, Loaded, Message


def address(reports: str) -> str:
    """Through a descriptor, because a socket's path has room for only 107 bytes."""
    return f"/proc/self/fd/{_opened(reports)}/.checkpoints"


@functools.cache
def _opened(folder: str) -> int:
    return os.open(folder, os.O_RDONLY)


class GuestLink:
    """What `checkpoints` needs of a `Channel`. It connects at its first use."""

    interrupted = False

    def __init__(
        self, reports: str, rank: int, attempt: int, hear: Callable[[Message | None], object]
    ) -> None:
        self.key, self.rank = ("torchrun", attempt), rank
        self._reports, self._hear = reports, hear
        self._pid = os.getpid()
        self._socket: socket.socket | None = None

    @property
    def mine(self) -> bool:
        return os.getpid() == self._pid

    def send(self, message: Message, body: bytes | memoryview = b"") -> None:
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(address(self._reports))
            threading.Thread(target=self._listen, args=[self._socket], daemon=True).start()
        self._socket.sendall(frame(message, body))

    def writer(self, stream: str) -> Callable[[memoryview], None]:
        def write(data: memoryview) -> None:
            for start in range(0, len(data), MAX_BODY):
                self.send(Chunk(*self.key, stream, self.rank), data[start : start + MAX_BODY])

        return write

    def _listen(self, connection: socket.socket) -> None:
        decoder = Decoder()
        arriving: IO[bytes] | None = None
        with contextlib.suppress(OSError):
            while data := connection.recv(MAX_BODY):
                for message, body in decoder.feed(data):
                    if isinstance(message, Chunk):
                        arriving = arriving or tempfile.TemporaryFile()  # noqa: SIM115 (until the next load)
                        arriving.write(body)
                        continue
                    if isinstance(message, Loaded) and arriving:
                        arriving.flush()
                        self._loaded, arriving = arriving, None
                        message = replace(message, path=f"/proc/self/fd/{self._loaded.fileno()}")
                    self._hear(message)
        self._hear(None)
