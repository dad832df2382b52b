"""Running a function, and sending back its value."""

from __future__ import annotations

import os
import pickle
import re
import sys
import types
from typing import Any

from torchgang._protocol.messages import RESULT
from torchgang._serialize import tensors, values
from torchgang._worker import checkpoints, gpu, metrics
from torchgang._worker.channel import Channel
from torchgang._worker.group import join_group
from torchgang._worker.imports import when_imported
from torchgang._worker.targets import children, restore, scripts

_FIXES = {
    values.Unpicklable: " Return plain data, such as a state_dict, instead.",
    values.Partial: " For that part, use to_local(). Or return the full state dict:\n"
    + tensors.FULL_STATE_DICT,
}

# The payload refers to these.
rank = 0
loading = False


def own_rank() -> int:
    return rank


def run(channel: Channel) -> None:
    global rank, loading
    assignment = channel.assignment
    rank = assignment.worker.rank
    sys.argv[:] = assignment.program.argv
    scripts.new_main()
    loading = True
    if "TORCHGANG_DEVICE" in os.environ:
        when_imported("torch", gpu.select)
    _, (function, args, kwargs), _, _, setup = values.load(assignment.payload_fd, gpu.own_device_for)
    loading = False
    os.close(assignment.payload_fd)
    restore.apply(
        setup, assignment.program.root, bool(assignment.program.root) and not assignment.program.linked
    )
    _point_at_shipped_file(function, assignment.program.root)
    when_imported("multiprocessing.spawn", children.share_main)
    if assignment.program.backend:
        join_group(assignment.program.backend)
    restore.seed(setup.generators)
    del setup
    models = _weights_of([*args, *kwargs.values(), *restore.main_namespace().values()])
    value = function(*args, **kwargs)
    if (
        rank == 0
        and not assignment.program.scored
        and _loses_training(models, value)
        and not _may_save(function)
    ):
        text = f"{assignment.program.name} has trained a copy of the caller's model, and has not returned it"
        print(
            f"torchgang: {text}. Return the model or its state_dict, unless it is saved\n",
            end="",
            file=sys.stderr,
        )
    gpu.synchronize()
    if assignment.program.scored:
        metrics.report_returned(value)
    if assignment.worker.returns and channel.mine:
        try:
            values.Pickler(channel.writer(RESULT)).write_value(value, {"result": value})
        except values.Unpicklable as error:
            fix = _FIXES.get(type(error), "")
            failure: Any = pickle.PicklingError(
                f"{assignment.program.name} has returned, but its result cannot be sent back: {error}.{fix}"
            )
            if type(error) is values.Unpicklable:
                failure.args = (f"{failure}\nThe rest of it is in this error's `__cause__.result`.",)
                failure.result = value
            raise failure from None


def _weights_of(candidates: list[Any]) -> list[tuple[Any, int]]:
    """Those of the models among them, each with the count of its changes."""
    if (nn := sys.modules.get("torch.nn")) is None:
        return []
    models = (each for each in candidates if isinstance(each, nn.Module))
    return [
        (weight, weight._version)
        for model in models
        for weight in model.parameters()
        if type(weight) is nn.Parameter and weight.requires_grad and not weight.is_inference()
    ]


def _loses_training(weights: list[tuple[Any, int]], result: object) -> bool:
    parts = (
        result.values()
        if isinstance(result, dict)
        else result
        if isinstance(result, list | tuple)
        else [result]
    )
    only_numbers = all(
        isinstance(part, int | float | str | None) or getattr(part, "shape", None) == () for part in parts
    )
    return (
        only_numbers and not checkpoints.transfers and any(weight._version != was for weight, was in weights)
    )


def _may_save(function: object) -> bool:
    functions = [function, *restore.main_namespace().values()]
    names = (
        name for each in functions if isinstance(each, types.FunctionType) for name in each.__code__.co_names
    )
    return any(re.search("save|dump|export|log_model|push_to_hub", name) for name in names)


def _point_at_shipped_file(function: object, root: str) -> None:
    """A function that came by value has the caller's `__file__`, and may look for files beside it."""
    names = getattr(function, "__globals__", {})
    if root and isinstance(file := names.get("__file__"), str) and os.path.isfile(root + file):
        names["__file__"] = root + file
