"""One pass of a DataLoader: getting it to a place, and keeping track of where it is."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torchgang._resume.data.fetching import Answer, DatasetPlace, Greeting, Sent, Task
from torchgang._resume.data.indices import Indices
from torchgang._resume.data.layers import notes


@dataclass
class LoaderPass:
    """A `Tap`."""

    indices: Indices
    workers: int
    is_new: bool  # its children are
    reports: dict[int, Any]  # by child, as of the last batch that the loop has got. Without children, 0
    turn: int = 0  # the child that makes the next batch
    seed: int | None = None  # of the children
    order: Any = None

    asks: bool = False  # for a report with each batch
    keeps_state: bool = False  # of the dataset
    greets: bool = False
    hands_over: bool = False  # the reports, with the first tasks
    blanks: int = 0  # to give first, which get a loader around this one going
    passed: int = 0  # batches that are neither given nor made up for by blanks
    shard_place: tuple[Any, ...] | None = None
    in_place: Iterator[Any] | None = None  # of the sampler's indices
    find_order: Callable[[], Any] | None = None
    creating: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    _unsent: int = 0  # greetings
    _unanswered: int = 0
    _sent: int = 0  # tasks
    _ahead: collections.deque[tuple[int, Any] | None] = field(default_factory=collections.deque)
    _place: DatasetPlace | None = None
    _iterator: Callable[[], Any] = lambda: None
    _is_settled: bool = False

    def create(self, iterator: Any, create: Callable[[], None]) -> None:
        with self.creating():
            create()
        if self.seed is not None:
            iterator._base_seed = self.seed

    def attach(self, iterator: Any) -> None:
        self.seed, self._iterator = iterator._base_seed, weakref.ref(iterator)
        notes(iterator)["reports"] = self.reports
        iterator._num_yielded = self.passed
        if self.greets:  # one for each child, and more until it is the right child's turn
            self._unsent = self._unanswered = self.workers + self.turn

    def settle(self) -> None:
        """Finish what comes before the first batch, if the loader has begun."""
        iterator = self._iterator()
        if iterator is None or self._is_settled:
            return
        self._is_settled = True
        for number in range(self._unanswered):
            answer = type(iterator)._next_data(iterator)
            if number < self.workers and answer.report:
                self.reports[answer.child] = answer.report
        if self.workers:
            return
        fetcher = iterator._dataset_fetcher
        if self.shard_place:
            fetcher.dataset_iter = fetcher.dataset.go_on(*self.shard_place)
        elif self.keeps_state:
            self._place = DatasetPlace(fetcher)
            self._place.restore(*self.reports.get(0, (None, False)))

    def next_index(self, iterator: Any) -> Any:
        if self._unsent:
            self._unsent -= 1
            if self._unsent < self.turn:
                return Sent(Greeting({}, self.is_new, None))
            return Sent(Greeting(dict(self.reports) if self.is_new else {}, self.is_new, self.shard_place))
        index = self.indices.next(functools.partial(self._draw, iterator))
        if not (self.workers and self.asks):
            return index
        self._sent += 1
        reports_due = self.hands_over and self._sent <= self.workers
        return Sent(Task(index, self.keeps_state, dict(self.reports) if reports_due else None))

    def next_data(self, iterator: Any) -> Any:
        self.settle()
        if self.blanks:
            self.blanks -= 1
            self.indices.skip(functools.partial(self._draw, iterator))
            self._ahead.append(None)
            return ()
        batch = type(iterator)._next_data(iterator)
        if isinstance(batch, Answer):
            self._ahead.append((batch.child, batch.report))
            return batch.batch
        if self._place:
            self._ahead.append((0, self._place.after_batch()))
        return batch

    def handed_out(self) -> None:
        if self._ahead and (answer := self._ahead.popleft()):
            child, self.reports[child] = answer
            self.turn = (child + 1) % (self.workers or 1)

    def _draw(self, iterator: Any) -> Any:
        if self.find_order:
            self.order, self.find_order = self.find_order(), None
        if self.in_place is None:
            return type(iterator)._next_index(iterator)
        for index in self.in_place:
            return index
        while True:  # to its end, where it is ready for the next pass
            type(iterator)._next_index(iterator)
