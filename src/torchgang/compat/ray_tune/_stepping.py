"""A trainable that its owner steps by hand, outside `tune.run`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchgang._client import launcher
from torchgang._client.owned_job import OwnedJob
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._records import results
from torchgang._spec.errors import Error
from torchgang._spec.options import JobOptions
from torchgang._tuning.running.live_table import TrialTable
from torchgang.compat.ray_tune._analysis import Trial
from torchgang.compat.ray_tune._running import RayTrial, TrialSetup
from torchgang.compat.ray_tune._session import Files, Session, read_checkpoint, unpack
from torchgang.engines import Local


class TrainingFinished(Error, RuntimeError):
    """A step was asked of a function that has returned."""


class Stepper:
    """Runs on this machine, where each worker can wait at its report for a byte from a named pipe."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: JobOptions,
        group: tuple[str, float],
        config: Mapping[str, Any],
    ) -> None:
        name, trial_id = resolve.function_program(function).name.strip("<>"), os.urandom(4).hex()
        folder = Path("~/ray_results", f"{name}_{trial_id}").expanduser().absolute()
        self.trial = Trial(trial_id, name, dict(config), {}, str(folder))
        self._function, self._options, self._group = function, options, group
        self._restore: Files | None = None
        self._job: OwnedJob | None = None
        self._finished = False

    def step(self) -> dict[str, Any]:
        if self._finished:
            raise TrainingFinished(
                "Training has already finished. Make a new trainable, or restore a checkpoint."
            )
        if self._job is None:
            self._job = self._start()
        else:
            for gate in self._gates:
                os.write(gate, b".")
        job, known = self._job, len(self.trial.results)
        try:
            while len(self.trial.results) == known:
                job.wait_for_output(None)
                pieces, last = job.take_output()
                job.display.show(pieces)
                self._running.read(pieces)
                if last:
                    self.stop()
                    results.raise_unless_succeeded(job.record)
                    return {**self.trial.last_result, "done": True}
        except BaseException:
            self.stop()
            raise
        return dict(self.trial.last_result)

    def save(self, folder: str | None) -> str:
        """Before the function has saved anything, the checkpoint is empty."""
        latest = Path(self.trial.checkpoint.value or Path(self.trial.logdir, "checkpoint_none"))
        if not self.trial.has_checkpoint():
            unpack(self._restore or {}, latest)
        if folder is None:
            return str(latest)
        return str(shutil.copytree(latest, Path(folder, latest.name), dirs_exist_ok=True))

    def restore(self, path: str) -> None:
        files = read_checkpoint(path)
        self.stop()
        self._restore, self._finished = files, False
        self.trial.checkpoints.clear()

    def stop(self) -> None:
        job, self._job, self._finished = self._job, None, True
        if job:
            self._release()
            job.wait()
            shutil.rmtree(self._running.checkpoint_dir or "", ignore_errors=True)

    def _start(self) -> OwnedJob:
        folder, self._gates = tempfile.mkdtemp(prefix="torchgang-"), list[int]()
        jobs: list[OwnedJob] = []
        self._release = weakref.finalize(self, _release, jobs, self._gates, folder)
        for rank in range(self._options.workers):
            os.mkfifo(path := os.path.join(folder, str(rank)))
            self._gates.append(os.open(path, os.O_RDWR))
        session, table = (
            Session(self._group, self._restore, gates=folder),
            TrialTable("nothing", "", False, 1),
        )
        self._running = RayTrial(0, self.trial, TrialSetup(self._function, session, table))
        options = replace(self._options, checkpoint_dir=self._running.checkpoint_dir, max_disruptions=0)
        jobs.append(launcher.start(JobRequest(Local(), options, self._running.target(), facts={"trial": 0})))
        self._running.started(jobs[0])
        return jobs[0]


def _release(jobs: list[OwnedJob], gates: list[int], folder: str) -> None:
    """Also for a trainable that is dropped without `stop`. It may run in any thread, so it never waits."""
    for job in jobs:
        job.stop()
    for gate in gates:
        os.close(gate)
    shutil.rmtree(folder, ignore_errors=True)
