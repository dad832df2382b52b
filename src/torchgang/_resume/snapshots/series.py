"""The snapshots of the loops that train one set of objects: taking them, storing them, and the budget."""

import contextlib
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from torchgang._protocol import messages, snapshots
from torchgang._protocol.snapshots import OWN, Header, Progress
from torchgang._resume.peers import Peers, empty
from torchgang._resume.snapshots import schedule, sources
from torchgang._resume.snapshots.files import RankFiles
from torchgang._resume.snapshots.packing import Packer, checksum
from torchgang._resume.snapshots.replicas import ReplicatedState
from torchgang._serialize import tensors
from torchgang._worker import channel, gpu
from torchgang._worker.checkpoints import transfer
from torchgang._worker.context import context

_MOST_MIRRORED = 16 << 20
_REVIEW_BYTES = 192
_SLOW = 0.01  # seconds
_FIRST_COST, _FIRST_SPEED = 0.002, 2e9  # seconds, and bytes a second into new pages

Pack = Callable[[Packer], object]


class SnapshotSeries:
    """All ranks call its methods at the same steps."""

    def __init__(self, name: str, link: channel.BlockingLink) -> None:
        self.peers = peers = Peers(link.rank)
        self.round, self.every_step = -1, False
        alone = peers.size == 1 and (link.rank or context().world_size > 1)
        self._name = f".steps-{name}-rank-{link.rank}" if alone else f".steps-{name}"
        self._link, self._told = link, set[str]()
        lent = None
        if isinstance(link, channel.Channel):
            lent = link.ask(messages.OpenSnapshots(*link.key, link.rank, self._name), messages.SnapshotFiles)
        self._files = RankFiles(lent.paths if lent else [], self._tell)
        own = sources.Holdings(lent.node if lent else str(link.rank), self._files.find_whole())
        holdings = peers.gather(own)
        self._nodes = [holding.node for holding in holdings]
        self._here = [rank for rank, node in enumerate(self._nodes) if node == own.node]
        self._first_node = [rank for rank, node in enumerate(self._nodes) if node == self._nodes[0]]
        self._files.ranks_here = len(self._here)
        most_here = max(Counter(self._nodes).values())
        self._mirror_distance = most_here % peers.size if lent else 0
        self.found = sources.newest(self._name, holdings, peers)
        self._is_from_storage, self._in_memory = bool(self.found and self.found.name), False
        self._taken: deque[Progress] = deque(maxlen=2)
        self._saving: transfer.Saving | None = None
        self._snapshot_at = self._store_at = time.monotonic()
        self._snapshot_stall = self._store_stall = self._store_time = self._review_stall = 0.0

    @property
    def since_store(self) -> float:
        return time.monotonic() - self._store_at

    def go_on_from(self, progress: Progress | None, since_store: float) -> None:
        """A job whose attempts are all short must still store a snapshot now and then."""
        self._files.keep_only(progress)
        self.found, self._store_at = None, time.monotonic() - since_store

    def review(
        self, per_step: float, last_steps: int, replicated: ReplicatedState, pack: Pack
    ) -> schedule.Decision:
        if not self._snapshot_stall:
            size = sum(packer.finish() for packer in self._pack(replicated, pack))
            self._snapshot_stall = self._store_stall = _FIRST_COST + size / _FIRST_SPEED
        sample, now = replicated.sample(), time.monotonic()
        if self._saving:
            self._store_time = self.since_store if self._saving.done() else math.inf
            self._saving = self._saving if self._store_time == math.inf else None
        stalls = self._snapshot_stall, self._store_stall, self._store_time, self._review_stall
        own = (
            (per_step, now - self._snapshot_at, self.since_store, *stalls),
            sample,
            self._files.outlive_worker,
        )
        measures, samples, in_memory = zip(*self.peers.gather(own, _REVIEW_BYTES), strict=True)
        self._review_stall = time.monotonic() - now
        self._in_memory = all(in_memory)
        replicated.trusted &= len(set(samples)) == 1
        self.every_step = self.peers.size > 1 and replicated.is_on_gloo and self._in_memory
        if (
            self.every_step
            and self._taken
            and last_steps > 8
            and self._snapshot_stall > max(_SLOW, per_step / 3)
        ):
            self._tell("snapshots take a large share of each step. Does tg.steps keep a list that grows?")
        ranks = [schedule.Measures(*each) for each in measures]
        return schedule.decide(ranks, last_steps, self.every_step, self._in_memory)

    def take(self, step: int, replicated: ReplicatedState, pack: Pack) -> None:
        progress = self.round, step, self._link.key[1]
        if progress in self._taken:
            return
        gpu.synchronize()  # what is queued there is training, and no cost of ours
        began, file, written, sums = time.monotonic(), None, [empty(0)] * 2, [0, 0]
        with self._surviving_a_full_disk():
            file, written, sums = self._files.write(self._pack(replicated, pack))
        mirror, rank, size = empty(0), self.peers.rank, self.peers.size
        if self._mirror_distance:
            own = written[OWN] if len(written[OWN]) <= _MOST_MIRRORED else empty(0)
            mirror = self.peers.pass_on(own, self._mirror_distance)
        header = Header(
            *progress,
            rank=rank,
            ranks=size,
            node=self._here[0],
            stripes=len(self._here),
            sample=replicated.sample(),
            sizes=[*map(len, written), len(mirror)],
            sums=[*sums, checksum(mirror)],
            mirrored=(rank - self._mirror_distance) % size if len(mirror) else None,
        )
        if file:
            with self._surviving_a_full_disk():
                self._files.seal(file, header, mirror)
        self._taken.append(progress)
        self._snapshot_at = time.monotonic()
        self._snapshot_stall = self._snapshot_at - began

    def store(self, progress: Progress | None = None) -> transfer.Saving:
        """In the background. By default the latest snapshot."""
        progress = progress or self._taken[-1]
        file, began = self._files.holding(progress), time.monotonic()

        def write(part: Any) -> None:
            if not (file and file.header):
                raise _NoSnapshot
            header, start, end = snapshots.stored_form(file.header)
            part.write(header.encode())
            part.write(tensors.memory_of(file.memory.untyped_storage())[start:end])

        self._saving, label = transfer.Saving.settled(False), snapshots.label(progress)
        with contextlib.suppress(_NoSnapshot):  # the user has been told
            self._saving = transfer.save(write, series=self._name, per_rank=self.peers.size > 1, label=label)
        self._store_at = time.monotonic()
        self._store_stall = self._store_at - began
        return self._saving

    def mark_end(self) -> None:
        self._files.mark_end()

    def close(self) -> None:
        """Another set of objects is trained now, and needs the memory.

        The older snapshot is stored, so that after a restart the loop takes a step, and sets its variables.
        """
        if not self._taken:
            return
        has_older = self._in_memory and len(self._taken) == 2 and self._taken[0][0] == self._taken[1][0]
        is_stored = self._is_from_storage and len(self._taken) == 1
        if not is_stored and not self.store(self._taken[0] if has_older else None).result():
            return
        if isinstance(self._link, channel.Channel):
            self._link.send(messages.DropSnapshots(*self._link.key, self._name))

    def _pack(self, replicated: ReplicatedState, pack: Pack) -> list[Packer]:
        replicas, stripe = replicated.divide(self._here.index(self.peers.rank), len(self._here))
        pack(own := Packer(replicas))
        own.add("stripes", self._first_node if replicas.tensors else [])
        return [stripe, own]

    @contextlib.contextmanager
    def _surviving_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._tell(f"tg.steps has no room for a snapshot ({error.strerror}). The last one stands")

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            print(f"torchgang: rank {self._link.rank}: {text}\n", end="", file=sys.stderr)


class _NoSnapshot(Exception):
    pass
