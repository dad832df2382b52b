"""`Job`: the handle of a gang that has been started."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from torchgang._client.display import status_line
from torchgang._client.display.console import Console, Display
from torchgang._client.owned_job import OwnedJob
from torchgang._protocol import measures
from torchgang._protocol.messages import INTERRUPT
from torchgang._records import results, retention
from torchgang._spec.errors import Error, UsageError
from torchgang._spec.options import Device, Status, device_name, suggest

if TYPE_CHECKING:
    from torchgang._client.attached_job import AttachedJob

R_co = TypeVar("R_co", covariant=True)


class Job(Generic[R_co]):
    """A job from `submit` or `attach`. Its output is shown while a thread waits for it."""

    __module__ = "torchgang"

    def __init__(
        self,
        source: OwnedJob | AttachedJob,
        display: Display | None = None,
        machines_freed: threading.Event | None = None,
    ) -> None:
        self._source = source
        self._record = source.record
        self._display = display or Console(self._record.workers(), lambda rank, _: self._role_label(rank))
        self._machines_freed = machines_freed
        self._showing = threading.Lock()
        self._values: dict[tuple[int, str | None], R_co] = {}

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self._record.facts['target']['name']}, {self._record.status.state}>"

    def _repr_html_(self) -> str:
        return status_line.table(self._record, self.status())

    @property
    def id(self) -> str:
        return self._record.id

    def status(self) -> Status:
        return self._source.status

    def wait(self, timeout: float | None = None) -> Status:
        """Show the output until the job ends, well or not, and return its status.

        After `timeout` seconds it raises `TimeoutError`, and the job goes on. An interrupt cancels
        the job, and a second one cuts its grace period short. It leaves a detached job, and one
        from `attach`, running.
        """
        live = status_line.Live(self._record, self.status, self._display.status)
        try:
            ended = self._follow(None if timeout is None else time.monotonic() + timeout, live)
        except BaseException as error:
            if isinstance(self._source, OwnedJob):
                self._abort(INTERRUPT if isinstance(error, KeyboardInterrupt) else "SIGTERM")
            raise
        finally:
            with contextlib.suppress(Error, OSError):
                live.close()
        if not ended and not self._source.ended:
            raise TimeoutError(f"Job {self.id} is still {self.status().state} after {timeout:g} s.")
        self._wait_for_aftermath()
        return self.status()

    def cancel(self) -> None:
        """Stop the job, and return when its processes are gone. A job that has ended stays as it is."""
        self._source.cancel()
        self._source.wait_until_done()
        self._wait_for_aftermath()

    def result(self, timeout: float | None = None, *, map_location: Device | None = None) -> R_co:
        """Wait, and return rank 0's value. Raises `JobFailed`, `JobCancelled` or `PlacementError`.

        Of an app, it is the value of the first worker that is no daemon. `map_location` takes the place
        of the gang's.
        """
        device = device_name("map_location", map_location)
        self.wait(timeout)
        roles = (role["name"] for role in self._record.facts.get("roles", ()) if not role["daemon"])
        return self._value(self._ranks(next(roles, None))[0], device)

    def results(
        self, timeout: float | None = None, *, role: str | None = None, map_location: Device | None = None
    ) -> list[R_co]:
        """Like `result`, but returns the value of every rank, or of a role's, in rank order."""
        self._ranks(role)
        device = device_name("map_location", map_location)
        self.wait(timeout)
        return [self._value(rank, device) for rank in self._ranks(role)]

    def outputs(self, timeout: float | None = None) -> list[Path]:
        """Wait, and return the files that have come back from other machines, also after a failure."""
        self.wait(timeout)
        return [self._record.folder / path for path in self._record.facts.get("outputs", ())]

    def metrics(self) -> list[dict[str, float]]:
        """What `tg.report` has been given so far, in order, each with its `step`."""
        if not isinstance(self._source, OwnedJob):
            self._source.refresh()
        found = measures.read(self._record.metrics)
        return [{"step": each.step, **each.values} for each in found if not each.returned]

    def stacks(self) -> str:
        """Where every rank is now. Ranks with the same stack are shown once."""
        return self._source.stacks() or f"No worker of job {self.id} is running.\n"

    def logs(self, rank: int | None = None, *, attempt: int | None = None, role: str | None = None) -> str:
        """The output so far of one rank, or of all, each line prefixed. By default, of the latest attempt.

        With `role`, only of that role, and `rank` counts within it.
        """
        attempt, ranks = self._select(rank, attempt, role)
        if len(ranks) == 1:
            return self._log(attempt, ranks[0])
        logs = ((self._record.name_of(rank) or f"rank {rank}", self._log(attempt, rank)) for rank in ranks)
        return "".join(
            f"[{name}] {line}\n" for name, log in logs if log for line in log.removesuffix("\n").split("\n")
        )

    @property
    def _progress(self) -> OwnedJob:
        """For a job that this process runs."""
        assert isinstance(self._source, OwnedJob)
        return self._source

    def _ranks(self, role: str | None, attempt: int | None = None) -> range:
        roles = self._record.roles
        if role is not None and role not in roles:
            hint = suggest(str(role), roles) if roles else "Only an app has roles."
            raise UsageError(f"role={role!r}: job {self.id} has no such role. {hint}")
        return range(self._record.workers(attempt)) if role is None else roles[role]

    def _select(self, rank: int | None, attempt: int | None, role: str | None) -> tuple[int, Sequence[int]]:
        latest = self.status().attempt
        ranks = self._ranks(role, latest if attempt is None else attempt)
        for name, value, count in (("rank", rank, len(ranks)), ("attempt", attempt, latest + 1)):
            if value is not None and value not in range(count):
                raise UsageError(f"{name}={value!r}: give a number from 0 to {count - 1}.")
        record = self._record
        removed = not record.logs.exists() or (record.logs / retention.REMOVED).exists()
        if record.ended and record.facts.get("sizes") and removed:
            raise Error(f"The logs of job {self.id} have been removed. See TORCHGANG_KEEP_LOGS.")
        return latest if attempt is None else attempt, ranks if rank is None else [ranks[rank]]

    def _log(self, attempt: int, rank: int) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self._record.log(attempt, rank).read_bytes().decode(errors="replace")
        return ""

    def _role_label(self, rank: int) -> bytes | None:
        return f"[{name}] ".encode() if (name := self._record.name_of(rank)) else None

    def _wait_for_aftermath(self) -> None:
        """So that the caller's next line finds the machines free, and the job's runs whole."""
        if self._machines_freed:
            self._machines_freed.wait()
        if isinstance(self._source, OwnedJob):
            self._source.trackers.wait()

    def _follow(self, deadline: float | None, live: status_line.Live | None = None) -> bool:
        while True:
            with self._showing:
                pieces, last = self._source.take_output()
                delays = [self._display.show(pieces)]
                if last:
                    self._display.close()
                    return True
                delays.append(live.draw() if live else None)
            if deadline is not None:
                delays.append(left := deadline - time.monotonic())
                if left <= 0:
                    return False
            self._source.wait_for_output(min((delay for delay in delays if delay is not None), default=None))

    def _abort(self, signal: str) -> None:
        self._source.cancel(signal)
        try:
            with contextlib.suppress(Exception):  # the first error may have come from the display
                # What workers say as they stop is shown, but not a long backlog after that.
                while not self._source.ended:
                    self._follow(time.monotonic() + 0.5)
                self._follow(time.monotonic() + 0.5)
            self._source.wait_until_done()
        except BaseException:
            self._source.cancel("SIGKILL")
            self._source.wait_until_done()
            raise

    def _value(self, rank: int, device: str | None) -> R_co:
        results.raise_unless_succeeded(self._record)
        key = rank, device or self._record.facts["options"].get("map_location")
        if key not in self._values:
            self._values[key] = cast("R_co", results.value(self._record, *key))
        return self._values[key]

    def _take_result(self) -> R_co:
        """The result of a `run`, which nobody can ask for again."""
        value = self.result()
        with contextlib.suppress(OSError):
            self._record.result(0).unlink()
        return value


def attach(job_id: str, /) -> Job[Any]:
    """The job with this id, whichever process has started it, and also after it has ended.

    "last" is the newest job. The first or last characters of an id will do if only one has them.
    """
    from torchgang._client.attached_job import AttachedJob
    from torchgang._records import lookup

    return Job(AttachedJob(lookup.find(job_id)))
