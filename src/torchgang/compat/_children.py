"""The children of a `spawn`, and their failures, as torch shows them."""

import atexit
import contextlib
import functools
import importlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from torchgang._client.owned_job import OwnedJob
from torchgang._control import root_cause
from torchgang._control.attempt.state import CULPRIT_WAIT
from torchgang._os.processes import signal_name
from torchgang._protocol.messages import Failure
from torchgang._spec.errors import JobFailed

_REDRAW = 0.3  # the console holds some output back for a moment
_logger = logging.getLogger("torch.multiprocessing.spawn")


class Process:
    """One child, with the part of `multiprocessing.Process` that concerns a process that has started."""

    def __init__(self, job: OwnedJob, rank: int, daemon: bool) -> None:
        self.name, self.daemon = f"SpawnProcess-{rank + 1}", daemon
        self._job, self._rank = job, rank

    @property
    def pid(self) -> int | None:
        self._job.wait_for(lambda: self._rank in self._job.pids)
        return self._job.pids.get(self._rank)

    @property
    def exitcode(self) -> int | None:
        if self.is_alive():
            return None
        if self._rank not in self._job.endings:
            return -signal.SIGTERM  # it was stopped
        failure = self._job.endings[self._rank]
        return (failure.exit_code or 1) if failure else 0

    def is_alive(self) -> bool:
        return not self._job.ended and self._rank not in self._job.endings

    def join(self, timeout: float | None = None) -> None:
        _wait(self._job, lambda: not self.is_alive(), timeout)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        if (pid := self.pid) and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class ProcessContext:
    """The processes of a `spawn` with `join=False`."""

    def __init__(self, job: OwnedJob, daemon: bool) -> None:
        self._job = job
        self.processes = [Process(job, rank, daemon) for rank in range(job.plan.options.workers)]
        if not daemon:
            # As multiprocessing does. Registered last, it runs before torchgang cancels its jobs.
            atexit.register(job.wait)

    def pids(self) -> list[int]:
        return [pid for process in self.processes if (pid := process.pid)]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """True when all processes have succeeded, False after `timeout`. Raises if one has failed.

        The others then get `grace_period` to end by themselves, and as long again after SIGTERM.
        """
        if self._job.plan.launch.caller_stops:
            if not _wait(self._job, self._failures, timeout):
                return False
            self._stop_survivors(grace_period)
        self._job.wait()
        atexit.unregister(self._job.wait)
        try:
            self._job.value(0)
        except JobFailed as error:
            outcome, pid = self._job.outcome, self._job.pids.get(error.rank or 0, 0)
            assert outcome is not None
            raise _as_torchs(error, outcome.reports[0].failure, pid) from error.__cause__
        return True

    def _failures(self) -> list[Failure]:
        return [failure for failure in list(self._job.endings.values()) if failure]

    def _stop_survivors(self, grace_period: float | None) -> None:
        _wait(self._job, lambda: False, grace_period or 0)
        # So far only victims may have spoken.
        _wait(self._job, lambda: root_cause.conclusive(self._failures()), CULPRIT_WAIT)
        for process in filter(Process.is_alive, self.processes):
            _logger.warning("Terminating process %s via signal SIGTERM", process.pid)
        self._job.stop()
        if not _wait(self._job, lambda: False, grace_period):
            self._job.stop("SIGKILL")


def _wait(job: OwnedJob, condition: Callable[[], object], timeout: float | None) -> bool:
    """Show the output until the condition holds or the job has ended. False if `timeout` comes first."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    try:
        while not (job.ended or condition()):
            job.follow(0)
            if (left := deadline - time.monotonic()) <= 0:
                return False
            job.wait_for(lambda: condition() or job.has_output, min(left, _REDRAW))
    except BaseException as error:
        job.interrupt(error)
        raise
    return True


def _as_torchs(error: JobFailed, failure: Failure, pid: int) -> JobFailed:
    """Programs match the first line of torch's text for an exit, and the last for an exception."""
    rank, code = error.rank, error.exit_code or 1
    signalled = signal_name(-code) if code < 0 else None
    name, text = "ProcessExitedException", str(error)
    if failure.summary.startswith("raised "):
        lines = [
            f"\n\n-- Process {rank} terminated with the following error:",
            failure.note,
            failure.traceback,
        ]
        name, text = "ProcessRaisedException", "\n".join(filter(None, lines))
    elif rank is not None and error.exit_code:
        ending = f"signal {signalled}" if signalled else f"exit code {code}"
        text = f"process {rank} terminated with {ending}\n\n{text}"
    fields = {"msg": text, "error_index": rank, "error_pid": pid, "signal_name": signalled}
    return joint_error(name, {**vars(error), **fields})


def joint_error(name: str, fields: dict[str, Any]) -> JobFailed:
    """An error that both `except JobFailed` and torch's class of that name catch. Pickles name this."""
    cls = _joint_class(name)
    joint: JobFailed = cls.__new__(cls, fields["msg"])
    for field, value in fields.items():
        setattr(joint, field, value)
    return joint


@functools.cache
def _joint_class(name: str) -> Any:
    def reduce(error: JobFailed) -> tuple[Any, ...]:
        slots = {slot: getattr(error, slot) for slot in ("error_index", "error_pid", "exit_code")}
        return joint_error, (name, {**vars(error), **slots})

    torchs = getattr(importlib.import_module("torch.multiprocessing"), name)
    return type(
        name, (JobFailed, torchs), {"__module__": "torchgang.compat.multiprocessing", "__reduce__": reduce}
    )
