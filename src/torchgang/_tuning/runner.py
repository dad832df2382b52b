"""Runs the trials that a plan asks for, in the caller's own thread."""

from __future__ import annotations

import collections
import contextlib
import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from torchgang._client.owned_job import OwnedJob
from torchgang._client.request import JobRequest
from torchgang._client.targets.resolve import Target
from torchgang._os.sync import SafeEvent
from torchgang._records.feed import NOTICE, Piece
from torchgang._spec.errors import PlacementError
from torchgang._spec.status import State
from torchgang._tuning.live_table import TrialTable
from torchgang._tuning.slots import TrialSlot, TrialSlots

if TYPE_CHECKING:
    from torchgang._client.code.snapshot import Snapshot


class Entry(Protocol):
    """One trial, as its plan sees it."""

    number: int
    target: Target
    checkpoint_dir: str | None

    def started(self, job: OwnedJob) -> None: ...

    def hear(self, pieces: list[Piece]) -> bool:
        """Returns whether to stop the trial. It then hears no more."""

    def settle(self, job: OwnedJob, stopped: bool) -> bool | None:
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
    job: OwnedJob
    stopped: bool = False


@dataclass
class TrialRunner:
    request: JobRequest  # of every trial, less its arguments
    board: TrialTable
    parallel: int | None = None
    timeout: float | None = None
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
            self._lanes = TrialSlots(self.request, self.parallel, self._news.set)
            stack.callback(self._lanes.close)
            if snapshot := self._snapshot():
                stack.callback(snapshot.contents.close)
            self.request = replace(self.request, snapshot=snapshot, delivers_outputs=False)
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
        if not self.request.engine.remote or self.request.options.code is False:
            return None
        from torchgang._client.code import snapshot

        return snapshot.take(
            [self.request.target.program], self.request.options, never=[self.store] if self.store else []
        )

    def _start_trials(self, plan: Plan) -> None:
        self._lanes.grow(len(self._again) + plan.remaining())
        for lane in self._lanes.free():
            if self._again:
                plan.rebuild(entry := self._again.popleft())
            elif plan.remaining():
                entry = plan.next()
            else:
                break
            budget = (
                self.request.options.disruptions_allowed
            )  # which a folder that the user did not give would raise
            options = replace(
                self._lanes.options, checkpoint_dir=entry.checkpoint_dir, max_disruptions=budget
            )
            facts = self.request.facts | {"trial": entry.number}
            request = replace(self.request, options=options, target=entry.target, facts=facts)
            lane.busy = True
            self._runs.append(_Run(entry, lane, self._lanes.launch(lane, request)))
            entry.started(self._runs[-1].job)
        if not self._again and not plan.remaining() and all(run.job.pids for run in self._runs):
            self._lanes.shrink()

    def _follow(self, run: _Run) -> None:
        pieces, last = run.job.take_output()
        if pieces:
            self._news.set()  # there may be more
            self.board.relay(
                run.entry.number, [piece for piece in pieces if not run.stopped or piece.stream != NOTICE]
            )
            if not run.stopped and run.entry.hear(pieces):
                run.stopped = True
                run.job.stop()
        if not last:
            return
        self._runs.remove(run)
        run.lane.busy = False
        self.board.relay(run.entry.number, None)
        failure = run.job.record.facts["failure"]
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
            run.job.stop()
        try:
            for run in self._runs:
                run.job.wait_until_done()
        except BaseException:
            for run in self._runs:
                run.job.stop("SIGKILL")
            raise
        for run in list(self._runs):
            with contextlib.suppress(Exception):  # what ends the search is already on its way
                while run in self._runs and (run.stopped or run.job.status().state is not State.CANCELLED):
                    self._follow(run)
                if run in self._runs:
                    run.entry.settle(run.job, stopped=False)
