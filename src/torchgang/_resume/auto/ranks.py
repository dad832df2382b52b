"""The few words that the ranks of a trainer exchange, through its process group."""

from typing import Any, TypeVar

import torch.distributed as dist

from torchgang._worker.context import context

_Value = TypeVar("_Value")


def gather(value: _Value) -> list[_Value]:
    values: list[Any] = [value] * context().world_size
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def from_first(value: _Value) -> _Value:
    values: list[Any] = [value]
    if context().world_size > 1:
        dist.broadcast_object_list(values)
    first: _Value = values[0]
    return first
