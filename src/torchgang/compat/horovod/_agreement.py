"""Before each collective, the ranks check that they all mean the same one.

`torch.distributed` does not: it would add one rank's integers to the bits of another's floats.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from torchgang._spec.errors import Error, UsageError


class HorovodInternalError(Error, RuntimeError):
    """The ranks disagree about a collective. Each of them gets this, and none has sent its data."""


def joined() -> Any:
    if not dist.is_initialized():
        raise UsageError("Horovod has not been initialized; use hvd.init().")
    return dist


def agree(function: str, facts: Mapping[str, object], own: int = 0) -> list[int]:
    """Raises unless every rank gives the same function and facts. Returns each rank's `own` number."""
    request = {"operations": function, **facts}
    digest = int.from_bytes(hashlib.sha256(repr(request).encode()).digest()[:7], "big")
    mine = torch.tensor([digest, own], dtype=torch.int64, device=control_device())
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    digests, numbers = torch.stack(everyone).T.tolist()
    if len(set(digests)) > 1:
        requests: list[Any] = [None] * len(everyone)
        dist.all_gather_object(requests, {key: repr(value) for key, value in request.items()})
        raise HorovodInternalError(_first_difference(function, requests))
    return list(numbers)


def control_device() -> str:
    """The CPU where the group allows it, since reading from a GPU waits for all its kernels."""
    return "cpu" if "cpu:" in joined().get_backend_config() else "cuda"


def traits(tensor: Any) -> dict[str, object]:
    return {"data types": tensor.dtype, "devices": tensor.device.type, "shapes": tuple(tensor.shape)}


def _first_difference(function: str, requests: list[dict[str, str]]) -> str:
    first = requests[0]
    rank, other = next(
        (rank, each) for rank, each in enumerate(requests) if [*each.items()] != [*first.items()]
    )
    key = next((key for key in {**first, **other} if first.get(key) != other.get(key)), None)
    if key is None:
        return f"Mismatched order in hvd.{function}: ranks 0 and {rank} list their tensors differently."
    return (
        f"Mismatched {key} in hvd.{function}: rank 0 has {first.get(key, 'none')}, and rank {rank} has "
        f"{other.get(key, 'none')}. All ranks must make the same calls, in the same order."
    )
