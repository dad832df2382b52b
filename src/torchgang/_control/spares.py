"""Other hosts in the place of a job's own, where an engine's nodes are the hosts of a list."""

from collections.abc import Callable, Collection
from dataclasses import replace

from torchgang._control.interface import Replacements
from torchgang._control.plans import NodePlan


def host_of(node: str) -> str:
    """The nodes of an app's roles have a suffix."""
    return node.partition(" ")[0]


class Spares:
    def __init__(
        self, planned: tuple[NodePlan, ...], replacements: Replacements, in_use: Callable[[], Collection[str]]
    ) -> None:
        """`in_use` gives the nodes of all the pool's jobs."""
        self.nodes, self.replacements = planned, replacements
        self._planned, self._slots, self._in_use = planned, dict(replacements.hosts), in_use
        self._tried: set[str] = set()

    def reset(self) -> None:
        """By the next restart, hosts that have failed may be back."""
        self._tried.clear()

    def replace(self, name: str, bad: Collection[str], is_due: bool) -> str | None:
        """Give a node's place to a spare, and return that. A spare that has none to follow it gives it back.

        Unless it `is_due`, a node that was planned keeps its place.
        """
        if not self._slots:
            return None
        at, node = next((at, node) for at, node in enumerate(self.nodes) if node.name == name)
        planned = self._planned[at].name
        if name == planned and not is_due:
            return None
        self._tried.add(name)
        own = [each.name for each in (*self._planned, *self.nodes)]
        taken = set(map(host_of, (*own, *self._in_use(), *self._tried, *bad)))
        free = (host for host, slots in self._slots.items() if host not in taken and slots >= node.workers)
        if (spare := next(free, planned)) == name:
            return None
        self.nodes = (*self.nodes[:at], replace(node, name=spare), *self.nodes[at + 1 :])
        return spare
