"""Classic Spark. The controller stays in the driver, and the agent of each task dials it."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torchgang._control.loop import ControlLoop
from torchgang._control.placing import Pool, Release, Seat
from torchgang._control.plan import NodePlan
from torchgang._errors import PlacementError
from torchgang._spec import JobOptions
from torchgang._wire import network
from torchgang._wire.devices import visible_gpus
from torchgang._wire.door import Door
from torchgang._wire.processes import cpu_count, describe_exit
from torchgang.engines import _spark_layout as layout
from torchgang.engines import _spark_stage as stage
from torchgang.engines._bundle import bundle
from torchgang.engines._identity import new_identity
from torchgang.engines._piped import PipedAgent
from torchgang.engines._spark_feed import Feed

if TYPE_CHECKING:
    from torchgang.engines._spark import Spark

# Executors register for a while after a session has started. The long wait is for the first one,
# and for those that the settings promise.
_REGISTERING, _LONGEST_REGISTERING = 10.0, 60.0
_QUIET_WAIT = 5.0


class Classic:
    def __init__(self, engine: Spark, session: Any) -> None:
        self._engine, self._session, self._context = engine, session, session.sparkContext
        if self._context._jsc is None:
            raise PlacementError("The Spark session has been stopped. Start a new one.")
        self._jvm_context = self._context._jsc.sc()
        self._setting: layout.Setting = self._context._conf.get
        self._gatherings: dict[str, _Gathering] = {}
        self._local = self._jvm_context.isLocal()
        self._dynamic = (
            not self._local and str(self._setting("spark.dynamicAllocation.enabled")).lower() == "true"
        )

    def nodes(self, options: JobOptions) -> tuple[NodePlan, ...]:
        slot = layout.Slot.of(self._setting)
        if self._local and not slot.gpus:  # its tasks are given none, and see all of the driver's
            slot = replace(slot, gpus=min(1, len(self._driver_gpus())))
        sizes = layout.node_sizes(options, slot)
        driver_slots = self._driver_slots(options, slot) if self._engine.include_driver else 0
        slots = self._executor_slots(slot, len(sizes) - driver_slots)
        if slots + driver_slots < (fewest := layout.fewest_nodes(options, sizes)):
            have = f"the cluster has {slots:g}"
            if self._dynamic:
                have = f"spark.dynamicAllocation.maxExecutors allows {slots:g}"
            have += f" and the driver {driver_slots}" if driver_slots else ""
            raise layout.too_few_slots(options, slot, fewest, have, offer_driver=not driver_slots)
        on_driver = 0
        if driver_slots:
            executors = max(1, self._jvm_context.getExecutorIds().size())
            on_driver = layout.driver_share(len(sizes), slots, executors, driver_slots)
        names = [f"driver-{number}" for number in range(on_driver)]
        names += [f"task-{number}" for number in range(len(sizes) - on_driver)]
        return tuple(NodePlan(name, size, cpus=slot.cpus) for name, size in zip(names, sizes, strict=True))

    def lanes(self, options: JobOptions) -> Iterator[tuple[NodePlan, ...]]:
        """Only the first may use the driver."""
        yield (first := self.nodes(options))
        slots = self._executor_slots(layout.Slot.of(self._setting), 1)
        slots -= sum(node.name.startswith("task-") for node in first)
        shares_gpus = self._local and self._driver_gpus()
        while (slots := slots - len(first)) >= 0 and not shares_gpus:
            yield tuple(replace(node, name=f"task-{number}") for number, node in enumerate(first))

    def slots(self, most: int) -> int:
        return int(min(most, self._executor_slots(layout.Slot.of(self._setting), 1)))

    def open(self) -> Pool:
        return ControlLoop(self._place, self._engine._patience())

    def _executor_slots(self, slot: layout.Slot, wanted: int) -> float:
        """Spark's own count for barrier stages. Its `defaultParallelism` is never below 2."""
        if self._dynamic:
            return layout.most_dynamic_slots(self._setting, slot)
        wanted = max(wanted, 1)  # a session that has just started should not leave all to the driver
        profile = self._jvm_context.resourceProfileManager().defaultResourceProfile()
        promised = layout.promised_slots(self._setting, slot)
        slots, changed_at = self._jvm_context.maxNumConcurrentTasks(profile), 0.0
        while slots < min(wanted, promised or wanted) and not self._local:
            patience = _REGISTERING if slots and not promised else _LONGEST_REGISTERING
            if time.time() > max(self._context.startTime / 1000 + patience, changed_at + _REGISTERING / 2):
                break
            time.sleep(0.1)  # Spark has no call that waits for an executor
            if (now := self._jvm_context.maxNumConcurrentTasks(profile)) != slots:
                slots, changed_at = now, time.time()
        return float(slots)

    def _driver_gpus(self) -> Sequence[str]:
        assigned = self._context.resources.get("gpu")
        if assigned and "CUDA_VISIBLE_DEVICES" not in os.environ:
            return list(assigned.addresses)
        return visible_gpus(os.environ)

    def _driver_slots(self, options: JobOptions, slot: layout.Slot) -> int:
        slots = max(1, int(cpu_count() // slot.cpus))
        if options.gpus_per_worker:
            slots = min(slots, math.floor(len(self._driver_gpus()) / slot.gpus))
            if not slots:
                raise PlacementError(
                    f"include_driver needs {slot.gpus:g} GPUs on the driver, as a task has, but it has "
                    f"{len(self._driver_gpus())}. Leave out include_driver."
                )
        return slots

    def _place(self, seats: Sequence[Seat]) -> list[Release]:
        tasks = [seat for seat in seats if seat.node.startswith("task-") and not seat.feed]
        # A stage starts and dies whole, so each node of an elastic job has its own.
        batches = [[seat] for seat in tasks if seat.alone] + [[seat for seat in tasks if not seat.alone]]
        stages = [(batch, _Stage(self, batch)) for batch in batches if batch]
        releases: dict[str, Release] = {
            seat.node: running.release for batch, running in stages for seat in batch
        }
        releases.update((seat.node, self._feed(seat)) for seat in seats if seat.feed)
        return [releases.get(seat.node) or self._start_on_driver(seat) for seat in seats]

    def _feed(self, seat: Seat) -> Release:
        """A node that is lost takes its rows with it, and only a whole new stage brings them back."""
        key = seat.feed.key
        if (gathering := self._gatherings.get(key)) is None or gathering.stage:
            if gathering and gathering.stage:
                gathering.stage.abandon()
            gathering = self._gatherings[key] = _Gathering()
        gathering.seats[number := int(seat.node.split("-")[1])] = seat
        if len(gathering.seats) == seat.feed.tasks:
            gathering.stage = _Stage(self, [seat for _, seat in sorted(gathering.seats.items())])

        def release(lost: bool) -> str:
            del gathering.seats[number]
            if not gathering.seats and self._gatherings.get(key) is gathering:
                del self._gatherings[key]
            return gathering.stage.release(lost) if gathering.stage else ""

        return release

    def _start_on_driver(self, seat: Seat) -> Release:
        def explain(code: int | None, errors: list[str]) -> str:
            refused = code == 1 and errors
            return f"on the driver, {errors[-1] if refused else f'the agent {describe_exit(code or 0)}'}"

        env = dict(os.environ)
        if gpus := self._driver_gpus():
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        command = [sys.executable, *bundle().arguments("remote-agent", self._engine.scratch)]
        return PipedAgent(seat, command, b"", self._engine._briefing(), explain, env).release

    def run_stage(self, tag: str, tasks: int, feed: Feed | None, identity: str, port: int) -> None:
        engine = self._engine
        known_to_spark = (self._setting("spark.driver.host") or "127.0.0.1").strip("[]")
        hosts = list(dict.fromkeys([known_to_spark, *network.own_addresses()]))
        briefing = replace(engine._briefing(), hosts=hosts, port=port, identity=identity)
        order = stage.agent_order(self._session, briefing, engine.python, engine.scratch, feed)
        gpus = self._driver_gpus() if self._local else ()
        self._context.setJobGroup(tag, f"torchgang: {tasks} nodes", interruptOnCancel=True)
        task = stage.task("agent", **order, gpus=list(gpus))
        # Dynamic allocation refuses barrier stages. A plain one will do: no worker starts until all
        # agents are there, Spark takes no executor from a running task, and `start_timeout` gives
        # back a gang that is only half placed.
        if feed:
            feed.rows().mapInArrow(task, "nothing long", barrier=not self._dynamic).collect()
        else:
            partitions = self._context.parallelize([], tasks)
            (partitions if self._dynamic else partitions.barrier()).mapPartitions(task).collect()

    def cancel_stage(self, tag: str) -> None:
        with contextlib.suppress(Exception):  # the session may be gone
            self._context.cancelJobGroup(tag)


@dataclass
class _Gathering:
    seats: dict[int, Seat] = field(default_factory=dict)
    stage: _Stage | None = None


class _Stage:
    def __init__(self, cluster: Classic, seats: Sequence[Seat]) -> None:
        self._cluster, self._seats, self._tag = cluster, seats, stage.new_tag()
        self._held = len(seats)
        self._error: str | None = None
        self._unwanted, self._ended = threading.Event(), threading.Event()
        self._identity = new_identity()
        self._door = Door(self._identity, cluster._engine._port_list(), [seat.fill for seat in seats])
        for target in (self._run, self._supervise):
            threading.Thread(target=target, name="torchgang-spark", daemon=True).start()

    def release(self, lost: bool) -> str:
        self._held -= 1
        if not self._held or not self._door.arrived:
            self._unwanted.set()
        if not self._held:
            self._ended.wait(5)  # a session that stops before the stage does complains at length
        return self._error or "its Spark task or its executor ended"

    def abandon(self) -> None:
        self._unwanted.set()

    def _run(self) -> None:
        try:
            self._cluster.run_stage(
                self._tag, len(self._seats), self._seats[0].feed, self._identity, self._door.port
            )
        except Exception as error:
            self._error = stage.explain(error)
        self._ended.set()
        self._unwanted.set()
        for seat in self._seats:
            seat.give_up(self._error or "its Spark task ended before its agent had started")

    def _supervise(self) -> None:
        if not self._unwanted.wait(_QUIET_WAIT) and not self._door.arrived:
            tasks = f"{len(self._seats)} tasks at once" if len(self._seats) > 1 else "a task"
            work = "compute the DataFrame, and to " if self._seats[0].feed else ""
            for seat in self._seats:
                seat.wait(f"waiting for Spark to {work}start {tasks}")
        self._unwanted.wait()
        self._door.close()
        # Tasks end by themselves when their agents do, which spares Spark's Python workers.
        # A cancel is repeated, because Spark ignores one that gets ahead of its job.
        delay = 2.0 if self._door.arrived else 0.0
        while not self._ended.wait(delay):
            self._cluster.cancel_stage(self._tag)
            delay = 1.0
