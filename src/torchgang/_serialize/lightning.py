"""Pickling a Lightning trainer so that it works where there is no process group."""

import contextlib
import sys
from typing import Any

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_KEPT = ("_checkpoint_io", "_precision_plugin", "_lightning_module", "_optimizers", "lr_scheduler_configs")


def reduce(value: Any) -> Any:
    """None for anything else, and where Lightning's internals differ."""
    for package, fabric in _PACKAGES.items():
        if package in sys.modules:
            with contextlib.suppress(KeyError, AttributeError):
                if reduced := _reduce(value, sys.modules[package], sys.modules[fabric].plugins.environments):
                    return reduced
    return None


def _reduce(value: Any, lightning: Any, environments: Any) -> Any:
    """DDP's strategy becomes that of a single CPU, with the same model and optimizers."""
    strategies = lightning.strategies
    if isinstance(value, environments.TorchElasticEnvironment):
        return environments.LightningEnvironment, ()
    if type(value).__name__ == "_ResultCollection":  # an epoch's sums, which are tied to the strategy
        return type(value), (value.training,)
    if isinstance(value, strategies.DDPStrategy) and not isinstance(value, strategies.DeepSpeedStrategy):
        single = strategies.SingleDeviceStrategy(accelerator=lightning.accelerators.CPUAccelerator())
        kept = {name: vars(value)[name] for name in _KEPT}
        return type(single), (), {**vars(single), **kept, "_model": value.lightning_module}
    return None
