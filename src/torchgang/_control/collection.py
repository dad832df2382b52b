"""The end of a job on remote nodes: bringing back the files that it wrote."""

from __future__ import annotations

from dataclasses import replace

from torchgang._control.interface import Effect, Send
from torchgang._control.plans import JobPlan
from torchgang._protocol.events import Outcome, Report
from torchgang._protocol.messages import Collect, Failure, Stop
from torchgang._spec.patterns import EVERYTHING
from torchgang._spec.status import State


class OutputCollection:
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
        for index, node in enumerate(self._plan.nodes):
            patterns, most = self._plan.options.outputs, None
            if patterns is None:
                patterns, most = () if index else (EVERYTHING,), self._plan.most_unasked_bytes
            if node.name in self._awaited:
                order = Collect(self._plan.id, self.outcome.attempt, index, list(patterns), most)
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
