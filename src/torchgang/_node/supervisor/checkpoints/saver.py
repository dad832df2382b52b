"""Taking one rank's parts out of the buffer that it shares with the supervisor, so that they outlive it."""

import contextlib
import os
import queue
from collections.abc import Callable
from dataclasses import replace

from torchgang._checkpoint.checksums import Checksum
from torchgang._checkpoint.storage import NewFile, is_full
from torchgang._checkpoint.store import STAYS
from torchgang._node.supervisor.checkpoints.line import Line
from torchgang._node.supervisor.checkpoints.reach import Place, Reach
from torchgang._os.reactor import Callback
from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.messages import CHECKPOINT, Chunk, Drained, Filled, MakeRoom, Remark, Save
from torchgang._spec.errors import logged

_PIECE = 2 << 20


class Saver:
    def __init__(self, line: Line, reach: Reach, buffer: int) -> None:
        self._line, self._reach, self._buffer = line, reach, buffer
        # A worker that is ahead waits for `Drained`, so this stays short.
        self._orders: queue.SimpleQueue[Filled | Save | Callback] = queue.SimpleQueue()
        self._adder = _Adder(line)
        line.start(self._run)

    def put(self, order: Filled | Save) -> None:
        self._orders.put(order)

    def finish(self, then: Callback) -> None:
        """The worker has ended. The loop calls `then` when all that it has saved has left the node."""
        self._orders.put(then)

    def _run(self) -> None:
        line, part, last = self._line, None, None
        while isinstance(order := self._orders.get(), Filled | Save):
            if isinstance(order, Filled):
                part = part or _Part(line, self._reach, self._buffer, self._adder, order)
                part.take(order.size)
                last = order if order.id else None
                if order.full:
                    part.wrap()
                    line.tell(Drained(*order.key))
            else:
                line.send(part.finish(order) if part else order)
                if last and not last.full:  # only now, as a part that has failed is read again
                    line.tell(Drained(*last.key))
                part = last = None
        if part:
            line.send(part.finish(Save(*part.first.key, abandoned=True)))
            line.send(Remark(*line.key, f"a checkpoint was cut short. {STAYS}"))
        line.post(order)


class _Adder:
    """Adds a piece to a checksum while the piece is being written."""

    def __init__(self, line: Line) -> None:
        self._tasks, self._done = queue.SimpleQueue[Callback](), queue.SimpleQueue[object]()
        line.start(self._run)

    def beside(self, write: Callable[[memoryview], object], checksum: Checksum, piece: memoryview) -> None:
        self._tasks.put(lambda: checksum.add(piece))
        try:
            write(piece)
        finally:
            self._done.get()

    def _run(self) -> None:
        while True:
            self._done.put(self._tasks.get()())


class _Part:
    """It goes straight to the storage if it can, and else through the link."""

    def __init__(self, line: Line, reach: Reach, buffer: int, adder: _Adder, first: Filled) -> None:
        self.first = first
        self._line, self._buffer, self._adder = line, buffer, adder
        place = reach.place(first.rank, first.per_rank)
        self._place: Place | None = place if place and place.staging else None
        self._file: NewFile | None = None
        self._name = self._problem = ""
        self._checksum, self._taken, self._size = Checksum(), 0, 0
        self._wrapped, self._may_find_room = False, True
        self._piece = memoryview(bytearray(_PIECE))

    def take(self, size: int, last: bool = False) -> None:
        """Pass on what the buffer has up to there."""
        self._size = size
        while not self._problem:
            try:
                self._copy()
                if last and self._file:
                    self._file.close()
                return
            except Exception as error:  # each of fsspec's file systems has errors of its own
                self._recover(error)

    def wrap(self) -> None:
        """The worker goes on at the buffer's start."""
        self._taken, self._size, self._wrapped = 0, 0, True

    def finish(self, save: Save) -> Save:
        """Returns what the controller should hear."""
        if not save.abandoned:
            if not self._place and not self._checksum.size:
                self._line.stream(Chunk(*self._line.key, CHECKPOINT, save.rank), b"")
            self.take(self._size, last=True)
        if save.abandoned or self._problem:
            self._discard()
            return replace(save, abandoned=True, problem="" if save.abandoned else self._problem)
        return replace(save, checksum=str(self._checksum), staged=self._name)

    def _copy(self) -> None:
        if self._place and not self._file:
            self._name = f"part-{os.urandom(8).hex()}"
            self._file = self._place.storage.create(f"{self._place.staging}/{self._name}")
        while self._taken < self._size:
            count = os.preadv(self._buffer, [self._piece[: self._size - self._taken]], self._taken)
            if not count:
                raise OSError("its buffer has shrunk")
            write = self._file.write if self._file else self._stream
            self._adder.beside(write, self._checksum, self._piece[:count])
            self._taken += count
            self._line.moves += 1

    def _stream(self, piece: memoryview) -> None:
        chunk = Chunk(*self._line.key, CHECKPOINT, self.first.rank)
        for start in range(0, len(piece), MAX_BODY):
            self._line.stream(chunk, bytes(piece[start : start + MAX_BODY]))

    def _recover(self, error: Exception) -> None:
        """Begin again, after room has been made or through the link. Or give up."""
        again = self._place is not None
        self._discard()
        if is_full(error):
            # Once more even if nothing was removed: that may have been under way for another reason.
            again, self._may_find_room = self._may_find_room, False
            if again:
                self._may_find_room = self._line.ask(MakeRoom, self.first.rank, self.first.series).removed
        else:
            self._place = None
        self._checksum, self._taken = Checksum(), 0
        if self._wrapped or not again:
            self._problem = getattr(error, "strerror", None) or f"{type(error).__name__} on its node"

    def _discard(self) -> None:
        if self._file:
            with logged("drop a part"):
                self._file.discard()
        if self._place and self._name:
            with contextlib.suppress(Exception):  # the controller tidies up too
                self._place.storage.remove(f"{self._place.staging}/{self._name}")
        self._file, self._name = None, ""
