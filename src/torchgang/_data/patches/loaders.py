"""Making torch's DataLoader take shards."""

import copy
import inspect
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

from torchgang._data.patches.wrapping import wrap
from torchgang._data.refusals import Guarded, Unreadable
from torchgang._data.shard import LoaderRows, Passes, Rows, Shard
from torchgang._spec.errors import UsageError
from torchgang._worker.imports import when_imported

_DEEPEST = 5


def install() -> None:
    when_imported("torch", _patch_torch)


def _patch_torch() -> None:
    """Make shards iterable datasets, so that Lightning gives them no sampler that splits them again.

    A loader's own `shuffle` and batch size then have to be passed on to them.
    """
    data: Any = sys.modules["torch.utils.data"]
    Shard.__bases__ = Passes.__bases__ = (data.IterableDataset,)
    for name in ("__init__", "__old__init__"):  # during some hooks, Lightning keeps the first as the second
        if name in vars(data.DataLoader):
            wrap(data.DataLoader, name, _take_shards)
    wrap(data.DataLoader, "__iter__", _count_epochs)
    wrap(data.DataLoader, "__len__", _count_steps)
    wrap(data._utils.fetch._IterableDatasetFetcher, "fetch", _keep_batches)
    wrap(data.DistributedSampler, "__init__", _refuse_shards)
    data._utils.collate.default_collate_fn_map.update({Guarded: _collate_guarded, Unreadable: _collate_first})


def _refuse_shards(original: Any, sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    original(sampler, *args, **kwargs)
    if sampler.num_replicas > 1 and holds_shard(sampler.dataset):
        raise UsageError(
            "This dataset is made from a shard, which is one rank's part already, so a sampler would "
            "leave out most of it. Give the shard itself to the DataLoader, and split a table into "
            "its training and validation rows before you shard them."
        )


def _take_shards(original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    dataset = args[0] if args else kwargs.get("dataset")
    if not isinstance(dataset, Shard | Passes):
        original(loader, *args, **kwargs)
        return
    given = inspect.signature(original).bind(loader, *args, **kwargs).arguments
    size, drop_last = given.get("batch_size", 1) or 1, given.get("drop_last", False)
    if isinstance(dataset, Shard):
        seed = _seed(given.get("generator")) if given.pop("shuffle", False) else None
        given["dataset"] = LoaderRows(dataset, size, drop_last, seed)
    elif isinstance(dataset, LoaderRows) and size != dataset.size and not given.get("batch_sampler"):
        given["dataset"] = LoaderRows(dataset.shard, size, drop_last, dataset.seed)  # from another loader
    original(given.pop("self"), given.pop("dataset"), **given)
    loader.sampler.set_epoch = loader.dataset.set_epoch


def _seed(generator: Any) -> int:
    """Not a random draw: a run that resumes has drawn other numbers by now, and must find the same order."""
    if generator is not None:
        return int(generator.initial_seed())
    seed = int(sys.modules["torch"].initial_seed())
    return seed if seed < 2**32 else 0  # a longer one is torch's own choice, which is new in each process


def _count_epochs(original: Any, loader: Any) -> Any:
    """Children read copies of a shard, so their parent counts for them."""
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, Passes) or not loader.num_workers or dataset.seed is None:
        return original(loader)
    if not loader.persistent_workers:
        loader._epoch_for_children = [0]
    elif loader._iterator is None:
        loader._epoch_for_children = sys.modules["torch"].tensor([0], device="cpu").share_memory_()
    loader._epoch_for_children[0] = dataset.shard._epochs.begin()
    dataset.given_epoch = loader._epoch_for_children
    try:
        iterator = original(loader)
    finally:
        dataset.given_epoch = None
    alive = weakref.ref(iterator)
    dataset.shard._epochs.watch(dataset.plan.steps, lambda: getattr(alive(), "_num_yielded", None))
    return iterator


def _count_steps(original: Any, loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    return dataset.plan.steps if isinstance(dataset, LoaderRows) else original(loader)


def _keep_batches(original: Any, fetcher: Any, places: Any) -> Any:
    """A loader would fill every batch, and a rank with fewer rows would then take fewer steps."""
    if fetcher.auto_collation and not fetcher.drop_last and type(fetcher.dataset_iter) is Rows:
        places = places[: fetcher.dataset_iter.left_in_batch() or None]
    return original(fetcher, places)


def _collate_guarded(rows: list[Guarded], *, collate_fn_map: Any) -> Guarded:
    collate = sys.modules["torch.utils.data"]._utils.collate.collate
    return Guarded(collate([dict(row.items()) for row in rows], collate_fn_map=collate_fn_map))


def _collate_first(values: list[Unreadable], *, collate_fn_map: Any) -> Unreadable:
    return values[0]


def with_dataset(loader: Any, dataset: Passes) -> Any:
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


def holds_shard(value: object, depth: int = 0) -> bool:
    """Whether it is a shard or has one inside, as a Subset may, or a dataset of the user's own."""
    if isinstance(value, Shard | Passes):
        return True
    inner: Iterable[object] = ()
    if isinstance(value, list | tuple | dict):
        inner = itertools.islice(value.values() if isinstance(value, dict) else value, 8)
    elif hasattr(value, "__dict__") and any(hasattr(type(value), name) for name in ("__len__", "__iter__")):
        inner = vars(value).values()
    return depth < _DEEPEST and any(holds_shard(each, depth + 1) for each in inner)
