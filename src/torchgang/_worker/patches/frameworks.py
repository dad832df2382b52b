"""Keeping Lightning and Accelerate from training alone, and fitting other libraries to a worker."""

import functools
import os
import re
import sys
from typing import Any

from torchgang._spec.errors import UsageError
from torchgang._worker.context import context, tell_user
from torchgang._worker.imports import when_imported
from torchgang._worker.patches import horovod, mlflow_runs

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_WRONG_COUNT = re.compile(
    r"(?s)lightning.*(parallel_devices\[|`num_nodes=\d+` in Lightning|You requested gpu)"
)


def install() -> None:
    horovod.stand_in()
    when_imported("accelerate.state", _distribute_accelerate)
    when_imported("mlflow.tracking.fluent", mlflow_runs.protect)
    for package in _LIGHTNING:
        name = f"{package}.trainer.trainer"
        when_imported(name, functools.partial(_watch_trainer, name))


def advice(traceback: str) -> str:
    """What to tell the user about a failure with this traceback, if anything."""
    return _trainer_advice() if _WRONG_COUNT.search(traceback) else ""


def _trainer_advice() -> str:
    me = context()
    lead = f"This job has {me.world_size} workers on {me.num_nodes} {'nodes' if me.num_nodes > 1 else 'node'}"
    if me.devices * me.num_nodes != me.world_size:
        return (
            f"{lead}, but Lightning needs nodes of one size. Make `workers` a multiple of `workers_per_node`."
        )
    return (
        f"{lead}, so Lightning needs Trainer(devices={me.devices}, num_nodes={me.num_nodes}). "
        "tg.context().devices and tg.context().num_nodes always have the right numbers."
    )


def _has_peers() -> bool:
    """Whether the variables still say so. Code that wants its workers to work alone can unset WORLD_SIZE."""
    return context().world_size > 1 and "TORCHGANG_ROLES" not in os.environ


def _watch_trainer(module: str) -> None:
    """A Trainer that was left to choose its devices, and chose one, takes the gang's when it is to fit.

    No sooner, since one that only tests or predicts may be meant for a single rank.
    """
    trainer, connector = sys.modules[module].Trainer, sys.modules[module]._AcceleratorConnector
    original_fit, original_init = trainer.fit, connector.__init__

    @functools.wraps(original_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        if kwargs.get("devices") in ("auto", -1) and kwargs.get("strategy") == "auto":
            self._left_to_choose = kwargs

    @functools.wraps(original_fit)
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_peers() and getattr(self.strategy, "cluster_environment", None) is None:
            if given := getattr(self._accelerator_connector, "_left_to_choose", None):
                ours = {"strategy": "ddp", "devices": context().devices, "num_nodes": context().num_nodes}
                self._accelerator_connector = connector(**{**given, **ours})
            else:
                tell_user(f"this Trainer has one device, so each worker trains alone. {_trainer_advice()}")
        return original_fit(self, *args, **kwargs)

    trainer.fit, connector.__init__ = fit, init


def _distribute_accelerate() -> None:
    """Without a GPU it looks for other workers only if it is told to use the CPU."""
    state: Any = sys.modules["accelerate.state"].PartialState
    original = getattr(state, "_prepare_backend", None)
    if original is None:
        return

    @functools.wraps(original)
    def prepare(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        found = original(self, cpu, *args, **kwargs)
        if found[1] == "NO" and _has_peers():
            found = original(self, True, *args, **kwargs)
            if found[1] == "NO":
                raise UsageError(
                    "Accelerate has not found its peers, so each would train alone. Name no GPU back end."
                )
        return found

    state._prepare_backend = prepare
