"""One trial of a search, from its job to what Optuna is told."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from torchgang._client import verdict
from torchgang._client.feed import Piece
from torchgang._client.job import Job
from torchgang._client.targets import Target
from torchgang._errors import JobCancelled, JobFailed
from torchgang._tracking.logbook import Logbook
from torchgang._tuning.objective import Reader
from torchgang._tuning.results import FAILED, PRUNED, SUCCEEDED, UNFINISHED, Trial
from torchgang._tuning.storage import KEY, load_optuna
from torchgang._wire.measures import Measure

_RESULT = "result.value"
_STATES = {SUCCEEDED: "COMPLETE", PRUNED: "PRUNED", FAILED: "FAIL"}
_STORED = ("value", "metrics", "step", "seconds", "cause", "kind", "job_id")
# Optuna's storage is slower than a training step may be. Of reports that pile up, it gets the newest.
_MOST_AT_ONCE = 64
_LONGEST_CAUSE = 4000


@dataclass(frozen=True)
class Goal:
    metric: str | None
    maximize: bool
    printed: re.Pattern[str] | None

    @property
    def label(self) -> str:
        return self.metric or "value"

    def among(self, values: dict[str, float]) -> float | None:
        if self.metric is None and len(values) == 1:
            return next(iter(values.values()))
        return values.get("", values.get(self.label))


class Owner(Protocol):
    def changed(self, trial: Trial, error: JobFailed | None = None) -> None: ...

    def exhausted(self) -> None:
        """The sampler has no more to try."""


class LiveTrial:
    target: Target
    logbook: Logbook

    def __init__(
        self, trial: Any, view: Trial, steps: set[int], goal: Goal, reader: Reader, folder: Path, owner: Owner
    ) -> None:
        """`steps` has those that Optuna has heard of already."""
        self.view, self.number, self.checkpoint_dir = view, view.number, view.checkpoint_dir
        self._trial, self._steps, self._goal, self._reader = trial, steps, goal, reader
        self._folder, self._owner = folder, owner

    def started(self, job: Job[Any]) -> None:
        self._start = time.monotonic()
        self._show(job_id=job.id)

    def hear(self, pieces: list[Piece]) -> bool:
        return self._take(self._reader.read(pieces))

    def settle(self, job: Job[Any], stopped: bool) -> None:
        error = None
        if not stopped:
            self._take(self._reader.finish(), judge=False)
            try:
                verdict.raise_unless_succeeded(job._record)
                self._check_value(job)
                self._keep_result(job)
            except JobCancelled:
                self.logbook.close(UNFINISHED)
                self._show(state=UNFINISHED)
                return
            except JobFailed as failed:
                error = failed
        state = FAILED if error else PRUNED if stopped else SUCCEEDED
        view = replace(self.view, state=state, seconds=round(time.monotonic() - self._start, 3))
        self.view = replace(view, cause=str(error)[:_LONGEST_CAUSE], kind=error.kind) if error else view
        with contextlib.suppress(OSError):
            self._folder.rmdir()  # if it is empty
        if stopped:
            shutil.rmtree(job._record.results, ignore_errors=True)
        self._tell_optuna()
        self.logbook.close(state, (self.view.cause or "").partition("\n")[0])
        self._owner.changed(self.view, error)

    def _take(self, found: Iterable[Measure], judge: bool = True) -> bool:
        measures = list(found)
        for index, measure in enumerate(measures):
            value = self._goal.among(measure.values)
            named = {name or self._goal.label: each for name, each in measure.values.items()}
            self.logbook.log([measure._replace(values=named)])
            self.view = replace(self.view, metrics={**self.view.metrics, **named})
            if value is None:
                continue
            self.view = replace(
                self.view, value=value, step=self.view.step if measure.returned else measure.step
            )
            if measure.returned or measure.step in self._steps or index < len(measures) - _MOST_AT_ONCE:
                continue
            self._steps.add(measure.step)
            self._trial.report(value, measure.step)
            if judge and self._trial.should_prune():
                return True
        if measures:
            self._show()
        return False

    def _check_value(self, job: Job[Any]) -> None:
        value, name = self.view.value, self._goal.metric or "metric"
        if value is not None and not math.isnan(value):
            return
        if value is not None:
            kind, problem = "nan", f"its {name} is NaN"
        elif self._goal.printed:
            kind = "no_metric"
            problem = (
                f"rank 0 has printed no {name}. Print a line such as `{name}=0.31`, call tg.report, or "
                "give a pattern that matches what it does print"
            )
        else:
            kind, has = "no_metric", ", ".join(self.view.metrics)
            problem = f"it has given no {name}{f', only {has}' if has else ''}. Return a number, or " + (
                f"a dict with {name!r}, or call tg.report({name}=...)"
                if self._goal.metric
                else "name the metric"
            )
        raise JobFailed(
            f"{problem}.\n\nLog: {job._record.log(job.status().attempt, 0)}", kind=kind, rank=0, job_id=job.id
        )

    def _keep_result(self, job: Job[Any]) -> None:
        """With the search, so that the job's record can be tidied like any other."""
        source, path = job._record.result(0), self._folder / _RESULT
        if job._record.facts["unsaved"]:
            job._record.in_memory.clear()  # the search could not keep it
            verdict.value(job._record, 0)
        if source.exists():
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                shutil.move(source, path)
            except OSError:
                path = source
            self.view = replace(self.view, _result=os.fspath(path))

    def _tell_optuna(self) -> None:
        view = self.view
        elsewhere = view._result if view._result != os.fspath(self._folder / _RESULT) else _RESULT
        self._trial.set_user_attr(
            KEY, {**{name: getattr(view, name) for name in _STORED}, "result": elsewhere}
        )
        state = load_optuna().trial.TrialState[_STATES[view.state]]
        try:
            self._trial.study.tell(self._trial, view.value if view.state == SUCCEEDED else None, state)
        except RuntimeError as error:
            if "Study.stop" not in str(error):  # how a sampler says so, outside Optuna's own loop
                raise
            self._owner.exhausted()

    def _show(self, **changes: Any) -> None:
        self.view = replace(self.view, seconds=time.monotonic() - self._start, **changes)
        self._owner.changed(self.view)


def stored_trial(frozen: Any, params: dict[str, Any], folder: Path) -> Trial:
    state = next((ours for ours, theirs in _STATES.items() if theirs == frozen.state.name), UNFINISHED)
    facts = frozen.user_attrs.get(KEY, {"value": frozen.value})
    result = facts.get("result") and os.fspath(folder / facts["result"])
    return Trial(
        frozen.number,
        state,
        params,
        **{name: facts[name] for name in _STORED if name in facts},
        _result=result,
    )
