"""A job that another process runs, or has run, as its record shows it."""

import contextlib
import shutil
import threading
import time
from dataclasses import replace
from typing import Any

from torchgang._client.detached.mirror import Mirror
from torchgang._client.display.console import Display
from torchgang._client.handle import JobHandle
from torchgang._records import requests, results
from torchgang._records.facts import failure_of_the_job
from torchgang._records.feed import NOTICE, Piece, notice_line
from torchgang._records.record import HEARTBEAT, Record
from torchgang._records.tails import Tails
from torchgang._spec.errors import Error
from torchgang._spec.status import State, Status
from torchgang.engines._registry import engine_type
from torchgang.engines._shared.detached import SchedulerEngine, SchedulerJob, SchedulerStatus

_QUICKEST, _SLOWEST = 0.05, 0.5  # between two looks at the record
_FIRST_INQUIRY, _RAREST_INQUIRY = 5.0, 60.0  # between two questions to a scheduler
_OUTAGE = 120.0  # for which a cluster that has answered before may be out of reach


class AttachedJob(JobHandle):
    def __init__(self, record: Record, display: Display | None = None) -> None:
        super().__init__(record, display)
        self.tails = Tails()
        self._lock = threading.RLock()
        self._scheduler_job: SchedulerJob | None = None
        self._mirror: Mirror | None = None
        self._reason: str | None = None  # the scheduler's, for a wait
        self._pause = _QUICKEST
        self._inquiry_due, self._inquiry_pause = 0.0, _FIRST_INQUIRY
        self._reached_at: float | None = None

    @property
    def ended(self) -> bool:
        self.refresh()
        return self.record.ended

    def status(self) -> Status:
        self.refresh()
        status = self.record.status
        return replace(status, reason=self._reason) if self._reason and self._waits() else status

    def refresh(self) -> None:
        with self._lock:
            if self._reread():
                return
            if self.record.place is None:
                # A caller that hands its job to a scheduler writes the place before it lets go of the lock.
                if not self.record.in_use() and self.record.place is None and not self._reread():
                    status = SchedulerStatus("the process that ran it has died", State.FAILED)
                    self._write_end(status, self.record.last_sign_of_life())
                return
            try:
                self._refresh_from_cluster()
                self._reached_at = time.monotonic()
            except Error:
                if self._reached_at is None or time.monotonic() - self._reached_at > _OUTAGE:
                    raise

    def stop(self, signal: str = "SIGTERM") -> None:
        if self.ended:
            return
        scheduled = self.record.place is not None
        queued = scheduled and self._mirror is None and self._waits()
        if not queued and self._ask({"do": "cancel", "kill": signal == "SIGKILL"}) is not None:
            return
        if self.ended:
            return
        if not scheduled:
            raise self._unanswered()
        with self._lock:
            self._cluster().remove()
            if not self._reread():
                self._write_end(SchedulerStatus(ending=State.CANCELLED))

    def stacks(self) -> str | None:
        if self.status().state is not State.RUNNING:
            return None
        answer = self._ask({"do": "stacks"})
        if answer is None and not self.ended:
            raise self._unanswered()
        return answer.get("stacks") if answer else None

    def wait_until_done(self) -> None:
        while not self.ended:
            self.wait_for_output(None)

    def wait_for_output(self, timeout: float | None) -> None:
        time.sleep(self._pause if timeout is None else max(0, min(timeout, self._pause)))
        self._pause = min(_SLOWEST, self._pause * 1.2)

    def take_output(self) -> tuple[list[Piece], bool]:
        with self._lock:
            earlier = self._reason
            self.refresh()
            pieces, last = self.tails.read(self.record)
            if pieces:
                self._pause = 0.001 if self.record.ended else _QUICKEST
            if self._reason and self._reason != earlier:
                pieces.append(Piece(0, 0, NOTICE, notice_line(self._reason)))
            return pieces, last

    def _waits(self) -> bool:
        return self.record.status.state is State.PENDING

    def _reread(self) -> bool:
        """Read job.json again, and return whether the job has ended."""
        if not self.record.ended:
            self.record.facts = Record.open(self.record.folder).facts
        return self.record.ended

    def _cluster(self) -> SchedulerJob:
        if self._scheduler_job is None:
            place = self.record.place
            assert place is not None
            kind = engine_type(place["engine"])
            assert issubclass(kind, SchedulerEngine)
            self._scheduler_job = kind.scheduler_job(place)
        return self._scheduler_job

    def _refresh_from_cluster(self) -> None:
        copied = self._copy()
        if self._reread():
            if copied:  # all is here now
                self._leave_cluster()
            return
        # A head that runs keeps its record true, so the scheduler is spared.
        silent = not copied and (copied is False or self.record.silence() > 2 * HEARTBEAT)
        if not self._waits() and not silent:
            self._reason = None
        elif time.monotonic() >= self._inquiry_due:
            self._inquire()

    def _inquire(self) -> None:
        status = self._cluster().status()
        self._inquiry_due = time.monotonic() + self._inquiry_pause
        self._inquiry_pause = min(_RAREST_INQUIRY, self._inquiry_pause * 1.5)
        if status.head_runs and not self._copy():
            raise Error(f"The pod with the record of job {self.record.id} cannot be reached. Try again.")
        self._reason = status.reason or None
        if self._reread():
            if status.head_runs:
                self._leave_cluster()
        # A head that has run workers may hold checkpoints, so it ends the job itself.
        elif status.ending and not (status.head_runs and self.record.facts["sizes"]):
            self._write_end(status)
            with contextlib.suppress(Error):
                self._cluster().remove()

    def _leave_cluster(self) -> None:
        """Free what the job holds. A head cannot see why its pods did not start, so that is added first."""
        failure = self.record.facts["failure"]
        with contextlib.suppress(Error):
            if failure and failure["kind"] == "placement" and (why := self._cluster().status().reason):
                self.record.update(failure={**failure, "text": f"{failure['text']}. In the cluster: {why}"})
            self._cluster().remove()

    def _copy(self) -> bool | None:
        """Copy the head's record, and return whether that worked. None: it is this one."""
        if not (place := self.record.place) or not place.get("own_record"):
            return None
        try:
            if self._mirror is None and (connection := self._cluster().connect()):
                self._mirror = Mirror(connection, self.record.folder)
            if self._mirror:
                self._mirror.copy()
        except (ConnectionError, TimeoutError):
            self._mirror = None
        return self._mirror is not None

    def _ask(self, request: dict[str, Any]) -> dict[str, Any] | None:
        try:
            with self._lock:
                answer = self._mirror.ask(request) if self._mirror else None
            if self._mirror is None:
                answer = requests.ask(self.record.folder, request, lambda: self.ended)
        except (ConnectionError, TimeoutError):
            self._mirror = answer = None
        except OSError as error:
            raise Error(f"No request can be left in {self.record.folder}: {error.strerror}.") from None
        if answer and "error" in answer:
            raise Error(answer["error"])
        return answer

    def _unanswered(self) -> Error:
        host = self.record.facts["host"] or "this machine"
        return Error(
            f"The process on {host} that runs job {self.record.id} does not answer. Is it suspended?"
        )

    def _write_end(self, status: SchedulerStatus, when: float | None = None) -> None:
        """End the record of a job whose own process could not."""
        assert status.ending is not None
        lead = "the job could not start" if status.kind == "placement" else "the job has not finished"
        failure = failure_of_the_job(status.kind, f"{lead}: {status.reason}")
        self.record.end(status.ending, failure if status.ending is State.FAILED else None, when)
        results.discard_unfinished(self.record)
        shutil.rmtree(self.record.spool, ignore_errors=True)
