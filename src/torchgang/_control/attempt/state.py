"""One attempt of a job.

Workers start only when all nodes are ready, and the attempt is over only when all have ended, so
attempts never overlap.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchgang._control import hangs, root_cause
from torchgang._control.attempt.drain import Drain
from torchgang._control.attempt.environment import preparation, worker_plans
from torchgang._control.attempt.pauses import Pauses
from torchgang._control.attempt.phases import Phase, Phases
from torchgang._control.attempt.ranks import Ranks
from torchgang._control.interface import Effect, Send
from torchgang._control.plans import JobPlan
from torchgang._protocol import messages as m
from torchgang._protocol.events import Began, Notice, Report, Stacks
from torchgang._protocol.messages import Failure

# When only victims have spoken, the culprit is probably still in a `finally` block. A stop order
# would kill it before it says why.
CULPRIT_WAIT = 3.0
REPLACEMENTS = 2
WITNESS_WAIT = 30.0


@dataclass
class Witness:
    """A rank that has moved off a suspect machine. If that fails again, this rank runs on for a while."""

    rank: int
    suspects: frozenset[str]  # the machine's nodes
    got_further: bool = False  # it has returned, or has come to wait for the others


class Attempt:
    def __init__(
        self, plan: JobPlan, number: int, gpus: Sequence[Sequence[str]], witness: Witness | None = None
    ) -> None:
        self.plan, self.number, self.witness = plan, number, witness
        self.failures: list[tuple[str, Failure]] = []  # with the node of each
        self.started_at: float | None = None
        self.saved = self.stopping = self.has_local_files = False
        self.nodes = {node.name: node for node in plan.nodes}
        self.writers: set[str] = set()  # the nodes on which the job may have written files
        self.pauses = Pauses(plan, number)
        self._is_stop_held = False  # it has failed, and waits for the pauses to end
        self._numbers = {node.name: index for index, node in enumerate(plan.nodes)}
        self._gpus = gpus
        self._phases, self._ranks = Phases(self.nodes), Ranks(plan)
        self._drain = Drain(plan.options.workers)
        self._watch: hangs.Watch | None = None  # while the workers run
        self._on_machine: Counter[str] = Counter()
        for node in plan.nodes:
            self._on_machine[node.machine] += node.workers
        self._hosts: dict[str, str] = {}
        self._losses: Counter[str] = Counter()
        self._lost_first: set[str] = set()  # nodes whose links closed before the order to stop
        self._store_port = 0
        self._reports: list[Report] = []
        self._culprit_deadline: float | None = None

    @property
    def over(self) -> bool:
        return self._phases.all_are(Phase.ENDED)

    @property
    def deadline(self) -> float | None:
        poll = self._watch.deadline if self._watch else None
        times = (self._culprit_deadline, self._drain.deadline, self.pauses.deadline, poll)
        return min((time for time in times if time is not None), default=None)

    @property
    def could_grow(self) -> bool:
        """A job that is nearly done has no use for more nodes."""
        return not (self.stopping or self._drain.cause or self._ranks.finished or self.pauses)

    def needs(self, node: str) -> bool:
        return self._phases[node] is Phase.ABSENT

    def runs_on(self, node: str) -> bool:
        return self._phases[node] is Phase.RUNNING

    def reports(self) -> tuple[Report, ...]:
        """The root cause first. None means success."""
        # After a notice, only each rank's own word shows that it came to its true end.
        finished = not self._reports and self._drain.undisturbed | self._ranks.daemons == self._ranks.all
        cause = None if finished else self._drain.cause
        return root_cause.order(self._reports, cause, self._ranks.finished_first)

    def node_up(self, node: str, host: str) -> list[Effect]:
        if not self.needs(node):
            return []
        self._hosts[node] = host
        self._phases.move(node, Phase.PREPARING)
        on_machine = self._on_machine[self.nodes[node].machine]
        return [Send(node, preparation(self.plan, self.number, self._numbers[node], on_machine))]

    def link_closed(self, node: str) -> None:
        if self._phases[node] is Phase.READY:
            self._phases.move(node, Phase.PREPARING)  # so that the attempt does not start with it
        elif self.runs_on(node) and not self.stopping:
            self._lost_first.add(node)

    def node_down(self, node: str, reason: str, now: float, kind: str = "node_lost") -> list[Effect]:
        phase = self._phases[node]
        if phase is Phase.ENDED:
            return []
        self._losses[node] += 1
        self.writers.add(node)  # for all that is known
        # Another remote agent could be anywhere, and the others have been told where this one is.
        replaceable = not self.plan.remote and self._losses[node] <= REPLACEMENTS
        if phase is not Phase.RUNNING and not self.stopping and replaceable:
            self._phases.move(node, Phase.ABSENT)
            return []
        self._phases.move(node, Phase.ENDED)
        if phase is Phase.RUNNING:
            self._ranks.busy.difference_update(self._ranks.on_node[node])
        lost = phase is Phase.RUNNING or self.plan.remote
        effects = self._resume(self.pauses.of_ranks(self._ranks.on_node[node]), now)
        return effects + self._fail(Failure(kind if lost else "placement", reason), node, now)

    def heard(self, node: str, message: m.AttemptMessage, now: float) -> list[Effect]:
        if self._phases[node] in (Phase.ABSENT, Phase.ENDED):
            return []
        match message:
            case m.Ready():
                return self._node_ready(node, message, now)
            case m.Failed(failure=Failure(kind="hang")) if self._watch:
                return self._fail_with_hang(self._watch.explain(message.failure), now)
            case m.Failed():
                return self._fail(message.failure, node, now)
            case m.Finished():
                return self._finish(message.rank)
            case m.Ended():
                self.has_local_files |= message.keeps
                if message.wrote:
                    self.writers.add(node)
                return self._node_ended(node, now)
            case m.Polled():
                return self._hear_poll(node, message, now)
            case m.Paused() if not self.stopping:
                return self._pause(message.pause, now)
            case m.Resumed():
                return self._resume([message.id], now)
            case m.Preemption():
                return self.drain(Report(Failure("preempted", message.signal), self._hosts[node]), now)
            case m.SnapshotsHeld():
                self.saved |= message.has_new
            case m.Counted():
                self._drain.count(message)
                return self._name_the_last_call()
        self.saved |= isinstance(message, m.Save) and not message.abandoned
        return []

    def drain(self, cause: Report, now: float) -> list[Effect]:
        """End the attempt through `should_stop`, within the grace period."""
        begun = self._drain.cause is not None
        if not begun and not self._ranks.needed:
            return []
        self._drain.cause = cause
        if begun:
            return []
        if self.stopping or self.started_at is None:
            return self.stop()
        why, grace = cause.failure.summary, self.plan.options.grace_period
        self._drain.deadline = now + grace
        if cause.failure.kind == "preempted":
            why = f"{cause.host} has got a preemption notice ({why})"
        told = Notice(self.plan.id, f"{why}. Workers have {grace:g} s to save and return")
        return [told, *self._tell_all(m.CountStops(self.plan.id, self.number))]

    def look(self, now: float) -> list[Effect]:
        """The user asks for the stacks."""
        return self._poll(self._watch, now, asked_for=True) if self._watch else [Stacks(self.plan.id, None)]

    def tick(self, now: float) -> list[Effect]:
        if self._drain.deadline is not None and now >= self._drain.deadline:
            self._drain.deadline = None
            return self.stop("SIGKILL")
        if self._culprit_deadline is not None and now >= self._culprit_deadline:
            return self._stop_after_failure()
        if self.pauses.deadline is not None and now >= self.pauses.deadline:
            effects = self.pauses.tick(self._phases.nodes_in(Phase.RUNNING), now)
            return effects or self._abandon_pauses(self.pauses.failure(), now)
        if self._watch is None or now < self._watch.deadline:
            return []
        return self._judge(self._watch, now) if self._watch.polling else self._poll(self._watch, now)

    def stop(self, signal: str = "SIGTERM") -> list[Effect]:
        """Order every node to stop. Only SIGKILL is worth sending after an earlier order."""
        if self.stopping and signal != "SIGKILL":
            return []
        effects: list[Effect] = [Stacks(self.plan.id, None)] if self._watch and self._watch.asked_for else []
        self.stopping, self._culprit_deadline, self._watch = True, None, None
        effects += self.pauses.end_all()
        for node in self._phases.nodes_in(Phase.ABSENT):
            self._phases.move(node, Phase.ENDED)
        return effects + self._tell_all(m.Stop(self.plan.id, self.number, signal))

    def _node_ready(self, node: str, message: m.Ready, now: float) -> list[Effect]:
        if self._phases[node] is not Phase.PREPARING:
            return []
        self._phases.move(node, Phase.READY)
        self._store_port = message.store_port or self._store_port
        if self.stopping or not self._phases.all_are(Phase.READY):
            return []
        plan = self.plan
        self.started_at, self._watch = now, hangs.Watch(plan, self.number, now)
        effects: list[Effect] = [Began(plan.id, self.number, plan.options.workers)]
        for index, place in enumerate(plan.nodes):
            self._phases.move(place.name, Phase.RUNNING)
            first_rank = self._ranks.on_node[place.name].start
            workers = worker_plans(plan, self.number, index, first_rank, self._gpus[index], self._store_port)
            effects.append(Send(place.name, m.Start(plan.id, self.number, workers, place.role)))
        return effects

    def _node_ended(self, node: str, now: float) -> list[Effect]:
        self._phases.move(node, Phase.ENDED)
        if self._ranks.busy.intersection(self._ranks.on_node[node]) and not (self._reports or self.stopping):
            return self._fail(Failure("node_lost", "its workers ended without a word"), node, now)
        return self._hear_poll(node, None, now)

    def _fail(self, failure: Failure, node: str | None, now: float) -> list[Effect]:
        if not self._ranks.needed and self._ranks.are_daemons(node):
            return []  # however a daemon takes its end, the work is done
        given_up = self.stopping and failure.kind == "node_lost" and node not in self._lost_first
        if given_up:
            failure = replace(failure, late=True)
        host, python = (self._hosts.get(node), self.nodes[node].python) if node else (None, "")
        self._reports.append(Report(failure, host, python))
        if node:
            self.failures.append((node, failure))
        if failure.rank is not None:
            self._ranks.busy.discard(failure.rank)
        if given_up and self.started_at is not None and not self._drain.cause:
            # Its workers may be left there, and the job's error will be about something else.
            return [Notice(self.plan.id, f"gave up {host}: {failure.summary}")]
        if self.stopping:
            return []
        if self._drain.stop_at or (self.plan.launch.caller_stops and failure.rank is not None):
            return self._stop_if_settled()  # the others may still be saving
        if (witness := self.witness) and self.started_at is not None:
            if failure.kind == "hang":
                witness.got_further = True
            elif node in witness.suspects and witness.rank in self._ranks.busy:
                self._culprit_deadline = max(self._culprit_deadline or 0, now + WITNESS_WAIT)
                return []
            elif failure.secondary and (orders := self._testify(failure.rank)):
                return orders
        if root_cause.conclusive([failure]) or failure.late:
            return self._stop_after_failure()
        self._culprit_deadline = self._culprit_deadline or now + CULPRIT_WAIT
        return self._stop_if_settled()

    def _testify(self, rank: int | None) -> list[Effect]:
        """The rank has come as far as it can without a failure of its own."""
        if self.witness is None or rank != self.witness.rank or self.stopping:
            return []
        self.witness.got_further = True
        has_cause = root_cause.conclusive(report.failure for report in self._reports)
        return self._stop_after_failure() if has_cause and not self._drain.stop_at else []

    def _fail_with_hang(self, hang: Failure, now: float) -> list[Effect]:
        return self._fail(hang, self._ranks.node_of(hang.rank), now)

    def _stop_if_settled(self) -> list[Effect]:
        return self._stop_after_failure() if self._reports and not self._ranks.busy else []

    def _stop_after_failure(self) -> list[Effect]:
        """No one is thrown out of a debugger, and the root cause may be waiting for one."""
        if self.stopping or self._drain.cause:
            return self.stop()
        root, self._culprit_deadline = self.reports()[0].failure, None
        was_held, self._is_stop_held = self._is_stop_held, True
        if effects := self.pauses.open_post_mortem(root):
            return effects
        if not self.pauses:
            return self.stop()
        if was_held or root.kind == "breakpoint":
            return []
        what = root.summary if root.rank is None else f"rank {root.rank} {root.summary}"
        return [Notice(self.plan.id, f"the job has failed, and ends when you leave the debugger: {what}")]

    def _pause(self, pause: m.Pause, now: float) -> list[Effect]:
        if not self.plan.debug_timeout:
            return [] if pause.after_failure else self._abandon_pauses(self.pauses.failure_at(pause), now)
        return self.pauses.begin(pause, now)

    def _resume(self, ids: list[str], now: float) -> list[Effect]:
        if not (effects := self.pauses.end(ids, now)) or self.pauses:
            return effects
        if root_cause.conclusive(report.failure for report in self._reports) and self._is_stop_held:
            return effects + self._stop_after_failure()
        if self._is_stop_held or self._culprit_deadline:  # the culprit may be the rank that has just gone on
            self._culprit_deadline = max(self._culprit_deadline or 0, now + CULPRIT_WAIT)
        return effects

    def _abandon_pauses(self, failure: Failure | None, now: float) -> list[Effect]:
        effects = self.stop()
        return effects + self._fail(failure, self._ranks.node_of(failure.rank), now) if failure else effects

    def _finish(self, rank: int) -> list[Effect]:
        self._ranks.finish(rank, after_a_failure=bool(self._reports))
        if self._ranks.needed:
            return self._testify(rank) + self._name_the_last_call() + self._stop_if_settled()
        effects = [] if self._drain.cause else self._remark_on_stop_calls(at_the_end=True)
        effects += self._tell_all(m.Release(self.plan.id, self.number))
        if self._ranks.daemons:
            orders = self.stop()
            effects += [
                each for each in orders if not isinstance(each, Send) or self._ranks.are_daemons(each.node)
            ]
        return effects

    def _remark_on_stop_calls(self, at_the_end: bool) -> list[Effect]:
        """The roles of an app have loops of their own."""
        problem = not self.plan.is_app and self._drain.unequal_use(at_the_end)
        return [Notice(self.plan.id, problem)] if problem else []

    def _name_the_last_call(self) -> list[Effect]:
        if self.stopping or not self._drain.decide(self._ranks.busy):
            return []
        if self._drain.stop_at is None:
            return self.stop()
        self._culprit_deadline = None
        told = self._remark_on_stop_calls(at_the_end=False)
        return told + self._tell_all(m.StopAt(self.plan.id, self.number, self._drain.stop_at))

    def _poll(self, watch: hangs.Watch, now: float, asked_for: bool = False) -> list[Effect]:
        return self._tell_all(watch.poll(self._phases.nodes_in(Phase.RUNNING), now, asked_for))

    def _hear_poll(self, node: str, message: m.Polled | None, now: float) -> list[Effect]:
        waiting = [view.rank for view in message.views if view.call] if message and self._reports else []
        if orders := [order for rank in waiting for order in self._testify(rank)]:
            return orders
        return self._judge(self._watch, now) if self._watch and self._watch.heard(node, message) else []

    def _judge(self, watch: hangs.Watch, now: float) -> list[Effect]:
        found = watch.judge(self._ranks.finished, now, self.pauses.time_since(now))
        effects: list[Effect] = []
        if found.asked_for:
            effects.append(Stacks(self.plan.id, hangs.show_stacks(found.views)))
        if self._drain.cause:
            return effects  # a rank that saves keeps the others waiting, and there is a deadline
        if found.failure:
            effects += self._fail_with_hang(found.failure, now)
        elif found.warning:
            effects.append(Notice(self.plan.id, found.warning))
        return effects

    def _tell_all(self, message: m.AttemptMessage) -> list[Effect]:
        present = self._phases.nodes_in(Phase.PREPARING, Phase.READY, Phase.RUNNING)
        return [Send(node, message) for node in present]
