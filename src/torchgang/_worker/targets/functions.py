"""Running a function, and sending back its value."""

import os
import pickle
import re
import sys
import types
from typing import Any

from torchgang._protocol.messages import RESULT
from torchgang._serialize import tensors, values
from torchgang._worker import gpu, metrics
from torchgang._worker.channel import Channel
from torchgang._worker.checkpoints import requests
from torchgang._worker.context import tell_user
from torchgang._worker.group import join_group
from torchgang._worker.imports import when_imported
from torchgang._worker.targets import children, restore, scripts

_FIXES = {
    values.Unpicklable: " Return plain data, such as a state_dict, instead.\n"
    "The rest of it is in this error's `__cause__.result`.",
    values.Partial: " For that part, use to_local(). For the whole, save it with "
    "tg.save_checkpoint(state, per_rank=True) and call job.checkpoint(), or return the full state dict:\n"
    + tensors.FULL_STATE_DICT,
}

# The payload refers to these.
rank = 0
loading = False


def own_rank() -> int:
    return rank


def run(channel: Channel) -> None:
    global rank, loading
    assignment, program = channel.assignment, channel.assignment.program
    rank = channel.rank
    sys.argv[:] = program.argv
    scripts.new_main()
    loading = True
    if "TORCHGANG_DEVICE" in os.environ:
        when_imported("torch", gpu.select)
    _, (function, args, kwargs), _, _, setup = values.load(assignment.payload_fd, gpu.own_device_for)
    loading = False
    os.close(assignment.payload_fd)
    restore.apply(setup, program.root, remote=bool(program.root) and not program.linked)
    restore.point_at_shipped_file(getattr(function, "__globals__", {}), program.root)
    when_imported("multiprocessing.spawn", children.share_main)
    if program.backend:
        join_group(program.backend)
    restore.seed(setup.generators)
    del setup
    weights = _weights_of([*args, *kwargs.values(), *restore.main_namespace().values()])
    value = function(*args, **kwargs)
    if rank == 0 and not program.scored and _loses_training(weights, value) and not _may_save(function):
        tell_user(
            f"{program.name} has trained a copy of the caller's model, and has not returned it. "
            "Return the model or its state_dict, unless it is saved"
        )
    gpu.synchronize()
    if program.scored:
        metrics.report_returned(value)
    if assignment.worker.returns and channel.mine:
        _send_result(channel, program.name, value)


def _send_result(channel: Channel, name: str, value: object) -> None:
    try:
        values.Pickler(channel.writer(RESULT)).write_value(value, {"result": value})
    except values.Unpicklable as error:
        text = f"{name} has returned, but its result cannot be sent back: {error}."
        failure: Any = pickle.PicklingError(text + _FIXES.get(type(error), ""))
        if type(error) is values.Unpicklable:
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
    if isinstance(result, dict):
        result = list(result.values())
    parts = result if isinstance(result, list | tuple) else [result]
    only_numbers = all(
        isinstance(part, int | float | str | None) or getattr(part, "shape", None) == () for part in parts
    )
    changed = (weight._version != version for weight, version in weights)
    return only_numbers and not requests.count and any(changed)


def _may_save(function: object) -> bool:
    functions = [function, *restore.main_namespace().values()]
    names = (
        name for each in functions if isinstance(each, types.FunctionType) for name in each.__code__.co_names
    )
    return any(re.search("save|dump|export|log_model|push_to_hub", name) for name in names)
