"""`tg.save_checkpoint` and `tg.load_checkpoint`."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Literal, overload

from torchgang._protocol.series import named
from torchgang._spec.checks import Device, device_name
from torchgang._spec.errors import Error, UsageError
from torchgang._worker import carried, gpu, metrics
from torchgang._worker.checkpoints import states, transfer
from torchgang._worker.checkpoints.transfer import Saving, Stored


@overload
def save_checkpoint(
    state: Any, *, per_rank: bool = False, wait: Literal[True] = True, name: str | None = None
) -> bool: ...
@overload
def save_checkpoint(
    state: Any, *, per_rank: bool = False, wait: Literal[False], name: str | None = None
) -> Saving: ...
@overload
def save_checkpoint(
    state: Any, *, per_rank: bool = False, wait: bool, name: str | None = None
) -> bool | Saving: ...
def save_checkpoint(
    state: Any, *, per_rank: bool = False, wait: bool = True, name: str | None = None
) -> bool | Saving:
    """Store rank 0's `state` with `torch.save`, and return when it is safe. Other ranks return at once.

    With `per_rank`, every rank must call it, and their states are committed together. That is how
    sharded tensors and models are saved.

    Returns False if it could not be stored. The caller is told why, and the earlier checkpoints stay.

    With `wait=False` it returns once the state is copied. The `result()` of what it returns then waits,
    and gives True or False. `name` keeps a series of its own, such as "best".
    """
    series, channel = named(name), transfer.link()
    if not isinstance(wait, bool):
        raise UsageError(f"wait must be True or False, not {wait!r}.")
    if channel is None:
        warnings.warn("This is no torchgang worker, so save_checkpoint stores nothing.", stacklevel=2)
        saving = Saving.settled(False)
    elif channel.rank and not per_rank:
        saving = transfer.leave_to_another_rank(series)
    else:
        try:
            state = _with_state_dicts(state) if per_rank else state
        except BaseException:
            transfer.skip(series)
            raise
        if not series:
            metrics.count_save()
        saving = transfer.save(
            lambda file: states.write(state, file, whole=not per_rank),
            series=series,
            per_rank=per_rank,
            waited=wait,
        )
    return saving.result() if wait else saving


def load_checkpoint(*, into: Any = None, map_location: Device | None = None, name: str | None = None) -> Any:
    """The newest whole checkpoint, or None. With `name`, the newest of that series.

    `into` is a state like the one that was saved, which is filled in place and returned. Its sharded tensors
    get their parts at any world size, and its models, optimizers and the like load their state dicts.

    `map_location` takes every new tensor, as with `torch.load`. Without it, CUDA tensors go to this
    worker's own device.
    """
    series, device = named(name), device_name("map_location", map_location)
    while stored := transfer.find(series):
        with stored:
            index = _own_part(stored)
            try:
                if into is not None:
                    state = _fill(into, stored, device)
                elif index is None:
                    raise Error(
                        f"No checkpoint can be loaded: {stored.name} was saved by each of {stored.parts} "
                        f"ranks, and there are now {stored.workers}. To resize, call "
                        "load_checkpoint(into=state) with the state that it should fill."
                    )
                else:
                    state = stored.read(index, lambda path, verify: states.read(path, device, verify))
            except transfer.Damaged:
                continue
        if not series:
            carried.hand_out(stored.carried(index or 0))
        return state
    return None


def _rank() -> int:
    channel = transfer.link()
    return channel.rank if channel else 0


def _own_part(stored: Stored) -> int | None:
    """None if the world size has changed."""
    if not stored.per_rank:
        return 0
    return _rank() if stored.parts == stored.workers else None


def _fill(state: Any, stored: Stored, device: str | None) -> Any:
    from torchgang._serialize.parts import Parts, Saved
    from torchgang._worker.checkpoints import filling

    own = _own_part(stored)
    # Each part that is opened may have to travel, so begin where this rank's pieces most likely are.
    middle = (_rank() + 0.5) * stored.parts / stored.workers - 0.5
    order = sorted(range(stored.parts), key=lambda index: abs(index - middle))
    parts = Parts(stored.path, order, lambda saved_on: device or gpu.own_device_for(saved_on))
    other = stored.parts - 1 if own is None and stored.parts > 1 else None
    with contextlib.closing(parts):
        return filling.fill(state, Saved(parts, own or 0, "state", parts.open), other)


def _with_state_dicts(state: Any) -> Any:
    """A sharded model cannot be pickled. If the state has one, all its objects give their state dicts."""
    import torch

    from torchgang._serialize import sharded
    from torchgang._serialize.parts import children, is_stateful, leaves, with_children

    objects = {id(each): each for each in leaves(state) if is_stateful(each)}
    dicts = {
        key: each.state_dict() for key, each in objects.items() if not isinstance(each, torch.optim.Optimizer)
    }
    if not any(map(sharded.split, leaves(dicts))):
        return state

    def convert(value: Any) -> Any:
        if id(value) in objects:
            return dicts[id(value)] if id(value) in dicts else value.state_dict()
        inner = children(value)
        return (
            value
            if inner is None
            else with_children(value, {key: convert(each) for key, each in inner.items()})
        )

    return convert(state)
