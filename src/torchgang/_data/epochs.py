"""Counting a shard's shuffled passes. The count is stored with each checkpoint, and comes back with it."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torchgang._worker import carried

_Item = TypeVar("_Item")

_living: weakref.WeakValueDictionary[str, Epochs] = weakref.WeakValueDictionary()
_alike: collections.Counter[str] = collections.Counter()
_loaded: dict[str, int] = {}  # for shards that are not open yet


class Epochs:
    def __init__(self, upcoming: int = 0) -> None:
        self.upcoming = upcoming
        self._is_chosen = False  # by the user, which counts for more than a checkpoint
        self._latest, self._steps = 0, 0
        self._taken: Callable[[], int | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self.upcoming,)

    def keep_as(self, name: str) -> None:
        """A program that resumes opens the same tables in the same order."""
        _alike[name] += 1
        _living[key := f"{name} {_alike[name]}"] = self
        self.restore(_loaded.pop(key, self.upcoming))

    def choose(self, epoch: int) -> None:
        # Lightning makes its first iterator before it names that iterator's epoch.
        if epoch != self.upcoming and not (epoch == self._latest and self._taken() == 0):
            self.upcoming, self._is_chosen = epoch, True

    def restore(self, epoch: int) -> None:
        if not self._is_chosen:
            self.upcoming = epoch

    def begin(self) -> int:
        self._latest, self.upcoming, self._is_chosen = self.upcoming, self.upcoming + 1, False
        return self._latest

    def watch(self, steps: int, taken: Callable[[], int | None]) -> None:
        """`taken` counts the batches that the latest pass has handed out. None: it was left."""
        self._steps, self._taken = steps, taken

    def follow(self, batches: Iterable[_Item], steps: int) -> Iterator[_Item]:
        taken: int | None = 0

        def count() -> int | None:
            return taken

        try:
            for taken, batch in enumerate(batches, 1):  # noqa: B007 (read by `count`)
                self.watch(steps, count)
                yield batch
        finally:
            taken = None

    def current(self) -> int:
        """The epoch of the next batch."""
        taken = self._taken()
        return self._latest if taken is not None and taken < self._steps else self.upcoming


def any_open() -> bool:
    return bool(_living)


def _state() -> dict[str, int]:
    return _loaded | {key: epochs.current() for key, epochs in list(_living.items())}


def _restore(state: dict[str, int]) -> None:
    _loaded.clear()
    for key, epoch in state.items():
        if epochs := _living.get(key):
            epochs.restore(epoch)
        else:
            _loaded[key] = epoch


carried.register("shard_epochs", _state, _restore)
