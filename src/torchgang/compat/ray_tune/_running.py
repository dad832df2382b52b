"""One trial of `tune.run`, as its reports arrive."""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchgang._client.owned_job import OwnedJob
from torchgang._client.targets import resolve
from torchgang._protocol import measures
from torchgang._protocol.messages import METRICS
from torchgang._records.feed import Piece
from torchgang._records.results import raise_unless_succeeded
from torchgang._serialize import tensors
from torchgang._spec.errors import JobCancelled, JobFailed
from torchgang._tuning import results
from torchgang._tuning.running.live_table import TrialTable
from torchgang._tuning.running.plan import ActiveTrial
from torchgang.compat.ray_tune._analysis import Checkpoint, Trial, number_in
from torchgang.compat.ray_tune._session import CHECKPOINT, Session, unpack, work


@dataclass(frozen=True)
class TrialSetup:
    """What the trials of one experiment share."""

    function: Callable[..., Any]
    session: Session  # less what names the trial
    table: TrialTable
    remote: bool = False
    metric: str | None = None
    keep: int | None = None
    keep_by: str | None = None
    judge: Callable[[str, dict[str, Any]], str | None] | None = None  # gives the state to stop a trial in


class RayTrial(ActiveTrial):
    def __init__(self, number: int, trial: Trial, setup: TrialSetup) -> None:
        self.trial, self._setup, self._folder = trial, setup, Path(trial.logdir)
        self._incoming = self._folder / ".incoming"
        view = results.Trial(number, results.RUNNING, trial.evaluated_params)
        super().__init__(view, setup.table, str(self._incoming))
        self._unpacked: Path | None = None
        self._stopped_as: str | None = None
        self._folder.mkdir(parents=True, exist_ok=True)
        params = json.dumps(trial.config, default=repr, skipkeys=True, indent=2)
        (self._folder / "params.json").write_text(params)

    def target(self) -> resolve.Target:
        trial, setup = self.trial, self._setup
        folder = self._folder.name if setup.remote else trial.logdir
        session = replace(setup.session, trial_id=trial.trial_id, name=repr(trial), folder=folder)
        return resolve.wrapped(work, setup.function, (trial.config, session))

    def started(self, job: OwnedJob) -> None:
        self.trial.status = Trial.RUNNING
        super().started(job)

    def read(self, pieces: list[Piece]) -> bool:
        trial, metric, judge = self.trial, self._setup.metric, self._setup.judge
        for measure in measures.parse(b"".join(piece.data for piece in pieces if piece.stream == METRICS)):
            saved = measure.values.pop(CHECKPOINT, None)
            if measure.returned:
                if saved:
                    self._take_checkpoint(saved, trial.last_result)
                continue
            known = {"trial_id": trial.trial_id, "timestamp": int(measure.time), "config": trial.config}
            trial.results.append(result := {"done": False, **known, **measure.values})
            with (self._folder / "result.json").open("a") as file:
                print(json.dumps(result, default=repr, skipkeys=True), file=file)
            if saved:
                self._take_checkpoint(saved, result)
            self._show(value=number_in(result, metric) if metric else None, step=result["training_iteration"])
            if judge and (state := judge(trial.trial_id, result)):
                self._stopped_as = state
                return True
        return False

    def settle(self, job: OwnedJob) -> bool:
        state = self._stopped_as or results.SUCCEEDED
        try:
            if not self._stopped_as:
                raise_unless_succeeded(job.record)
        except JobCancelled:
            state = results.UNFINISHED
        except JobFailed as error:
            self.error, state = error, results.FAILED
        if state == results.SUCCEEDED and math.isnan(self.view.value or 0):
            self.view = replace(self.view, value=None)
        self.trial.status = Trial.ERROR if self.error else Trial.TERMINATED
        if self.error:
            self.trial.error_file = str(self._folder / "error.txt")
            Path(self.trial.error_file).write_text(f"{self.error}\n")
        elif self.trial.results:
            self.trial.last_result["done"] = True
        # On another machine, the trial has worked in a folder of the same name.
        if (returned := job.record.outputs(0) / self._folder.name).is_dir():
            shutil.copytree(returned, self._folder, dirs_exist_ok=True)
            shutil.rmtree(returned)
        if not self._stopped_as:
            self._take_checkpoint(None, {})  # a failure may have come between a save and its report
        shutil.rmtree(self._incoming, ignore_errors=True)
        self._show(state=state, cause=self.error and str(self.error))
        return False

    def _take_checkpoint(self, name: str | None, result: dict[str, Any]) -> None:
        """Unpack it, and earlier ones that no report has named. The latest stays packed too, for restarts."""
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
        """Keep the best few, and the newest in any case."""
        keep, kept = self._setup.keep, self.trial.checkpoints
        if not keep:
            return
        by = self._setup.keep_by or "training_iteration"
        name, sign = by.removeprefix("min-"), -1 if by.startswith("min-") else 1

        def score(checkpoint: Checkpoint) -> float:
            value = number_in(checkpoint.result, name)
            return -math.inf if value is None or math.isnan(value) else sign * value

        for poor in sorted(kept, key=score)[:-keep]:
            if poor is not kept[-1]:
                kept.remove(poor)
                shutil.rmtree(poor.value or "", ignore_errors=True)
