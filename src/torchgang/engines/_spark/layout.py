"""Fitting a gang into Spark's tasks. Each task is one node."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torchgang._control.gpus import workers_served
from torchgang._spec.errors import PlacementError
from torchgang.engines import JobOptions
from torchgang.engines._base import counted

Setting = Callable[[str], str | None]


@dataclass(frozen=True)
class Slot:
    """What one task gets."""

    cpus: float
    gpus: float

    @classmethod
    def of(cls, setting: Setting) -> Slot:
        return cls(
            float(setting("spark.task.cpus") or 1), float(setting("spark.task.resource.gpu.amount") or 0)
        )


def node_sizes(options: JobOptions, slot: Slot) -> list[int]:
    """Give a task as many workers as their stated needs allow. With none stated, it takes one."""
    fits = {}
    if cpus := options.cpus_per_worker:
        fits["spark.task.cpus", slot.cpus, "cpus_per_worker", cpus] = math.floor(slot.cpus / cpus + 1e-9)
    if gpus := options.gpus_per_worker:
        fits["spark.task.resource.gpu.amount", slot.gpus, "gpus_per_worker", gpus] = workers_served(
            slot.gpus, gpus
        )
    size = min(options.workers, options.workers_per_node or max(1, min(fits.values(), default=1)))
    for (setting, have, option, each), fit in fits.items():
        if fit < size:
            raise PlacementError(
                f"A node is one Spark task, and with {counted(size, 'worker')} at {option}={each:g} it "
                f"needs {size * each:g}, but {setting} is {have:g}. Raise that when the session starts, "
                "or ask for less."
            )
    return replace(options, workers_per_node=size).node_sizes()


def fewest_nodes(options: JobOptions, sizes: list[int]) -> int:
    return math.ceil(options.fewest_workers / sizes[0]) if options.fewest_workers else len(sizes)


def driver_share(nodes: int, slots: float, executors: int, driver_slots: int) -> int:
    """Count the driver's nodes: what the executors cannot take, and at least as many as one of them."""
    return int(min(driver_slots, nodes, max(1, nodes - slots, nodes // (executors + 1))))


def too_few_slots(
    options: JobOptions, slot: Slot, needed: int, have: str, offer_driver: bool
) -> PlacementError:
    ways = ["use fewer workers", "add executors"]
    if offer_driver:
        ways.append("make the driver a node with Spark(include_driver=True)")
    if options.gpus_per_worker:
        ways.append("share GPUs with a fractional gpus_per_worker")
    else:
        ways.append("put several workers in a slot with a fractional cpus_per_worker")
    size = counted(slot.cpus, "CPU") + (f" and {slot.gpus:g} GPU" if slot.gpus else "")
    return PlacementError(
        f"{options.fewest_workers or options.workers} workers need {needed} Spark task slots at once, "
        f"but {have} (a slot is {size}). You can {', '.join(ways[:-1])}, or {ways[-1]}."
    )
