"""The head of a detached job: the process that takes the caller's place."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from torchgang._checkpoint.store import Checkpoints
from torchgang._client.detached import package
from torchgang._client.detached.package import JobPackage
from torchgang._client.owned_job import OwnedJob, add_to_history
from torchgang._control.plans import JobPlan, Outcome, Report
from torchgang._control.restarts import DISRUPTIONS
from torchgang._protocol.messages import Failure
from torchgang._records import requests
from torchgang._records.record import Record
from torchgang._runtime.placement import JobInputs, Pool
from torchgang._spec.errors import UsageError
from torchgang._spec.options import State
from torchgang._tracking.mlflow import PREFIXES
from torchgang._tracking.trackers import Trackers

_LOST = "its machines were taken away, or failed"
_EVICTED = "the pod that ran its controller was evicted, or deleted"


class _Headed(OwnedJob):
    def __init__(self, plan: JobPlan, record: Record, pool: Pool, orders: JobPackage) -> None:
        super().__init__(plan, record, pool, orders.left_out)
        self.between_attempts = True
        self.signals: list[int] = []
        self._site = orders.site

    def began(self, attempt: int, workers: int) -> None:
        self.between_attempts = False
        super().began(attempt, workers)

    def done(self, outcome: Outcome) -> None:
        if outcome.state is State.FAILED and self._site.was_cancelled(self.record.spool):
            outcome = Outcome(State.CANCELLED, outcome.attempt)
        elif outcome.state is State.CANCELLED and self.signals and not self._site.shares_files:
            outcome = Outcome(State.FAILED, outcome.attempt, (Report(Failure("node_lost", _EVICTED)),))
        shutil.rmtree(self.record.spool, ignore_errors=True)
        super().done(outcome)

    def retrying(self, failed: Outcome, plan: str) -> None:
        super().retrying(failed, plan)
        if failed.reports[0].failure.kind == "preempted":
            self._site.preempted(self.waiting)
        self.between_attempts = True


def run(orders: JobPackage, inputs: JobInputs, record: Record) -> bool:
    """Until the job has ended, or the scheduler has taken it away. Returns whether a signal came."""
    plan, site = _resumed(orders.plan, record), orders.site
    record.update(state=State.PENDING.value, attempt=plan.first_attempt, host=socket.gethostname())
    pool = site.open()
    progress = _Headed(plan, record, pool, orders)
    progress.outputs.delivers = site.shares_files and _sees_working_folder(orders)

    os.environ.update({name: plan.inherited[name] for name in plan.inherited if name.startswith(PREFIXES)})
    runs = [run for run in orders.runs if site.shares_files or run.variables()]
    if len(runs) < len(orders.runs):
        progress.tell("TensorBoard's folder is out of this job's reach. Its reports stay in its record")
    progress.trackers = Trackers(runs, progress.tell)

    def on_signal(number: int, frame: object) -> None:
        progress.signals.append(number)
        if not site.may_return:
            progress.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    if not plan.options.checkpoint_dir:
        inputs.checkpoints = Checkpoints(replace(inputs.checkpoints.policy, location=str(record.checkpoints)))
    if refusal := _refusal(plan, inputs, progress):
        progress.done(Outcome(State.FAILED, plan.first_attempt, (Report(refusal),)))
    else:
        pool.submit(plan, inputs, progress, idle_time=0)
        requests.serve(progress)
    freed = pool.retire()
    while not progress.take_output()[1]:  # the record has it all
        if progress.signals and site.may_return and progress.between_attempts:
            record.update(state=State.PENDING.value)
            progress.trackers.close(None)
            progress.trackers.wait()
            return True
        progress.wait_for_output(0.5)
    freed.wait()
    progress.trackers.wait()
    return bool(progress.signals)


def _resumed(plan: JobPlan, record: Record) -> JobPlan:
    """An earlier head may have run some attempts."""
    attempt = record.facts["attempt"]
    if str(attempt) in record.facts.get("sizes", ()):  # it had no time to say how that one ended
        add_to_history(record, attempt, "node_lost", _LOST)
        shutil.rmtree(record.results, ignore_errors=True)
        attempt += 1
    options, age = plan.options, max(0.0, time.time() - record.facts["created"])
    options = replace(options, timeout=options.timeout and max(1.0, round(options.timeout - age)))
    return replace(
        plan, options=options, first_attempt=attempt, earlier_endings=tuple(record.facts.get("endings", ()))
    )


def _refusal(plan: JobPlan, inputs: JobInputs, progress: OwnedJob) -> Failure | None:
    if sum(kind in DISRUPTIONS for kind in plan.earlier_endings) > plan.options.disruptions_allowed:
        return Failure("node_lost", _LOST)
    try:
        if plan.options.checkpoint_dir and (announcement := inputs.checkpoints.claim()):
            progress.tell(announcement)
    except UsageError as error:
        return Failure("placement", str(error).rstrip("."))
    return None


def _sees_working_folder(orders: JobPackage) -> bool:
    """A folder of the same name may be this machine's own."""
    with contextlib.suppress(OSError):
        found = os.stat(orders.plan.program.cwd)
        private = {os.stat(path).st_dev for path in ("/", tempfile.gettempdir())} - {
            os.stat(orders.folder).st_dev
        }
        at_home = orders.facts["host"] == socket.gethostname()
        return at_home or (found.st_ino == orders.working_inode and found.st_dev not in private)
    return False


def main(args: list[str]) -> None:
    """With the descriptor of the record's lock, it goes into the background."""
    orders, inputs = package.read(sys.stdin.buffer)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    record = Record.open(Path(orders.folder))
    if args:
        record.lock = int(args[0])
        if os.fork():
            os._exit(0)
    if not record.ended:
        run(orders, inputs, record)
    os._exit(int(record.status.state is not State.SUCCEEDED))  # for Slurm's dependencies and mails
