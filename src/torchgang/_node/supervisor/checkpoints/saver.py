"""Taking one rank's parts out of the buffer that it shares with the supervisor, so that they outlive it."""

import contextlib
import os
import queue
from collections.abc import Iterator
from dataclasses import replace

from torchgang._checkpoint.checksums import FillingChecksum
from torchgang._checkpoint.storage import NewFile, is_full
from torchgang._checkpoint.store import STAYS
from torchgang._node.supervisor.checkpoints.direct import DirectRoute, DirectStorage
from torchgang._node.supervisor.checkpoints.thread_link import ThreadLink
from torchgang._os.reactor import Callback
from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.messages import CHECKPOINT, Chunk, Drained, Filled, MakeRoom, Remark, Save
from torchgang._spec.errors import logged

_PIECE = 2 << 20


class PartSaver:
    def __init__(self, link: ThreadLink, route: DirectRoute, buffer: int) -> None:
        self._link, self._route, self._buffer = link, route, buffer
        # A worker that is ahead waits for `Drained`, so this stays short.
        self._orders: queue.SimpleQueue[Filled | Save | Callback] = queue.SimpleQueue()
        self._helper = _Helper(link)
        link.start(self._run)

    def put(self, order: Filled | Save) -> None:
        self._orders.put(order)

    def finish(self, then: Callback) -> None:
        """The worker has ended. The loop calls `then` when all that it has saved has left the node."""
        self._orders.put(then)

    def _run(self) -> None:
        link, part, last = self._link, None, None
        while isinstance(order := self._orders.get(), Filled | Save):
            if isinstance(order, Filled):
                part = part or _Part(link, self._route, self._buffer, self._helper, order)
                part.marks += order.marks
                part.take(order.size)
                last = order if order.id else None
                if order.full:
                    part.wrap()
                    link.tell(Drained(*order.key))
            else:
                link.send(part.finish(order) if part else order)
                if last and not last.full:  # only now, as a part that has failed is read again
                    link.tell(Drained(*last.key))
                part = last = None
        if part:
            link.send(part.finish(Save(*part.first.key, abandoned=True)))
            link.send(Remark(*link.key, f"a checkpoint was cut short. {STAYS}"))
        link.post(order)


class _Helper:
    """A second thread, which prepares a piece while the one before it is being written."""

    def __init__(self, link: ThreadLink) -> None:
        self.pieces = [memoryview(bytearray(_PIECE)) for _ in range(2)]
        self._tasks, self._errors = queue.SimpleQueue[Callback](), queue.SimpleQueue[OSError | None]()
        link.start(self._run)

    @contextlib.contextmanager
    def meanwhile(self, task: Callback) -> Iterator[None]:
        self._tasks.put(task)
        try:
            yield
        finally:
            error = self._errors.get()
        if error:
            raise error

    def _run(self) -> None:
        while True:
            try:
                self._tasks.get()()
                self._errors.put(None)
            except OSError as error:
                self._errors.put(error)


class _Part:
    """It goes straight to the storage if it can, and else through the link."""

    def __init__(
        self, link: ThreadLink, route: DirectRoute, buffer: int, helper: _Helper, first: Filled
    ) -> None:
        self.first = first
        self.marks: list[list[int]] = []
        self._link, self._buffer, self._helper = link, buffer, helper
        place = route.place(first.rank, first.per_rank)
        self._place: DirectStorage | None = place if place and place.staging else None
        self._file: NewFile | None = None
        self._name = self._problem = ""
        self._checksum, self._taken, self._size = FillingChecksum(self.marks), 0, 0
        self._wrapped, self._may_find_room = False, True
        self._unwritten = memoryview(b"")

    def take(self, size: int, last: bool = False) -> None:
        """Pass on what the buffer has up to there."""
        self._size = size
        while not self._problem:
            try:
                with self._link.writing() if self._place else contextlib.nullcontext():
                    self._copy(last)
                return
            except Exception as error:  # each of fsspec's file systems has errors of its own
                self._recover(error)

    def wrap(self) -> None:
        """The worker goes on at the buffer's start."""
        self._taken, self._size, self._wrapped = 0, 0, True

    def finish(self, save: Save) -> Save:
        """Returns what the controller should hear."""
        if not save.abandoned:
            self.take(self._size, last=True)
        if save.abandoned or self._problem:
            self._discard()
            return replace(save, abandoned=True, problem="" if save.abandoned else self._problem)
        return replace(save, checksum=str(self._checksum), staged=self._name)

    def _copy(self, last: bool) -> None:
        if self._place and not self._file:
            self._name = f"part-{os.urandom(8).hex()}"
            self._file = self._place.storage.create(f"{self._place.staging}/{self._name}")
        write = self._file.write if self._file else self._stream
        while self._taken < self._size:
            piece = self._unwritten
            with self._helper.meanwhile(self._prepare):
                if piece:
                    write(piece)
            self._link.moves += 1
        if last:
            write(self._unwritten)
            if self._file:
                self._file.close()

    def _prepare(self) -> None:
        self._helper.pieces.reverse()
        piece = self._helper.pieces[0][: self._size - self._taken]
        if not (count := os.preadv(self._buffer, [piece], self._taken)):
            raise OSError("its buffer has shrunk")
        self._unwritten, self._taken = piece[:count], self._taken + count
        self._checksum.fill_and_add(self._unwritten)

    def _stream(self, piece: memoryview) -> None:
        chunk = Chunk(*self._link.key, CHECKPOINT, self.first.rank)
        for start in range(0, len(piece) or 1, MAX_BODY):  # an empty part has a chunk too
            self._link.stream(chunk, bytes(piece[start : start + MAX_BODY]))

    def _recover(self, error: Exception) -> None:
        """Begin again, after room has been made or through the link. Or give up."""
        again = self._place is not None
        self._discard()
        if is_full(error):
            # Once more even if nothing was removed: that may have been under way for another reason.
            again, self._may_find_room = self._may_find_room, False
            if again:
                self._may_find_room = self._link.ask(MakeRoom, self.first.rank, self.first.series).removed
        else:
            self._place = None
        self._checksum, self._taken, self._unwritten = FillingChecksum(self.marks), 0, memoryview(b"")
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
