"""The ways to a place in data that is no DataLoader."""

import collections.abc
import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchgang._data.shard import Shard
from torchgang._resume.data import own_state
from torchgang._resume.data.layers import is_a, iterates_as, length
from torchgang._spec.errors import UsageError


class Old(NamedTuple):
    """A rank's pass, in a gang of another size."""

    fit: dict[str, Any]
    rest: Any
    own: Any


class Place:
    """Any iterable. It is read again from the start of the pass."""

    draws = True  # its order may come from the global generators
    looks_ahead = False  # it reads a batch before the loop has used the last one

    def __init__(self, data: Any) -> None:
        self.data = data

    def fit(self) -> dict[str, Any]:
        """What must be the same for a place to mean the same, by the words for it."""
        return {"length": self.length(None)}

    def length(self, rest: Any) -> int | None:
        """Of a pass that is about to begin. A stream's own is often that of all ranks together."""
        return None if is_a(self.data, "torch.utils.data", "IterableDataset") else length(self.data)

    def open(self, taken: int, own: Any, rest: Any) -> tuple[Iterator[Any], int]:
        """An iterator, and how many of its items to throw away to be after `taken` batches."""
        return iter(self.data), taken

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Around the asking for the first item."""
        return contextlib.nullcontext()

    def finish(self, batches: Iterator[Any]) -> None:
        """Come to the end of a pass that had been seen to end, as data may prepare its next one there."""
        next(batches, None)

    def handed_out(self) -> None:
        """The loop has got a batch."""

    def own(self, taken: int) -> Any:
        """What `open` needs besides the count."""

    def is_unsplit(self) -> bool:
        """Whether it is known not to depend on the number of ranks, given that its length does not."""
        return type(self.data) in (itertools.count, itertools.repeat)

    def rest(self, old: list[Old], taken: int) -> Any:
        """What the old ranks have left of their pass, for `open`. None: that cannot be known."""


class Indexed(Place):
    """What is iterated by its indices."""

    draws = False

    @staticmethod
    def takes(data: Any) -> bool:
        if type(data) in (list, tuple, range) or is_a(data, "numpy", "ndarray"):
            return True
        if iterates_as(data, "torch", "Tensor") or iterates_as(data, "datasets", "Dataset"):
            return True
        by_index = getattr(type(data), "__iter__", None) in (None, collections.abc.Sequence.__iter__)
        return by_index and hasattr(type(data), "__getitem__")

    def open(self, taken: int, own: Any, rest: Any) -> tuple[Iterator[Any], int]:
        return self._from(taken) if taken else iter(self.data), 0

    def is_unsplit(self) -> bool:
        return True

    def _from(self, first: int) -> Iterator[Any]:
        rows = length(self.data) if hasattr(type(self.data), "__iter__") else None
        for index in itertools.count(first) if rows is None else range(first, rows):
            try:
                item = self.data[index]
            except (IndexError, StopIteration):
                return
            yield item


class Rows(Place):
    """A shard, row by row."""

    data: Shard
    draws = False

    def length(self, rest: Any) -> int | None:
        return len(self.data)

    def open(self, taken: int, own: Any, rest: Any) -> tuple[Iterator[Any], int]:
        return self.data._rows_from(taken), 0


class Stateful(Place):
    _opened: tuple[int, Any] = 0, None

    def open(self, taken: int, own: Any, rest: Any) -> tuple[Iterator[Any], int]:
        self._opened = taken, own
        return own_state.going_on(self.data, copy.deepcopy(own)) if taken else iter(self.data), 0

    def finish(self, batches: Iterator[Any]) -> None:
        """The state is either that of the end, or already that of the next pass's start."""
        for _ in batches:
            self.data.load_state_dict(copy.deepcopy(self._opened[1]))
            break

    def own(self, taken: int) -> Any:
        """Until they have given a batch, many still have the state of their last pass."""
        return self._opened[1] if taken == self._opened[0] else self.data.state_dict()


def ended_early(found: int, taken: int) -> UsageError:
    return misfit(f"it ends after {found:,} batches, and the job had used {taken:,}")


def misfit(how: str) -> UsageError:
    return UsageError(
        f"tg.steps cannot go on where the job was, because the data has changed: {how}. "
        "Give it the same data, or start anew with another checkpoint folder."
    )
