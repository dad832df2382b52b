"""Reading a loop's data so that another process can go on at the same place."""

import itertools
import pickle
from collections.abc import Iterator, Sized
from typing import Any

from torchgang._resume.random_state import random_state, set_random_state


def set_epoch(data: Any, epoch: int) -> None:
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    for each in (data, getattr(data, "sampler", None), sampler, getattr(data, "dataset", None)):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)


class Reader:
    def __init__(self, data: Any, rank: int, world_size: int) -> None:
        self._data, self._start, self._taken = data, b"", 0

    @property
    def left(self) -> int | None:
        try:
            return len(self._data) - self._taken if isinstance(self._data, Sized) else None
        except TypeError:
            return None

    def begin(self) -> Iterator[Any]:
        self._start, self._taken = pickle.dumps(random_state()), 0
        return self._counted(iter(self._data))

    def state(self) -> object:
        return self._start, self._taken

    def resume(self, state: Any) -> Iterator[Any]:
        set_random_state(pickle.loads(state[0]))
        batches = self.begin()
        for _ in itertools.islice(batches, state[1]):
            pass
        return batches

    def resume_resized(self, states: list[Any]) -> Iterator[Any]:
        return self.begin()

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._taken += 1
            yield batch
