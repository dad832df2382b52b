"""How a part's bytes leave a worker: into memory that its supervisor holds, which is used again each time."""

from __future__ import annotations

import mmap
import os
from typing import Any

from torchgang._os import descriptors, memory
from torchgang._os.system import LINUX
from torchgang._protocol import messages as m
from torchgang._worker.channel import BlockingLink, Channel
from torchgang._worker.checkpoints.requests import Reply

_LEAST, _STEP = 1 << 20, 32 << 20  # the buffer grows by doubling, and then in steps
_ALWAYS = 16 << 20  # so much is taken however short memory is
_TELL_EVERY = 8 << 20
_MOST_MARKS = 50_000  # in one message

_buffer: _Buffer | None = None


class Outlet:
    """The file that a part is written to."""

    _released = False

    def write(self, data: Any) -> int:
        view = memoryview(data)
        # Torch's writer ends its archive when it is collected, even after an error.
        if view.nbytes and not self._released:
            self._put(view.cast("B"))
        return view.nbytes

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        """The part is whole."""

    def release(self) -> None:
        self._released = True

    def _put(self, data: memoryview) -> None:
        raise NotImplementedError


class Streamed(Outlet):
    """Its bytes go out as chunks, for a worker that has no supervisor."""

    def __init__(self, channel: BlockingLink) -> None:
        self._send = channel.writer(m.CHECKPOINT)
        channel.send(m.Chunk(*channel.key, m.CHECKPOINT, channel.rank))

    def _put(self, data: memoryview) -> None:
        self._send(data)


class Buffered(Outlet):
    """Its bytes go into the buffer. If memory is short, they pass through it in several rounds."""

    def __init__(self, channel: Channel, series: str, per_rank: bool, eager: bool) -> None:
        """`eager`: the supervisor starts on the first bytes, which takes CPU time from the copying."""
        global _buffer
        self._buffer = _buffer = _buffer or _Buffer(channel.assignment.buffer_fd)
        self._channel, self._about, self._eager = channel, (series, per_rank), eager
        self._size = self._told = self._position = 0
        self._may_grow = True
        self._marks: list[list[int]] = []
        self._buffer.wait_until_drained()

    def mark(self, ahead: int, what: int) -> None:
        """One of `Filled.marks`, so many bytes past those that have been written."""
        self._marks.append([self._position + ahead, what])
        if len(self._marks) >= _MOST_MARKS and not self._released:
            self._tell(0)

    def finish(self) -> None:
        self._hand_over(full=False)

    def _put(self, data: memoryview) -> None:
        rest, self._position = data, self._position + len(data)
        while rest:
            if self._size == self._buffer.size:
                self._may_grow = self._may_grow and self._buffer.grow()
                if not self._may_grow:
                    self._hand_over(full=True)
                    self._buffer.wait_until_drained()
                    self._size = self._told = 0
            count = min(len(rest), self._buffer.size - self._size, _TELL_EVERY)
            self._buffer.put(self._size, rest[:count])
            self._size, rest = self._size + count, rest[count:]
            if self._eager and self._size - self._told >= _TELL_EVERY:
                self._told = self._size
                self._tell(0)

    def _hand_over(self, full: bool) -> None:
        reply = Reply()
        self._tell(reply.id, full)
        self._buffer.drained = reply

    def _tell(self, number: int, full: bool = False) -> None:
        channel, marks, self._marks = self._channel, self._marks, []
        channel.send(m.Filled(*channel.key, channel.rank, number, *self._about, self._size, full, marks))


def give_memory_back() -> None:
    """Training needs it more than the next save does. The caller knows that no save is being written."""
    buffer = _buffer
    if buffer and buffer.size > _ALWAYS and buffer.is_drained and memory.spare() < 0:
        buffer.empty()


class _Buffer:
    def __init__(self, fd: int) -> None:
        self.size = 0
        self.drained: Reply | None = None
        self._fd = fd
        self._map: mmap.mmap | None = None  # a copy into it is over twice as fast as a `write`

    @property
    def is_drained(self) -> bool:
        return self.drained is None or self.drained.arrived.is_set()

    def wait_until_drained(self) -> None:
        if self.drained:
            self.drained.wait()

    def grow(self) -> bool:
        """It leaves as much memory to spare as it takes itself."""
        size = self.size + min(max(self.size, _LEAST), _STEP)
        if size > _ALWAYS and LINUX and memory.spare() - (size - self.size) < size:
            return False
        try:
            if LINUX:  # elsewhere a map cannot grow, and the buffer is a file on disk
                descriptors.reserve(self._fd, self.size, size)
                if self._map is None:
                    self._map = mmap.mmap(self._fd, size)
                else:
                    self._map.resize(size)
        except OSError:
            if not self.size:
                raise
            return False
        self.size = size
        return True

    def put(self, offset: int, data: memoryview) -> None:
        if self._map is not None:
            self._map[offset : offset + len(data)] = data
            return
        while data:
            count = os.pwrite(self._fd, data, offset)
            offset, data = offset + count, data[count:]

    def empty(self) -> None:
        if self._map is not None:
            self._map.close()
        self._map, self.size = None, 0
        os.ftruncate(self._fd, 0)
