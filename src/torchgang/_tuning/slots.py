"""Places for trials to run side by side. A lane keeps its machines warm from one trial to the next.

A lane opens with a job that does nothing. So no trial waits in a queue that may never move, and where a
scheduler decides what fits, more lanes are asked for as long as those before them were granted.
"""

from __future__ import annotations

import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torchgang._client import launcher, planning
from torchgang._client.owned_job import OwnedJob
from torchgang._client.request import Held, JobRequest
from torchgang._client.targets import resolve
from torchgang._control.plans import NodePlan
from torchgang._protocol.messages import Terminal
from torchgang._records import results
from torchgang._records.feed import NOTICE
from torchgang._spec.errors import Error

_Offers = Iterator[tuple[NodePlan, ...]]


@dataclass(eq=False)
class TrialSlot:
    nodes: tuple[NodePlan, ...]
    held: Held
    own: bool  # False: that of a `with` block
    opening: OwnedJob | None = None
    busy: bool = False


class TrialSlots:
    def __init__(self, request: JobRequest, parallel: int | None, on_news: Callable[[], object]) -> None:
        """`request` stands for those of the trials."""
        engine, options = request.engine, request.options
        self.lanes: list[TrialSlot] = []
        self._engine, self._block, self._program = engine, request.held, request.target.program
        self._subscribers = [lambda event, body: on_news()]
        first = planning.find_nodes(engine, options)
        more: _Offers = itertools.islice(
            engine.plan_parallel(options, {**os.environ, **options.env}), 1, None
        )
        if (parallel or 1) > 1 and engine.shares_pool and not options.gpus_per_worker:
            more = itertools.cycle([*more, first])  # CPUs can be shared, if the user says so
        if not engine.capabilities.holds_pool:
            more = iter([*more] if parallel != 1 else [])  # counting needs the slots to be free
        self._offers: _Offers = itertools.islice(itertools.chain([first], more), parallel)
        self._freed: list[threading.Event] = []
        self._asked = 0
        self.options = options
        if engine.shares_pool and parallel != 1 and options.cpus_per_worker is None:
            offers = list(self._offers)
            self._offers = iter(offers)
            if len(offers) > 1:  # or each lone worker would take all the cores
                self.options = replace(options, cpus_per_worker=1)

    def free(self) -> list[TrialSlot]:
        return [lane for lane in self.lanes if not lane.busy and not lane.opening]

    def grow(self, wanted: float) -> None:
        """Until `wanted` more trials could start, but with no more lanes on their way than have come."""
        while True:
            opening = sum(lane.opening is not None for lane in self.lanes)
            if opening + len(self.free()) >= wanted:
                return
            if not self._engine.shares_pool and opening >= max(1, len(self.lanes) - opening):
                return
            if (nodes := next(self._offers, None)) is None:
                return
            self._open(nodes)

    def tend(self, tell: Callable[[str], object]) -> None:
        """Look after those that are opening."""
        for lane in list(self.lanes):
            if (job := lane.opening) is None:
                continue
            pieces, last = job.take_output()
            for piece in pieces if len(self.lanes) == 1 else ():
                if piece.stream == NOTICE:
                    tell(piece.data.decode(errors="replace").removeprefix("torchgang: ").rstrip())
            if last:
                lane.opening = None
                try:
                    results.raise_unless_succeeded(job.record)
                except Error as error:
                    self.drop(lane, error, tell)
                shutil.rmtree(job.record.folder, ignore_errors=True)

    def drop(self, lane: TrialSlot, error: Error, tell: Callable[[str], object]) -> None:
        """Raises the error if no other lane is left."""
        self._close(lane)
        if not self._engine.shares_pool:
            self._offers = iter(())
        if not self.lanes:
            raise error
        tell(f"running fewer trials at a time: {str(error).splitlines()[0]}")

    def shrink(self) -> None:
        """No more trials are waiting, so others can have the machines."""
        for lane in [lane for lane in self.lanes if not lane.busy]:
            self._close(lane)

    def close(self) -> None:
        for lane in list(self.lanes):
            self._close(lane)
        for freed in self._freed:
            freed.wait(30)

    def launch(self, lane: TrialSlot, request: JobRequest) -> OwnedJob:
        request = replace(request, nodes=lane.nodes, held=lane.held)
        return launcher.start(replace(request, terminal=Terminal(), subscribers=self._subscribers))

    def _open(self, nodes: tuple[NodePlan, ...]) -> None:
        borrowed = None if self._asked or self._engine.shares_pool else self._block
        lane = TrialSlot(nodes, borrowed or Held(launcher.borrow(self._engine), ()), own=borrowed is None)
        lane.held.pool.hold(+1)
        self._asked += 1
        self.lanes.append(lane)
        if self._engine.remote and self._engine.capabilities.holds_pool:
            warm = self._program.kind == "function" if self.options.warm is None else self.options.warm
            bare = {"backend": None, "timeout": None, "checkpoint_dir": None, "outputs": None, "code": ()}
            options = replace(self.options, warm=warm, max_restarts=0, **bare)  # type: ignore[arg-type]
            lane.opening = self.launch(lane, JobRequest(self._engine, options, resolve.function(int, (), {})))

    def _close(self, lane: TrialSlot) -> None:
        self.lanes.remove(lane)
        if lane.opening:
            lane.opening.cancel()
            shutil.rmtree(lane.opening.record.folder, ignore_errors=True)
        lane.held.pool.hold(-1)
        if lane.own and not self._engine.shares_pool:
            self._freed.append(lane.held.pool.retire())
