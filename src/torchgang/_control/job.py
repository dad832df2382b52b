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
from torchgang._control.bad_nodes import Evidence, PoolMemory, Verdict, machine_of
from torchgang._control.collection import Handover, OutputCollection
from torchgang._control.interface import Effect, Heard, LinkClosed, NodeDown, NodeInput, NodePending, NodeUp
from torchgang._control.plans import JobPlan, NodePlan
from torchgang._control.rendezvous import Rendezvous
from torchgang._control.restarts import RESIZE, RestartPolicy
from torchgang._control.spares import Spares
from torchgang._protocol.events import Notice, Outcome, Report, Retrying, Stacks
from torchgang._protocol.messages import Collected, Failure, Probed
from torchgang._spec.status import State


class Queued:
    """The first stage of a job, and that of a local one before each attempt."""

    deadline = None


Stage = Queued | Rendezvous | Attempt | Handover | OutputCollection
STAGE_TRANSITIONS: dict[type, set[type]] = {
    Queued: {Queued, Rendezvous, Attempt},
    Rendezvous: {Rendezvous, Attempt, OutputCollection},
    Attempt: {Queued, Rendezvous, Handover, OutputCollection},
    Handover: {Rendezvous, OutputCollection},
    OutputCollection: set(),
}


class JobState:
    def __init__(
        self,
        plan: JobPlan,
        nodes: Mapping[str, Node],
        memory: PoolMemory,
        spares: Spares,
        is_fed: bool,
        now: float,
    ) -> None:
        """`nodes` is the pool's own, and is only read here."""
        self.plan = plan
        self.stage: Stage = Queued()
        self.outcome: Outcome | None = None
        self.waits_for_gpus = False
        self.number = plan.first_attempt
        self._nodes = nodes
        self.places = {node.name: node for node in plan.nodes}
        self.unwanted: list[str] = []  # nodes on bad machines, for which the pool should ask anew
        self._asked_anew: set[str] = set()
        self._takes_any_host = False
        # An address that is given by hand is that of the first node.
        self._pinned = plan.launch.torchrun and plan.launch.torchrun.master_addr and plan.nodes[0].name
        # A node's own data would fail with it whatever its ranks, and files that stay on it are its ranks'.
        ranks_are_tied = is_fed or self._pinned or (plan.code and not plan.shares_files)
        self._evidence, self._spares = Evidence(memory, not ranks_are_tied), spares
        self._findings: list[str] = []  # to be told with the restart
        self._told: set[Verdict] = set()
        self._deadline = None if plan.options.timeout is None else now + plan.options.timeout
        self._paused_at: float | None = None  # while a debugger holds that deadline back
        self._not_before: float | None = None
        self._latest: Attempt | None = None
        self._has_run = False
        self._may_have_files = plan.first_attempt > 0
        self._restarts = RestartPolicy(plan.options, plan.earlier_endings)
        self._rounds = itertools.count()
        self._admission = Admission(nodes, self._rounds, self._verdict_on)
        self._is_elastic = plan.remote and plan.options.fewest_workers is not None
        self._false_starts = 0
        self._cancelled = self._killed = False
        self._cut_short: Failure | None = None  # by its timeout, or a fault outside its nodes

    def deadline(self) -> float | None:
        own = self._deadline if self._paused_at is None else None
        times = (own, self._not_before, self.stage.deadline, self._admission.deadline)
        return min((time for time in times if time is not None), default=None)

    def time_left(self, now: float) -> float:
        since = now if self._paused_at is None else self._paused_at
        return 0 if self._deadline is None else self._deadline - since

    def needs(self, node: str) -> bool:
        """Whether it waits for an agent there."""
        return isinstance(self.stage, Rendezvous | Attempt) and self.stage.needs(node)

    def could_use(self, node: str) -> bool:
        """Whether a node that has failed is worth another try."""
        waits = isinstance(self.stage, Rendezvous) and self._has_run
        grows = isinstance(self.stage, Rendezvous | Attempt) and self._is_elastic
        return node in self.places and (waits or grows)

    def bad_hosts(self) -> set[str]:
        """Those that the engine should avoid."""
        if self._takes_any_host or not self._spares.replacements.heeds_avoid:
            return set()
        return {host for verdict in self._evidence.verdicts.values() for host in verdict.hosts}

    def depends_on(self, node: str) -> bool:
        return isinstance(self.stage, Rendezvous) and self.stage.depends_on(node)

    def take_any_host(self, reason: str) -> list[Effect]:
        """The engine has no node for it but on bad hosts."""
        hosts, self._takes_any_host = ", ".join(sorted(self.bad_hosts())), True
        return [Notice(self.plan.id, f"no node could be had without {hosts}: {reason}")] if hosts else []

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
        self._evidence.recall(now)
        self._spares.reset()
        effects: list[Effect] = []
        for verdict in self._evidence.verdicts.values():
            for name in sorted(verdict.nodes & self.places.keys()):
                if spare := self._take_spare(name, is_due=True):
                    effects += [
                        *self._tell_of(verdict),
                        Notice(self.plan.id, f"{spare} takes the place of {name}"),
                    ]
        return effects + self._meet(now)

    def begin(self, nodes: tuple[NodePlan, ...], gpus: Sequence[Sequence[str]], now: float) -> list[Effect]:
        plan = replace(self.plan.on(nodes), may_have_files=self._may_have_files)
        witness, told = None, list[str]()
        if plan.remote:
            gpus_of = {node.name: ids for node, ids in zip(nodes, gpus, strict=True)}
            plan, witness, told = self._evidence.arrange(plan, self._nodes)
            gpus = [gpus_of[node.name] for node in plan.nodes]
        self._latest = Attempt(plan, self.number, gpus, witness)
        self._admission.reset()
        effects = self._notices(told) + self._enter(self._latest, now)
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
                return self.offer(event.node, now)
            case NodePending() if isinstance(stage, Rendezvous):
                return stage.node_pending(event.node, event.reason)
            case LinkClosed() if isinstance(stage, Attempt):
                stage.link_closed(event.node)
            case NodeDown():
                return self._node_down(event, now)
        return []

    def look(self, now: float) -> list[Effect]:
        return self.stage.look(now) if isinstance(self.stage, Attempt) else [Stacks(self.plan.id, None)]

    def attend(self, now: float) -> list[Effect]:
        if isinstance(self.stage, Attempt):
            self.stage.pauses.attend(now)
        return []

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
        if self._deadline is not None and self.time_left(now) <= 0:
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
        if self._deadline is not None and self._paused_at is not None:
            self._deadline += now - self._paused_at
        self._paused_at = now if isinstance(stage, Attempt) and stage.pauses else None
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
        elif (
            isinstance(stage, Rendezvous)
            and self._spares.replacements.hosts
            and (told := self._replace_failed(stage))
        ):
            effects = told + self._meet(now)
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

    def offer(self, name: str, now: float) -> list[Effect]:
        """Give the stage a node, if that is up."""
        node, stage = self._nodes.get(name), self.stage
        if not (node and node.host and isinstance(stage, Rendezvous | Attempt)):
            return []
        if isinstance(stage, Attempt) and name in stage.nodes:
            return stage.node_up(name, node.host)
        effects = self._tell_of(verdict := self._verdict_on(name))
        # An engine that does not heed `avoid` may bring the same machine, so it is asked only once.
        if verdict and self.bad_hosts() and name not in self._asked_anew:
            self._asked_anew.add(name)
            self.unwanted.append(name)
        elif node.machine and isinstance(stage, Rendezvous):
            effects += stage.node_up(name, node.host, node.machine, now, is_bad=bool(verdict))
        return effects

    def _meet(self, now: float) -> list[Effect]:
        earlier = set(self._latest.nodes) if self._latest and self._has_run else None
        return self._enter(Rendezvous(self.plan, earlier, self._rounds, now), now)

    def _verdict_on(self, name: str) -> Verdict | None:
        place = self.places.get(name)
        return self._evidence.verdicts.get(machine_of(place, self._nodes[name])) if place else None

    def _tell_of(self, verdict: Verdict | None) -> list[Effect]:
        if verdict is None or verdict in self._told:
            return []
        self._told.add(verdict)
        return [Notice(self.plan.id, f"as an earlier job has found, {verdict.text}")]

    def _notices(self, texts: Iterable[str]) -> list[Effect]:
        return [Notice(self.plan.id, text) for text in texts]

    def _take_spare(self, name: str, is_due: bool) -> str | None:
        bad = [node for verdict in self._evidence.verdicts.values() for node in verdict.nodes]
        if spare := self._spares.replace(name, bad, is_due and name != self._pinned):
            self.plan = replace(self.plan, nodes=self._spares.nodes)
            self.places = {node.name: node for node in self.plan.nodes}
        return spare

    def _replace_failed(self, stage: Rendezvous) -> list[Effect]:
        """At a job's start, a host that cannot be used is more likely the user's mistake than a fault."""
        return self._notices(
            f"{spare} takes the place of {name}: {problem}"
            for name, problem in stage.failed.items()
            if (spare := self._take_spare(name, is_due=self._has_run))
        )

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
        effects = self._admission.check(self.plan, attempt.nodes, now)
        if host := self._admission.newcomer(attempt.nodes):
            effects += attempt.drain(Report(Failure(RESIZE, f"{host} can join the job"), host), now)
        return effects

    def _after_attempt(self, attempt: Attempt, now: float) -> list[Effect]:
        reports = attempt.reports()
        if self._cancelled or self._cut_short:
            return self._end(reports, now)
        if self.plan.remote:
            self._weigh(attempt, now)
        if not reports:
            return self._end(reports, now)
        root = reports[0].failure
        if attempt.started_at is None and root.kind != "placement":
            self._false_starts += root.kind != RESIZE
            if self._false_starts <= REPLACEMENTS:
                return self.gather(now)  # no user code has run, so it does not count
        lasted = now - (attempt.started_at or now)
        restart = self._restarts.after(root, lasted, attempt.saved, self._evidence.is_new)
        if restart is None:
            return self._end((self._with_evidence(reports[0]), *reports[1:]), now)
        retrying = Retrying(self.plan.id, Outcome(State.FAILED, self.number, reports), restart.text)
        self._pause_until(now + restart.delay, now)
        if self.plan.shares_files:
            self._may_have_files |= bool(attempt.writers)
            if hosts := self._hosts_of(attempt.writers):
                self._enter(handover := Handover(attempt.plan, retrying, hosts, now), now)
                return handover.begin()
        return self._restart(retrying, now)

    def _weigh(self, attempt: Attempt, now: float) -> None:
        self._findings = self._evidence.weigh(attempt, now)
        if (verdict := self._evidence.culprit) and self._evidence.is_new:
            self._told.add(verdict)
            self._asked_anew, self._takes_any_host = set(), False

    def _with_evidence(self, report: Report) -> Report:
        """For a root cause on a bad node."""
        if (verdict := self._evidence.culprit) is None:
            return report
        note = "\n".join(filter(None, [report.failure.note, f"{verdict.text}."]))
        return replace(report, failure=replace(report.failure, note=note))

    def _restart(self, retrying: Retrying, now: float) -> list[Effect]:
        self.number, self._false_starts, self._has_run = self.number + 1, 0, True
        return [retrying, *self._notices(self._findings), *self.gather(now)]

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
        return [effect for node in self.plan.nodes for effect in self.offer(node.name, now)]
