"""Gathering a job's remote nodes: wait for their agents, check them, and find their addresses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torchgang._control import routes
from torchgang._control.attempt.state import REPLACEMENTS
from torchgang._control.gpus import Ledger, gpu_shares, gpus_needed, unusable_gpus
from torchgang._control.interface import Effect, Send
from torchgang._control.plans import JobPlan, NodePlan
from torchgang._protocol.events import Notice, Report, Waiting
from torchgang._protocol.messages import Failure, Machine, Probe, Probed

# How long an elastic job that has enough nodes waits for those that are still starting.
_FIRST_SETTLING, _LATER_SETTLING = 15.0, 3.0


class Rendezvous:
    """It ends with `nodes` or `refusal` set. Each node is awaited, usable or failed.

    A bad node counts as failed, until the job cannot do without it.
    """

    def __init__(self, plan: JobPlan, earlier: set[str] | None, rounds: Iterator[int], now: float) -> None:
        """`earlier` has the nodes of the attempt before, if there was one. Failed nodes may then return."""
        self.nodes: tuple[NodePlan, ...] | None = None
        self.refusal: Report | None = None
        self._plan, self._earlier, self._rounds = plan, earlier, rounds
        self._wanted = {node.name: node for node in plan.nodes}
        self._least = plan.options.fewest_workers or plan.options.workers
        self._awaited = set(self._wanted)
        self._usable: dict[str, tuple[str, Machine]] = {}
        self._failed: dict[str, Report] = {}
        self._last_resorts: dict[str, tuple[str, Machine]] = {}
        self._losses: Counter[str] = Counter()
        self._gives_up_at = None if earlier is None else now + plan.rejoin_timeout
        self._settles_at: float | None = None
        self._settled = False
        self._round: int | None = None  # of the probe under way, or done
        self._probers: dict[str, str] = {}  # one node of each machine
        self._findings: dict[str, dict[str, dict[str, str]]] = {}
        self._told: set[str] = set()

    @property
    def deadline(self) -> float | None:
        return min((time for time in (self._gives_up_at, self._settles_at) if time is not None), default=None)

    def needs(self, node: str) -> bool:
        return node in self._awaited and self.refusal is None

    @property
    def failed(self) -> dict[str, str]:
        """The nodes that cannot be used at all, and why."""
        failed = self._failed.items()
        return {node: report.failure.summary for node, report in failed if node not in self._last_resorts}

    def depends_on(self, node: str) -> bool:
        """Whether it waits for the node, and would have too few without it."""
        return self.needs(node) and self._workers({*self._usable, *self._awaited} - {node}) < self._least

    def node_pending(self, node: str, reason: str) -> list[Effect]:
        return self._say(reason) if self.needs(node) else []

    def node_up(
        self, node: str, host: str, machine: Machine, now: float, is_bad: bool = False
    ) -> list[Effect]:
        if node not in self._wanted or node in self._usable:
            return []
        self._awaited.discard(node)
        self._failed.pop(node, None)
        self._usable[node] = host, machine
        if problem := _unfit(self._plan, self._wanted[node], machine):
            self._reject([node], problem, host)
        elif is_bad:
            self._reject([node], f"{host} is a bad node", host)
            self._last_resorts[node] = host, machine
        return self._reconsider(now)

    def node_down(self, node: str, reason: str, now: float) -> list[Effect]:
        self._last_resorts.pop(node, None)
        if node not in self._wanted or node in self._failed:
            return []
        self._losses[node] += 1
        host, _ = self._usable.pop(node, (None, None))
        # One that never came up would only fail in the same way again.
        if host is None or self._losses[node] > REPLACEMENTS:
            self._reject([node], reason, host)
        else:
            self._awaited.add(node)
        return self._reconsider(now)

    def tick(self, now: float) -> list[Effect]:
        if self.deadline is None or now < self.deadline:
            return []
        if self._settles_at == self.deadline:
            self._settles_at, self._settled = None, True
        else:
            self._gives_up_at = None
        return self._reconsider(now) if self._round is None else []

    def heard(self, node: str, message: Probed, now: float) -> list[Effect]:
        if message.attempt != self._round or self.refusal:
            return []
        self._findings[node] = message.problems
        if len(self._findings) < len(self._probers):
            return []
        endpoints, machines = self._endpoints(), list(self._probers)
        try:
            addresses = routes.choose(
                endpoints, [self._findings[prober] for prober in self._probers.values()]
            )
        except routes.Unreachable as error:
            # Of the two, the one that is new to the job goes.
            pair = sorted((machines[index] for index in error.endpoints), key=machines.index, reverse=True)
            out = min(pair, key=lambda machine: self._probers[machine] in (self._earlier or ()))
            self._reject(
                [name for name, (_, found) in self._usable.items() if found.id == out], str(error), None
            )
            return self._reconsider(now)
        chosen = zip(machines, endpoints, addresses, strict=True)
        self._finish(
            {machine: (address, endpoint.beacon.addresses[address]) for machine, endpoint, address in chosen}
        )
        return []

    def _reconsider(self, now: float) -> list[Effect]:
        """The usable nodes have changed, or time is up."""
        self.nodes = self._round = None
        elastic = self._plan.options.fewest_workers
        if self.refusal or (self._awaited and not self._failed and not elastic):
            return []
        if (usable := self._workers(self._usable)) < self._least:
            hopeless = usable + self._workers(self._awaited) < self._least
            if hopeless and self._last_resorts:
                node, (host, machine) = self._last_resorts.popitem()
                told = Notice(self._plan.id, f"no other node can be had, so the job goes on with {host}")
                return [told, *self.node_up(node, host, machine, now)]
            if hopeless and self._gives_up_at is None:
                self.refusal = next(iter(self._failed.values()))
                return []
            return self._say_failed("waiting for a node")
        if self._awaited and not self._settled:
            self._settles_at = self._settles_at or now + (
                _LATER_SETTLING if self._earlier else _FIRST_SETTLING
            )
            return []
        if not self._has_capacity():
            return self._reconsider(now)
        return self._say_failed("going on without a node") + self._probe()

    def _workers(self, nodes: Iterable[str]) -> int:
        return sum(self._wanted[node].workers for node in nodes)

    def _say_failed(self, lead: str) -> list[Effect]:
        reports = list(self._failed.values())[:3]
        return [effect for report in reports for effect in self._say(f"{lead}: {report.failure.summary}")]

    def _say(self, reason: str) -> list[Effect]:
        new = reason not in self._told
        self._told.add(reason)
        return [Waiting(self._plan.id, reason)] if new else []

    def _reject(self, nodes: list[str], problem: str, host: str | None) -> None:
        for node in nodes:
            self._awaited.discard(node)
            self._usable.pop(node, None)
            self._failed[node] = Report(Failure("placement", problem), host)

    def _chosen(self) -> list[NodePlan]:
        return [node for name, node in self._wanted.items() if name in self._usable]

    def _probe(self) -> list[Effect]:
        self._round, self._probers, self._findings = next(self._rounds), {}, {}
        for node in self._chosen():
            self._probers.setdefault(self._usable[node.name][1].id, node.name)
        if len(self._probers) == 1:
            self._finish(dict.fromkeys(self._probers, ("127.0.0.1", "lo")))
            return []
        beacons, effects = [endpoint.beacon for endpoint in self._endpoints()], list[Effect]()
        for own, prober in enumerate(self._probers.values()):
            peers = [beacons[index] for index in routes.peers(own, len(beacons))]
            effects.append(Send(prober, Probe(self._plan.id, self._round, peers)))
        return effects

    def _endpoints(self) -> list[routes.Peer]:
        found = (self._usable[prober] for prober in self._probers.values())
        return [routes.Peer(host, machine.beacon) for host, machine in found]

    def _has_capacity(self) -> bool:
        by_machine: dict[str, list[NodePlan]] = {}
        for node in self._chosen():
            by_machine.setdefault(self._usable[node.name][1].id, []).append(node)
        before = len(self._usable)
        for nodes in by_machine.values():
            host, machine = self._usable[nodes[0].name]
            offers = [self._usable[node.name][1] for node in nodes]
            if problem := _too_small(self._plan, nodes, machine, offers):
                self._reject([nodes[-1].name], problem, host)
        return len(self._usable) == before

    def _finish(self, networks: dict[str, tuple[str, str]]) -> None:
        machines = ((node, self._usable[node.name][1]) for node in self._chosen())
        self.nodes = tuple(
            replace(
                node,
                machine=machine.id,
                address=networks[machine.id][0],
                interface=networks[machine.id][1],
                gpus=tuple(machine.gpus),
                gpu_uuids=tuple(machine.gpu_uuids),
                variables=tuple(machine.variables),
                python=machine.python,
            )
            for node, machine in machines
        )


def _unfit(plan: JobPlan, node: NodePlan, machine: Machine) -> str | None:
    kind = plan.role_of(node).program.kind
    if kind == "function" and plan.python_version not in (None, machine.python_version):
        return (
            f"{machine.python} is Python {machine.python_version}, but the caller is {plan.python_version}, "
            "and code that a notebook or the main script defines runs only on the same version. Name a "
            f"Python {plan.python_version} with the engine's `python` option, or move that code to a module"
        )
    if not machine.has_torch and not plan.packages and kind != "executable" and plan.launch.ranked:
        return (
            f"{machine.python} has no torch. Run `{machine.python} -m pip install torch` there, "
            "or name another interpreter with the engine's `python` option"
        )
    return unusable_gpus(plan.role_of(node).options, node.workers, machine.gpus, machine.other_gpus)


def _too_small(plan: JobPlan, nodes: list[NodePlan], machine: Machine, offers: list[Machine]) -> str | None:
    """`offers` has what each node's own agent sees."""
    needs = [(node.workers, plan.role_of(node).options) for node in nodes]
    workers = sum(node.workers for node in nodes)
    # What a scheduler has granted, it has checked.
    cpus = 0 if nodes[0].resources.cpus else max(options.cpus_per_worker or 0 for _, options in needs)
    if cpus > machine.cpus:
        return f"it has {machine.cpus} CPUs, but cpus_per_worker={cpus:g}. Lower that"
    if (memory := sum(count * (options.memory_per_worker or 0) for count, options in needs)) > machine.memory:
        return (
            f"its {workers} workers need {memory / 2**30:g} GiB, but it has {machine.memory / 2**30:.1f}. "
            "Lower memory_per_worker, or use fewer workers on each node"
        )
    offered = [
        replace(node, gpus=tuple(seen.gpus), gpu_uuids=tuple(seen.gpu_uuids))
        for node, seen in zip(nodes, offers, strict=True)
    ]
    if any(shares := gpu_shares(plan, nodes)) and Ledger().acquire(plan.id, offered, shares) is None:
        need = sum(gpus_needed(node.workers, share) for node, share in zip(nodes, shares, strict=True))
        have = len({gpu for seen in offers for gpu in seen.gpu_uuids or seen.gpus})
        return (
            f"its {workers} workers with gpus_per_worker={max(shares):g} need {need} GPUs, "
            f"but it offers {have}. Use fewer workers on each node, or a fraction to share a GPU"
        )
    return None
