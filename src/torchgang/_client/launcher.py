"""This process's pools, and starting a job on one."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Iterable

from torchgang._client import planning
from torchgang._client.handle import JobHandle
from torchgang._client.owned_job import OwnedJob
from torchgang._client.request import JobRequest
from torchgang._client.targets.resolve import Target
from torchgang._records import requests, retention
from torchgang._records.record import new_id
from torchgang._records.recorder import Recorder
from torchgang._runtime.placement import Pool
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import setting
from torchgang.engines import Engine

_IDLE_TIME = 600.0

_lock = threading.Lock()
_shared: dict[Engine, Pool] = {}
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_unfinished: weakref.WeakSet[OwnedJob] = weakref.WeakSet()


def borrow(engine: Engine) -> Pool:
    """If the engine does not linger, the pool is the borrower's own, to retire."""
    with _lock:
        pool = _shared.get(engine) if engine.shares_pool else None
        if pool is None:
            _pools.add(pool := engine.open())
        if engine.shares_pool:
            _shared[engine] = pool
        return pool


def describe(engine: Engine, options: JobOptions, target: Target | None = None) -> str:
    """What would be sent to start the job."""
    nodes = planning.find_nodes(engine, options, target.parts if target else ())
    return engine.describe(nodes, options, new_id())


def submit(request: JobRequest) -> JobHandle:
    """Start a job, which may be detached."""
    if not request.options.detach:
        return start(request)
    from torchgang._client.attached_job import AttachedJob
    from torchgang._client.detached import handover

    with contextlib.ExitStack() as undo:
        prepared = _prepare(request, undo)
        handover.detach(request.engine, prepared)
        undo.pop_all()
    return AttachedJob(prepared.record, request.display)


def start(request: JobRequest) -> OwnedJob:
    """Start a job whose controller this process runs."""
    idle_time = setting("TORCHGANG_IDLE_TIMEOUT", _IDLE_TIME)
    with contextlib.ExitStack() as undo:
        prepared = _prepare(request, undo)
        plan, pool = prepared.plan, request.held.pool if request.held else borrow(request.engine)
        is_own_pool = not request.held and not request.engine.shares_pool
        if is_own_pool:
            undo.callback(pool.retire)
        find_earlier = _find_earlier if request.delivers_outputs else None
        recorder = Recorder(plan, prepared.record, prepared.left_out, find_earlier)
        job = OwnedJob(recorder, pool, prepared.trackers, request.display, request.subscribers)
        if prepared.announcement:
            job.tell(prepared.announcement)
        undo.callback(job.stop, "SIGKILL")  # an interrupt may come at any point
        pool.submit(plan, prepared.inputs, job, idle_time)
        undo.pop_all()  # the job now tidies up after itself
        undo.callback(job.wait_until_done)
        undo.callback(job.stop, "SIGKILL")
        job.machines_freed = pool.retire() if is_own_pool else None
        with _lock:
            _unfinished.add(job)
        requests.serve(job)
        undo.pop_all()
    return job


def _find_earlier(cwd: str, patterns: Iterable[str]) -> Iterable[str]:
    from torchgang._client.code import earlier  # slow to import

    return earlier.find(cwd, patterns)


def _prepare(request: JobRequest, undo: contextlib.ExitStack) -> planning.Prepared:
    limits = retention.Limits.from_env()
    prepared = planning.prepare(request, undo)
    retention.tidy_now_and_then(prepared.record.folder.parent, limits)
    return prepared


@atexit.register
def _end_with_the_caller() -> None:
    """The agents would notice by themselves, but this way the records say what happened."""
    with _lock:
        jobs, pools = list(_unfinished), list(_pools)
        _shared.clear()
    for job in jobs:
        job.stop()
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
