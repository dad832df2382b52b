"""An epoch's order of rows where a sampler's class says what it is, and dealing its rest to another gang."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchgang._resume.data.generators import set_torch_state, torch_state
from torchgang._resume.data.layers import is_a, iterates_as

_TORCH, _ACCELERATE = "torch.utils.data", "accelerate.data_loader"
_UNSPLIT = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


class Split(NamedTuple):
    """How a loader takes its rows from an order that all ranks share."""

    sampler: Any
    rows: int
    ranks: int
    rank: int
    size: int | None  # of a rank's batch. None: single rows
    is_full: bool  # every batch is

    @property
    def step(self) -> int:
        return self.ranks * (self.size or 1)

    def steps(self, rest: dict[str, Any]) -> int:
        return int(-(-(rest["stop"] - rest["start"]) // self.step))

    def batches(self, rest: dict[str, Any]) -> Iterator[Any]:
        """This rank's, of a stretch of the order. The order's first rows fill up the last ones."""
        order, count = _order(rest["order"], self.rows), rest["stop"] - rest["start"]
        missing = -count % (self.step if self.is_full else self.ranks)
        rows = order[rest["start"] : rest["stop"]] + list(itertools.islice(itertools.cycle(order), missing))
        own = rows[self.rank :: self.ranks]
        if self.size is None:
            return iter(own)
        return (own[at : at + self.size] for at in range(0, len(own), self.size))

    def order(self) -> int | bytes | None:
        """What fixes it: a seed, or a generator's state. To be asked just before the first index is drawn."""
        sampler, torch = self.sampler, sys.modules["torch"]
        if is_a(sampler, _TORCH, "DistributedSampler"):
            return int(sampler.seed + sampler.epoch) if sampler.shuffle else None
        if is_a(sampler, _TORCH, "SequentialSampler"):
            return None
        if is_a(sampler, _ACCELERATE, "SeedableRandomSampler"):
            return int(sampler.initial_seed + sampler.epoch)
        if sampler.generator is not None:
            return torch_state(sampler.generator)
        copy = set_torch_state(torch.Generator(), torch_state(torch.default_generator))
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=copy))


def split(loader: Any) -> Split | None:
    sampler, ranks, rank, parts, is_full = loader._index_sampler, 1, 0, 1, False
    if iterates_as(sampler, _ACCELERATE, "BatchSamplerShard"):
        ranks, rank, is_full = sampler.num_processes, sampler.process_index, True
        sampler, parts = sampler.batch_sampler, ranks if sampler.split_batches else 1
    size = None
    if iterates_as(sampler, _TORCH, "BatchSampler"):
        sampler, size, is_full = sampler.sampler, sampler.batch_size // parts, is_full or sampler.drop_last
    elif is_full:
        return None
    if iterates_as(sampler, _TORCH, "DistributedSampler") and ranks == 1:
        return Split(sampler, len(sampler.dataset), sampler.num_replicas, sampler.rank, size, is_full)
    if iterates_as(sampler, _TORCH, "SequentialSampler") or _permutes(sampler):
        return Split(sampler, len(sampler), ranks, rank, size, is_full)
    return None


def end(split: Split, steps: int) -> int:
    """Where in the order a whole pass of so many steps stops."""
    is_dealt = is_a(split.sampler, _TORCH, "DistributedSampler")
    return int(min(split.rows, steps * split.step, split.sampler.total_size if is_dealt else split.rows))


def is_standard(sampler: Any) -> bool:
    """Whether it is known to take nothing from the global generators after its first index."""
    while iterates_as(sampler, _ACCELERATE, "BatchSamplerShard"):
        sampler = sampler.batch_sampler
    while iterates_as(sampler, _TORCH, "BatchSampler"):
        sampler = sampler.sampler
    return is_unsplit(sampler) or iterates_as(sampler, _TORCH, "DistributedSampler")


def is_unsplit(sampler: Any) -> bool:
    while iterates_as(sampler, _TORCH, "BatchSampler"):
        sampler = sampler.sampler
    if iterates_as(sampler, _TORCH, "DistributedSampler"):
        return bool(sampler.num_replicas == 1)
    return iterates_as(sampler, _TORCH, *_UNSPLIT) or _permutes(sampler)


def _permutes(sampler: Any) -> bool:
    if iterates_as(sampler, _TORCH, "RandomSampler") or iterates_as(
        sampler, _ACCELERATE, "SeedableRandomSampler"
    ):
        is_on_cpu = sampler.generator is None or sampler.generator.device.type == "cpu"
        return is_on_cpu and not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return False


def _order(order: int | bytes | None, rows: int) -> list[int]:
    if order is None:
        return list(range(rows))
    torch = sys.modules["torch"]
    made = torch.Generator()
    generator = made.manual_seed(order) if isinstance(order, int) else set_torch_state(made, order)
    return list(torch.randperm(rows, generator=generator, device="cpu").tolist())
