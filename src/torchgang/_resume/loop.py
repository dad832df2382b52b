"""One run of a `tg.steps` loop in a worker: going on where the job was, and what happens between batches."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torchgang._resume.data.reader import Reader, set_epoch
from torchgang._resume.random_state import random_state, set_random_state
from torchgang._resume.snapshots.packing import Packer, Section
from torchgang._resume.snapshots.series import SnapshotSeries
from torchgang._resume.snapshots.sources import FoundSnapshot
from torchgang._resume.state import TrainingState
from torchgang._spec.errors import UsageError
from torchgang._worker import carried, shutdown
from torchgang._worker.channel import BlockingLink
from torchgang._worker.context import tell_user
from torchgang._worker.stops import should_stop

_numbers = itertools.count()
_latest: tuple[SnapshotSeries, str | None, list[Callable[[], object]]] | None = (
    None  # with its name and objects
)
_names: set[str] = set()
_runs = 0  # a loop that was left by `break` may never be closed, so only the latest counts as running


class Counts(Protocol):
    step: int
    epoch: int


def run(
    data: Any,
    objects: Sequence[Any],
    epochs: float | None,
    name: str | None,
    view: Counts,
    link: BlockingLink,
) -> Iterator[Any]:
    global _runs
    _runs += 1
    state = TrainingState(objects)
    try:
        yield from _Loop(_series_of(objects, name, link), state, data, epochs).batches(view)
    finally:
        state.watch.close()


def _series_of(objects: Sequence[Any], name: str | None, link: BlockingLink) -> SnapshotSeries:
    """A loop over the same objects as the last one is its next round. Any other has a series of its own."""
    global _latest
    if _latest is None or (name, [*map(id, objects)]) != (_latest[1], [id(each()) for each in _latest[2]]):
        if name in _names:
            raise UsageError(f"An earlier tg.steps loop had name={name!r}. Give each its own.")
        if _latest:
            _check_rounds()
            _latest[0].close()
        shutdown.checks.add(_check_rounds)
        _names.update(filter(None, [name]))
        series = SnapshotSeries(f"named-{name}" if name else str(next(_numbers)), link)
        _latest = series, name, list(map(_reference, objects))
    _latest[0].round += 1
    return _latest[0]


def _check_rounds() -> None:
    """An outer loop may count, or stop early, in another way when its finished rounds are empty."""
    if _latest and (found := _latest[0].found) and found.progress[0] > _latest[0].round:
        raise UsageError(
            f"The job was in run {found.progress[0] + 1} of its tg.steps loop, but after the restart the "
            f"code around it has ended after {_latest[0].round + 1}, so training is unfinished. Call "
            "tg.steps once, with epochs=, and give it the values that decide when to stop."
        )


def _reference(value: object) -> Callable[[], object]:
    """A weak one where that can be, so that a model which the user deletes leaves the GPU."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class _Loop:
    def __init__(self, series: SnapshotSeries, state: TrainingState, data: Any, epochs: float | None) -> None:
        self._series, self._state, self._data, self._epochs = series, state, data, epochs
        self._reader = Reader(data, series.peers.rank, series.peers.size)
        self._epoch = self._step = 0
        self._reviewed, self._reviewed_at, self._review_in = 0, 0.0, 1

    def batches(self, counts: Counts) -> Iterator[Any]:
        found, rest, count, run = self._series.found, None, self._epochs or 1, _runs
        if found and found.progress[0] > self._series.round:
            self._state.load(*self._sections(found))  # the code between two rounds expects a trained model
            if not self._series.round:
                tell_user(
                    f"the job had finished {found.progress[0]} runs of this loop, so they are empty now. "
                    "The code between them runs again, with the newest weights"
                )
            return
        if found:
            rest = self._resume(found)
        elif not self._series.round:
            self._series.go_on_from(None, 0.0)
        if should_stop():  # from here on, SIGTERM is a notice
            raise SystemExit(0)
        first = self._reviewed = self._step
        self._reviewed_at = time.monotonic()
        while self._epoch < count:
            began = self._step if rest is None else None
            for batch in self._begin() if rest is None else rest:
                self._state.watch.begin_batch()
                counts.epoch, counts.step = self._epoch, self._step
                yield batch
                if run != _runs:
                    raise UsageError("Another tg.steps loop has run inside this one. Use a plain loop there.")
                self._step += 1
                self._after_batch(left=self._reader.left if self._epoch + 1 >= count else None)
            if self._epoch + 1 >= count or began == self._step:
                break
            self._epoch, rest = self._epoch + 1, None
        if self._step > first:
            self._take()
            self._series.mark_end()
        elif found:
            tell_user("the job had finished this loop, so it has no steps left")
        counts.epoch, counts.step = self._epoch, self._step

    def _begin(self) -> Iterator[Any]:
        self._set_epoch()
        return self._reader.begin()

    def _set_epoch(self) -> None:
        if self._epochs is not None:  # else the user's own loop counts the epochs
            set_epoch(self._data, self._epoch)

    def _after_batch(self, left: int | None) -> None:
        """`left` counts the batches until the loop's end."""
        self._series.peers.refuse_late_group()
        has_stepped = self._state.watch.has_stepped
        # FSDP keeps the gradients of an unfinished step to itself.
        if left != 0 and should_stop() and (has_stepped or not self._state.is_sharded):
            self._take()
            self._series.store().result()
            raise SystemExit(0)  # the code after the loop would take the training for finished
        if not has_stepped:
            return
        snapshot = store = False
        if (steps := self._step - self._reviewed) >= self._review_in:
            per_step = (time.monotonic() - self._reviewed_at) / steps
            snapshot, store, self._review_in = self._series.review(
                per_step, steps, self._state.replicated, self._pack
            )
            self._reviewed, self._reviewed_at = self._step, time.monotonic()
        # Before the last batch too, which a job that fails after the loop takes again.
        if snapshot or self._series.every_step or left == 1:
            self._take()
        if store:
            self._series.store()

    def _take(self) -> None:
        self._series.take(self._step, self._state.replicated, self._pack)

    def _pack(self, packer: Packer) -> None:
        self._state.pack(packer)
        packer.add("data", self._reader.state())
        packer.add("loop", (self._epoch, random_state(), carried.collect(), self._series.since_store))

    def _sections(self, found: FoundSnapshot) -> tuple[Section, list[Section]]:
        """A new rank takes over from an old one."""
        own = self._series.peers.rank % found.ranks
        return found.sections[own], [section for rank, section in found.sections.items() if rank != own]

    def _resume(self, found: FoundSnapshot) -> Iterator[Any]:
        peers, (own, others) = self._series.peers, self._sections(found)
        self._step, (self._epoch, random, ours, since_store) = found.progress[1], own.get("loop", copy=True)
        carried.hand_out(ours)
        self._set_epoch()
        if peers.rank >= found.ranks:
            random = random_state()  # or it would draw the numbers of the rank that it has taken over from
        if found.ranks == peers.size:
            rest = self._reader.resume(own.get("data", copy=True))
        else:
            places = [found.sections[rank].get("data", copy=True) for rank in range(found.ranks)]
            rest = self._reader.resume_resized(places)
        # Only now, as a loader that finds its place may draw from a generator that is among the objects.
        self._state.load(own, others)
        self._state.go_on_training(own, others)
        set_random_state(random)
        self._series.go_on_from(found.progress, 0.0 if found.name else since_store)
        source = f"the checkpoint {found.name}" if found.name else "a snapshot in memory"
        tell_user(f"going on at step {self._step}, from {source}")
        return rest
