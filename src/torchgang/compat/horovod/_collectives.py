"""Horovod's collectives. As there, gradients flow through them."""

from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from torchgang._spec.errors import UsageError
from torchgang.compat.horovod._agreement import HorovodInternalError, agree, control_device, joined, traits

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
    return int(joined().get_rank())


def size() -> int:
    return int(joined().get_world_size())


def barrier(**others: Any) -> None:
    refuse_others("barrier", others)
    agree("barrier", {})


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
    """By default the average."""
    refuse_others("allreduce", others)
    if average is not None and op is not None:
        raise UsageError("allreduce takes `op` or `average`, not both.")
    how = operation(op or (Sum if average is False else Average))

    def reduced(value: Any) -> Any:
        settings = reduction(how, compression, prescale_factor, postscale_factor)
        agree("allreduce", {"names": name, **traits(value), **settings})
        if value.dtype == torch.bool:
            raise UsageError("allreduce takes numbers, not booleans. Pass tensor.int().")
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
    shape = ("any", *tensor.shape[1:])
    lengths = agree("allgather", {"names": name, **traits(tensor), "shapes": shape}, len(tensor))
    return _Collective.apply(
        tensor,
        lambda value: torch.cat(_gathered(value, lengths)),
        lambda gradient: allreduce(gradient).split(lengths)[rank()],
    )


def allgather_object(obj: Any, name: str | None = None, **others: Any) -> list[Any]:
    refuse_others("allgather_object", others)
    data = _pickled(obj)
    return [
        _unpickled(part) for part in _gathered(data, agree("allgather_object", {"names": name}, len(data)))
    ]


def _gathered(value: Any, lengths: list[int]) -> list[Any]:
    padded = value.new_zeros(max(lengths), *value.shape[1:])
    padded[: len(value)] = value
    parts = [torch.empty_like(padded) for _ in lengths]
    if padded.numel():
        dist.all_gather([_bytes_of(part) for part in parts], _bytes_of(padded))
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


def broadcast(tensor: Any, root_rank: int, name: str | None = None, **others: Any) -> Any:
    refuse_others("broadcast", others)
    _agree_on_root("broadcast", root_rank, {"names": name, **traits(tensor)})
    return _Collective.apply(
        tensor,
        lambda value: _overwritten(value.clone(memory_format=torch.contiguous_format), root_rank),
        lambda gradient: allreduce(gradient) * (rank() == root_rank),
    )


def broadcast_(tensor: Any, root_rank: int, name: str | None = None, **others: Any) -> Any:
    with torch.no_grad():
        return tensor.copy_(broadcast(tensor, root_rank, name, **others))


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None, **others: Any) -> Any:
    refuse_others("broadcast_object", others)
    is_root = rank() == root_rank
    data = _pickled(obj if is_root else None)
    length = _agree_on_root("broadcast_object", root_rank, {"names": name}, len(data))[root_rank]
    data = _overwritten(data if is_root else data.new_empty(length), root_rank)
    return obj if is_root else _unpickled(data)


def _agree_on_root(function: str, root_rank: int, facts: dict[str, object], own: int = 0) -> list[int]:
    numbers = agree(function, {"root ranks": int(root_rank), **facts}, own)
    if root_rank not in range(size()):
        raise HorovodInternalError(f"root_rank={root_rank}: give hvd.{function} a rank below {size()}.")
    return numbers


def _overwritten(tensor: Any, root_rank: int) -> Any:
    if tensor.numel():
        dist.broadcast(_bytes_of(tensor), int(root_rank))
    return tensor


def _bytes_of(tensor: Any) -> Any:
    """The back ends know only some data types."""
    return tensor.view(-1).view(torch.uint8)


def _pickled(obj: object) -> Any:
    """With cloudpickle, as in Horovod, so that a lambda travels too."""
    return torch.frombuffer(bytearray(cloudpickle.dumps(obj)), dtype=torch.uint8).to(control_device())


def _unpickled(data: Any) -> Any:
    torch.frombuffer(buffer := bytearray(len(data)), dtype=torch.uint8).copy_(data)
    return cloudpickle.loads(buffer)


def operation(op: object) -> str:
    if not isinstance(op, str) or op not in _OPERATIONS:
        raise UsageError(f"op={op!r}: give hvd.Average, hvd.Sum, hvd.Min, hvd.Max or hvd.Product.")
    return op


def reduction(op: str, compression: Any, before: float, after: float) -> dict[str, object]:
    """The settings of a reduction that ranks must agree on."""
    compressor = getattr(compression, "__name__", type(compression).__name__)
    return {"reductions": op, "scale factors": (float(before), float(after)), "compressions": compressor}


def start_reducing(tensor: Any, op: str, compression: Any, before: float, after: float) -> Callable[[], Any]:
    """Uses `tensor` up. The call that it returns waits for the result."""
    divisor = size() if op == Average else 1
    if compression is not Compression.none and tensor.is_floating_point():
        before, divisor = before / divisor, 1  # so that a sum of halves cannot overflow
    packed, context = compression.compress(_scaled(tensor, before))
    sent = packed.int() if packed.dtype == torch.int16 else packed  # which no back end has
    work = dist.all_reduce(sent, getattr(dist.ReduceOp, _OPERATIONS[op]), async_op=True)

    def finish() -> Any:
        work.wait()
        return _scaled(compression.decompress(sent.to(packed.dtype), context), after, divisor)

    return finish


def _scaled(tensor: Any, factor: float, divisor: int = 1) -> Any:
    """Whole numbers are scaled as doubles, and rounded towards zero."""
    if factor == 1 and divisor == 1:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor / divisor if factor == 1 else tensor * (factor / divisor)
    if factor == 1:
        return tensor.long().div(divisor, rounding_mode="trunc").to(tensor.dtype)
    return (tensor.double() * (factor / divisor)).to(tensor.dtype)


def refuse_others(function: str, others: dict[str, Any]) -> None:
    for name in others:
        raise UsageError(f"`{name}` of hvd.{function} is not part of torchgang's replacement. Leave it out.")


class _Collective(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, forward: Any, backward: Any) -> Any:
        context.backward_call = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        return context.backward_call(gradient), None, None
