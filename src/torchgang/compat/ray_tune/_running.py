"""One trial of `tune.run`, as its reports arrive."""

from __future__ import annotations

import json
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchgang._client.owned_job import OwnedJob
from torchgang._client.targets.resolve import Target
from torchgang._protocol import measures
from torchgang._protocol.messages import METRICS
from torchgang._records import results as verdict
from torchgang._records.feed import Piece
from torchgang._serialize import tensors
from torchgang._spec.errors import JobCancelled, JobFailed
from torchgang._tuning import results
from torchgang.compat.ray_tune._analysis import Checkpoint, Trial, number_in
from torchgang.compat.ray_tune._trainable import CHECKPOINT, unpack


@dataclass(frozen=True)
class Rules:
    """What `run` has for all its trials."""

    metric: str | None
    keep: int | None
    keep_by: str
    judge: Callable[[Running, dict[str, Any]], str | None]  # the state to stop it in, or None
    changed: Callable[[Running, JobFailed | None], object]


class Running:
    target: Target

    def __init__(self, number: int, trial: Trial, rules: Rules) -> None:
        self.number, self.trial = number, trial
        self.view = results.Trial(number, results.RUNNING, trial.evaluated_params)
        self._rules, self._folder = rules, Path(trial.logdir)
        self._incoming = self._folder / ".incoming"
        self.checkpoint_dir: str | None = str(self._incoming)
        self._unpacked: Path | None = None
        self._verdict: str | None = None
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "params.json").write_text(
            json.dumps(trial.config, default=repr, skipkeys=True, indent=2)
        )

    def started(self, job: OwnedJob) -> None:
        self._start, self.trial.status = time.monotonic(), Trial.RUNNING
        self._show(job_id=job.id)

    def hear(self, pieces: list[Piece]) -> bool:
        for measure in measures.parse(b"".join(piece.data for piece in pieces if piece.stream == METRICS)):
            saved, result = measure.values.pop(CHECKPOINT, None), self.trial.last_result
            if not measure.returned:
                known = {
                    "trial_id": self.trial.trial_id,
                    "timestamp": int(measure.time),
                    "config": self.trial.config,
                }
                self.trial.results.append(result := {"done": False, **known, **measure.values})
                with (self._folder / "result.json").open("a") as file:
                    print(json.dumps(result, default=repr, skipkeys=True), file=file)
            if saved:
                self._take_checkpoint(saved, result)
            if not measure.returned:
                value = number_in(result, self._rules.metric) if self._rules.metric else None
                self._show(value=value, step=result["training_iteration"])
                self._verdict = self._rules.judge(self, result)
                if self._verdict:
                    return True
        return False

    def settle(self, job: OwnedJob, stopped: bool) -> None:
        error, state = None, self._verdict or results.SUCCEEDED
        try:
            verdict.raise_unless_succeeded(job.record, load_cause=not stopped)
        except JobCancelled:
            state = self._verdict or results.UNFINISHED
        except JobFailed as failed:
            error, state = (None, state) if stopped else (failed, results.FAILED)
        if state == results.SUCCEEDED and math.isnan(self.view.value or 0):
            self.view = replace(self.view, value=None)
        self.trial.status = Trial.ERROR if error else Trial.TERMINATED
        if error:
            self.trial.error_file = str(self._folder / "error.txt")
            Path(self.trial.error_file).write_text(f"{error}\n")
        elif self.trial.results:
            self.trial.last_result["done"] = True
        # On another machine, the trial has worked in a folder of the same name.
        if (returned := job.record.outputs(0) / self._folder.name).is_dir():
            shutil.copytree(returned, self._folder, dirs_exist_ok=True)
            shutil.rmtree(returned)
        if not self._verdict:
            self._take_checkpoint(None, {})  # a failure may have come between a save and its report
        shutil.rmtree(self._incoming, ignore_errors=True)
        self._show(error, state=state, cause=error and str(error))

    def _take_checkpoint(self, name: str | None, result: dict[str, Any]) -> None:
        """Also earlier ones that no report has named. The latest of torchgang's own stays, for a restart."""
        for folder in sorted(path.parent for path in self._incoming.glob("*/manifest.json")):
            if self._unpacked and folder <= self._unpacked:
                continue
            with (folder / "rank-0.pt").open("rb") as file:
                state = tensors.load_on_cpu(file)
            unpack(state["files"], path := self._folder / state["name"])
            kept = self.trial.checkpoints
            new = Checkpoint(str(path), result if state["name"] == name else {})
            kept[:] = [*(each for each in kept if each.value != new.value), new]
            if self._unpacked:
                shutil.rmtree(self._unpacked, ignore_errors=True)
            self._unpacked = folder
            if state["name"] == name:
                break
        self._drop_poor_checkpoints()

    def _drop_poor_checkpoints(self) -> None:
        """The newest stays in any case."""
        rules, kept = self._rules, self.trial.checkpoints
        name, sign = rules.keep_by.removeprefix("min-"), -1 if rules.keep_by.startswith("min-") else 1

        def score(checkpoint: Checkpoint) -> float:
            value = number_in(checkpoint.result, name)
            return -math.inf if value is None or math.isnan(value) else sign * value

        ranked = sorted(kept, key=score)
        for poor in ranked[: -rules.keep] if rules.keep else ():
            if poor is not kept[-1]:
                kept.remove(poor)
                shutil.rmtree(poor.value or "", ignore_errors=True)

    def _show(self, error: JobFailed | None = None, **changes: Any) -> None:
        self.view = replace(self.view, seconds=time.monotonic() - self._start, **changes)
        self._rules.changed(self, error)
