"""A job's events that its caller has yet to take."""

import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from torchgang._protocol.frames import MAX_BODY, pieces
from torchgang._protocol.messages import WINDOW


class Backlog:
    """A job that outruns its caller waits, as it would for a slow disk, but not while that is away."""

    def __init__(self, folder: Path) -> None:
        self._changed = threading.Condition()
        self._memory = bytearray()  # comes before what is on disk
        self._disk = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (closed by read)
        self._start = self._end = 0  # of what is on disk
        self._allowed = WINDOW
        self._is_connected, self._is_whole = True, False

    def set_connected(self, is_connected: bool) -> None:
        with self._changed:
            self._is_connected = is_connected
            self._changed.notify_all()

    def add(self, data: bytes, is_last: bool = False) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._is_connected or self._size < self._allowed or self._is_unread
            )
            if not self._is_unread and (self._end or len(self._memory) >= WINDOW) and not self._spill(data):
                self._changed.wait_for(lambda: not self._size or self._is_unread)  # nothing is dropped
            if not self._is_unread and not self._end:
                self._memory += data
            if not self._is_connected:
                self._allowed = self._size + WINDOW
            self._is_whole |= is_last
            self._changed.notify_all()

    def read(self) -> Iterator[bytes]:
        try:
            while data := self._take():
                yield data
        finally:
            self.close()

    def close(self) -> None:
        """No one will read any more."""
        with self._changed:
            self._disk.close()
            self._changed.notify_all()

    @property
    def _is_unread(self) -> bool:
        return self._disk.closed

    @property
    def _size(self) -> int:
        return len(self._memory) + self._end - self._start

    def _spill(self, data: bytes) -> bool:
        try:
            self._disk.seek(self._end)
            if self._disk.write(data) < len(data):
                return False
        except OSError:
            return False
        self._end += len(data)
        return True

    def _take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._size or self._is_whole or self._is_unread)
            data = bytes(self._memory[:MAX_BODY])
            del self._memory[:MAX_BODY]
            if not data and self._end:
                data = next(pieces(self._disk, self._start, self._end - self._start), b"")
                self._start += len(data)
                if self._start == self._end and not self._is_unread:
                    self._start = self._end = self._disk.truncate(0)
                    self._allowed = WINDOW
            self._changed.notify_all()
            return data
