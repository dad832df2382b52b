"""`tune.run`."""

import datetime
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchgang._client import config as configs
from torchgang._client.owned_job import OwnedJob
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._client.targets.resolve import Target
from torchgang._os.files import NO_APPENDING, can_append
from torchgang._spec.checks import positive, refuse, whole
from torchgang._spec.errors import Error, PlacementError, UsageError
from torchgang._spec.options import JobOptions
from torchgang._spec.paths import check_path
from torchgang._tuning import results
from torchgang._tuning.running.live_table import TrialTable
from torchgang._tuning.running.plan import TrialPlan
from torchgang._tuning.running.runner import run_trials
from torchgang.compat.ray_tune import _trainable
from torchgang.compat.ray_tune._analysis import ExperimentAnalysis, Trial, number_in
from torchgang.compat.ray_tune._running import RayTrial, TrialSetup
from torchgang.compat.ray_tune._session import UNNAMED, Session, read_checkpoint
from torchgang.compat.ray_tune._spaces import Variants
from torchgang.compat.ray_tune.schedulers import FIFOScheduler
from torchgang.engines import Engine

# These concern Ray's own processes and its display.
_NO_MATTER = (
    "progress_reporter",
    "sync_config",
    "log_to_file",
    "reuse_actors",
    "queue_trials",
    "server_port",
    "trial_name_creator",
    "trial_dirname_creator",
    "sync_on_checkpoint",
)
_INSTEAD = {"search_alg": " Gang.tune has samplers.", "resume": " Gang.tune resumes from its storage."}


class TuneError(Error, RuntimeError):
    """Trials have failed. The first one's `JobFailed` is the cause."""


