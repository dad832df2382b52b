"""Making Accelerate and the Trainer take shards, which are split among the ranks already."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

from torchgang._data import epochs, gathering, loaders
from torchgang._spec.errors import UsageError
from torchgang._worker.imports import when_imported


def adapt(shard: type, passes: type) -> None:
    when_imported("accelerate.accelerator", lambda: _adapt_accelerate(shard, passes))
    when_imported("transformers.trainer", lambda: _adapt_trainer(passes))


def _adapt_accelerate(shard: type, passes: type) -> None:
    accelerator: Any = sys.modules["accelerate.accelerator"]
    loading: Any = sys.modules["accelerate.data_loader"]
    prepare = _not_splitting(loading.prepare_data_loader, shard, passes)
    accelerator.prepare_data_loader = loading.prepare_data_loader = prepare
    loading.DataLoaderShard.__iter__ = _noting_steps(loading.DataLoaderShard.__iter__, passes)
    original = accelerator.Accelerator.gather_for_metrics

    @functools.wraps(original)
    def gather_for_metrics(self: Any, input_data: Any, *args: Any, **kwargs: Any) -> Any:
        loader = self.gradient_state.active_dataloader
        is_ours = epochs.any_open() if loader is None else loaders.holds(loader.dataset, (shard, passes))
        if not is_ours or self.num_processes == 1:
            return original(self, input_data, *args, **kwargs)
        as_objects = any([*args, *kwargs.values()])
        return gathering.gather(input_data, getattr(loader, "_shard_step", None), as_objects)

    accelerator.Accelerator.gather_for_metrics = gather_for_metrics


def _not_splitting(original: Any, shard: type, passes: type) -> Any:
    """Accelerate would split each rank's rows again, or have rank 0 read for all ranks."""

    @functools.wraps(original)
    def prepare(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        dataset = getattr(given["dataloader"], "dataset", None)
        if not loaders.holds(dataset, (shard, passes)):
            return original(*args, **kwargs)
        together = _model_parallel_size(given.pop("torch_device_mesh", None))
        if isinstance(dataset, passes):
            given["dataloader"] = _for_accelerate(given, together)
        elif together > 1:
            loaders.refuse_to_share()
        given.update(num_processes=1, process_index=0, dispatch_batches=False, split_batches=False)
        return original(**given)

    return prepare


def _model_parallel_size(mesh: Any) -> int:
    """So many ranks in a row work on the same batch."""
    names = mesh.mesh_dim_names if mesh is not None else ()
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)


def _for_accelerate(given: dict[str, Any], together: int) -> Any:
    dataset = given["dataloader"].dataset
    parts = len(dataset.shard._open().counts) // together if given.get("split_batches") else 1
    if dataset.size % parts:
        raise UsageError(f"split_batches needs a batch size that is a multiple of {parts}.")
    dataset = dataset.changed(dataset.size // parts, together)
    dataset.padding = "even" if given.get("even_batches", True) else "least"
    return loaders.reading(given["dataloader"], dataset)


def _noting_steps(original: Any, passes: type) -> Any:
    @functools.wraps(original)
    def iterate(self: Any) -> Any:
        return _steps(self, original) if isinstance(self.dataset, passes) else original(self)

    return iterate


def _steps(loader: Any, original: Any) -> Iterator[Any]:
    """Notes which rows each batch has, for `gather_for_metrics`."""
    dataset = loader.dataset
    if dataset.seed is None:
        dataset.shard = dataset.shard._regrouped(1)  # or the steps would not follow the table's order
    opened, counter = dataset.shard._open(), dataset.shard._epochs
    if dataset.padding == "even" and dataset.seed is not None and not dataset.drop_last:
        repeated = max(opened.counts) * len(opened.counts) - sum(opened.counts)
        dataset.shard._settle(dataset.plan._replace(repeated=repeated), "Accelerate")
    loader.iteration = counter.upcoming  # its own count starts at 0 in a run that resumes
    batches = original(loader)
    if dataset.seed is not None:
        batches = counter.follow(batches, dataset.plan.steps - loader.skip_batches)
    ends = itertools.pairwise(itertools.accumulate(dataset.sizes(), initial=0))
    try:
        for batch, (start, stop) in zip(
            batches, itertools.islice(ends, loader.skip_batches, None), strict=False
        ):
            own = range(0 if dataset.is_copy else opened.part.rows)[start:stop]
            is_ordered = opened.deal and dataset.seed is None
            numbers = functools.partial(opened.deal.numbers, opened.rank) if is_ordered else None
            loader._shard_step = gathering.Step(stop - start, dataset.size, own, numbers)
            yield batch
    finally:
        loader._shard_step = None


def _adapt_trainer(passes: Any) -> None:
    """It shuffles only through a sampler, and takes a batch's mean loss, to which padding would add."""
    trainer: Any = sys.modules["transformers.trainer"].Trainer

    def adapted(original: Any, trains: bool) -> Any:
        @functools.wraps(original)
        def get_loader(self: Any, *args: Any, **kwargs: Any) -> Any:
            loader = original(self, *args, **kwargs)
            dataset: Any = getattr(loader, "dataset", None)
            if isinstance(dataset, passes):
                dataset.padding = "none" if trains else "least"
                if trains and getattr(self.args, "train_sampling_strategy", None) != "sequential":
                    dataset.seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            return loader

        return get_loader

    for use in ("train", "eval", "test"):
        name = f"get_{use}_dataloader"
        setattr(trainer, name, adapted(getattr(trainer, name), use == "train"))
