"""Making loaders take shards. Nothing changes for any other dataset."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, Generic, TypeVar

from torchgang._errors import UsageError
from torchgang._worker.imports import when_imported

_DEEPEST = 5
_Item = TypeVar("_Item")


class Dataset(Generic[_Item]):
    """Stands in as a base until torch is imported. Only one with the same root can take its place."""


def own_turn() -> tuple[int, int, int]:
    """This child's number among a DataLoader's, how many they are, and a seed that they share."""
    from torch.utils.data import get_worker_info

    info = get_worker_info()
    return (0, 1, 0) if info is None else (info.id, info.num_workers, (info.seed - info.id) % 2**64)


def adapt(shard: type, rows: type, batches: type) -> None:
    kinds = shard, rows, batches
    when_imported("torch", lambda: _adapt_torch(*kinds))
    when_imported("accelerate.accelerator", lambda: _adapt_accelerate(kinds))


def _adapt_torch(shard: type, rows: type, batches: type) -> None:
    """As an iterable dataset, a shard gets no DistributedSampler from Lightning, which would split it
    again. A loader's own `shuffle` and batch size then have to be passed on to it."""
    data: Any = sys.modules["torch.utils.data"]
    for kind in (shard, rows, batches):
        kind.__bases__ = (data.IterableDataset,)
    for name in ("__init__", "__old__init__"):  # during some hooks, Lightning keeps the first as the second
        if name in vars(data.DataLoader):
            setattr(data.DataLoader, name, _taking_shards(getattr(data.DataLoader, name), shard, rows))
    original = data.DistributedSampler.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.num_replicas > 1 and _holds(self.dataset, (shard, rows, batches)):
            raise UsageError(
                "This dataset is made from a shard, which is one rank's part already, so a sampler would "
                "leave out most of it. Give the shard itself to the DataLoader, and split a table into "
                "its training and validation rows before you shard them."
            )

    data.DistributedSampler.__init__ = init


def _taking_shards(original: Any, shard: type, rows: type) -> Any:
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(args[0] if args else kwargs.get("dataset"), shard):
            original(self, *args, **kwargs)
            return
        import torch

        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        seed = None
        if given.pop("shuffle", False):
            seed = int(torch.randint(2**62, (), generator=given.get("generator"), device="cpu"))
        size, drop_last = given.get("batch_size", 1) or 1, given.get("drop_last", False)
        original(given.pop("self"), rows(given.pop("dataset"), size, drop_last, seed), **given)

    return init


def _holds(value: object, kinds: tuple[type, ...], depth: int = 0) -> bool:
    """As a Subset does, or a dataset of the user's own."""
    if isinstance(value, kinds):
        return True
    is_wrapper = hasattr(type(value), "__len__") and hasattr(value, "__dict__")
    inner = value[:8] if isinstance(value, list | tuple) else vars(value).values() if is_wrapper else ()
    return depth < _DEEPEST and any(_holds(each, kinds, depth + 1) for each in inner)


def _adapt_accelerate(kinds: tuple[type, ...]) -> None:
    """It would have rank 0 read for all ranks, and so leave out the rows of the others."""
    accelerator: Any = sys.modules["accelerate.accelerator"]
    original = accelerator.prepare_data_loader

    @functools.wraps(original)
    def prepare(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not _holds(getattr(loader, "dataset", None), kinds):
            return original(loader, *args, **kwargs)
        kwargs.update(num_processes=1, process_index=0, dispatch_batches=False, split_batches=False)
        prepared = original(loader, *args, **kwargs)
        prepared._drop_last = True  # or gather_for_metrics would cut off padding that was never added
        return prepared

    accelerator.prepare_data_loader = prepare
