"""Flow control: bulk is sent only as fast as its receiver deals with it."""

from collections import Counter, deque
from collections.abc import Iterator

from torchgang._os.reactor import Executor
from torchgang._protocol.frames import MAX_BODY, Frame
from torchgang._protocol.link import Link
from torchgang._protocol.messages import OUTPUT, WINDOW, AttemptMessage, Message, WindowUpdate

_MOST_FRAMES = 200  # in one batch


class Sender:
    """Sends streams in order. It reads them in the executor, while the window and the link have room."""

    def __init__(self, link: Link, executor: Executor, window: float = WINDOW) -> None:
        self._link, self._executor, self._room = link, executor, window
        self._streams: deque[Iterator[Frame]] = deque()
        self._reading = self._closed = False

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
        has_room = self._room > 0 and self._link.flushed and not self._link.closed
        if self._streams and has_room and not self._reading and not self._closed:
            self._reading = True
            self._executor.run(self._read, self._write)

    def close(self) -> None:
        self._closed = True

    def _read(self) -> list[Frame]:
        batch: list[Frame] = []
        size = 0
        while self._streams and size < MAX_BODY and len(batch) < _MOST_FRAMES:
            if frame := next(self._streams[0], None):
                batch.append(frame)
                size += len(frame[1])
            else:
                self._streams.popleft()
        return batch

    def _write(self, batch: list[Frame]) -> None:
        if self._closed:
            return
        for message, body in batch:
            self._room -= len(body)
            self._link.send(message, body)
        self._reading = False
        self.resume()


class Receipts:
    """Counts what a receiver has dealt with, so that one `WindowUpdate` answers many frames."""

    def __init__(self, output_window: int = WINDOW) -> None:
        self._output_window = output_window
        self._sizes: Counter[str] = Counter()

    def add(self, message: AttemptMessage, size: int, window: str) -> WindowUpdate | None:
        self._sizes[window] += size
        if self._sizes[window] < (self._output_window // 2 if window == OUTPUT else WINDOW // 8):
            return None
        return WindowUpdate(message.job, message.attempt, self._sizes.pop(window), window)
