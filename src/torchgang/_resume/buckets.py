"""Keeps the layout of DDP's buckets across a restart.

DDP lays its buckets out anew after its first step, in the order in which the gradients came. With three or
more ranks the layout decides the order of each sum, and so its last bits.

To skip that first step, a new reducer gets the parameters in the recorded order, and is told that their
gradients came so. No backward pass runs, and so none of the user's hooks.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_NEEDED = ("_build_params_for_reducer", "_build_debug_param_to_name_mapping", "_remove_autograd_hooks")


class Order(NamedTuple):
    ready: tuple[int, ...] = ()  # the numbers of the parameters. Empty while the first layout holds
    due: bool = False  # a static graph takes its order from the next step
    views: bool = False  # the gradients lie in the buckets, where DDP averages them with other rounding


_final: weakref.WeakKeyDictionary[Any, tuple[int, ...]] = weakref.WeakKeyDictionary()
_watches: weakref.WeakKeyDictionary[Any, "_Watch"] = weakref.WeakKeyDictionary()


def order(ddp: Any) -> Order | None:
    """What `restore` needs for the next step, or None if a new model would do the same."""
    if not _matters(ddp):
        return None
    ready = _ready(ddp)
    due = not ready and ddp.static_graph and (ddp._static_graph_delay_allreduce_enqueued or ddp in _watches)
    gradients = (parameter.grad for parameter in ddp.parameters() if parameter.grad is not None)
    views = ddp.gradient_as_bucket_view and any(gradient._is_view() for gradient in gradients)
    return Order(ready, due, views) if ready or due or views else None


def restore(ddp: Any, saved: Order | None) -> None:
    """Make a new model's next step sum as the old one's would have.

    All ranks call it, after they have put back any gradients. It does nothing where it cannot do that safely.
    """
    if not _matters(ddp):
        return
    saved = _agree(ddp, saved)
    if saved is None or not _replaceable(ddp):
        return
    if saved.ready or saved.views:
        _replace_reducer(ddp, saved)
    if saved.due:
        _watches[ddp] = _Watch(ddp)


def _matters(ddp: Any) -> bool:
    return (
        hasattr(getattr(ddp, "reducer", None), "_push_all_rebuilt_params")
        and all(hasattr(ddp, name) for name in _NEEDED)
        and not getattr(ddp, "_use_python_reducer", False)
        and ddp.process_group.size() > 2
    )


def _ready(ddp: Any) -> tuple[int, ...]:
    if ddp in _final:
        return _final[ddp]
    if ddp in _watches:
        return _watches[ddp].ready()
    if ddp.find_unused_parameters and not ddp.static_graph:  # then the first layout stays
        return ()
    if logged := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        _final[ddp] = tuple(map(int, logged.replace(",", " ").split()))
        return _final[ddp]
    # The log is two steps behind. Until then, go by when each gradient was last ready.
    times = ddp.reducer.get_backward_stats()
    if not any(times):
        return ()
    ready = sorted(range(len(times)), key=times.__getitem__)
    unused = 0
    if ddp.static_graph:  # its unused parameters are ready first, but are laid out last
        users, size = ddp.reducer._get_local_used_map().tolist(), ddp.process_group.size()
        unused = next((place for place, number in enumerate(ready) if users[number] == size), 0)
    return (*ready[unused:], *ready[:unused])


def _agree(ddp: Any, mine: Order | None) -> Order | None:
    """Rank 0's order counts, as in DDP. A rank that is new has none."""
    orders: list[Order | None] = [None] * ddp.process_group.size()
    dist.all_gather_object(orders, mine, ddp.process_group)
    return next((each for each in orders if each is not None), None)


def _replaceable(ddp: Any) -> bool:
    """Whether the reducer has done no step, and holds nothing that a new one would lack."""
    parameters = ddp._build_params_for_reducer()[0]
    times = ddp.reducer.get_backward_stats()
    return not (
        any(times)
        or len(times) != len(parameters)
        or ddp in _final
        or ddp in _watches
        or (ddp.static_graph and ddp._static_graph_delay_allreduce_enqueued)
        or getattr(ddp, "mixed_precision", None) is not None
        or any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters)
        or (ddp._get_ddp_logging_data().get("comm_hook") and not getattr(ddp, "_comm_hooks", None))
    )


def _replace_reducer(ddp: Any, saved: Order) -> None:
    parameters, sparse = ddp._build_params_for_reducer()
    if saved.ready:
        if len(saved.ready) != len(parameters):  # others are frozen now
            return
        parameters, sparse = ([each[number] for number in saved.ready] for each in (parameters, sparse))
    # A new reducer moves the gradients that it finds into its buckets.
    apart = [] if saved.views else [(parameter, parameter.grad) for parameter in parameters]
    for parameter, _ in apart:
        parameter.grad = None
    ddp._remove_autograd_hooks()
    ddp.reducer = ddp.logger = None  # or there would be three sets of buckets at once
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    for hook, state in getattr(ddp, "_comm_hooks", ()):
        ddp.logger._set_comm_hook_name(hook.__qualname__)
        dist._register_comm_hook(ddp.reducer, state, hook)
    if saved.ready:
        ddp.reducer._push_all_rebuilt_params()
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
        _final[ddp] = saved.ready
    for parameter, gradient in apart:
        parameter.grad = gradient


class _Watch:
    """Takes the order from a static graph's second step, which a new reducer treats as its first."""

    def __init__(self, ddp: Any) -> None:
        parameters: Sequence[Any] = ddp._build_params_for_reducer()[0]
        self._count = len(parameters)
        self._seen: dict[int, None] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, number))
            for number, parameter in enumerate(parameters)
        ]
        self._hooks.append(ddp.register_forward_pre_hook(self._before_forward))

    def ready(self) -> tuple[int, ...]:
        unused = [number for number in range(self._count) if number not in self._seen]
        return (*self._seen, *unused) if self._seen else ()

    def _note(self, number: int, _: object) -> None:
        self._seen.pop(number, None)  # the last time counts
        self._seen[number] = None

    def _before_forward(self, ddp: Any, _: object) -> None:
        if self._seen and torch.is_grad_enabled():
            for hook in self._hooks:
                hook.remove()
            found = _agree(ddp, order(ddp))
            del _watches[ddp]
            if found is not None:
                _replace_reducer(ddp, found)
