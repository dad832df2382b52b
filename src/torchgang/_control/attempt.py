"""One attempt of a job, as a state machine without I/O.

Each node goes ABSENT -> PREPARING -> READY -> RUNNING -> ENDED. Workers start only when all nodes
are ready, and the attempt is over only when all have ended, so attempts never overlap.
"""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torchgang._control import hangs, root_cause
from torchgang._control.drain import Drain, unequal_use
from torchgang._control.environment import preparation, worker_plans
from torchgang._control.plans import Began, Effect, JobPlan, Report, Seen, Send, Tell
from torchgang._protocol.messages import (
    AttemptMessage,
    Counted,
    CountStops,
    Ended,
    Failed,
    Failure,
    Finished,
    Polled,
    Preemption,
    Ready,
    Release,
    Save,
    Start,
    Stop,
    StopAt,
)

# When only victims have spoken, the culprit is probably still in a `finally` block. A stop order
# would kill it before it says why.
CULPRIT_WAIT = 3.0
REPLACEMENTS = 2


class Phase(enum.Enum):
    ABSENT = enum.auto()
    PREPARING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()


class Attempt:
    def __init__(self, plan: JobPlan, number: int, gpus: Sequence[Sequence[str]]) -> None:
        self.plan = plan
        self.number = number
        self.started_at: float | None = None
        self.saved = False
        self.stopping = False
        self._gpus = gpus
        self._nodes = {node.name: node for node in plan.nodes}
        self._phases = dict.fromkeys(self._nodes, Phase.ABSENT)
        self._in_phase = Counter(self._phases.values())
        self._on_machine: Counter[str] = Counter()
        for node in plan.nodes:
            self._on_machine[node.machine] += node.workers
        self._hosts: dict[str, str] = {}
        self._losses: Counter[str] = Counter()
        self._store_port = 0
        self._ranks: dict[str, range] = {}
        self._finished: set[int] = set()
        self._all_ranks = frozenset(range(plan.options.workers))
        self._busy = set(self._all_ranks)  # ranks that have not finished, failed or been lost
        self._daemons = {
            rank
            for role, ranks in zip(plan.roles, plan.role_ranks(), strict=False)
            if role.daemon
            for rank in ranks
        }
        self._needed = self._busy - self._daemons  # the attempt has succeeded when these have finished
        self._finished_first: list[int] = []  # before anything had failed
        self._reports: list[Report] = []
        self._culprit_deadline: float | None = None
        self._watch: hangs.Watch | None = None
        self._farewell: Drain | None = None
        self._stop_calls: dict[int, int] = {}
        self._undisturbed: set[int] = set()

    @property
    def over(self) -> bool:
        return self._in_phase[Phase.ENDED] == len(self._nodes)

    @property
    def deadline(self) -> float | None:
        times = [self._culprit_deadline, *(part.deadline for part in (self._watch, self._farewell) if part)]
        return min((time for time in times if time is not None), default=None)

    def has(self, node: str) -> bool:
        return node in self._nodes

    def needs(self, node: str) -> bool:
        return self._phases.get(node) is Phase.ABSENT

    def runs_on(self, node: str) -> bool:
        return self._phases.get(node) is Phase.RUNNING

    def reports(self) -> tuple[Report, ...]:
        """The root cause first. None means success."""
        # After a notice, only each rank's own word shows that it came to its true end.
        finished = not self._reports and self._undisturbed | self._daemons == self._all_ranks
        cause = self._farewell.cause if self._farewell and not finished else None
        return root_cause.order(self._reports, cause, self._finished_first)

    def node_up(self, node: str, host: str) -> list[Effect]:
        if not self.needs(node):
            return []
        self._hosts[node] = host
        self._move(node, Phase.PREPARING)
        place = self._nodes[node]
        return [Send(node, preparation(self.plan, self.number, place, self._on_machine[place.machine]))]

    def node_down(self, node: str, reason: str, now: float, kind: str = "node_lost") -> list[Effect]:
        phase = self._phases.get(node, Phase.ENDED)
        if phase is Phase.ENDED:
            return []
        self._losses[node] += 1
        # Another remote agent could be anywhere, and the others have been told where this one is.
        replaceable = not self.plan.remote and self._losses[node] <= REPLACEMENTS
        if phase is not Phase.RUNNING and not self.stopping and replaceable:
            self._move(node, Phase.ABSENT)  # no user code has run, so another agent will do
            return []
        self._move(node, Phase.ENDED)
        self._busy.difference_update(self._ranks.get(node, ()))
        lost = phase is Phase.RUNNING or self.plan.remote
        return self.fail(Failure(kind if lost else "placement", reason), node, now)

    def heard(self, node: str, message: AttemptMessage, now: float) -> list[Effect]:
        phase = self._phases.get(node, Phase.ENDED)
        if phase in (Phase.ABSENT, Phase.ENDED):
            return []
        if isinstance(message, Ready) and phase is Phase.PREPARING:
            self._move(node, Phase.READY)
            self._store_port = message.store_port or self._store_port
            if self._in_phase[Phase.READY] == len(self._nodes) and not self.stopping:
                return self._start(now)
        elif isinstance(message, Failed) and message.failure.kind == "hang" and self._watch:
            return self._fail_with_hang(self._watch.explain(message.failure), now)
        elif isinstance(message, Failed):
            return self.fail(message.failure, node, now)
        elif isinstance(message, Finished):
            return self._finish(message.rank)
        elif isinstance(message, Ended):
            self._move(node, Phase.ENDED)
            unheard = self._busy.intersection(self._ranks.get(node, range(1)))
            if unheard and not self._reports and not self.stopping:
                return self.fail(Failure("node_lost", "its workers ended without a word"), node, now)
            return self._hear_poll(node, None, now)
        elif isinstance(message, Polled):
            return self._hear_poll(node, message, now)
        elif isinstance(message, Preemption):
            return self.wind_up(Report(Failure("preempted", message.signal), self._hosts[node]), now)
        elif isinstance(message, Counted):
            self._stop_calls[message.rank] = message.calls
            self._undisturbed.update([message.rank] if message.undisturbed else [])
            if self._farewell:
                self._farewell.answered.add(message.rank)
            return self._name_the_last_call()
        self.saved |= isinstance(message, Save)
        return []

    def fail(self, failure: Failure, node: str | None, now: float) -> list[Effect]:
        if not self._needed and (failure.rank in self._daemons or self._has_only_daemons(node)):
            return []  # however a daemon takes its end, the work is done
        if self.stopping and failure.kind == "node_lost":
            failure = replace(failure, late=True)
        place = self._nodes.get(node or "")
        self._reports.append(Report(failure, self._hosts.get(node or ""), place.python if place else ""))
        self._busy.discard(-1 if failure.rank is None else failure.rank)
        if self.stopping:
            # Its workers may be left there, and the job's error will be about something else.
            given_up = failure.kind == "node_lost" and node in self._ranks and not self._farewell
            return (
                [Tell(self.plan.id, f"gave up {self._hosts[node or '']}: {failure.summary}")]
                if given_up
                else []
            )
        if (self._farewell and self._farewell.stop_at) or (
            self.plan.caller_stops and failure.rank is not None
        ):
            return self._stop_if_settled()  # the others may still be saving
        if root_cause.conclusive([failure]) or failure.late:
            return self.stop()
        if self._culprit_deadline is None:
            self._culprit_deadline = now + CULPRIT_WAIT
        return self._stop_if_settled()

    def wind_up(self, cause: Report, now: float) -> list[Effect]:
        """End the attempt through `should_stop`, within the grace period."""
        if self._farewell:
            self._farewell.cause = cause if cause.failure.kind == "preempted" else self._farewell.cause
            return []
        if not self._needed or (self._finished and cause.failure.kind != "preempted"):
            return []  # and a job that is nearly done has no use for more nodes
        grace = self.plan.options.grace_period
        self._farewell = Drain(cause, None if self.stopping or self.started_at is None else now + grace)
        if self._farewell.deadline is None:
            return self.stop()
        why = cause.failure.summary
        why = (
            f"{cause.host} has got a preemption notice ({why})" if cause.failure.kind == "preempted" else why
        )
        told = Tell(self.plan.id, f"{why}. Workers have {grace:g} s to save and return")
        return [told, *self._tell_all(CountStops(self.plan.id, self.number))]

    def look(self, now: float) -> list[Effect]:
        """The user asks for the stacks."""
        if self._watch is None:
            return [Seen(self.plan.id, None)]
        return self._tell_all(self._watch.poll(filter(self.runs_on, self._nodes), now, asked_for=True))

    def tick(self, now: float) -> list[Effect]:
        if self._farewell and self._farewell.deadline is not None and now >= self._farewell.deadline:
            self._farewell.deadline = None
            return self.stop("SIGKILL")
        if self._culprit_deadline is not None and now >= self._culprit_deadline:
            return self.stop()
        if self._watch is None or now < self._watch.deadline:
            return []
        if self._watch.polling:
            return self._judge(self._watch, now)
        return self._tell_all(self._watch.poll(filter(self.runs_on, self._nodes), now))

    def stop(self, signal: str = "SIGTERM") -> list[Effect]:
        """Order every node to stop. Only SIGKILL is worth sending after an earlier order."""
        if self.stopping and signal != "SIGKILL":
            return []
        effects: list[Effect] = [Seen(self.plan.id, None)] if self._watch and self._watch.asked_for else []
        self.stopping, self._culprit_deadline, self._watch = True, None, None
        for node in self._nodes:
            if self.needs(node):
                self._move(node, Phase.ENDED)
        return effects + self._tell_all(Stop(self.plan.id, self.number, signal))

    def _finish(self, rank: int) -> list[Effect]:
        self._finished.add(rank)
        self._busy.discard(rank)
        self._finished_first += [] if self._reports else [rank]
        self._needed.discard(rank)
        if self._needed:
            return self._name_the_last_call() + self._stop_if_settled()
        told = [] if self._farewell else self._remark_on_stop_calls(at_the_end=True)
        return told + self._tell_all(Release(self.plan.id, self.number)) + self._stop_daemons()

    def _has_only_daemons(self, node: str | None) -> bool:
        return node in self._nodes and self.plan.role_of(self._nodes[node]).daemon

    def _stop_daemons(self) -> list[Effect]:
        if self.stopping or not self._daemons:
            return []
        return [
            effect
            for effect in self.stop()
            if not isinstance(effect, Send) or self._has_only_daemons(effect.node)
        ]

    def _remark_on_stop_calls(self, at_the_end: bool) -> list[Effect]:
        """The roles of an app have loops of their own."""
        problem = not self.plan.roles and unequal_use(self._stop_calls, len(self._all_ranks), at_the_end)
        return [Tell(self.plan.id, problem)] if problem else []

    def _name_the_last_call(self) -> list[Effect]:
        farewell = self._farewell
        if farewell is None or farewell.decided or self.stopping or not self._busy <= farewell.answered:
            return []
        farewell.decide(self._stop_calls)
        if farewell.stop_at is None:
            return self.stop()
        told = self._remark_on_stop_calls(at_the_end=False)
        self._culprit_deadline = None
        return told + self._tell_all(StopAt(self.plan.id, self.number, farewell.stop_at))

    def _hear_poll(self, node: str, message: Polled | None, now: float) -> list[Effect]:
        return self._judge(self._watch, now) if self._watch and self._watch.heard(node, message) else []

    def _judge(self, watch: hangs.Watch, now: float) -> list[Effect]:
        found = watch.judge(self._finished, now)
        effects: list[Effect] = (
            [Seen(self.plan.id, hangs.show_stacks(found.views))] if found.asked_for else []
        )
        if self._farewell:
            return effects  # a rank that saves keeps the others waiting, and there is a deadline
        if found.failure:
            return effects + self._fail_with_hang(found.failure, now)
        return effects + ([Tell(self.plan.id, found.warning)] if found.warning else [])

    def _fail_with_hang(self, hang: Failure, now: float) -> list[Effect]:
        return self.fail(
            hang, next((node for node, ranks in self._ranks.items() if hang.rank in ranks), None), now
        )

    def _stop_if_settled(self) -> list[Effect]:
        return self.stop() if self._reports and not self._busy else []

    def _start(self, now: float) -> list[Effect]:
        plan = self.plan
        self.started_at, self._watch = now, hangs.Watch(plan, self.number, now)
        first_ranks = itertools.accumulate((node.workers for node in plan.nodes), initial=0)
        effects: list[Effect] = [Began(plan.id, self.number, plan.options.workers)]
        for index, (node, first_rank) in enumerate(zip(plan.nodes, first_ranks, strict=False)):
            self._move(node.name, Phase.RUNNING)
            self._ranks[node.name] = range(first_rank, first_rank + node.workers)
            workers = worker_plans(plan, self.number, index, first_rank, self._gpus[index], self._store_port)
            effects.append(Send(node.name, Start(plan.id, self.number, workers, node.role)))
        return effects

    def _tell_all(self, message: AttemptMessage) -> list[Effect]:
        return [Send(node, message) for node, phase in self._phases.items() if phase is not Phase.ENDED]

    def _move(self, node: str, phase: Phase) -> None:
        self._in_phase[self._phases[node]] -= 1
        self._in_phase[phase] += 1
        self._phases[node] = phase
