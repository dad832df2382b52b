"""The worker's side of `TorchDistributor._train_on_dataframe`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchgang._data import opening
from torchgang._data.shard import Shard
from torchgang._os import unnamed_file
from torchgang._spec.checks import whole
from torchgang._spec.errors import UsageError

_partition: Shard | None = None


def run(
    function: Callable[..., Any], rows: Shard, schema: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The two variables are for pyspark's own loader."""
    global _partition
    _partition = rows
    with unnamed_file.on_disk() as file:
        file.write(schema.encode())
        file.flush()
        os.environ["SPARK_DATAFRAME_SCHEMA_FILE"] = unnamed_file.path_of(file)
        os.environ["SPARK_PARTITION_ARROW_DATA_FILE"] = opening.frame_files()[0]
        return function(*args, **kwargs)


def loader(num_samples: int, batch_size: int, num_workers: int, prefetch_factor: int) -> Any:
    if _partition is None:
        raise UsageError("This loader works only in the function that _train_on_dataframe runs.")
    if not len(_partition):
        raise UsageError("This worker's partition is empty. Call repartition on the DataFrame first.")
    batches = _PartitionBatches(
        _partition, whole("num_samples", num_samples), whole("batch_size", batch_size)
    )
    return torch.utils.data.DataLoader(
        batches, None, num_workers=num_workers, prefetch_factor=prefetch_factor if num_workers else None
    )


class _PartitionBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    def __init__(self, rows: Shard, samples: int, size: int) -> None:
        self._rows, self._samples, self._size = rows, samples, size

    def __len__(self) -> int:
        return -(-self._samples // self._size)

    def __iter__(self) -> Iterator[list[Any]]:
        sizes = (min(self._size, self._samples - start) for start in range(0, self._samples, self._size))
        batches = self._rows._read(sizes, None)
        return ([_as_pyspark_gives_it(batch[name]) for name in batch] for batch in batches)


def _as_pyspark_gives_it(column: Any) -> Any:
    """Its single numbers pass through Python's, which makes them 64 bits wide."""
    if not torch.is_tensor(column) or column.dim() > 1 or column.dtype == torch.bool:
        return column
    return column.double() if column.is_floating_point() else column.long()
