"""The phases of an attempt's nodes, and the only ways from one to another."""

import enum
from collections import Counter
from collections.abc import Iterable


class Phase(enum.Enum):
    ABSENT = enum.auto()  # it has no agent
    PREPARING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()


# A node goes back to ABSENT only while no user code has run on it, as another agent will then do.
TRANSITIONS = {
    Phase.ABSENT: {Phase.ABSENT, Phase.PREPARING, Phase.ENDED},
    Phase.PREPARING: {Phase.ABSENT, Phase.READY, Phase.ENDED},
    Phase.READY: {Phase.ABSENT, Phase.PREPARING, Phase.RUNNING, Phase.ENDED},
    Phase.RUNNING: {Phase.ENDED},
    Phase.ENDED: set(),
}


class IllegalTransition(Exception):
    """A fault in the controller. It ends the one job."""


class Phases:
    def __init__(self, nodes: Iterable[str]) -> None:
        self._phases = dict.fromkeys(nodes, Phase.ABSENT)
        self._counts = Counter(self._phases.values())

    def __getitem__(self, node: str) -> Phase:
        """A node that is not the attempt's has nothing more to do in it."""
        return self._phases.get(node, Phase.ENDED)

    def all_are(self, phase: Phase) -> bool:
        return self._counts[phase] == len(self._phases)

    def nodes_in(self, *phases: Phase) -> list[str]:
        return [node for node, phase in self._phases.items() if phase in phases]

    def move(self, node: str, phase: Phase) -> None:
        if phase not in TRANSITIONS[self[node]]:
            raise IllegalTransition(f"{node} cannot go from {self[node].name} to {phase.name}")
        self._counts[self[node]] -= 1
        self._counts[phase] += 1
        self._phases[node] = phase
