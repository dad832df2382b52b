"""Making loaders take shards. Nothing changes for any other dataset."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from torchgang._worker.imports import when_imported


def own_turn() -> tuple[int, int, int]:
    """This child's number among a DataLoader's, how many they are, and a seed that they share."""
    from torch.utils.data import get_worker_info

    info = get_worker_info()
    return (0, 1, 0) if info is None else (info.id, info.num_workers, (info.seed - info.id) % 2**64)


def adapt(shard: type, rows: type, batches: type) -> None:
    """The classes cannot derive from torch's, because the caller does not import it."""
    kinds = shard, rows, batches
    when_imported("torch", lambda: _adapt_torch(*kinds))
    when_imported("accelerate.accelerator", lambda: _adapt_accelerate(kinds))


def _adapt_torch(shard: type, rows: type, batches: type) -> None:
    """As an iterable dataset, a shard gets no DistributedSampler from Lightning, which would split it
    again. A loader's own `shuffle` and batch size then have to be passed on to it."""
    data: Any = sys.modules["torch.utils.data"]
    for kind in (shard, rows, batches):
        data.IterableDataset.register(kind)
    original = data.DataLoader.__init__

    @functools.wraps(original)
    def init(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(dataset, shard):
            original(self, dataset, *args, **kwargs)
            return
        given = inspect.signature(original).bind(self, dataset, *args, **kwargs).arguments
        size, shuffle = given.get("batch_size", 1) or 1, bool(given.pop("shuffle", False))
        original(**{**given, "dataset": rows(dataset, size, given.get("drop_last", False), shuffle)})

    data.DataLoader.__init__ = init


def _adapt_accelerate(kinds: tuple[type, ...]) -> None:
    """It would have rank 0 read for all ranks, and so leave out the rows of the others."""
    accelerator: Any = sys.modules["accelerate.accelerator"]
    original = accelerator.prepare_data_loader

    @functools.wraps(original)
    def prepare(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(getattr(loader, "dataset", None), kinds):
            kwargs.update(num_processes=1, process_index=0, dispatch_batches=False, split_batches=False)
        return original(loader, *args, **kwargs)

    accelerator.prepare_data_loader = prepare
