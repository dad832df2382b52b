"""Runs the trials that a plan asks for, in the caller's own thread."""

from __future__ import annotations

import collections
import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from torchgang._client import launcher
from torchgang._client.job import Job
from torchgang._client.targets.resolve import Target
from torchgang._os.sync import SafeEvent
from torchgang._protocol.messages import Program
from torchgang._records.feed import NOTICE, Piece
from torchgang._spec.errors import PlacementError
from torchgang._spec.options import JobOptions, State
from torchgang._tuning.live_table import TrialTable
from torchgang._tuning.slots import TrialSlot, TrialSlots
from torchgang.engines import Engine

if TYPE_CHECKING:
    from torchgang._client.code.snapshot import Snapshot


class Entry(Protocol):
    """One trial, as its plan sees it."""

    number: int
    target: Target
    checkpoint_dir: str | None

    def started(self, job: Job[Any]) -> None: ...

    def hear(self, pieces: list[Piece]) -> bool:
        """Returns whether to stop the trial. It then hears no more."""

    def settle(self, job: Job[Any], stopped: bool) -> bool | None:
        """The job has ended. `stopped`: `hear` has asked for that. An error ends the search.

        Returns True to be run again.
        """


class Plan(Protocol):
    def remaining(self) -> float:
        """How many more trials it would give."""

    def next(self) -> Entry: ...

    def rebuild(self, entry: Any) -> None:
        """Give the entry its target again, as a launch uses that up."""


@dataclass
class _Run:
    entry: Entry
    lane: TrialSlot
    job: Job[Any]
    stopped: bool = False


@dataclass
class TrialRunner:
    engine: Engine
    options: JobOptions
    held: launcher.Held | None
    program: Program  # that of every trial
    board: TrialTable
    parallel: int | None = None
    timeout: float | None = None
    manner: launcher.Manner = field(default_factory=launcher.Manner)
    store: str | None = None  # a folder of the search's, which must not travel with the code

    def run(self, plan: Plan) -> None:
        """Nothing runs any more when it returns, or raises."""
        if not plan.remaining():
            return
        self._news = SafeEvent()
        self._runs: list[_Run] = []
        self._again: collections.deque[Entry] = collections.deque()
        deadline = time.monotonic() + (self.timeout or math.inf)
        with contextlib.ExitStack() as stack:
            self._lanes = TrialSlots(
                self.engine, self.options, self.held, self.parallel, self.program, self._news.set
            )
            stack.callback(self._lanes.close)
            if snapshot := self._snapshot():
                stack.callback(snapshot.contents.close)
            self.manner = replace(self.manner, snapshot=snapshot, delivers_outputs=False)
            stack.callback(self._stop_all)
            while time.monotonic() < deadline:
                self._news.clear()
                self._lanes.tend(self.board.tell)
                for run in list(self._runs):
                    self._follow(run)
                self._start_trials(plan)
                if not self._runs and not self._again and not plan.remaining():
                    return
                self._news.wait(max(0, min(self.board.draw(), deadline - time.monotonic())))
            self.board.tell(f"the search has reached its timeout of {self.timeout:g} s")

    def _snapshot(self) -> Snapshot | None:
        """One for all trials, so that an edit cannot change the search halfway."""
        if not self.engine.remote or self.options.code is False:
            return None
        from torchgang._client.code import snapshot

        return snapshot.take([self.program], self.options, never=[self.store] if self.store else [])

    def _start_trials(self, plan: Plan) -> None:
        self._lanes.grow(len(self._again) + plan.remaining())
        for lane in self._lanes.free():
            if self._again:
                plan.rebuild(entry := self._again.popleft())
            elif plan.remaining():
                entry = plan.next()
            else:
                break
            budget = self.options.disruptions_allowed  # which a folder that the user did not give would raise
            options = replace(
                self._lanes.options, checkpoint_dir=entry.checkpoint_dir, max_disruptions=budget
            )
            manner = replace(self.manner, facts={**self.manner.facts, "trial": entry.number})
            lane.busy = True
            self._runs.append(_Run(entry, lane, self._lanes.launch(lane, options, entry.target, manner)))
            entry.started(self._runs[-1].job)
        if not self._again and not plan.remaining() and all(run.job._progress.pids for run in self._runs):
            self._lanes.shrink()

    def _follow(self, run: _Run) -> None:
        pieces, last = run.job._progress.take_output()
        if pieces:
            self._news.set()  # there may be more
            self.board.relay(
                run.entry.number, [piece for piece in pieces if not run.stopped or piece.stream != NOTICE]
            )
            if not run.stopped and run.entry.hear(pieces):
                run.stopped = True
                run.job._progress.cancel()
        if not last:
            return
        self._runs.remove(run)
        run.lane.busy = False
        self.board.relay(run.entry.number, None)
        failure = run.job._record.facts["failure"]
        if failure and failure["kind"] == "placement":
            self._again.append(run.entry)
            self._lanes.drop(run.lane, PlacementError(failure["text"]), self.board.tell)
        elif run.entry.settle(run.job, run.stopped):
            self._again.append(run.entry)
            reason = run.job.status().reason or "it was killed"
            self.board.tell(f"trial {run.entry.number} runs again: {reason}")

    def _stop_all(self) -> None:
        """Trials that have come to their own end by then are kept."""
        for run in self._runs:
            run.job._progress.cancel()
        try:
            for run in self._runs:
                run.job._progress.wait_until_done()
        except BaseException:
            for run in self._runs:
                run.job._progress.cancel("SIGKILL")
            raise
        for run in list(self._runs):
            with contextlib.suppress(Exception):  # what ends the search is already on its way
                while run in self._runs and (run.stopped or run.job.status().state is not State.CANCELLED):
                    self._follow(run)
                if run in self._runs:
                    run.entry.settle(run.job, stopped=False)
