"""Flow control: bulk is sent only as fast as its receiver deals with it."""

from collections import Counter, deque
from collections.abc import Iterator

from torchgang._os.reactor import Executor
from torchgang._protocol.frames import MAX_BODY, Frame, frame
from torchgang._protocol.link import Link
from torchgang._protocol.messages import OUTPUT, WINDOW, AttemptMessage, Chunk, Message, Output, WindowUpdate

_FRAME_COST = 1024  # the memory that a waiting frame takes beyond its body


def cost(message: Message, body: bytes) -> int:
    """Return how much of a window the frame takes."""
    return len(body) + _FRAME_COST if isinstance(message, Chunk | Output) else 0


class Sender:
    """Sends streams in order. It reads them in the executor, while the window and the link have room."""

    def __init__(
        self, link: Link, executor: Executor, window: float = WINDOW, shares_link: bool = False
    ) -> None:
        """`shares_link`: other bulk may keep the link from ever being empty."""
        self._shares_link = shares_link
        self._link, self._executor, self._room = link, executor, window
        self._streams: deque[Iterator[Frame]] = deque()
        self._reading = self._closed = False
        self._batch_cost = 0

    def send(self, message: Message) -> None:
        if message.bulk and (self._streams or self._reading):
            self.stream(iter([(message, b"")]))
        else:
            self._link.send(message)

    def stream(self, frames: Iterator[Frame]) -> None:
        self._streams.append(frames)
        self.resume()

    def resume(self, acknowledged: int = 0) -> None:
        """Call it after a `WindowUpdate`, and when the link has drained."""
        self._room += acknowledged
        link_is_free = not self._link.congested if self._shares_link else self._link.flushed
        has_room = self._room > 0 and link_is_free and not self._link.closed
        if self._streams and has_room and not self._reading and not self._closed:
            self._reading = True
            self._executor.run(self._read, self._write)

    def close(self) -> None:
        self._closed = True

    def _read(self) -> list[bytes]:
        """Frames are encoded here too, so that an error is the executor's."""
        batch: list[bytes] = []
        self._batch_cost = 0
        while self._streams and self._batch_cost < MAX_BODY:
            if parts := next(self._streams[0], None):
                batch.append(frame(*parts))
                self._batch_cost += cost(*parts)
            else:
                self._streams.popleft()
        return batch

    def _write(self, batch: list[bytes]) -> None:
        if self._closed:
            return
        self._room -= self._batch_cost
        for data in batch:
            self._link.send_frame(data, bulk=True)
        self._reading = False
        self.resume()


class Receipts:
    """Counts what a receiver has dealt with, so that one `WindowUpdate` answers many frames."""

    def __init__(self, output_window: int = WINDOW) -> None:
        self._output_window = output_window
        self._sizes: Counter[str] = Counter()

    def add(self, message: AttemptMessage, body: bytes, window: str) -> WindowUpdate | None:
        self._sizes[window] += cost(message, body)
        if self._sizes[window] < (self._output_window // 2 if window == OUTPUT else WINDOW // 8):
            return None
        return WindowUpdate(message.job, message.attempt, self._sizes.pop(window), window)
