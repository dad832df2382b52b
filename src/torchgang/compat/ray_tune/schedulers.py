"""Ray Tune's schedulers, which stop the trials that Ray's would."""

import dataclasses as _dataclasses
import math as _math
import statistics as _statistics
from typing import Any as _Any

from torchgang._spec.checks import refuse as _refuse
from torchgang._spec.errors import UsageError as _UsageError

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler", "FIFOScheduler", "MedianStoppingRule"]

# What a scheduler remembers of one experiment. It is kept apart, since a scheduler may serve several.
_Memory = dict[_Any, _Any]


@_dataclasses.dataclass
class FIFOScheduler:
    """Every trial runs to its end."""

    time_attr: str = "training_iteration"
    metric: str | None = None
    mode: str | None = None

    def _stops(self, memory: _Memory, trial: str, time: float, score: float) -> bool:
        """Hears a report. A higher `score` is better."""
        return False

    def _limits(self) -> dict[str, float]:
        """As for `stop`."""
        return {}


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
        if self.reduction_factor <= 1:
            _refuse("reduction_factor", self.reduction_factor, "give a number above 1")
        if self.brackets != 1:
            _refuse("brackets", self.brackets, "there is only one here. Gang.tune has pruner='hyperband'")

    def _stops(self, memory: _Memory, trial: str, time: float, score: float) -> bool:
        top = int(_math.log(self.max_t / self.grace_period) / _math.log(self.reduction_factor))
        for rung in range(top, -1, -1):
            scores = memory.setdefault(rung, {})
            if time >= self.grace_period * self.reduction_factor**rung and trial not in scores:
                cutoff = _quantile([*scores.values()], 1 - 1 / self.reduction_factor)
                scores[trial] = score
                return score < cutoff
        return False

    def _limits(self) -> dict[str, float]:
        return {self.time_attr: self.max_t}


AsyncHyperBandScheduler = ASHAScheduler


@_dataclasses.dataclass
class MedianStoppingRule(FIFOScheduler):
    """Stops a trial whose best is worse than the median of the others' means up to the same time."""

    time_attr: str = "time_total_s"
    grace_period: float = 60.0
    min_samples_required: int = 3

    def _stops(self, memory: _Memory, trial: str, time: float, score: float) -> bool:
        memory.setdefault(trial, []).append((time, score))
        means = []
        for other, curve in memory.items():
            scores = [value for at, value in curve if self.grace_period <= at <= time]
            if other != trial and curve[-1][0] >= time and scores and _math.isfinite(sum(scores)):
                means.append(_statistics.fmean(scores))
        if len(means) < max(1, self.min_samples_required):
            return False
        return not max(value for _, value in memory[trial]) >= _statistics.median(means)


def _quantile(values: list[float], part: float) -> float:
    """Of those that are numbers. It is NaN, which stops no trial, if none is."""
    if not (known := sorted(value for value in values if not _math.isnan(value))):
        return _math.nan
    place = part * (len(known) - 1)
    low, high = known[_math.floor(place)], known[_math.ceil(place)]
    return low if low == high else low + (high - low) * (place % 1)


def __getattr__(name: str) -> object:
    if name[0].isupper():
        raise _UsageError(f"{name} is not in torchgang.compat.ray_tune. It has {', '.join(__all__)}.")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
