"""After an attempt on remote nodes: waiting for the rest of the files that it wrote."""

from __future__ import annotations

from dataclasses import replace

from torchgang._control.interface import Effect, Send
from torchgang._control.plans import JobPlan
from torchgang._protocol.events import Notice, Outcome, Report, Retrying
from torchgang._protocol.messages import Collect, Failure, Stop
from torchgang._spec.patterns import EVERYTHING
from torchgang._spec.status import State

_QUIET_WAIT = 3.0


class Handover:
    """Before a restart, so that the next attempt finds the files on whichever nodes it gets."""

    def __init__(self, plan: JobPlan, retrying: Retrying, hosts: dict[str, str], now: float) -> None:
        """`hosts` has the nodes with files that are still there."""
        self.retrying = retrying
        self.deadline: float | None = now + _QUIET_WAIT
        self._plan, self._awaited = plan, dict(hosts)

    @property
    def over(self) -> bool:
        return not self._awaited

    def begin(self) -> list[Effect]:
        job, attempt = self._plan.id, self.retrying.failed.attempt
        return [
            Send(node.name, Collect(job, attempt, index, [EVERYTHING], last=False))
            for index, node in enumerate(self._plan.nodes)
            if node.name in self._awaited
        ]

    def tick(self, now: float) -> list[Effect]:
        if self.deadline is None or now < self.deadline:
            return []
        self.deadline, host = None, next(iter(self._awaited.values()))
        return [Notice(self._plan.id, f"the job will restart once its new files have come from {host}")]

    def collected(self, node: str) -> None:
        self._awaited.pop(node, None)

    def node_down(self, node: str, reason: str, now: float) -> list[Effect]:
        self.collected(node)
        return []


class OutputCollection:
    """At the job's end."""

    deadline = None

    def __init__(self, plan: JobPlan, outcome: Outcome, hosts: dict[str, str]) -> None:
        """`hosts` has the nodes that are still there."""
        self.outcome = outcome
        self._plan = plan
        self._awaited = dict(hosts)

    @property
    def over(self) -> bool:
        return not self._awaited

    def begin(self) -> list[Effect]:
        effects: list[Effect] = []
        plan, succeeded = self._plan, self.outcome.state is State.SUCCEEDED
        for index, node in enumerate(plan.nodes):
            patterns, most = plan.options.outputs, None
            if patterns is None:
                most = plan.most_unasked_bytes
                patterns = () if index and most is not None else (EVERYTHING,)
            if node.name in self._awaited:
                order = Collect(
                    plan.id, self.outcome.attempt, index, list(patterns), most, succeeded=succeeded
                )
                effects.append(Send(node.name, order))
        return effects

    def hurry(self) -> list[Effect]:
        """Leave the files where they are."""
        if self._plan.options.outputs and self.outcome.state is State.SUCCEEDED:
            # Or old files would pass for new ones.
            self.outcome = replace(self.outcome, state=State.CANCELLED)
        return [Send(node, Stop(self._plan.id, self.outcome.attempt, "SIGKILL")) for node in self._awaited]

    def collected(self, node: str) -> None:
        self._awaited.pop(node, None)

    def node_down(self, node: str, reason: str, now: float) -> list[Effect]:
        if (host := self._awaited.pop(node, None)) and self._plan.options.outputs:
            self.fail(Report(Failure("node_lost", f"{reason}, before the job's outputs were back"), host))
        return []

    def fail(self, report: Report) -> None:
        if self.outcome.state is State.SUCCEEDED:
            self.outcome = replace(self.outcome, state=State.FAILED, reports=(report,))
