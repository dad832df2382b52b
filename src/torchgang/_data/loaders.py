"""Making torch's DataLoader take shards. Nothing changes for any other dataset."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NoReturn, TypeVar

from torchgang._data.refusals import Guarded, Unreadable
from torchgang._spec.errors import UsageError
from torchgang._worker.imports import when_imported

_DEEPEST = 5
_Item = TypeVar("_Item")


class Dataset(Generic[_Item]):
    """Stands in as a base until torch is imported. Only one with the same root can take its place."""


class Rows(Iterator[Any]):
    """The rows of batches, which can say where each batch ends."""

    def __init__(self, batches: Iterator[list[Any]]) -> None:
        self._batches = batches
        self._left: deque[Any] = deque()

    def left_in_batch(self) -> int:
        if not self._left:
            self._left.extend(next(self._batches, ()))
        return len(self._left)

    def __next__(self) -> Any:
        if not self._left and not self.left_in_batch():
            raise StopIteration
        return self._left.popleft()


def own_turn() -> tuple[int, int, int]:
    """This child's number among a DataLoader's, how many they are, and a seed that they share."""
    from torch.utils.data import get_worker_info

    info = get_worker_info()
    return (0, 1, 0) if info is None else (info.id, info.num_workers, (info.seed - info.id) % 2**64)


def adapt(shard: type, passes: type, rows: type) -> None:
    when_imported("torch", lambda: _adapt_torch(shard, passes, rows))


def _adapt_torch(shard: type, passes: type, rows: type) -> None:
    """As an iterable dataset, a shard gets no DistributedSampler from Lightning, which would split it
    again. A loader's own `shuffle` and batch size then have to be passed on to it."""
    data: Any = sys.modules["torch.utils.data"]
    for kind in (shard, passes):
        kind.__bases__ = (data.IterableDataset,)
    for name in ("__init__", "__old__init__"):  # during some hooks, Lightning keeps the first as the second
        if name in vars(data.DataLoader):
            setattr(
                data.DataLoader, name, _taking_shards(getattr(data.DataLoader, name), shard, passes, rows)
            )
    data.DataLoader.__iter__ = _counting_epochs(data.DataLoader.__iter__, passes)
    data.DataLoader.__len__ = _counting_steps(data.DataLoader.__len__, rows)
    fetcher = data._utils.fetch._IterableDatasetFetcher
    fetcher.fetch = _keeping_batches(fetcher.fetch)
    data._utils.collate.default_collate_fn_map.update({Guarded: _collate_guarded, Unreadable: _collate_first})
    original = data.DistributedSampler.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.num_replicas > 1 and holds(self.dataset, (shard, passes)):
            raise UsageError(
                "This dataset is made from a shard, which is one rank's part already, so a sampler would "
                "leave out most of it. Give the shard itself to the DataLoader, and split a table into "
                "its training and validation rows before you shard them."
            )

    data.DistributedSampler.__init__ = init


def _taking_shards(original: Any, shard: Any, passes: Any, rows: Any) -> Any:
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        dataset: Any = args[0] if args else kwargs.get("dataset")
        if not isinstance(dataset, (shard, passes)):
            original(self, *args, **kwargs)
            return
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        size, drop_last = given.get("batch_size", 1) or 1, given.get("drop_last", False)
        if isinstance(dataset, shard):
            seed = _seed(given.get("generator")) if given.pop("shuffle", False) else None
            given["dataset"] = rows(dataset, size, drop_last, seed)
        elif isinstance(dataset, rows) and size != dataset.size and not given.get("batch_sampler"):
            given["dataset"] = rows(dataset.shard, size, drop_last, dataset.seed)  # from another loader
        original(given.pop("self"), given.pop("dataset"), **given)
        self.sampler.set_epoch = self.dataset.set_epoch

    return init


def _seed(generator: Any) -> int:
    """Not a random draw: a run that resumes has drawn other numbers by now, and must find the same order."""
    if generator is not None:
        return int(generator.initial_seed())
    seed = int(sys.modules["torch"].initial_seed())
    return seed if seed < 2**32 else 0  # a longer one is torch's own choice, which is new in each process


def _counting_epochs(original: Any, passes: Any) -> Any:
    """Children read copies of a shard, so their parent counts for them."""

    @functools.wraps(original)
    def iterate(self: Any) -> Any:
        dataset: Any = getattr(self, "dataset", None)
        if not isinstance(dataset, passes) or not self.num_workers or dataset.seed is None:
            return original(self)
        if not self.persistent_workers:
            self._epoch_for_children = [0]
        elif self._iterator is None:
            self._epoch_for_children = sys.modules["torch"].tensor([0], device="cpu").share_memory_()
        self._epoch_for_children[0] = dataset.shard._epochs.begin()
        dataset.given_epoch = self._epoch_for_children
        try:
            iterator = original(self)
        finally:
            dataset.given_epoch = None
        alive = weakref.ref(iterator)
        dataset.shard._epochs.watch(dataset.plan.steps, lambda: getattr(alive(), "_num_yielded", None))
        return iterator

    return iterate


def _counting_steps(original: Any, rows: Any) -> Any:
    @functools.wraps(original)
    def length(self: Any) -> Any:
        dataset = getattr(self, "dataset", None)
        return dataset.plan.steps if isinstance(dataset, rows) else original(self)

    return length


def _keeping_batches(original: Any) -> Any:
    """A loader would fill every batch, and a rank with fewer rows would then take fewer steps."""

    @functools.wraps(original)
    def fetch(self: Any, places: Any) -> Any:
        if self.auto_collation and not self.drop_last and type(self.dataset_iter) is Rows:
            places = places[: self.dataset_iter.left_in_batch() or None]
        return original(self, places)

    return fetch


def _collate_guarded(rows: list[Guarded], *, collate_fn_map: Any) -> Guarded:
    collate = sys.modules["torch.utils.data"]._utils.collate.collate
    return Guarded(collate([dict(row.items()) for row in rows], collate_fn_map=collate_fn_map))


def _collate_first(values: list[Unreadable], *, collate_fn_map: Any) -> Unreadable:
    return values[0]


def reading(loader: Any, dataset: Any) -> Any:
    """A copy of a loader, which refuses to be changed. Its batches come in order, so ranks stay in step."""
    made = copy.copy(loader)
    vars(made).update(
        dataset=dataset, batch_size=loader.batch_size and dataset.size, in_order=True, _iterator=None
    )
    return made


def refuse_to_share() -> NoReturn:
    raise UsageError(
        "This dataset is made from a shard, so the ranks that share a model would get different rows. "
        "Give the shard itself to the DataLoader, and change its rows in `collate_fn`."
    )


def holds(value: object, kinds: tuple[type, ...], depth: int = 0) -> bool:
    """As a Subset does, or a dataset of the user's own."""
    if isinstance(value, kinds):
        return True
    inner: Iterable[object] = ()
    if isinstance(value, list | tuple | dict):
        inner = itertools.islice(value.values() if isinstance(value, dict) else value, 8)
    elif hasattr(value, "__dict__") and any(hasattr(type(value), name) for name in ("__len__", "__iter__")):
        inner = vars(value).values()
    return depth < _DEEPEST and any(holds(each, kinds, depth + 1) for each in inner)
