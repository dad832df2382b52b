"""`DistributedOptimizer`, and making all ranks start from the same state."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from torchgang._errors import UsageError
from torchgang._spec import positive, whole
from torchgang.compat.horovod import _collectives as collectives
from torchgang.compat.horovod._collectives import Average, Compression

_BUCKET_BYTES = 64 << 20


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Any]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
    *,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    **others: Any,
) -> Any:
    """Makes `step` first reduce the gradients, which have added up over any number of backward passes.

    The optimizer also gets `synchronize` and `skip_synchronize`, for clipping and loss scaling.
    """
    collectives.refuse_others("DistributedOptimizer", others)
    whole("backward_passes_per_step", backward_passes_per_step)
    factor = positive("gradient_predivide_factor", gradient_predivide_factor)
    reducer = _Reducer(optimizer, collectives.operation(op), compression, factor, sparse_as_dense)
    # In place, so that a scheduler which has the optimizer already goes on working.
    local_step = vars(optimizer).setdefault("_local_step", optimizer.step)

    @functools.wraps(local_step)
    def step(self: Any, closure: Any = None, **kwargs: Any) -> Any:
        def reducing_closure() -> Any:
            loss = closure()
            reducer.synchronize()
            # Or ranks would differ in how often an optimizer such as LBFGS calls it.
            return collectives.allreduce(loss.detach(), op=op) if torch.is_tensor(loss) else loss

        if closure is not None:
            return local_step(closure if reducer.skipping else reducing_closure, **kwargs)
        if not reducer.skipping:
            reducer.synchronize()
        return local_step(**kwargs)

    optimizer.step = types.MethodType(step, optimizer)
    optimizer.synchronize, optimizer.skip_synchronize = reducer.synchronize, reducer.skip_synchronize
    optimizer.set_backward_passes_per_step = functools.partial(whole, "passes")
    return optimizer


class _Reducer:
    def __init__(self, optimizer: Any, op: str, compression: Any, factor: float, densify: bool) -> None:
        self.skipping = False
        self._optimizer, self._densify = optimizer, densify
        self._how = op, compression, 1 / factor, factor

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        self.skipping = True
        try:
            yield
        finally:
            self.skipping = False

    def synchronize(self) -> None:
        """A parameter that a rank has not used counts as zero there."""
        with torch.no_grad():
            started = [
                (bucket, collectives.start_reducing(torch.cat(list(map(_flat_gradient, bucket))), *self._how))
                for bucket in self._buckets()
            ]
            for bucket, finish in started:
                for parameter, flat in zip(
                    bucket, finish().split([each.numel() for each in bucket]), strict=True
                ):
                    self._store(parameter, flat.view(parameter.shape))

    def _buckets(self) -> Iterator[list[Any]]:
        bucket, size = list[Any](), 0
        for group in self._optimizer.param_groups:
            for each in (parameter for parameter in group["params"] if parameter.requires_grad):
                if bucket and (
                    size > _BUCKET_BYTES or (each.device, each.dtype) != (bucket[0].device, bucket[0].dtype)
                ):
                    yield bucket
                    bucket, size = [], 0
                bucket.append(each)
                size += each.numel() * each.element_size()
        if bucket:
            yield bucket

    def _store(self, parameter: Any, gradient: Any) -> None:
        if parameter.grad is not None and not parameter.grad.is_sparse:
            parameter.grad.copy_(gradient)
        elif parameter.grad is None or self._densify:
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        else:
            parameter.grad = gradient.to_sparse(parameter.grad.sparse_dim())


def _flat_gradient(parameter: Any) -> Any:
    return (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()).reshape(-1)


def broadcast_parameters(params: Any, root_rank: int, **others: Any) -> None:
    """`params` is a `state_dict()`, `named_parameters()` or `parameters()`."""
    collectives.refuse_others("broadcast_parameters", others)
    if not isinstance(params, Iterable):
        raise UsageError(
            f"broadcast_parameters was given a {type(params).__name__}. Pass model.state_dict()."
        )
    for entry in (params[name] for name in sorted(params)) if isinstance(params, Mapping) else params:
        if torch.is_tensor(tensor := entry[1] if isinstance(entry, tuple) else entry):
            collectives.broadcast_(tensor, root_rank)


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None, **others: Any) -> None:
    collectives.refuse_others("broadcast_optimizer_state", others)
    is_root = collectives.rank() == root_rank
    state = collectives.broadcast_object(_on_cpu(optimizer.state_dict()) if is_root else None, root_rank)
    if not is_root:
        optimizer.load_state_dict(state)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if torch.is_tensor(value) else value
