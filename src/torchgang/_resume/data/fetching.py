"""Where a DataLoader reads its dataset, which is mostly in its children.

A child is reached through the indices that it is sent, and answers along with its batches. So the loader's
dataset, `collate_fn` and `worker_init_fn` stay as they are, and children that already run can be reached too.
"""

import pickle
import sys
from typing import Any, NamedTuple

from torchgang._data.patches.wrapping import wrap
from torchgang._resume.data import own_state
from torchgang._resume.data.attributes import COUNTS, Attributes
from torchgang._resume.data.generators import Generators, changed


class Greeting(NamedTuple):
    """Puts a child at its place in a pass. It answers with a report, and with no batch."""

    reports: dict[int, bytes]
    is_new: bool  # the child has read nothing yet
    shard_place: tuple[Any, ...] | None


class Task(NamedTuple):
    index: Any
    keeps_state: bool = False  # of the dataset
    reports: dict[int, bytes] | None = None  # for a loader that can take no greetings


class Answer(NamedTuple):
    batch: Any
    child: int
    report: bytes | None  # what a new child needs to go on after this batch


class Sent:
    """Arrives as its message, in a child that then understands it."""

    def __init__(self, message: Greeting | Task) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._message,)


class DatasetPlace:
    """Of a dataset that has `state_dict`."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = fetcher
        self._state: bytes | None = None

    def after_batch(self) -> tuple[bytes | None, bool]:
        """A short last batch has run the dataset to its end, where many forget their place."""
        if not self._fetcher.ended:
            self._state = pickle.dumps(self._fetcher.dataset.state_dict())
        return self._state, self._fetcher.ended

    def restore(self, state: bytes | None, has_ended: bool) -> None:
        self._state, fetcher = state, self._fetcher
        if state is not None:
            fetcher.dataset_iter = own_state.going_on(fetcher.dataset, pickle.loads(state))
        if has_ended:
            for _ in fetcher.dataset_iter:
                pass
            fetcher.ended = True


class _Child:
    def __init__(self, fetcher: Any, is_new: bool) -> None:
        self._number = sys.modules["torch.utils.data"].get_worker_info().id
        self._generators = Generators(fetcher.dataset, fetcher.collate_fn)
        self._generators.find()
        self._attributes = Attributes(fetcher.dataset)
        self._seeded = self._generators.all() if is_new else {}  # as the next new child will have them
        self._is_unused, self._has_read = is_new, False  # the second is of this pass
        self._values = self._attributes.changed()  # a persistent child has an epoch of its own
        self._start = None if is_new else self._report(is_start=True)
        self._place = DatasetPlace(fetcher)

    def begin(self, fetcher: Any) -> None:
        """Before a later pass asks the dataset for its iterator."""
        self._generators.find()
        self._has_read, self._values = False, self._attributes.changed()
        self._start, self._place = self._report(is_start=True), DatasetPlace(fetcher)

    def greet(self, fetcher: Any, greeting: Greeting) -> Answer:
        if report := greeting.reports.get(self._number):
            given = self._take(report)
            if "place" in given:
                self._place.restore(*given["place"])
                self._generators.restore(given["generators"])
            elif "is_start" in given and hasattr(fetcher, "dataset_iter"):
                fetcher.dataset_iter = iter(fetcher.dataset)
        if greeting.shard_place:
            fetcher.dataset_iter = fetcher.dataset.go_on(*greeting.shard_place)
        return Answer(None, self._number, report or self._start)

    def fetch(self, original: Any, fetcher: Any, task: Task) -> Answer:
        if self._is_unused and task.reports and (report := task.reports.get(self._number)):
            self._take(report, only=COUNTS)  # the loader has restored the rest
        self._is_unused = False
        batch = original(fetcher, task.index)
        if not self._has_read:
            self._has_read = True
            self._generators.find()
        more = {"place": self._place.after_batch()} if task.keeps_state else {}
        return Answer(batch, self._number, self._report(**more))

    def _report(self, **more: Any) -> bytes:
        generators = changed(self._generators.all(), self._seeded)
        return pickle.dumps({"generators": generators, "attributes": self._values, **more})

    def _take(self, report: bytes, only: tuple[str, ...] | None = None) -> Any:
        given = pickle.loads(report)
        self._attributes.restore(given["attributes"], only)
        self._generators.restore(given["generators"])
        self._values = given["attributes"]
        return given


_child: _Child | None = None
_is_patched = False


def _arrive(message: Greeting | Task) -> Greeting | Task:
    global _is_patched
    if not _is_patched:
        _is_patched = True
        fetchers = sys.modules["torch.utils.data._utils.fetch"]
        wrap(fetchers._BaseDatasetFetcher, "__init__", _begin)
        wrap(fetchers._MapDatasetFetcher, "fetch", _fetch)
        wrap(fetchers._IterableDatasetFetcher, "fetch", _fetch)
    return message


def _begin(original: Any, fetcher: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
    original(fetcher, dataset, *args, **kwargs)
    if _child and dataset is sys.modules["torch.utils.data"].get_worker_info().dataset:
        _child.begin(fetcher)


def _fetch(original: Any, fetcher: Any, message: Any) -> Any:
    global _child
    if isinstance(message, Greeting):
        _child = _child or _Child(fetcher, message.is_new)
        return _child.greet(fetcher, message)
    if isinstance(message, Task):
        _child = _child or _Child(fetcher, True)
        return _child.fetch(original, fetcher, message)
    return original(fetcher, message)
