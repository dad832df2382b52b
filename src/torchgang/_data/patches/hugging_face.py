"""Making Accelerate and the Trainer take shards, which are split among the ranks already."""

import functools
import inspect
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

from torchgang._data import epochs
from torchgang._data.patches import gathering, loaders
from torchgang._data.patches.wrapping import wrap
from torchgang._data.shard import Passes
from torchgang._spec.errors import UsageError
from torchgang._worker.imports import when_imported


def install() -> None:
    when_imported("accelerate.accelerator", _patch_accelerate)
    when_imported("transformers.trainer", _patch_trainer)


def _patch_accelerate() -> None:
    accelerator: Any = sys.modules["accelerate.accelerator"]
    loading: Any = sys.modules["accelerate.data_loader"]
    wrap(loading, "prepare_data_loader", _prepare_unsplit)
    accelerator.prepare_data_loader = loading.prepare_data_loader
    wrap(loading.DataLoaderShard, "__iter__", _iterate)
    wrap(accelerator.Accelerator, "gather_for_metrics", _gather_for_metrics)


def _gather_for_metrics(original: Any, accelerator: Any, input_data: Any, *args: Any, **kwargs: Any) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    is_ours = epochs.any_open() if loader is None else loaders.holds_shard(loader.dataset)
    if not is_ours or accelerator.num_processes == 1:
        return original(accelerator, input_data, *args, **kwargs)
    as_objects = any([*args, *kwargs.values()])
    return gathering.gather(input_data, getattr(loader, "_shard_step", None), as_objects)


def _prepare_unsplit(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate would split each rank's rows again, or have rank 0 read for all ranks."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    dataset = getattr(given["dataloader"], "dataset", None)
    if not loaders.holds_shard(dataset):
        return original(*args, **kwargs)
    together = _model_parallel_size(given.pop("torch_device_mesh", None))
    if isinstance(dataset, Passes):
        parts = len(dataset.shard._open().counts) // together if given.get("split_batches") else 1
        if dataset.size % parts:
            raise UsageError(f"split_batches needs a batch size that is a multiple of {parts}.")
        dataset = dataset.changed(dataset.size // parts, together)
        dataset.padding = "even" if given.get("even_batches", True) else "least"
        given["dataloader"] = loaders.with_dataset(given["dataloader"], dataset)
    elif together > 1:
        loaders.refuse_to_share()
    given.update(num_processes=1, process_index=0, dispatch_batches=False, split_batches=False)
    return original(**given)


def _model_parallel_size(mesh: Any) -> int:
    """So many ranks in a row work on the same batch."""
    names = mesh.mesh_dim_names if mesh is not None else ()
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)


def _iterate(original: Any, loader: Any) -> Any:
    return _noting_steps(original, loader) if isinstance(loader.dataset, Passes) else original(loader)


def _noting_steps(original: Any, loader: Any) -> Iterator[Any]:
    """Notes which rows each batch has, for `gather_for_metrics`."""
    dataset = loader.dataset
    if dataset.seed is None:
        dataset.shard = dataset.shard._regrouped(1)  # or the steps would not follow the table's order
    opened, counter = dataset.shard._open(), dataset.shard._epochs
    if dataset.padding == "even" and dataset.seed is not None and not dataset.drop_last:
        repeated = max(opened.counts) * len(opened.counts) - sum(opened.counts)
        dataset.shard._check_plan(dataset.plan._replace(repeated=repeated), "Accelerate")
    loader.iteration = counter.upcoming  # its own count starts at 0 in a run that resumes
    batches, skipped = original(loader), loader.skip_batches + dataset.passed_over
    if dataset.seed is not None:
        batches = counter.follow(batches, dataset.plan.steps - skipped)
    spans = itertools.pairwise(itertools.accumulate(dataset.sizes(), initial=0))
    left = itertools.islice(spans, skipped, None)
    try:
        for batch, (start, stop) in zip(batches, left, strict=False):
            own = range(0 if dataset.is_copy else opened.part.rows)[start:stop]
            is_ordered = opened.deal and dataset.seed is None
            numbers = functools.partial(opened.deal.numbers, opened.rank) if is_ordered else None
            loader._shard_step = gathering.Step(stop - start, dataset.size, own, numbers)
            yield batch
    finally:
        loader._shard_step = None


def _patch_trainer() -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    for use in ("train", "eval", "test"):
        wrap(trainer, f"get_{use}_dataloader", functools.partial(_get_loader, use == "train"))


def _get_loader(trains: bool, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer shuffles only through a sampler, and padding would add to a batch's mean loss."""
    loader = original(trainer, *args, **kwargs)
    if isinstance(dataset := getattr(loader, "dataset", None), Passes):
        dataset.padding = "none" if trains else "least"
        if trains and getattr(trainer.args, "train_sampling_strategy", None) != "sequential":
            dataset.seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
    return loader
