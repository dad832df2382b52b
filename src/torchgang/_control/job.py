"""One job's way through its stages, as a state machine without I/O. Those in brackets are for remote nodes.

[assembly] -> waiting for GPUs or for a pause -> attempt -> [harvest]
    ^                                              |
    +------------------ restart -------------------+
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torchgang._control.attempt import REPLACEMENTS, Attempt
from torchgang._control.collection import OutputCollection
from torchgang._control.plans import (
    Effect,
    Heard,
    JobPlan,
    NodeDown,
    NodePlan,
    Outcome,
    Report,
    Retrying,
    Seen,
    Tell,
)
from torchgang._control.rendezvous import Rendezvous
from torchgang._control.restarts import RESIZE, RestartPolicy
from torchgang._protocol.messages import Collected, Failure, Machine, Probed
from torchgang._spec.options import State


@dataclass
class Node:
    incarnation: int
    host: str | None = None  # known once its agent has said hello
    machine: Machine | None = None


class JobState:
    def __init__(self, plan: JobPlan, nodes: Mapping[str, Node], now: float) -> None:
        """`nodes` is the pool's own, and is only read here."""
        self.plan = plan
        self.stage: Rendezvous | Attempt | OutputCollection | None = None  # None while a local job waits
        self.outcome: Outcome | None = None
        self.queued = False
        self._nodes = nodes
        self._names = {node.name for node in plan.nodes}
        self._deadline = None if plan.options.timeout is None else now + plan.options.timeout
        self._not_before: float | None = None
        self._number = plan.first_attempt
        self._latest: Attempt | None = None
        self._failed: Outcome | None = None  # the latest attempt that has run
        self._recovery = RestartPolicy(plan.options, plan.earlier_endings)
        self._surveys = itertools.count()
        self._false_starts = 0
        self._cancelled = self._killed = self._timed_out = False

    def deadline(self) -> float | None:
        times = [self._deadline, self._not_before, self.stage.deadline if self.stage else None]
        return min((time for time in times if time is not None), default=None)

    def needs(self, node: str) -> bool:
        """Whether it waits for an agent there."""
        return isinstance(self.stage, Rendezvous | Attempt) and self.stage.needs(node)

    def could_use(self, node: str) -> bool:
        """Whether a node that has failed is worth another try."""
        waits = isinstance(self.stage, Rendezvous) and self._failed is not None
        grows = isinstance(self.stage, Rendezvous | Attempt) and self.plan.options.fewest_workers is not None
        return self.plan.remote and node in self._names and (waits or grows)

    def ready_nodes(self) -> tuple[NodePlan, ...] | None:
        """Those of its next attempt, if only GPUs could still be missing."""
        if self._not_before is not None or self.outcome:
            return None
        return (
            self.stage.nodes
            if isinstance(self.stage, Rendezvous)
            else None
            if self.stage
            else self.plan.nodes
        )

    def gather(self, now: float) -> list[Effect]:
        self.stage = None
        if not self.plan.remote:
            return []
        earlier = {node.name for node in self._latest.plan.nodes} if self._latest and self._failed else None
        return self._enter(Rendezvous(self.plan, earlier, self._surveys, now), now)

    def begin(self, nodes: tuple[NodePlan, ...], gpus: Sequence[Sequence[str]], now: float) -> list[Effect]:
        options = replace(self.plan.options, workers=sum(node.workers for node in nodes))
        self._latest = Attempt(replace(self.plan, nodes=nodes, options=options), self._number, gpus)
        effects = self._enter(self._latest, now)
        if options.workers < self.plan.options.workers:
            effects.append(
                Tell(self.plan.id, f"running with {options.workers} of {self.plan.options.workers} workers")
            )
        return effects

    def node_up(self, name: str, now: float) -> list[Effect]:
        node, stage = self._nodes[name], self.stage
        if node.host is not None and node.machine and isinstance(stage, Rendezvous):
            return stage.node_up(name, node.host, node.machine, now)
        if node.host is None or not isinstance(stage, Attempt):
            return []
        if stage.has(name) or not self.could_use(name) or stage.stopping:
            return stage.node_up(name, node.host)
        return stage.wind_up(Report(Failure(RESIZE, f"{node.host} can join the job"), node.host), now)

    def node_down(self, event: NodeDown, now: float) -> list[Effect]:
        if isinstance(self.stage, Attempt):
            if self.stage.runs_on(event.node):
                self._pause_until(now + event.afterlife)
            return self.stage.node_down(event.node, event.reason, now, event.kind)
        return self.stage.node_down(event.node, event.reason, now) if self.stage else []

    def heard(self, event: Heard, now: float) -> list[Effect]:
        stage, message = self.stage, event.message
        if isinstance(message, Probed):
            return stage.heard(event.node, message, now) if isinstance(stage, Rendezvous) else []
        if isinstance(stage, OutputCollection) and isinstance(message, Collected):
            stage.collected(event.node)
        elif isinstance(stage, Attempt) and stage.number == message.attempt:
            return stage.heard(event.node, message, now)
        return []

    def look(self, now: float) -> list[Effect]:
        return self.stage.look(now) if isinstance(self.stage, Attempt) else [Seen(self.plan.id, None)]

    def cancel(self, signal: str) -> list[Effect]:
        if self.plan.caller_stops and isinstance(self.stage, Attempt) and self.stage.reports():
            return self.stage.stop(signal)  # the job has failed, and stays so
        self._killed |= signal == "SIGKILL"
        # What a cancelled job has saved is worth a wait. That of any other is what is being interrupted.
        patient = self._cancelled and not self._killed
        self._cancelled, self._deadline = True, None
        if isinstance(self.stage, OutputCollection):
            return [] if patient else self.stage.hurry()
        return self.stage.stop(signal) if isinstance(self.stage, Attempt) else []

    def tick(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        if self._not_before is not None and now >= self._not_before:
            self._not_before = None
        if self._deadline is not None and now >= self._deadline:
            self._timed_out, self._deadline = True, None
            effects += self.stage.stop() if isinstance(self.stage, Attempt) else []
        return effects + (self.stage.tick(now) if isinstance(self.stage, Rendezvous | Attempt) else [])

    def advance(self, now: float) -> list[Effect]:
        """Leave a stage that is over. It sets `outcome` when the job is."""
        effects: list[Effect] = []
        stage = self.stage
        if isinstance(stage, Attempt):
            effects = self._after_attempt(stage, now) if stage.over else []
        elif not isinstance(stage, OutputCollection) and (self._cancelled or self._timed_out):
            effects = self._end(())
        elif isinstance(stage, Rendezvous) and stage.refusal:
            effects = self._end(self._with_history(stage.refusal))
        if isinstance(self.stage, OutputCollection) and self.stage.over:
            self.outcome = self.stage.outcome
        return effects

    def _after_attempt(self, attempt: Attempt, now: float) -> list[Effect]:
        reports = attempt.reports()
        if self._cancelled or self._timed_out or not reports:
            return self._end(reports)
        root = reports[0].failure
        if attempt.started_at is None and root.kind != "placement":
            self._false_starts += root.kind != RESIZE
            if self._false_starts <= REPLACEMENTS:
                return self.gather(now)  # no user code has run, so it does not count
        restart = self._recovery.after(root, now - (attempt.started_at or now), attempt.saved)
        if restart is None:
            return self._end(reports)
        self._failed = Outcome(State.FAILED, self._number, reports)
        self._number, self._false_starts = self._number + 1, 0
        self._pause_until(now + restart.delay)
        if self._not_before is not None and self._not_before <= now:
            self._not_before = None
        return [Retrying(self.plan.id, self._failed, restart.text), *self.gather(now)]

    def _with_history(self, refusal: Report) -> tuple[Report, ...]:
        """A job that has run has failed, even if what ends it is that no node can be had."""
        if self._failed is None:
            return (refusal,)
        summary = f"no node took its place: {refusal.failure.summary}"
        return (replace(refusal, failure=Failure("node_lost", summary)),)

    def _end(self, reports: tuple[Report, ...]) -> list[Effect]:
        # A failure from before the deadline is the better explanation.
        if self._timed_out and (not reports or reports[0].failure.late or reports[0].failure.kind == RESIZE):
            limit = self.plan.options.timeout
            reports = (Report(Failure("timeout", f"ran longer than its timeout of {limit:g} s")),)
        if self._cancelled:
            outcome = Outcome(State.CANCELLED, self._number)
        else:
            outcome = Outcome(State.FAILED if reports else State.SUCCEEDED, self._number, reports)
        self._deadline = self._not_before = None
        if self.plan.code is None or self._latest is None:
            self.outcome = outcome
            return []
        there = ((place.name, self._nodes.get(place.name)) for place in self._latest.plan.nodes)
        self.stage = OutputCollection(
            self._latest.plan, outcome, {name: node.host for name, node in there if node and node.host}
        )
        return self.stage.begin() + (self.stage.hurry() if self._killed else [])

    def _pause_until(self, time: float) -> None:
        self._not_before = max(time, self._not_before or time)

    def _enter(self, stage: Rendezvous | Attempt, now: float) -> list[Effect]:
        self.stage = stage
        present = [
            node.name for node in self.plan.nodes if node.name in self._nodes and stage.needs(node.name)
        ]
        return [effect for name in present for effect in self.node_up(name, now)]
