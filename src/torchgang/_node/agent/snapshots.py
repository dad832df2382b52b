"""The memory in which workers leave the snapshots of `tg.steps`. It outlives them and their attempt."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from torchgang._os import unnamed_file
from torchgang._os.reactor import Reactor
from torchgang._protocol import messages as m
from torchgang._protocol import snapshots
from torchgang._protocol.frames import Frame, pieces
from torchgang._protocol.link import Link
from torchgang._protocol.window import Sender

_GENERATIONS = 2  # one stays whole while the other is written


class Snapshots:
    """Those of all the agent's jobs."""

    def __init__(self, reactor: Reactor, controller: Link) -> None:
        self._controller, self._reader = controller, reactor.executor("snapshots", lambda error: None)
        self._jobs: dict[str, _JobSnapshots] = {}
        self._uploads: dict[str, Sender] = {}

    def open(self, request: m.OpenSnapshots, local_rank: int) -> m.SnapshotFiles:
        return self._jobs.setdefault(request.job, _JobSnapshots()).open(request, local_rank)

    def report(self, job: str, attempt: int) -> None:
        if job in self._jobs:
            self._controller.send(self._jobs[job].report(job, attempt))

    def handle(self, message: m.Message) -> bool:
        """Return whether the message was for them."""
        match message:
            case m.StoreSnapshots() if message.job in self._jobs:
                upload = self._uploads[message.job] = Sender(self._controller, self._reader, shares_link=True)
                upload.stream(self._jobs[message.job].frames(message))
            case m.WindowUpdate(window=m.DATA) if message.job in self._uploads:
                self._uploads[message.job].resume(message.size)
            case m.DropSnapshots(series=""):
                self._jobs.pop(message.job, None)
                if message.job in self._uploads:
                    self._uploads.pop(message.job).close()
            case m.DropSnapshots() if message.job in self._jobs:
                self._jobs[message.job].drop(message.series)
            case _:
                return False
        return True

    def resume(self) -> None:
        for upload in self._uploads.values():
            upload.resume()


class _JobSnapshots:
    """The files close with their last reference."""

    def __init__(self) -> None:
        self._name = os.urandom(8).hex()
        self._files: dict[tuple[str, int], list[IO[bytes]]] = {}  # by series and local rank
        self._ranks: dict[str, int] = {}  # that has opened each series

    def open(self, request: m.OpenSnapshots, local_rank: int) -> m.SnapshotFiles:
        """Without paths if there are no more descriptors."""
        key, self._ranks[request.series] = (request.series, local_rank), request.rank
        with contextlib.suppress(OSError):
            if key not in self._files:
                self._files[key] = [unnamed_file.in_memory("torchgang-snapshot") for _ in range(_GENERATIONS)]
        paths = list(map(unnamed_file.path_of, self._files.get(key, ())))
        return m.SnapshotFiles(request.job, request.attempt, request.rank, self._name, paths)

    def drop(self, series: str) -> None:
        self._files = {key: files for key, files in self._files.items() if key[0] != series}

    def report(self, job: str, attempt: int) -> m.SnapshotsHeld:
        whole = [(series, header) for series, _, header in self._whole()]
        held = [
            m.HeldSnapshot(series, snapshots.label(each.progress), each.ranks, each.ended)
            for series, each in whole
        ]
        return m.SnapshotsHeld(job, attempt, held, any(header.attempt == attempt for _, header in whole))

    def frames(self, order: m.StoreSnapshots) -> Iterator[Frame]:
        """Each as a rank would send its part of a checkpoint."""
        for series, file, whole in list(self._whole()):
            if order.labels.get(series) != (label := snapshots.label(whole.progress)):
                continue
            header, start, end = snapshots.stored_form(whole)
            rank = header.rank if header.ranks > 1 else self._ranks[series]
            chunk, total = m.Chunk(order.job, order.attempt, m.CHECKPOINT, rank), 0
            yield chunk, header.encode()
            for piece in pieces(file, start, end - start):
                total += sum(memoryview(piece).cast("q"))
                yield chunk, piece
            is_damaged = (total - sum(header.sums)) % 2**64 != 0
            if is_damaged:
                yield m.Remark(order.job, order.attempt, f"rank {rank}'s last snapshot is damaged"), b""
            yield (
                m.Save(
                    order.job, order.attempt, rank, 0, header.ranks > 1, series, label, abandoned=is_damaged
                ),
                b"",
            )

    def _whole(self) -> Iterator[tuple[str, IO[bytes], snapshots.Header]]:
        for (series, _), files in self._files.items():
            for file in files:
                with contextlib.suppress(snapshots.DamagedSnapshot):
                    if header := snapshots.read_header(file.fileno()):
                        yield series, file, header