class CLIReporter:
    """Accepted, and not needed: the table is torchgang's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def add_metric_column(self, *args: Any, **kwargs: Any) -> None:
        pass

    add_parameter_column = add_metric_column


JupyterNotebookReporter = CLIReporter


def run(
    run_or_experiment: Callable[..., Any],
    name: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    stop: Mapping[str, float] | Callable[[str, dict[str, Any]], bool] | None = None,
    time_budget_s: float | datetime.timedelta | None = None,
    config: Mapping[str, Any] | None = None,
    resources_per_trial: Mapping[str, float] | None = None,
    num_samples: int = 1,
    local_dir: str | None = None,
    *,
    scheduler: FIFOScheduler | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    verbose: int = 3,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    restore: str | None = None,
    raise_on_failed_trial: bool = True,
    max_concurrent_trials: int | None = None,
    on: str | Engine | None = None,
    **others: Any,
) -> ExperimentAnalysis:
    """Trials run on Ray if this process has called `ray.init`, else as a `Gang` would, or `on` an engine."""
    for option, value in others.items():
        if value and (option not in _NO_MATTER or getattr(value, "upload_dir", None)):
            raise UsageError(f"tune.run({option}=...) is not supported here.{_INSTEAD.get(option, '')}")
    function, options, group = _unwrap(run_or_experiment, resources_per_trial)
    options = replace(
        options, max_restarts=max_failures if max_failures >= 0 else 1 << 30, keep_checkpoints=1 << 30
    )
    if on is None and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        on = "ray"
    engine, scheduler = configs.load().engine(on), scheduler or FIFOScheduler()
    if not engine.capabilities.live_logs:
        raise UsageError(f"tune.run needs each report at once, which {engine!r} cannot give. Use Gang.tune.")
    if not engine.runs_controller_here():
        raise UsageError(
            f"tune.run needs each checkpoint on this machine, which {engine!r} does not give. Use Gang.tune."
        )
    if not isinstance(scheduler, FIFOScheduler):
        raise UsageError(
            f"{type(scheduler).__name__} is not from torchgang.compat.ray_tune. Import it there."
        )
    metric, mode = metric or scheduler.metric or (mode and UNNAMED), mode or scheduler.mode
    if mode not in (None, "min", "max") or (type(scheduler) is not FIFOScheduler and not (metric and mode)):
        refuse("mode", mode, "give 'min' or 'max', and a metric, to the scheduler or to run")
    if isinstance(time_budget_s, datetime.timedelta):
        time_budget_s = time_budget_s.total_seconds()
    restored = read_checkpoint(restore) if restore else None
    program, variants = resolve.function_program(function), Variants(config or {})
    total = math.inf if num_samples == -1 else whole("num_samples", num_samples) * variants.size
    folder = Path(
        local_dir or "~/ray_results", name or f"{program.name}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    )
    check_path("local_dir", os.fspath(local_dir or ""))
    if not can_append(folder.expanduser()):
        refuse("local_dir", local_dir, f"{NO_APPENDING}. Give a folder on a disk, and copy it afterwards")
    table = TrialTable("output" if verbose else "nothing", metric or "value", mode == "max", total)
    rules = _StopRules(stop or {}, scheduler, metric, mode)
    session, keeping = Session(group, restored, rules.limits), (keep_checkpoints_num, checkpoint_score_attr)
    setup = TrialSetup(function, session, table, engine.remote, metric, *keeping, rules.judge)
    experiment = _Experiment(setup, program.name, variants, total, folder.expanduser().absolute())
    experiment.fail_fast, experiment.gives_up = bool(fail_fast), raise_on_failed_trial
    parallel = whole("max_concurrent_trials", max_concurrent_trials) if max_concurrent_trials else None
    timeout = time_budget_s and positive("time_budget_s", time_budget_s)
    try:
        run_trials(experiment, JobRequest(engine, options, Target(program)), parallel, timeout)
    except PlacementError as error:
        if group and (options.gpus_per_worker or 0) > 1:
            error.args = (f"{error}\n\n{_trainable.advice_on_gpus(options)}",)
        raise
    except _Enough:
        pass
    if experiment.failures and raise_on_failed_trial:
        failed, cause = [each.trial for each in experiment.failures], experiment.failures[0].error
        raise TuneError(f"Trials did not complete: {failed}. {failed[0]}:\n{cause}") from cause
    return ExperimentAnalysis(experiment.trials, metric, mode)


def _unwrap(
    trainable: Any, resources: Mapping[str, float] | None
) -> tuple[Callable[..., Any], JobOptions, tuple[str, float] | None]:
    if isinstance(trainable, type) and issubclass(trainable, _trainable.Trainable):
        if resources:
            raise UsageError("This trainable has its own resources. Leave out resources_per_trial.")
        return trainable._function, trainable._options, trainable._group
    if isinstance(trainable, type) or not callable(trainable):
        raise UsageError("tune.run takes a function, or what DistributedTrainableCreator returns.")
    if not isinstance(resources or {}, Mapping) or (resources or {}).keys() - {"cpu", "gpu", "memory"}:
        refuse("resources_per_trial", resources, "give a dict with 'cpu', 'gpu' or 'memory'")
    asked: dict[str, Any] = {"cpu": 1, "gpu": 0, **(resources or {})}
    return trainable, JobOptions(1, None, asked["cpu"] or None, asked["gpu"], asked.get("memory")), None


class _Enough(Exception):
    """Ends the experiment early."""


class _Experiment(TrialPlan):
    fail_fast = False
    gives_up = True  # False where the analysis is returned in spite of failures, and so must be whole

    def __init__(self, setup: TrialSetup, name: str, variants: Variants, total: float, folder: Path) -> None:
        super().__init__(setup.table, total, folder)
        self.trials: list[Trial] = []
        self.failures: list[RayTrial] = []
        self._setup, self._name, self._variants = setup, name.strip("<>"), variants
        self._token = os.urandom(3).hex()[:5]

    def _begin_trial(self) -> RayTrial:
        number, self.begun = self.begun, self.begun + 1
        trial_id = f"{self._token}_{number:05}"
        folder = self.folder / f"{self._name}_{trial_id}"
        self.trials.append(Trial(trial_id, self._name, *self._variants.next(), str(folder)))
        return RayTrial(number, self.trials[-1], self._setup)

    def ended(self, trial: RayTrial, job: OwnedJob) -> None:
        if trial.error:
            self.failures.append(trial)
            if self.fail_fast or (self.gives_up and self.is_hopeless()):
                raise _Enough


class _StopRules:
    """Decides by `stop` and the scheduler where a trial ends."""

    def __init__(self, stop: Any, scheduler: FIFOScheduler, metric: str | None, mode: str | None) -> None:
        self._stop, self._scheduler, self._memory = stop, scheduler, dict[Any, Any]()
        self._metric = scheduler.metric or metric or ""
        self._sign = 1 if (scheduler.mode or mode) == "max" else -1
        self.limits = scheduler._limits()
        if isinstance(stop, Mapping):
            for name, limit in stop.items():
                self.limits[name] = min(float(limit), self.limits.get(name, math.inf))

    def judge(self, trial: str, result: dict[str, Any]) -> str | None:
        reached = (_needed(result, name, "`stop` or `max_t`") >= at for name, at in self.limits.items())
        if (callable(self._stop) and self._stop(trial, result)) or any(reached) or result["done"]:
            return results.SUCCEEDED
        if type(self._scheduler) is FIFOScheduler:
            return None
        step = _needed(result, self._scheduler.time_attr, "the scheduler")
        score = self._sign * _needed(result, self._metric, "the scheduler")
        return results.PRUNED if self._scheduler._stops(self._memory, trial, step, score) else None


def _needed(result: dict[str, Any], name: str, by: str) -> float:
    if (value := number_in(result, name)) is None:
        raise TuneError(f"A report lacks {name!r}, which {by} needs. It has: {', '.join(result)}.")
    return value
