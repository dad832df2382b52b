"""This process's pools, and starting a job on one."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from torchgang._client import planning
from torchgang._client.job import Job
from torchgang._client.owned_job import OwnedJob
from torchgang._client.planning import Manner as Manner
from torchgang._client.targets.resolve import Target
from torchgang._control.plans import NodePlan
from torchgang._records import requests, retention
from torchgang._records.record import new_id
from torchgang._runtime.placement import Pool
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import setting
from torchgang.engines import Engine

_IDLE_TIME = 600.0

_lock = threading.Lock()
_shared: dict[Engine, Pool] = {}
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_unfinished: weakref.WeakSet[OwnedJob] = weakref.WeakSet()


@dataclass(frozen=True)
class Held:
    """The pool of a `with` block, and the nodes that the block has asked for."""

    pool: Pool
    nodes: tuple[NodePlan, ...]


def borrow(engine: Engine) -> Pool:
    """If the engine does not linger, the pool is the borrower's own, to retire."""
    with _lock:
        pool = _shared.get(engine) if engine.shares_pool else None
        if pool is None:
            _pools.add(pool := engine.open())
        if engine.shares_pool:
            _shared[engine] = pool
        return pool


def render(engine: Engine, options: JobOptions, target: Target | None = None) -> str:
    nodes = planning.find_nodes(engine, options, target.parts if target else ())
    return engine.describe(nodes, options, new_id())


def launch(
    engine: Engine, options: JobOptions, target: Target, manner: Manner, held: Held | None = None
) -> Job[Any]:
    idle_time, limits = setting("TORCHGANG_IDLE_TIMEOUT", _IDLE_TIME), retention.Limits.from_env()
    held = None if options.detach else held
    with contextlib.ExitStack() as refused:
        prepared = planning.prepare(engine, options, target, manner, held.nodes if held else (), refused)
        retention.tidy_now_and_then(prepared.record.folder.parent, limits)
        if options.detach:
            from torchgang._client.detached import handover

            follower = handover.send_off(engine, prepared)
            refused.pop_all()
            return Job(follower, manner.display)
        pool = held.pool if held else borrow(engine)
        progress = OwnedJob(prepared.plan, prepared.record, pool, prepared.left_out, manner.on_news)
        progress.trackers = prepared.trackers
        progress.outputs.delivers = manner.delivers_outputs
        if prepared.announcement:
            progress.tell(prepared.announcement)
        with _lock:
            _unfinished.add(progress)
        refused.pop_all()
    pool.submit(prepared.plan, prepared.inputs, progress, idle_time)
    machines_freed = pool.retire() if held is None and not engine.shares_pool else None
    requests.serve(progress)
    return Job(progress, manner.display, machines_freed)


@atexit.register
def _end_with_the_caller() -> None:
    """The agents would notice by themselves, but this way the records say what happened."""
    with _lock:
        jobs, pools = list(_unfinished), list(_pools)
        _shared.clear()
    for job in jobs:
        job.cancel()
    for job in jobs:
        job.wait_until_done()
    for ended in [pool.retire() for pool in pools]:
        ended.wait()


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for pool in _pools:
        pool.abandon()
    _pools.clear()
    _shared.clear()
    _unfinished.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
