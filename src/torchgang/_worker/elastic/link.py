"""How a worker that torch's elastic agent has started reaches the relay of its checkpoints."""

import functools
import socket
from dataclasses import replace

from torchgang._os import descriptors
from torchgang._os.unnamed_file import UnnamedFile
from torchgang._protocol.messages import Chunk, Forget, Load, Loaded, Message
from torchgang._worker.channel import BlockingLink, Handler


@functools.cache
def address(reports: str) -> str:
    """Of the relay's socket."""
    return descriptors.socket_path(reports, ".checkpoints")


class RelayLink(BlockingLink):
    """Connects at its first use, and keeps the parts that arrive until their checkpoint is forgotten."""

    def __init__(self, reports: str, rank: int, attempt: int, handler: Handler) -> None:
        super().__init__(-1, "torchrun", attempt, rank)
        self._reports, self._handler = reports, handler
        self._arriving = UnnamedFile()
        self._holds: dict[int, int] = {}  # of the loads that are under way
        self._parts: dict[int, list[UnnamedFile]] = {}  # by hold

    def send(self, message: Message, body: bytes | memoryview = b"") -> None:
        if self._fd < 0:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(address(self._reports))
                connection.setblocking(True)  # the user may have set a default time-out
                self._fd = connection.detach()
            self._listen(self._on_frame)
        if isinstance(message, Load):
            self._holds[message.id] = message.hold
        elif isinstance(message, Forget):
            self._parts.pop(message.id, None)
        super().send(message, body)

    def _on_frame(self, message: Message | None, body: bytes) -> None:
        if isinstance(message, Chunk):
            self._arriving.write(body)
        elif isinstance(message, Loaded) and message.id in self._holds:
            part, self._arriving = self._arriving, UnnamedFile()
            part.write(b"")  # an empty one has no chunks
            self._parts.setdefault(self._holds.pop(message.id), []).append(part)
            self._handler(replace(message, path=part.path))
        else:
            self._handler(message)
