"""Fitting workers onto machines whose sizes are known."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torchgang._spec.sizes import show_size
from torchgang.engines import JobOptions, NodePlan, Nodes, Resources, requested_nodes
from torchgang.engines._base import counted

Amounts = Mapping[str, float]  # by Ray's names: CPU, GPU and memory


def amounts(resources: Resources) -> dict[str, float]:
    wanted = {"CPU": resources.cpus, "GPU": resources.gpu_part or resources.gpus, "memory": resources.memory}
    return {name: amount for name, amount in wanted.items() if amount}


def times_in(room: Amounts, need: Amounts) -> int:
    return min(math.floor(max(0, room.get(name, 0)) / amount + 1e-6) for name, amount in need.items())


def fits(needs: Sequence[Amounts], machines: Sequence[Amounts]) -> bool:
    """Tell whether all needs find room, by first fit with the largest first."""
    rooms = [dict(machine) for machine in machines]
    kinds = Counter(tuple(need.items()) for need in needs)
    for kind in sorted(kinds, key=lambda kind: [-dict(kind).get(name, 0) for name in ("GPU", "CPU")]):
        for room in rooms:
            count = min(kinds[kind], times_in(room, dict(kind)))
            kinds[kind] -= count
            room.update((name, room.get(name, 0) - count * amount) for name, amount in kind)
    return not any(kinds.values())


def fewest_nodes(
    options: JobOptions, need: Callable[[Resources], Amounts], *offers: Sequence[Amounts]
) -> Nodes:
    """Plan the largest equal nodes that fit the first offer with room, else the smallest.

    A worker takes one CPU unless it says.
    """
    options = replace(options, cpus_per_worker=options.cpus_per_worker or 1)
    sizes = [size for size in range(options.workers, 0, -1) if options.workers % size == 0]
    if options.workers_per_node or options.fewest_workers:
        sizes = [options.workers_per_node or 1]
    for machines in offers:
        for size in sizes:
            nodes = requested_nodes(options, size)
            if fits([need(node.resources) for node in nodes], machines):
                return nodes
    return requested_nodes(options, sizes[-1])


def copies(nodes: Nodes, needs: list[Amounts], machines: Sequence[Amounts]) -> Iterator[Nodes]:
    """Yield a job's nodes once, and then for each further such job that the machines have room for."""
    yield nodes
    count = 2
    while fits(needs * count, machines):
        yield nodes
        count += 1


def shortage(
    nodes: Sequence[NodePlan], needs: Sequence[Amounts], machines: Sequence[Amounts], of: str
) -> str:
    """Say with arithmetic why the nodes do not fit. `of` is the word for a machine."""
    workers = sum(node.workers for node in nodes)
    for name in ("GPU", "CPU", "memory"):
        need, have = (sum(each.get(name, 0) for each in side) for side in (needs, machines))
        if need > have + 1e-6:
            each = {round(one.get(name, 0) / node.workers, 4) for node, one in zip(nodes, needs, strict=True)}
            product = f" x {show(name, each.pop())} =" if len(each) == 1 else " need"
            return f"{workers} workers{product} {show(name, need)}, but the cluster has {show(name, have)}"
    largest = max(needs, key=lambda need: (need.get("GPU", 0), need.get("CPU", 0)))
    room = sum(times_in(machine, largest) for machine in machines)
    return (
        f"{workers} workers need {len(nodes)} nodes of up to {describe(largest)}, and each must fit on one "
        f"{of}. The cluster has room for {room} of those"
    )


def describe(need: Amounts) -> str:
    return " and ".join(show(name, amount) for name, amount in need.items())


def show(name: str, amount: float) -> str:
    return show_size(amount) if name == "memory" else counted(amount, name)


def side_by_side(options: JobOptions, workers: int, cpus: float, gpus: int, memory: float) -> int:
    """Count the jobs with so many workers that a machine has room for. One always runs."""
    if gpus and options.gpus_per_worker is None:
        return 1  # each would take the same GPUs
    (node,) = requested_nodes(replace(options, workers=workers), workers)
    need = {**amounts(node.resources), "CPU": workers * (options.cpus_per_worker or 1)}
    return max(1, times_in({"CPU": cpus, "GPU": gpus, "memory": memory}, need))
