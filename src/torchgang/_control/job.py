"""One job's way through its stages. Those in brackets are for remote nodes.

[rendezvous] -> queued, for GPUs or a pause -> attempt -> [collection] -> done
     ^                                           |
     +--------- restart <- [handover] -----------+
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torchgang._control import root_cause
from torchgang._control.admission import Admission, Node
from torchgang._control.attempt.phases import IllegalTransition
from torchgang._control.attempt.state import REPLACEMENTS, Attempt
from torchgang._control.collection import Handover, OutputCollection
from torchgang._control.interface import Effect, Heard, LinkClosed, NodeDown, NodeInput, NodePending, NodeUp
from torchgang._control.plans import JobPlan, NodePlan
from torchgang._control.rendezvous import Rendezvous
from torchgang._control.restarts import RESIZE, RestartPolicy
from torchgang._protocol.events import Notice, Outcome, Report, Retrying, Stacks
from torchgang._protocol.messages import Collected, Failure, Probed
from torchgang._spec.status import State


class Queued:
    """The first stage of a job, and that of a local one before each attempt."""

    deadline = None


Stage = Queued | Rendezvous | Attempt | Handover | OutputCollection
STAGE_TRANSITIONS: dict[type, set[type]] = {
    Queued: {Queued, Rendezvous, Attempt},
    Rendezvous: {Attempt, OutputCollection},
    Attempt: {Queued, Rendezvous, Handover, OutputCollection},
    Handover: {Rendezvous, OutputCollection},
    OutputCollection: set(),
}


class JobState:
    def __init__(self, plan: JobPlan, nodes: Mapping[str, Node], now: float) -> None:
        """`nodes` is the pool's own, and is only read here."""
        self.plan = plan
        self.stage: Stage = Queued()
        self.outcome: Outcome | None = None
        self.waits_for_gpus = False
        self.number = plan.first_attempt
        self._nodes = nodes
        self._names = {node.name for node in plan.nodes}
        self._deadline = None if plan.options.timeout is None else now + plan.options.timeout
        self._not_before: float | None = None
        self._latest: Attempt | None = None
        self._has_run = False
        self._may_have_files = plan.first_attempt > 0
        self._restarts = RestartPolicy(plan.options, plan.earlier_endings)
        self._rounds = itertools.count()
        self._admission = Admission(plan, nodes, self._rounds)
        self._is_elastic = plan.remote and plan.options.fewest_workers is not None
        self._false_starts = 0
        self._cancelled = self._killed = False
        self._cut_short: Failure | None = None  # by its timeout, or a fault outside its nodes

    def deadline(self) -> float | None:
        times = (self._deadline, self._not_before, self.stage.deadline, self._admission.deadline)
        return min((time for time in times if time is not None), default=None)

    def needs(self, node: str) -> bool:
        """Whether it waits for an agent there."""
        return isinstance(self.stage, Rendezvous | Attempt) and self.stage.needs(node)

    def could_use(self, node: str) -> bool:
        """Whether a node that has failed is worth another try."""
        waits = isinstance(self.stage, Rendezvous) and self._has_run
        grows = isinstance(self.stage, Rendezvous | Attempt) and self._is_elastic
        return node in self._names and (waits or grows)

    def ready_nodes(self) -> tuple[NodePlan, ...] | None:
        """Those of its next attempt, if only GPUs could still be missing."""
        if self._not_before is not None:
            return None
        if isinstance(self.stage, Rendezvous):
            return self.stage.nodes
        return self.plan.nodes if isinstance(self.stage, Queued) else None

    def gather(self, now: float) -> list[Effect]:
        if not self.plan.remote:
            return self._enter(Queued(), now)
        earlier = set(self._latest.nodes) if self._latest and self._has_run else None
        return self._enter(Rendezvous(self.plan, earlier, self._rounds, now), now)

    def begin(self, nodes: tuple[NodePlan, ...], gpus: Sequence[Sequence[str]], now: float) -> list[Effect]:
        plan = replace(self.plan.on(nodes), may_have_files=self._may_have_files)
        self._latest = Attempt(plan, self.number, gpus)
        self._admission.reset()
        effects = self._enter(self._latest, now)
        if (workers := self._latest.plan.options.workers) < (most := self.plan.options.workers):
            effects.append(Notice(self.plan.id, f"running with {workers} of {most} workers"))
        return effects

    def hear(self, event: NodeInput, now: float) -> list[Effect]:
        stage = self.stage
        match event:
            case Heard():
                return self._heard(event, now)
            case NodeUp():
                if self._is_elastic:
                    self._admission.node_up(event.node, now)
                return self._offer(event.node, now)
            case NodePending() if isinstance(stage, Rendezvous):
                return stage.node_pending(event.node, event.reason)
            case LinkClosed() if isinstance(stage, Attempt):
                stage.link_closed(event.node)
            case NodeDown():
                return self._node_down(event, now)
        return []

    def look(self, now: float) -> list[Effect]:
        return self.stage.look(now) if isinstance(self.stage, Attempt) else [Stacks(self.plan.id, None)]

    def cancel(self, signal: str) -> list[Effect]:
        if self.plan.launch.caller_stops and isinstance(self.stage, Attempt) and self.stage.reports():
            return self.stage.stop(signal)  # the job has failed, and stays so
        self._killed |= signal == "SIGKILL"
        # What a cancelled job has saved is worth a wait. That of any other is what is being interrupted.
        worth_a_wait = self._cancelled and not self._killed
        self._cancelled, self._deadline = True, None
        if isinstance(self.stage, OutputCollection):
            return [] if worth_a_wait else self.stage.hurry()
        return self._stop(signal)

    def abort(self, failure: Failure) -> list[Effect]:
        self._cut_short, self._deadline = self._cut_short or failure, None
        if isinstance(self.stage, OutputCollection):
            self.stage.fail(Report(failure))
            return self.stage.hurry()
        return self._stop("SIGTERM")

    def tick(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        self._admission.tick(now)
        self._pause_until(now, now)
        if self._deadline is not None and now >= self._deadline:
            effects += self.abort(
                Failure("timeout", f"ran longer than its timeout of {self.plan.options.timeout:g} s")
            )
        if isinstance(self.stage, Rendezvous | Attempt | Handover):
            effects += self.stage.tick(now)
        return effects

    def advance(self, now: float) -> list[Effect]:
        """Leave a stage that is over. It sets `outcome` when the job is."""
        effects: list[Effect] = []
        stage = self.stage
        if isinstance(stage, Attempt):
            effects = self._grow(stage, now) if self._is_elastic and stage.could_grow else []
            effects += self._after_attempt(stage, now) if stage.over else []
        elif isinstance(stage, Handover):
            if self._cancelled or self._cut_short:
                effects = self._end(stage.retrying.failed.reports, now)
            elif stage.over:
                effects = self._restart(stage.retrying, now)
        elif not isinstance(stage, OutputCollection) and (self._cancelled or self._cut_short):
            effects = self._end((), now)
        elif isinstance(stage, Rendezvous) and (refusal := stage.refusal):
            if self._has_run:  # so it has failed, even if what ends it is that no node can be had
                summary = f"no node took its place: {refusal.failure.summary}"
                refusal = replace(refusal, failure=Failure("node_lost", summary))
            effects = self._end((refusal,), now)
        if isinstance(self.stage, OutputCollection) and self.stage.over:
            self.outcome = self.stage.outcome
        return effects

    def _stop(self, signal: str) -> list[Effect]:
        return self.stage.stop(signal) if isinstance(self.stage, Attempt) else []

    def _offer(self, name: str, now: float) -> list[Effect]:
        """Give the stage a node, if that is up."""
        node = self._nodes.get(name)
        if node and node.host and node.machine and isinstance(self.stage, Rendezvous):
            return self.stage.node_up(name, node.host, node.machine, now)
        if node and node.host and isinstance(self.stage, Attempt):
            return self.stage.node_up(name, node.host)
        return []

    def _node_down(self, event: NodeDown, now: float) -> list[Effect]:
        self._admission.node_down(event.node, now)
        if isinstance(self.stage, Attempt):
            if self.stage.runs_on(event.node):
                self._pause_until(now + event.afterlife, now)
            return self.stage.node_down(event.node, event.reason, now, event.kind)
        return [] if isinstance(self.stage, Queued) else self.stage.node_down(event.node, event.reason, now)

    def _heard(self, event: Heard, now: float) -> list[Effect]:
        stage, message = self.stage, event.message
        if isinstance(message, Probed):
            if isinstance(stage, Attempt):
                return self._admission.heard(event.node, message, now)
            return stage.heard(event.node, message, now) if isinstance(stage, Rendezvous) else []
        if isinstance(message, Collected):
            if isinstance(stage, Handover) or (isinstance(stage, OutputCollection) and message.last):
                stage.collected(event.node)
        elif isinstance(stage, Attempt) and stage.number == message.attempt:
            return stage.heard(event.node, message, now)
        return []

    def _grow(self, attempt: Attempt, now: float) -> list[Effect]:
        effects = self._admission.check(attempt.nodes, now)
        if host := self._admission.newcomer(attempt.nodes):
            effects += attempt.drain(Report(Failure(RESIZE, f"{host} can join the job"), host), now)
        return effects

    def _after_attempt(self, attempt: Attempt, now: float) -> list[Effect]:
        reports = attempt.reports()
        if self._cancelled or self._cut_short or not reports:
            return self._end(reports, now)
        root = reports[0].failure
        if attempt.started_at is None and root.kind != "placement":
            self._false_starts += root.kind != RESIZE
            if self._false_starts <= REPLACEMENTS:
                return self.gather(now)  # no user code has run, so it does not count
        restart = self._restarts.after(root, now - (attempt.started_at or now), attempt.saved)
        if restart is None:
            return self._end(reports, now)
        retrying = Retrying(self.plan.id, Outcome(State.FAILED, self.number, reports), restart.text)
        self._pause_until(now + restart.delay, now)
        if self.plan.shares_files:
            self._may_have_files |= bool(attempt.writers)
            if hosts := self._hosts_of(attempt.writers):
                self._enter(handover := Handover(attempt.plan, retrying, hosts, now), now)
                return handover.begin()
        return self._restart(retrying, now)

    def _restart(self, retrying: Retrying, now: float) -> list[Effect]:
        self.number, self._false_starts, self._has_run = self.number + 1, 0, True
        return [retrying, *self.gather(now)]

    def _hosts_of(self, names: Iterable[str]) -> dict[str, str]:
        """Those of the nodes that are up."""
        present = ((name, self._nodes.get(name)) for name in names)
        return {name: node.host for name, node in present if node and node.host}

    def _end(self, reports: tuple[Report, ...], now: float) -> list[Effect]:
        # A root cause from before the job was cut short is the better explanation. A victim is not.
        roots = [report.failure for report in reports[:1] if report.failure.kind != RESIZE]
        if self._cut_short and not root_cause.conclusive(roots):
            reports = (Report(self._cut_short),)
        if self._cancelled:
            outcome = Outcome(State.CANCELLED, self.number)
        else:
            outcome = Outcome(State.FAILED if reports else State.SUCCEEDED, self.number, reports)
        self._deadline = self._not_before = None
        if self.plan.code is None or self._latest is None:
            self.outcome = outcome
            return []
        hosts = self._hosts_of(self._latest.nodes)
        self._enter(collection := OutputCollection(self._latest.plan, outcome, hosts), now)
        return collection.begin() + (collection.hurry() if self._killed else [])

    def _pause_until(self, time: float, now: float) -> None:
        until = max(time, self._not_before or time)
        self._not_before = until if until > now else None

    def _enter(self, stage: Stage, now: float) -> list[Effect]:
        if type(stage) not in STAGE_TRANSITIONS[type(self.stage)]:
            raise IllegalTransition(f"{type(stage).__name__} cannot follow {type(self.stage).__name__}")
        self.stage = stage
        return [effect for node in self.plan.nodes for effect in self._offer(node.name, now)]
