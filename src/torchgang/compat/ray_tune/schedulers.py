"""Ray Tune's schedulers, as settings for Optuna's pruners."""

from __future__ import annotations

import dataclasses as _dataclasses
import math as _math
from typing import Any as _Any

from torchgang._errors import UsageError as _UsageError
from torchgang._spec import refuse as _refuse

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler", "FIFOScheduler", "MedianStoppingRule"]


@_dataclasses.dataclass
class FIFOScheduler:
    """Every trial runs to its end."""

    time_attr: str = "training_iteration"
    metric: str | None = None
    mode: str | None = None

    def _pruner(self, pruners: _Any) -> _Any:
        return None

    def _last_step(self) -> float:
        return _math.inf


@_dataclasses.dataclass
class ASHAScheduler(FIFOScheduler):
    """At `grace_period`, and at each multiple by `reduction_factor`, only that part of the trials goes on."""

    max_t: float = 100
    grace_period: float = 1
    reduction_factor: float = 4
    brackets: int = 1

    def __post_init__(self) -> None:
        if not 0 < self.grace_period <= self.max_t:
            _refuse("grace_period", self.grace_period, f"give a number above 0, up to max_t={self.max_t}")
        if self.reduction_factor < 2 or self.reduction_factor % 1:
            _refuse("reduction_factor", self.reduction_factor, "give a whole number, 2 or more")
        if self.brackets != 1:
            _refuse("brackets", self.brackets, "there is only one here. Gang.tune has pruner='hyperband'")

    def _pruner(self, pruners: _Any) -> _Any:
        return pruners.SuccessiveHalvingPruner(
            min_resource=_math.ceil(self.grace_period), reduction_factor=int(self.reduction_factor)
        )

    def _last_step(self) -> float:
        return self.max_t


AsyncHyperBandScheduler = ASHAScheduler


@_dataclasses.dataclass
class MedianStoppingRule(FIFOScheduler):
    """Stops a trial whose best is worse than the median of the finished ones at the same time."""

    time_attr: str = "time_total_s"
    grace_period: float = 60.0
    min_samples_required: int = 3

    def _pruner(self, pruners: _Any) -> _Any:
        return pruners.MedianPruner(
            n_startup_trials=self.min_samples_required, n_warmup_steps=int(self.grace_period)
        )


def __getattr__(name: str) -> object:
    if name[0].isupper():
        raise _UsageError(f"{name} is not in torchgang.compat.ray_tune. It has {', '.join(__all__)}.")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
