"""Making DDP models fit for the next step, after a call that has ended in the middle of one."""

import gc
import sys
import zlib
from collections import Counter
from typing import Any

from torchgang._serialize import tensors, values
from torchgang._spec.errors import logged
from torchgang._worker import gpu
from torchgang._worker.context import context
from torchgang._worker.patches.pytorch import ddp_models
from torchgang._worker.session.pieces import IncomingValue
from torchgang._worker.targets.restore import main_namespace


def _models_of(group: Any) -> list[Any]:
    return [model for model in ddp_models() if model.process_group is group and hasattr(model, "reducer")]


def outlines(group: Any) -> list[str]:
    if _models_of(group):
        gc.collect()  # one that was dropped may still linger on some ranks
    shapes = ([tuple(weight.shape) for weight in _weights(model)] for model in _models_of(group))
    return [f"{zlib.crc32(str(each).encode()):x}" for each in shapes]


def are_in_a_step() -> bool:
    try:
        for model in ddp_models():
            getattr(getattr(model, "reducer", None), "_check_reducer_finalized", bool)()
    except RuntimeError:
        return True
    return False


def move(old: Any, new: Any) -> None:
    for model in _models_of(old):
        model._update_process_group(new)
    restart(new, together=False)


def restart(group: Any, together: bool) -> None:
    """Forget the unfinished step. `together`: all members have these models, so collectives may be used."""
    for model in _models_of(group):
        if not hasattr(model.reducer, "_reset_state"):  # before torch 2.2
            continue
        model.reducer._reset_state()
        if together:  # some ranks may have laid their buckets out anew, and others not
            model.reducer._push_all_rebuilt_params()
            model.reducer._rebuild_buckets()
            model.reducer._reset_state()
        model._has_rebuilt_buckets, model.require_forward_param_sync = False, True


def sharded() -> list[Any]:
    return [value for value in list(main_namespace().values()) if tensors.is_sharded_model(value)]


def restart_sharded() -> None:
    """Have FSDP's models forget the unfinished step, where torch can do that."""
    for model in sharded():
        with logged("reset a sharded model"):  # only a root can be
            model.reset_iter_state()


def align(group: Any) -> None:
    """Ranks can be a step apart. DDP would never notice, so all take the state of the first."""
    torch = sys.modules["torch"]
    dist, first = torch.distributed, torch.distributed.get_process_group_ranks(group)[0]
    for model in _models_of(group):
        weights = [weight.detach() for weight in _weights(model)]
        helpers = _helpers_of(model)
        found: list[Any] = [None] * group.size()
        states = {name: helper.state_dict() for name, helper in helpers.items()}
        dist.all_gather_object(found, {"": _sums(weights), **{k: _sums(v) for k, v in states.items()}}, group)
        shared = sorted(set.intersection(*map(set, found)))
        if all(each[name] == found[0][name] for each in found for name in shared):
            continue
        for weight in weights:
            dist.broadcast(weight, first, group)
        is_first = dist.get_rank() == first
        for name in shared[1:]:
            sent = [values.dumps(states[name], {}, {}) if is_first else b""]
            dist.broadcast_object_list(sent, first, group)
            if not is_first:
                helpers[name].load_state_dict(IncomingValue().plus(0, sent[0]).load(gpu.own_device_for))
        if is_first:
            what = " and ".join(["its weights", *(f"`{name}`" for name in shared[1:])])
            print(
                f"torchgang: the call has left the replicas of {type(model.module).__name__} apart, "
                f"so all have taken {what} from rank {context().rank}",
                file=sys.stderr,
            )


def tell_of_parted_optimizers(before: dict[str, Any]) -> None:
    """One that has come in another call than its model has weights of its own, and trains nothing."""
    if (torch := sys.modules.get("torch")) is None:
        return
    main = dict(main_namespace())
    models = {name: it for name, it in main.items() if issubclass(type(it), torch.nn.Module)}
    optimizers = {name: it for name, it in main.items() if issubclass(type(it), torch.optim.Optimizer)}
    if not (new := {name for name in (*models, *optimizers) if main[name] is not before.get(name)}):
        return
    held = {id(weight) for model in models.values() for weight in model.parameters()}
    for name, optimizer in optimizers.items():
        trained = [weight for part in optimizer.param_groups for weight in part["params"]]
        for other in models if held.isdisjoint(map(id, trained)) else ():
            shapes = Counter(weight.shape for weight in models[other].parameters())
            if new & {name, other} and Counter(weight.shape for weight in trained) <= shapes:
                print(
                    f"torchgang: `{name}` does not train `{other}`: they have come to the ranks apart, each "
                    f"with its own weights. Make the optimizer on the ranks",
                    file=sys.stderr,
                )


def _weights(model: Any) -> list[Any]:
    """Those that should be equal on all ranks."""
    return [
        weight
        for name, weight in model.module.named_parameters()
        if name not in model.parameters_to_ignore and type(weight) is sys.modules["torch"].nn.Parameter
    ]


def _helpers_of(model: Any) -> dict[str, Any]:
    """Its optimizers and their schedulers, unless those are sharded.

    Each goes by its variable's name, or else by its class's if it is the only such one and trains the whole
    model. One that trains a part may be a shard inside another.
    """
    optim, weights = sys.modules["torch"].optim, set(map(id, _weights(model)))
    names = {id(value): name for name, value in list(main_namespace().items())}
    whole = {id(weight) for weight in _weights(model) if weight.requires_grad}
    kinds, found = (optim.Optimizer, optim.lr_scheduler.LRScheduler), dict[str, list[Any]]()
    for value in [each for each in gc.get_objects() if issubclass(type(each), kinds)]:
        optimizer = getattr(value, "optimizer", value)  # of a scheduler, or of a trainer's wrapper
        if isinstance(optimizer, optim.Optimizer) and "distributed" not in type(optimizer).__module__:
            parts = getattr(optimizer, "param_groups", ())
            trained = {id(weight) for part in parts for weight in part["params"]}
            if trained <= weights and (id(value) in names or whole <= trained):
                found.setdefault(names.get(id(value), type(value).__name__), []).append(value)
    return {name: each[0] for name, each in found.items() if len(each) == 1}


def _sums(state: Any) -> object:
    """Small, and equal for equal states. Texts, as NaN is not equal to itself."""
    torch = sys.modules["torch"]
    if isinstance(state, torch.Tensor):
        return str(state.sum(dtype=torch.complex128 if state.is_complex() else torch.float64).item())
    if isinstance(state, dict):
        return {str(key): _sums(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return list(map(_sums, state))
    return str(state) if isinstance(state, int | float) else None
