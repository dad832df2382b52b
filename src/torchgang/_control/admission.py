"""Checking the nodes that could join a running elastic job, before its attempt is stopped for them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from torchgang._control.interface import Effect, Place
from torchgang._control.plans import JobPlan
from torchgang._control.rendezvous import Rendezvous
from torchgang._protocol.events import Notice, Waiting
from torchgang._protocol.messages import Machine, Probed

_SHORT_STAY = 120.0
_FIRST_PROBATION, _LONGEST_PROBATION = 30.0, 900.0  # from a node's second short stay on


@dataclass
class Node:
    """One of a pool's."""

    order: Place
    host: str | None = None  # known once its agent has said hello
    machine: Machine | None = None


class Admission:
    """It rehearses the next rendezvous. A node that keeps leaving must first stay for a while."""

    def __init__(
        self, nodes: Mapping[str, Node], rounds: Iterator[int], is_bad: Callable[[str], object]
    ) -> None:
        self._nodes, self._rounds, self._is_bad = nodes, rounds, is_bad
        self._up_since: dict[str, float] = {}
        self._short_stays: Counter[str] = Counter()
        self._on_probation: dict[str, float] = {}  # until when
        self._rehearsal: Rendezvous | None = None
        self._due = False

    @property
    def deadline(self) -> float | None:
        return min(self._on_probation.values(), default=None)

    def reset(self) -> None:
        """A new attempt has all the nodes that are of use."""
        self._on_probation, self._rehearsal, self._due = {}, None, False

    def node_up(self, name: str, now: float) -> None:
        self._up_since[name] = now
        if (stays := self._short_stays[name]) < 2:
            self._due = True
        else:
            self._on_probation[name] = now + min(
                _LONGEST_PROBATION, _FIRST_PROBATION * 2 ** min(10, stays - 2)
            )

    def node_down(self, name: str, now: float) -> None:
        if name in self._up_since:
            stayed = now - self._up_since.pop(name)
            self._short_stays[name] = self._short_stays[name] + 1 if stayed < _SHORT_STAY else 0
        self._on_probation.pop(name, None)
        self._due |= self._rehearsal is not None  # it may have been waiting for that node's answer

    def tick(self, now: float) -> None:
        waiting = {name: until for name, until in self._on_probation.items() if until > now}
        self._due |= waiting != self._on_probation
        self._on_probation = waiting

    def heard(self, name: str, message: Probed, now: float) -> list[Effect]:
        return self._as_notices(self._rehearsal.heard(name, message, now)) if self._rehearsal else []

    def check(self, plan: JobPlan, members: Collection[str], now: float) -> list[Effect]:
        """Begin a rehearsal, if nodes have come."""
        if not self._due:
            return []
        self._due, self._rehearsal = False, None
        present = {
            place: (node.host, node.machine)
            for place in (place.name for place in plan.nodes)
            if (node := self._nodes.get(place)) and node.host and node.machine
            if place not in self._on_probation and (place in members or not self._is_bad(place))
        }
        if not present.keys() > set(members):
            return []
        plan = replace(plan, nodes=tuple(node for node in plan.nodes if node.name in present))
        self._rehearsal = Rendezvous(plan, set(members), self._rounds, now)
        effects = [each for name in present for each in self._rehearsal.node_up(name, *present[name], now)]
        return self._as_notices(effects)

    def newcomer(self, members: Collection[str]) -> str | None:
        """The host of a node that has passed, if the job would be larger with it."""
        if self._rehearsal is None or (passed := self._rehearsal.nodes) is None:
            return None
        self._rehearsal = None
        if len(passed) <= len(members):
            return None
        return next(self._nodes[node.name].host for node in passed if node.name not in members)

    def _as_notices(self, effects: list[Effect]) -> list[Effect]:
        """The job is not waiting."""
        return [Notice(each.job, each.reason) if isinstance(each, Waiting) else each for each in effects]
