"""`tg.save_checkpoint` and `tg.load_checkpoint`."""

from __future__ import annotations

import warnings
from typing import Any, Literal, overload

from torchgang._protocol.series import named
from torchgang._spec.checks import Device, device_name
from torchgang._spec.errors import Error, UsageError
from torchgang._worker import carried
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

    With `per_rank`, every rank must call it, and their states are committed together.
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
        saving = transfer.save(
            lambda file: states.write(state, file, whole=not per_rank), series=series, per_rank=per_rank
        )
    return saving.result() if wait else saving


def load_checkpoint(*, map_location: Device | None = None, name: str | None = None) -> Any:
    """The newest whole checkpoint, or None. With `name`, the newest of that series.

    `map_location` takes every tensor, as with `torch.load`. Without it, CUDA tensors go to this
    worker's own device.
    """
    series, device = named(name), device_name("map_location", map_location)
    while stored := transfer.find(series):
        with stored:
            index = _own_part(stored)
            try:
                path = stored.path(index)
            except transfer.Damaged:
                continue
            state = states.read(path, device)
        if not series:
            carried.hand_out(stored.carried(index))
        return state
    return None


def _own_part(stored: Stored) -> int:
    channel = transfer.link()
    if channel is None or not stored.per_rank:
        return 0
    if stored.parts != stored.workers:
        raise Error(
            f"No checkpoint can be loaded: {stored.name} was saved by each of {stored.parts} ranks, and "
            f"there are now {stored.workers}. Save without per_rank to resize."
        )
    return channel.rank
