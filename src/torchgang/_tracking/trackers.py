"""A job's runs in its trackers. Each is written in a thread of its own, so none can hold up the job."""

from __future__ import annotations

import atexit
import collections
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torchgang._os.sync import SafeEvent
from torchgang._protocol.measures import Measure
from torchgang._spec.paths import without_secrets
from torchgang._spec.settings import setting

_PATIENCE = 10.0
_PAUSE = 1.0  # between two requests
_MOST_WAITING, _MOST_AT_ONCE = 200_000, 500  # reports

Tell = Callable[[str], object]
_open: set[_Scribe] = set()


@dataclass(frozen=True)
class Subject:
    """A job, a search or a trial."""

    name: str
    id: str
    params: Mapping[str, object] = field(default_factory=dict)


class Run(Protocol):
    """It can be pickled, for the head of a detached job."""

    @property
    def place(self) -> str: ...

    def open(self) -> None:
        """Does nothing more if it is open."""

    def variables(self) -> dict[str, str]:
        """For the workers."""

    def child(self, subject: Subject) -> Run: ...
    def log(self, measures: Sequence[Measure]) -> None: ...
    def close(self, state: str, cause: str) -> None: ...


def tracker_timeout() -> float:
    return setting("TORCHGANG_TRACKER_TIMEOUT", _PATIENCE)


def _say(text: str) -> None:
    print(f"torchgang: {text}", file=sys.stderr, flush=True)


class Trackers:
    def __init__(self, runs: Iterable[Run] = (), tell: Tell = _say) -> None:
        """Waits for the runs to open, but not for long."""
        self._tell = tell
        self._scribes = [_Scribe(run) for run in runs]
        self._children: list[Trackers] = []
        for scribe in self._scribes:
            if not scribe.wait(scribe.opened):
                tell(f"{scribe.trouble()}. The job goes on without it")

    @classmethod
    def begin(cls, log_to: Sequence[str], subject: Subject, tell: Tell = _say) -> Trackers:
        runs: list[Run] = []
        for kind, _, where in (entry.partition(":") for entry in log_to):
            if kind == "mlflow":
                from torchgang._tracking.mlflow import MlflowRun

                runs.append(MlflowRun.of_the_caller(subject, where))
            else:
                from torchgang._tracking.tensorboard import TensorBoardRun

                runs.append(TensorBoardRun(os.path.join(where, subject.id), subject))
        return cls(runs, tell)

    def child(self, subject: Subject) -> Trackers:
        """A tracker that has let one child wait is not asked for more, until it has answered."""
        self._children = [each for each in self._children if not all(s.ended.is_set() for s in each._scribes)]
        stuck = {s.run.place for each in self._children for s in each._scribes if not s.opened.is_set()}
        self._children.append(
            Trackers((run.child(subject) for run in self.runs if run.place not in stuck), self._tell)
        )
        return self._children[-1]

    @property
    def runs(self) -> list[Run]:
        """Those that are open."""
        return [scribe.run for scribe in self._scribes if scribe.opened.is_set()]

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for run in self.runs for name, value in run.variables().items()}

    def log(self, measures: Iterable[Measure]) -> None:
        for measure in measures if self._scribes else ():
            for scribe in self._scribes:
                scribe.waiting.append(measure)

    def close(self, state: str | None, cause: str = "") -> None:
        """With no state, the runs stay open for another process."""
        for child in self._children:
            child.close("unfinished")
        for scribe in self._scribes:
            scribe.close(state, cause)

    def wait(self) -> None:
        """After `close`: until all is written, or a tracker has made no progress for a while."""
        scribes = [scribe for each in (*self._children, self) for scribe in each._scribes if scribe in _open]
        _finish(scribes, self._tell)


class _Scribe:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.waiting: collections.deque[Measure] = collections.deque(maxlen=_MOST_WAITING)
        self.opened, self.ended, self._closing = SafeEvent(), SafeEvent(), threading.Event()
        self._outcome: tuple[str | None, str] = None, ""
        self._error: Exception | None = None
        self._patience = tracker_timeout()
        self._moved_at = time.monotonic()
        self._changed = threading.Condition()
        _open.add(self)
        threading.Thread(target=self._work, name="torchgang-tracker", daemon=True).start()

    def close(self, state: str | None, cause: str) -> None:
        if not self._closing.is_set():
            self._outcome = state, cause
            self._moved_at = time.monotonic() if self.opened.is_set() else self._moved_at
            self._closing.set()

    def wait(self, goal: threading.Event) -> bool:
        with self._changed:
            while not goal.is_set() and not self._error:
                if not self._changed.wait(self._moved_at + self._patience - time.monotonic()):
                    break
        return goal.is_set()

    def trouble(self) -> str:
        reason = f"no answer within {self._patience:g} s"
        if self._error:
            reason = " ".join(str(self._error).split())[:300].rstrip(".") or type(self._error).__name__
        return without_secrets(self.run.place, f"{self.run.place} cannot be written to ({reason})")

    def _work(self) -> None:
        if self._keep_trying(self.run.open, self.opened) and self._send_reports():
            state, cause = self._outcome
            self._keep_trying(lambda: self.run.close(state, cause) if state else None, self.ended)
        if self.ended.is_set() or not self.opened.is_set():
            _open.discard(self)

    def _send_reports(self) -> bool:
        while True:
            closing = self._closing.wait(_PAUSE)
            while batch := [self.waiting.popleft() for _ in range(min(len(self.waiting), _MOST_AT_ONCE))]:
                if not self._keep_trying(lambda: self.run.log(batch)):
                    return False
            if closing:
                return True

    def _keep_trying(self, action: Callable[[], Any], done: threading.Event | None = None) -> bool:
        """Until once after the job has ended."""
        pause = _PAUSE
        while True:
            last, error = self._closing.is_set(), None
            try:
                action()
            except Exception as raised:
                error = raised
            with self._changed:
                if error is None:
                    self._error, self._moved_at = None, time.monotonic()
                    done.set() if done else None
                elif last or not self.opened.is_set():
                    self._error = error
                self._changed.notify_all()
            if error is None or last:
                return error is None
            self._closing.wait(pause := min(60.0, 2 * pause))


def _finish(scribes: Iterable[_Scribe], tell: Tell) -> None:
    troubles = {}
    for scribe in scribes:
        if scribe.opened.is_set() and not scribe.wait(scribe.ended):
            troubles[scribe.run.place] = scribe.trouble()
        _open.discard(scribe)
    for trouble in troubles.values():
        tell(f"{trouble}, so a run there is incomplete. The job's record has all reports")


@atexit.register
def _finish_all() -> None:
    """It runs after the hook that ends the jobs, which is registered later."""
    for scribe in list(_open):
        scribe.close("cancelled", "")
    _finish(list(_open), _say)


os.register_at_fork(after_in_child=_open.clear)
