"""What `tune.run` returns."""

import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchgang._spec.checks import refuse
from torchgang._spec.errors import UsageError

_SCOPES = ("last", "all", "avg", "last-5-avg", "last-10-avg")


@dataclass
class Checkpoint:
    value: str | None = None  # its folder
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def dir_or_data(self) -> str | None:
        return self.value


@dataclass(eq=False, repr=False)
class Trial:
    PENDING, RUNNING, TERMINATED, ERROR = "PENDING", "RUNNING", "TERMINATED", "ERROR"

    trial_id: str
    trainable_name: str
    config: dict[str, Any]
    evaluated_params: dict[str, Any]
    logdir: str
    status: str = PENDING
    error_file: str | None = None
    results: list[dict[str, Any]] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"{self.trainable_name}_{self.trial_id}"

    @property
    def last_result(self) -> dict[str, Any]:
        return self.results[-1] if self.results else {}

    @property
    def checkpoint(self) -> Checkpoint:
        return self.checkpoints[-1] if self.checkpoints else Checkpoint()

    def has_checkpoint(self) -> bool:
        return bool(self.checkpoints)

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    @property
    def metric_analysis(self) -> dict[str, dict[str, float]]:
        series: dict[str, list[float]] = {}
        for name, value in (item for result in self.results for item in flattened(result)):
            if isinstance(value, numbers.Real):
                series.setdefault(name, []).append(float(value))
        return {name: _summary(values) for name, values in series.items()}


def _summary(values: list[float]) -> dict[str, float]:
    known = [value for value in values if not math.isnan(value)] or [math.nan]
    means = {"avg": values, "last-5-avg": values[-5:], "last-10-avg": values[-10:]}
    averages = {name: sum(part) / len(part) for name, part in means.items()}
    return {"max": max(known), "min": min(known), "last": values[-1], **averages}


def flattened(values: Mapping[str, Any], prefix: str = "", mark: str = "/") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}{mark}", mark)
        else:
            yield f"{prefix}{name}", value


def number_in(result: Mapping[str, Any], metric: str) -> float | None:
    value = result[metric] if metric in result else dict(flattened(result)).get(metric)
    return float(value) if isinstance(value, numbers.Real) else None


def _best(scored: list[tuple[Any, float | None]], mode: str) -> Any:
    known = [(item, score) for item, score in scored if score is not None and not math.isnan(score)]
    return (max if mode == "max" else min)(known, key=lambda pair: pair[1], default=(None, 0.0))[0]


class ExperimentAnalysis:
    def __init__(self, trials: list[Trial], default_metric: str | None, default_mode: str | None) -> None:
        if not isinstance(trials, list):
            raise UsageError(
                "An experiment cannot be read back from its folder here. Keep what `run` returns."
            )
        self.trials, self.default_metric, self.default_mode = trials, default_metric, default_mode

    @property
    def best_trial(self) -> Trial | None:
        return self.get_best_trial()

    @property
    def best_config(self) -> dict[str, Any] | None:
        return self.get_best_config()

    @property
    def best_logdir(self) -> str | None:
        return self.get_best_logdir()

    @property
    def best_result(self) -> dict[str, Any] | None:
        return trial.last_result if (trial := self.best_trial) else None

    @property
    def best_checkpoint(self) -> str | None:
        return self.get_best_checkpoint(trial) if (trial := self.best_trial) else None

    @property
    def best_dataframe(self) -> Any:
        return self.trial_dataframes[self.best_logdir or ""]

    @property
    def best_result_df(self) -> Any:
        return _frame([self.best_result or {}], ".").set_index("trial_id")

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> Any:
        rows = [{"trial_id": trial.trial_id, **trial.last_result} for trial in self.trials]
        return _frame(rows, ".").set_index("trial_id")

    @property
    def trial_dataframes(self) -> dict[str, Any]:
        return {trial.logdir: _frame(trial.results) for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> Any:
        """A row for each trial: its best result if a mode is given, else its last."""
        rows = []
        for trial in filter(lambda trial: trial.results, self.trials):
            row = trial.last_result
            if mode:
                metric, mode = self._goal(metric, mode)
                row = _best([(result, number_in(result, metric)) for result in trial.results], mode) or row
            rows.append({**row, "logdir": trial.logdir})
        return _frame(rows)

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        return {
            trial.logdir: dict(flattened(trial.config, "config/")) if prefix else trial.config
            for trial in self.trials
        }

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        metric, mode = self._goal(metric, mode)
        if scope not in _SCOPES:
            refuse("scope", scope, f"give one of {', '.join(_SCOPES)}")
        key = mode if scope == "all" else scope
        scored = [(trial, trial.metric_analysis.get(metric, {}).get(key)) for trial in self.trials]
        kept = [pair for pair in scored if not (filter_nan_and_inf and math.isinf(pair[1] or 0))]
        best: Trial | None = _best(list(kept), mode)
        return best

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any] | None:
        return trial.config if (trial := self.get_best_trial(metric, mode, scope)) else None

    def get_best_logdir(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> str | None:
        return trial.logdir if (trial := self.get_best_trial(metric, mode, scope)) else None

    def get_trial_checkpoints_paths(
        self, trial: Trial | str, metric: str | None = None
    ) -> list[tuple[str | None, float | None]]:
        """`trial` may be its folder."""
        found = next(each for each in self.trials if trial in (each, each.logdir))
        metric = metric or self.default_metric or "training_iteration"
        return [(each.value, number_in(each.result, metric)) for each in found.checkpoints]

    def get_best_checkpoint(
        self, trial: Trial | str, metric: str | None = None, mode: str | None = None
    ) -> str | None:
        metric, mode = self._goal(metric or self.default_metric or "training_iteration", mode)
        best: str | None = _best(list(self.get_trial_checkpoints_paths(trial, metric)), mode)
        return best

    def get_last_checkpoint(self, trial: Trial | str | None = None) -> str | None:
        chosen = trial or self.get_best_trial("training_iteration", "max")
        return self.get_best_checkpoint(chosen, "training_iteration", "max") if chosen else None

    def _goal(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        metric, mode = metric or self.default_metric, mode or self.default_mode
        if not metric or mode not in ("min", "max"):
            raise UsageError(
                "To tell the best, give `metric`, and `mode` as 'min' or 'max', here or to `run`."
            )
        return metric, mode


def _frame(rows: list[dict[str, Any]], mark: str = "/") -> Any:
    import pandas

    return pandas.DataFrame([dict(flattened(row, mark=mark)) for row in rows])
