"""Horovod's collectives. As there, gradients flow through them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchgang._errors import UsageError

Average, Sum, Min, Max, Product = "Average", "Sum", "Min", "Max", "Product"
_OPERATIONS = {Average: "SUM", Sum: "SUM", Min: "MIN", Max: "MAX", Product: "PRODUCT"}


class _Uncompressed:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, context: Any) -> Any:
        return tensor


class _Halved:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, context: Any) -> Any:
        return tensor.to(context)


class Compression:
    none = _Uncompressed
    fp16 = _Halved


def rank() -> int:
    return int(_joined().get_rank())


def size() -> int:
    return int(_joined().get_world_size())


def barrier(**others: Any) -> None:
    refuse_others("barrier", others)
    _joined().barrier()


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    **others: Any,
) -> Any:
    """By default the average. `name` is not needed: all ranks must call their collectives in one order."""
    refuse_others("allreduce", others)
    if average is not None and op is not None:
        raise UsageError("allreduce takes `op` or `average`, not both.")
    how = operation(op or (Sum if average is False else Average))

    def reduced(value: Any) -> Any:
        copy = value.clone(memory_format=torch.contiguous_format)
        return start_reducing(copy, how, compression, prescale_factor, postscale_factor)()

    return _Collective.apply(tensor, reduced, reduced)


def allreduce_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with torch.no_grad():
        return tensor.copy_(allreduce(tensor, average, name, Compression.none, op, *args, **kwargs))


def allgather(tensor: Any, name: str | None = None, **others: Any) -> Any:
    """Every rank's tensor, joined along the first dimension, in which they may differ."""
    refuse_others("allgather", others)
    tensor = tensor.reshape(1) if tensor.dim() == 0 else tensor
    shapes = allgather_object(tuple(tensor.shape))
    if len({shape[1:] for shape in shapes}) > 1:
        raise UsageError(f"allgather needs tensors that differ only in their first dimension, not {shapes}.")
    lengths = [shape[0] for shape in shapes]

    def gathered(value: Any) -> Any:
        padded = value.new_zeros(max(lengths), *value.shape[1:])
        padded[: len(value)] = value
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    return _Collective.apply(tensor, gathered, lambda gradient: allreduce(gradient).split(lengths)[rank()])


def allgather_object(obj: Any, name: str | None = None, **others: Any) -> list[Any]:
    refuse_others("allgather_object", others)
    objects = [None] * size()
    dist.all_gather_object(objects, obj)
    return objects


def broadcast(tensor: Any, root_rank: int, name: str | None = None, **others: Any) -> Any:
    refuse_others("broadcast", others)

    def sent(value: Any) -> Any:
        _joined().broadcast(copy := value.clone(memory_format=torch.contiguous_format), root_rank)
        return copy

    return _Collective.apply(tensor, sent, lambda gradient: allreduce(gradient) * (rank() == root_rank))


def broadcast_(tensor: Any, root_rank: int, name: str | None = None, **others: Any) -> Any:
    with torch.no_grad():
        return tensor.copy_(broadcast(tensor, root_rank, name, **others))


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None, **others: Any) -> Any:
    refuse_others("broadcast_object", others)
    _joined().broadcast_object_list(box := [obj], root_rank)
    return box[0]


def operation(op: object) -> str:
    if not isinstance(op, str) or op not in _OPERATIONS:
        raise UsageError(f"op={op!r}: give hvd.Average, hvd.Sum, hvd.Min, hvd.Max or hvd.Product.")
    return op


def start_reducing(tensor: Any, op: str, compression: Any, before: float, after: float) -> Callable[[], Any]:
    """Uses `tensor` up. The call that it returns waits for the result."""
    averages_first = op == Average and tensor.is_floating_point()  # so that a sum of halves cannot overflow
    before /= size() if averages_first else 1
    packed, context = compression.compress(tensor if before == 1 else (tensor * before).to(tensor.dtype))
    work = _joined().all_reduce(packed, getattr(dist.ReduceOp, _OPERATIONS[op]), async_op=True)

    def finish() -> Any:
        work.wait()
        total = compression.decompress(packed, context)
        if op == Average and not averages_first:
            total = total.div(size(), rounding_mode=None if total.is_complex() else "trunc")
        return total if after == 1 else (total * after).to(total.dtype)

    return finish


def refuse_others(function: str, others: dict[str, Any]) -> None:
    for name in others:
        raise UsageError(f"`{name}` of hvd.{function} is not part of torchgang's replacement. Leave it out.")


def _joined() -> Any:
    if not dist.is_initialized():
        raise UsageError("Horovod has not been initialized; use hvd.init().")
    return dist


class _Collective(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, forward: Any, backward: Any) -> Any:
        context.way_back = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        return context.way_back(gradient), None, None
