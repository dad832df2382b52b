"""A pool's nodes and jobs. It takes an event and the time, and returns what should be done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torchgang._control.attempt import Attempt
from torchgang._control.gpus import Ledger, gpu_shares
from torchgang._control.job import JobState, Node
from torchgang._control.plans import (
    CancelRequested,
    Done,
    Effect,
    Event,
    Heard,
    NodeDown,
    NodePending,
    NodeUp,
    Place,
    StacksRequested,
    Submitted,
    Waiting,
)
from torchgang._control.rendezvous import Rendezvous

_FIRST_RETRY, _SLOWEST_RETRY = 1.0, 30.0


class Controller:
    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._incarnations = 0
        self._jobs: dict[str, JobState] = {}
        self._ledger = Ledger()
        self._retries: dict[str, float] = {}  # when to try a node again that could not be had
        self._misses: Counter[str] = Counter()

    def deadline(self) -> float | None:
        """When the next `Tick` is due."""
        times = [*(job.deadline() for job in self._jobs.values()), *self._retries.values()]
        return min((time for time in times if time is not None), default=None)

    def handle(self, event: Event, now: float) -> list[Effect]:
        return self._apply(event, now) + self._advance(now)

    def _apply(self, event: Event, now: float) -> list[Effect]:
        if isinstance(event, Submitted):
            new = self._jobs[event.plan.id] = JobState(event.plan, self._nodes, now)
            return new.gather(now) + self._place_for(new)
        if isinstance(event, CancelRequested | StacksRequested):
            if (job := self._jobs.get(event.job)) is None:
                return []
            return job.cancel(event.signal) if isinstance(event, CancelRequested) else job.look(now)
        if isinstance(event, NodeUp | NodePending | NodeDown | Heard):
            node = self._nodes.get(event.node)
            return self._from_node(node, event, now) if node and node.incarnation == event.incarnation else []
        effects = [effect for job in self._jobs.values() for effect in job.tick(now)]
        for name in [name for name, due in self._retries.items() if due <= now]:
            del self._retries[name]
            if any(job.could_use(name) for job in self._jobs.values()):
                effects.append(self._place(name, alone=True))
        return effects

    def _from_node(
        self, node: Node, event: NodeUp | NodePending | NodeDown | Heard, now: float
    ) -> list[Effect]:
        name, jobs = event.node, self._jobs.values()
        if isinstance(event, Heard):
            job = self._jobs.get(event.message.job)
            return job.heard(event, now) if job else []
        if isinstance(event, NodeUp):
            node.host, node.machine = event.host, event.machine
            del self._misses[name]
            return [effect for job in jobs for effect in job.node_up(name, now)]
        if isinstance(event, NodePending):
            stages = [job.stage for job in jobs if isinstance(job.stage, Rendezvous)]
            return [effect for stage in stages for effect in stage.node_pending(name, event.reason)]
        del self._nodes[name]
        effects = [effect for job in jobs for effect in job.node_down(event, now)]
        if any(job.needs(name) for job in jobs):
            effects.append(self._place(name, alone=True))
        elif any(job.could_use(name) for job in jobs):
            self._retries[name] = now + min(_SLOWEST_RETRY, _FIRST_RETRY * 1.5 ** min(20, self._misses[name]))
            self._misses[name] += 1
        return effects

    def _advance(self, now: float) -> list[Effect]:
        """Move on the jobs whose stage is over, then admit those that fit."""
        effects: list[Effect] = []
        for name, job in list(self._jobs.items()):
            stage = job.stage
            effects += job.advance(now)
            if isinstance(stage, Attempt) and (job.stage is not stage or job.outcome):
                self._ledger.release(name)
            if job.outcome:
                del self._jobs[name]
                effects.append(Done(name, job.outcome))
            elif job.stage is not stage:
                effects += self._place_for(job)
        if not self._jobs:
            self._retries.clear()
        blocked = False  # first come, first served, so that a large job is not starved
        for name, job in self._jobs.items():
            if (nodes := job.ready_nodes()) is None:
                continue
            gpus: Sequence[Sequence[str]] | None = [()] * len(nodes)
            if any(shares := gpu_shares(job.plan, nodes)):
                gpus = None if blocked else self._ledger.acquire(name, nodes, shares)
            if gpus is not None:
                effects += job.begin(nodes, gpus, now) + self._place_for(job)
                continue
            if not job.queued:
                effects.append(Waiting(name, "waiting for GPUs that other jobs of this program hold"))
            blocked = job.queued = True
        return effects

    def _place_for(self, job: JobState) -> list[Effect]:
        names = [
            node.name for node in job.plan.nodes if node.name not in self._nodes and job.needs(node.name)
        ]
        return [self._place(name, alone=job.plan.options.fewest_workers is not None) for name in names]

    def _place(self, name: str, alone: bool) -> Place:
        self._incarnations += 1
        self._nodes[name] = Node(self._incarnations)
        self._retries.pop(name, None)
        return Place(name, self._incarnations, alone)
