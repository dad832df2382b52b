"""`DistributedOptimizer`, and making all ranks start from the same state."""

import contextlib
import functools
import types
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from torchgang._spec.checks import positive, whole
from torchgang._spec.errors import UsageError
from torchgang.compat.horovod import _collectives as collectives
from torchgang.compat.horovod._agreement import agree, traits
from torchgang.compat.horovod._collectives import Average, Compression

_BUCKET_BYTES = 64 << 20
# It begins as Horovod's does, which programs have filters for.
_TWICE = (
    "optimizer.step() called without optimizer.skip_synchronize() after optimizer.synchronize(), so the "
    "gradients are reduced twice. Write `with optimizer.skip_synchronize(): optimizer.step()`."
)


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Any]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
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
    if factor != 1 and op != Average:
        raise UsageError("gradient_predivide_factor goes only with op=hvd.Average. Leave out one of them.")
    names = {} if named_parameters is None else _names_by_id(optimizer, list(named_parameters))
    reducer = _Reducer(optimizer, names, collectives.operation(op), compression, factor, sparse_as_dense)
    # In place, so that a scheduler which has the optimizer already goes on working.
    local_step = vars(optimizer).setdefault("_local_step", optimizer.step)

    @functools.wraps(local_step)
    def step(self: Any, closure: Any = None, **kwargs: Any) -> Any:
        def reducing_closure() -> Any:
            loss = closure()
            reducer.synchronize()
            # Or ranks would differ in how often an optimizer such as LBFGS calls it.
            return collectives.allreduce(loss.detach(), op=op) if torch.is_tensor(loss) else loss

        if closure is None and not reducer.skipping:
            if reducer.synchronized:
                warnings.warn(_TWICE, stacklevel=2)
            reducer.synchronize()
        try:
            if closure is None:
                return local_step(**kwargs)
            return local_step(closure if reducer.skipping else reducing_closure, **kwargs)
        finally:
            reducer.synchronized = False

    optimizer.step = types.MethodType(step, optimizer)
    optimizer.synchronize, optimizer.skip_synchronize = reducer.synchronize, reducer.skip_synchronize
    optimizer.set_backward_passes_per_step = functools.partial(whole, "passes")
    return optimizer


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names_by_id(optimizer: Any, pairs: list[Any]) -> dict[int, str]:
    fix = "Pass model.named_parameters()."
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise UsageError(f"named_parameters needs tuples of a name and a parameter. {fix}")
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise UsageError(
            f"The names in named_parameters must be unique, and {repeated} are not. Add a prefix."
        )
    names = {id(parameter): name for name, parameter in pairs}
    if unnamed := sum(id(parameter) not in names for parameter in _parameters_of(optimizer)):
        raise UsageError(f"{unnamed} of the optimizer's parameters were not named in named_parameters. {fix}")
    return names


class _Reducer:
    def __init__(
        self, optimizer: Any, names: dict[int, str], op: str, compression: Any, factor: float, densify: bool
    ) -> None:
        self.skipping = self.synchronized = False
        self._optimizer, self._names, self._op, self._densify = optimizer, names, op, densify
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
        self.synchronized = True
        if collectives.size() == 1:
            return
        parameters = self._trained()
        sparse = self._agree_on(parameters)
        dense = [each for name, each in parameters.items() if self._densify or name not in sparse]
        with torch.no_grad():
            started = [
                (bucket, collectives.start_reducing(torch.cat(list(map(_flat_gradient, bucket))), *self._how))
                for bucket in _buckets(dense)
            ]
            for bucket, finish in started:
                for parameter, flat in zip(
                    bucket, finish().split([each.numel() for each in bucket]), strict=True
                ):
                    if parameter.grad is None or parameter.grad.is_sparse:
                        parameter.grad = torch.empty_like(parameter)
                    parameter.grad.copy_(flat.view(parameter.shape))
            for name, dimensions in sparse.items():
                each = parameters[name]
                each.grad = each.grad.to_sparse() if self._densify else self._sparse_total(each, dimensions)

    def _trained(self) -> dict[str, Any]:
        """In the order of their names, since ranks may list them differently."""
        found = {
            self._names.get(id(each), f"parameter {index}"): each
            for index, each in enumerate(_parameters_of(self._optimizer))
            if each.requires_grad or each.grad is not None
        }
        return {name: found[name] for name in sorted(found)}

    def _agree_on(self, parameters: dict[str, Any]) -> dict[str, int]:
        """Returns the names of the gradients that are sparse, each with its number of sparse dimensions."""
        facts = {**collectives.reduction(*self._how), "sparse_as_dense": bool(self._densify)}
        facts |= {f"tensors for {name}": [*traits(each).values()] for name, each in parameters.items()}
        used = {name: each.grad for name, each in parameters.items() if each.grad is not None}
        own = {name: gradient.sparse_dim() if gradient.is_sparse else 0 for name, gradient in used.items()}
        if not any(agree("DistributedOptimizer", facts, sum(own.values()))):
            return {}
        everyone = collectives.allgather_object(own)
        lowest = {
            name: min((each[name] for each in everyone if name in each), default=0) for name in parameters
        }
        return {name: dimensions for name, dimensions in lowest.items() if dimensions}

    def _sparse_total(self, parameter: Any, dimensions: int) -> Any:
        """Entries that are zero stay, since an optimizer such as SparseAdam steps those that it is given."""
        own = torch.zeros_like(parameter).to_sparse(dimensions) if parameter.grad is None else parameter.grad
        indices, values = collectives.allgather(own._indices().T), collectives.allgather(own._values())
        values = values / collectives.size() if self._op == Average else values
        return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False)


def _buckets(parameters: list[Any]) -> Iterator[list[Any]]:
    bucket, size = list[Any](), 0
    for each in parameters:
        if bucket and (
            size > _BUCKET_BYTES or (each.device, each.dtype) != (bucket[0].device, bucket[0].dtype)
        ):
            yield bucket
            bucket, size = [], 0
        bucket.append(each)
        size += each.numel() * each.element_size()
    if bucket:
        yield bucket


def _flat_gradient(parameter: Any) -> Any:
    return (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()).reshape(-1)


def broadcast_parameters(params: Any, root_rank: int, **others: Any) -> None:
    """`params` is a `state_dict()`, `named_parameters()` or `parameters()`."""
    collectives.refuse_others("broadcast_parameters", others)
    if not isinstance(params, Iterable):
        raise UsageError(
            f"broadcast_parameters was given a {type(params).__name__}. Pass model.state_dict()."
        )
    entries = params.items() if isinstance(params, Mapping) else params
    pairs = [entry if isinstance(entry, tuple) else ("", entry) for entry in entries]
    tensors = sorted((pair for pair in pairs if torch.is_tensor(pair[1])), key=lambda pair: str(pair[0]))
    agree("broadcast_parameters", {"numbers of tensors": len(tensors)})
    for name, tensor in tensors:
        collectives.broadcast_(tensor, root_rank, name)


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
