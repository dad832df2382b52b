"""`tg.report`."""

import itertools
import operator
import os
import time
from collections.abc import Mapping
from typing import Any, SupportsFloat

from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.measures import Measure
from torchgang._protocol.messages import METRICS, Chunk
from torchgang._spec.errors import UsageError, logged
from torchgang._worker import carried
from torchgang._worker.channel import current

_MOST_RETURNED = 1000
_next_step = 0
_saves_ahead = 0  # how many more saves than reports there have been
_saves_since_load: int | None = None  # None once it has reported


def report(
    metrics: Mapping[str, SupportsFloat] | None = None, /, *, step: int | None = None, **more: SupportsFloat
) -> None:
    """Record numbers, such as `loss=0.3`, for the job's record and for a search. It waits for no other rank.

    Call it on rank 0 or on all ranks: rank 0's count. `step` is by default one more than the last, from 0.
    """
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError("report() takes names with its numbers, as in report(loss=0.3).")
    if not _is_reporter():
        return
    values = {str(name): as_number(value) for name, value in {**(metrics or {}), **more}.items()}
    if wrong := [name for name, value in values.items() if value is None]:
        raise UsageError(f"report({wrong[0]}=...): give a number, or a tensor that holds one.")
    if step is None and values.get("step") is not None:
        step = int(values["step"] or 0)
    values.pop("step", None)
    send(values, step)


def send(values: dict[str, Any], step: int | None = None, returned: bool = False) -> None:
    global _next_step, _saves_ahead, _saves_since_load
    if (channel := current()) is None or not _is_reporter():
        return
    if _saves_since_load == 1 and _saves_ahead == 2:
        # This loop saves and then reports, so the report that went with the checkpoint is not counted in it.
        _next_step, _saves_ahead = _next_step + 1, 1
    _saves_ahead, _saves_since_load = _saves_ahead - 1, None
    try:
        step = _next_step if step is None else operator.index(step)
    except TypeError:
        step = -1
    if step < 0:
        raise UsageError("report(step=...): give a whole number, 0 or more.")
    _next_step = step + 1
    line = Measure(step, values, round(time.time(), 3), channel.key[1], channel.rank, returned).line()
    if len(line) > MAX_BODY:
        raise UsageError(f"A report takes {len(line):,} bytes, and the limit is {MAX_BODY:,}. Report less.")
    channel.send(Chunk(*channel.key, METRICS, channel.rank), line)


def report_returned(value: object) -> None:
    if _is_reporter() and not isinstance(value, bool):  # True says that all went well, and is no score
        entries = (
            itertools.islice(value.items(), _MOST_RETURNED) if isinstance(value, Mapping) else [("", value)]
        )
        numbers = ((name, as_number(entry)) for name, entry in entries if isinstance(name, str))
        send({name[:200]: number for name, number in numbers if number is not None}, returned=True)


def as_number(value: Any) -> float | None:
    with logged("read a value as a number"):
        value = value.item() if hasattr(value, "item") else value
        return float(value) if hasattr(value, "__float__") else None
    return None


def count_save() -> None:
    """Before a `save_checkpoint` of the user's, in the series from which the job resumes."""
    global _saves_ahead, _saves_since_load
    _saves_ahead += 1
    _saves_since_load = None if _saves_since_load is None else _saves_since_load + 1


def _at_save() -> dict[str, int]:
    return {"next_step": _next_step, "saves_ahead": _saves_ahead}


def _at_load(state: dict[str, int]) -> None:
    global _next_step, _saves_ahead, _saves_since_load
    if state["next_step"] >= _next_step:  # a load in the midst of a run, as of the best weights, is no resume
        _next_step, _saves_ahead, _saves_since_load = state["next_step"], state["saves_ahead"], 0


carried.register("reports", _at_save, _at_load)


def _is_reporter() -> bool:
    """Whether this worker's reports count: rank 0's, and in an app those of each role's first worker."""
    channel = current()
    return channel is not None and (channel.rank == 0 or os.environ.get("ROLE_RANK") == "0")
