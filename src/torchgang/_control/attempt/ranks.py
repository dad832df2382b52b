"""Where an attempt's ranks run, and how far each has come."""

import itertools

from torchgang._control.plans import JobPlan


class Ranks:
    def __init__(self, plan: JobPlan) -> None:
        firsts = itertools.accumulate((node.workers for node in plan.nodes), initial=0)
        self.on_node = {
            node.name: range(first, first + node.workers)
            for node, first in zip(plan.nodes, firsts, strict=False)
        }
        self.all = frozenset(range(plan.options.workers))
        roles = zip(plan.roles, plan.role_ranks(), strict=True)
        self.daemons = {rank for role, ranks in roles if role.daemon for rank in ranks}
        self.busy = set(self.all)  # those that have not finished, failed or been lost
        self.needed = self.busy - self.daemons  # the attempt has succeeded when these have finished
        self.finished: set[int] = set()
        self.finished_first: list[int] = []  # before anything had failed

    def finish(self, rank: int, after_a_failure: bool) -> None:
        self.finished.add(rank)
        self.busy.discard(rank)
        self.needed.discard(rank)
        if not after_a_failure:
            self.finished_first.append(rank)

    def node_of(self, rank: int | None) -> str | None:
        return next((node for node, ranks in self.on_node.items() if rank in ranks), None)

    def are_daemons(self, node: str | None) -> bool:
        return node is not None and self.on_node[node].start in self.daemons
