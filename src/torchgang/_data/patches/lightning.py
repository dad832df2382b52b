"""Making Lightning right about shards, which it does not split itself."""

import functools
import sys
from typing import Any

from torchgang._data import epochs
from torchgang._data.patches import loaders
from torchgang._data.patches.wrapping import wrap
from torchgang._data.shard import Passes
from torchgang._worker.imports import when_imported


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        name = f"{package}.trainer.connectors.logger_connector.result"
        when_imported(name, functools.partial(_patch, name, "_ResultMetric", "compute", _count_exactly))
        name = f"{package}.trainer.connectors.data_connector"
        when_imported(name, functools.partial(_patch, name, "_DataConnector", "_prepare_dataloader", _share))


def _patch(module: str, kind: str, method: str, wrapper: Any) -> None:
    wrap(getattr(sys.modules[module], kind), method, wrapper)


def _share(original: Any, connector: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Give the ranks that share a model the same rows. Lightning sees to that only through a sampler."""
    dataset = getattr(dataloader, "dataset", dataloader)
    if loaders.holds_shard(dataset) and (split := connector.trainer.distributed_sampler_kwargs):
        together = connector.trainer.world_size // split["num_replicas"]
        if together > 1:
            if not isinstance(dataset, Passes):
                loaders.refuse_to_share()
            shared = dataset.changed(dataset.size, together)
            dataloader = shared if dataset is dataloader else loaders.with_dataset(dataloader, shared)
    return original(connector, dataloader, *args, **kwargs)


def _count_exactly(original: Any, metric: Any) -> Any:
    """Lightning averages the ranks' numbers of rows as an integer, and would divide 17 rows' sum by 16."""
    rows = getattr(metric, "cumulated_batch_size", None)
    if rows is None or not epochs.any_open():
        return original(metric)
    metric.cumulated_batch_size = rows.float()
    try:
        return original(metric)
    finally:
        metric.cumulated_batch_size = rows
