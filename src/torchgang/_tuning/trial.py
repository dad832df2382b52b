"""One trial of a search, from its job to what Optuna is told."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Protocol

from torchgang._client.owned_job import OwnedJob
from torchgang._client.targets.resolve import Target
from torchgang._control.restarts import DISRUPTIONS
from torchgang._protocol import measures
from torchgang._protocol.measures import Measure
from torchgang._protocol.messages import METRICS, STDOUT
from torchgang._records import lookup, results
from torchgang._records.feed import Piece
from torchgang._records.record import Record
from torchgang._spec.errors import Error, JobCancelled, JobFailed
from torchgang._spec.status import State
from torchgang._tracking.trackers import Trackers
from torchgang._tuning.printed import Printed
from torchgang._tuning.reader import Reader
from torchgang._tuning.results import FAILED, PRUNED, SUCCEEDED, UNFINISHED, Trial
from torchgang._tuning.storage import KEY, load_optuna

_RESULT, FILES = "result.value", "files"
_STATES = {SUCCEEDED: "COMPLETE", PRUNED: "PRUNED", FAILED: "FAIL"}
_STORED = ("value", "metrics", "step", "seconds", "cause", "kind", "job_id")
# Optuna's storage is slower than a training step may be. It gets a trial's first reports in any case, so
# that a verdict does not depend on the caller's speed, and of later ones that pile up, the newest.
_ALWAYS_TOLD, _MOST_AT_ONCE = 256, 64
_LONGEST_CAUSE = 4000
# A trial that is ended from outside runs again, unless that happens so often with no new step between.
_MOST_KILLS = 3
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)


@dataclass(frozen=True)
class Goal:
    metric: str | None
    maximize: bool
    printed: Printed | None

    @property
    def label(self) -> str:
        return self.metric or "value"

    def among(self, values: dict[str, float]) -> float | None:
        if self.metric is None and len(values) == 1:
            return next(iter(values.values()))
        return values.get("", values.get(self.label))


class Owner(Protocol):
    reruns: bool  # whether a trial that was ended from outside gets another job

    def changed(self, trial: Trial, error: JobFailed | None = None) -> None: ...

    def exhausted(self) -> None:
        """The sampler has no more to try."""

    def ran(self, trial: LiveTrial, job: OwnedJob) -> None:
        """One of its jobs has ended."""

    def misread(self, problem: str) -> NoReturn: ...


class LiveTrial:
    target: Target
    trackers: Trackers

    def __init__(self, trial: Any, view: Trial, goal: Goal, folder: Path, owner: Owner) -> None:
        self.view, self.number, self.checkpoint_dir = view, view.number, view.checkpoint_dir
        self._trial, self._goal, self._folder, self._owner = trial, goal, folder, owner
        self._reader = Reader(goal.label, goal.printed)
        self._steps: set[int] = set()  # those that Optuna has heard of
        self._jobs: list[str] = []
        self._pruned = False
        self._kills = 0
        self._start = time.monotonic()
        self.trackers = Trackers()

    def recall(self, frozen: Any) -> None:
        """Catch up with what the trial did under an earlier caller. Its records know more than Optuna."""
        told = sorted(frozen.intermediate_values.items())
        self._steps.update(step for step, _ in told)
        self._jobs = list(frozen.user_attrs.get(KEY, {}).get("jobs", ()))
        self._pruned = bool(told) and self._trial.should_prune()
        try:
            records = [lookup.find(job) for job in self._jobs]
        except Error:
            records = []
        for record in records:
            self._reader.restart()
            for piece in _replayed(record, bool(self._goal.printed)):
                self.hear([piece])
        if self.view.value is None or self._pruned:
            for step, value in told:
                self._reader.steps.place(step, value, "", from_start=False)
                self.view = replace(self.view, value=value, step=step)

    def started(self, job: OwnedJob) -> None:
        self._reader.restart()
        self._jobs.append(job.id)
        self._trial.set_user_attr(KEY, {"job_id": job.id, "jobs": list(self._jobs)})
        self._show(job_id=job.id)

    def hear(self, pieces: list[Piece]) -> bool:
        self._pruned = self._pruned or self._take(self._reader.read(pieces))
        return self._pruned

    def settle(self, job: OwnedJob, stopped: bool) -> bool:
        error, stopped = None, stopped or self._pruned
        self._owner.ran(self, job)
        if not stopped and self._was_killed(job.record) and self._kills < _MOST_KILLS:
            self._kills += 1
            return True
        if not stopped:
            self._take(self._reader.finish(), judge=False)
        if (stopped or job.status().state is State.SUCCEEDED) and (problem := self._reader.problem()):
            self.trackers.close(FAILED, problem.partition("\n")[0])
            self._show(state=UNFINISHED, value=None)
            self._owner.misread(f"In the output of trial {self.number}, {problem}")
        if not stopped:
            try:
                results.raise_unless_succeeded(job.record)
                self._check_value(job)
                self._keep_result(job)
            except JobCancelled:
                self.trackers.close(UNFINISHED)
                self._show(state=UNFINISHED)
                return False
            except JobFailed as failed:
                if root := self.target.program.root:  # tracebacks name the copies, which are gone
                    failed.args = (str(failed).replace(root + "/", "/"),)
                error = failed
        state = FAILED if error else PRUNED if stopped else SUCCEEDED
        view = replace(self.view, state=state, seconds=round(time.monotonic() - self._start, 3))
        self.view = replace(view, cause=str(error)[:_LONGEST_CAUSE], kind=error.kind) if error else view
        with contextlib.suppress(OSError):
            self._folder.rmdir()  # if it is empty
        if stopped:
            shutil.rmtree(job.record.results, ignore_errors=True)
        self._tell_optuna()
        self.trackers.close(state, (self.view.cause or "").partition("\n")[0])
        self._owner.changed(self.view, error)
        return False

    def _was_killed(self, record: Record) -> bool:
        failure = record.facts["failure"]
        if not failure or not self._owner.reruns:
            return False
        signalled = failure["kind"] == "signal" and failure["exit_code"] in _FROM_OUTSIDE
        return signalled or failure["kind"] in DISRUPTIONS

    def _take(self, found: Iterable[Measure], judge: bool = True) -> bool:
        batch = list(found)
        for index, measure in enumerate(batch):
            value = self._goal.among(measure.values)
            named = {name or self._goal.label: each for name, each in measure.values.items()}
            self.trackers.log([measure._replace(values=named)])
            self.view = replace(self.view, metrics={**self.view.metrics, **named})
            if value is None:
                continue
            self.view = replace(
                self.view, value=value, step=self.view.step if measure.returned else measure.step
            )
            piled_up = len(self._steps) >= _ALWAYS_TOLD and index < len(batch) - _MOST_AT_ONCE
            if measure.returned or measure.step in self._steps or piled_up:
                continue
            self._steps.add(measure.step)
            self._kills = 0
            self._trial.report(value, measure.step)
            if judge and not self._reader.steps.guessed and self._trial.should_prune():
                return True
        if batch:
            self._show()
        return False

    def _check_value(self, job: OwnedJob) -> None:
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
            f"{problem}.\n\nLog: {job.record.log(job.status().attempt, 0)}", kind=kind, rank=0, job_id=job.id
        )

    def _keep_result(self, job: OwnedJob) -> None:
        """With the search, so that the job's record can be tidied like any other."""
        source, path = job.record.result(0), self._folder / _RESULT
        if job.record.facts["unsaved"]:
            job.record.in_memory.clear()  # the search could not keep it
            results.value(job.record, 0)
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


def _replayed(record: Record, with_lines: bool) -> Iterator[Piece]:
    reports: dict[int, list[bytes]] = {}
    for measure in measures.read(record.metrics):
        reports.setdefault(measure.attempt, []).append(measure.line())
    for attempt in range(max([record.facts["attempt"], *reports]) + 1):
        yield Piece(attempt, 0, METRICS, b"".join(reports.get(attempt, ())))
        with contextlib.suppress(OSError), record.log(attempt, 0).open("rb") as log:
            while with_lines and (data := log.read(1 << 20)):
                yield Piece(attempt, 0, STDOUT, data)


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
        _files=os.fspath(folder / FILES),
    )
