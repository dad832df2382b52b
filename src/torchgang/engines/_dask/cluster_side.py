"""What runs in Dask's scheduler and workers. It travels by value, so it imports nothing of torchgang's."""

from __future__ import annotations

import asyncio
import os
import re
import subprocess
import threading
import time
from typing import Any

_AT_WORK = ("running", "paused")
_LEAVING_TIME = 5.0  # for an agent, after its workers' grace period


def find_gpus(dask_worker: Any) -> list[str]:
    """List the GPUs that a worker sees. Its own come first, which is how dask-cuda assigns them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = [gpu for gpu in map(str.strip, visible.split(",")) if gpu and gpu[0] != "-"]
    else:
        try:
            listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
        except (OSError, subprocess.TimeoutExpired):
            listing = ""
        gpus = re.findall(r"(?m)^GPU (\d+):", listing)
    return gpus


def list_workers(dask_scheduler: Any) -> dict[str, dict[str, Any]]:
    return {
        address: {"host": worker.host, "CPU": worker.nthreads, "memory": worker.memory_limit or 1 << 62}
        for address, worker in dask_scheduler.workers.items()
    }


def claim(
    dask_scheduler: Any,
    client: str,
    names: list[str],
    needs: list[dict[str, int]],
    gpus: dict[str, list[str]],
    avoid: list[str],
) -> list[tuple[str, list[str]]] | None:
    """Claim a worker and GPUs for each node, or for none. The scheduler's loop makes this one step."""
    workers = dask_scheduler.workers
    claims = vars(dask_scheduler).setdefault("_torchgang_claims_1", {})
    for name, held in list(claims.items()):
        if held["client"] not in dask_scheduler.clients or held["worker"] not in workers:
            del claims[name]
    rooms = list_workers(dask_scheduler)
    busy_gpus: set[tuple[str, str]] = set()

    def book(held: dict[str, Any]) -> None:
        room = rooms[held["worker"]]
        room.update(CPU=room["CPU"] - held["CPU"], memory=room["memory"] - held["memory"])
        busy_gpus.update((room["host"], gpu) for gpu in held["gpus"])

    for held in claims.values():
        book(held)
    # Idle threads first, as a node's tasks wait behind those that run.
    idle = {address: worker.nthreads - len(worker.processing) for address, worker in workers.items()}
    usable = [
        address for address in rooms if address not in avoid and workers[address].status.name in _AT_WORK
    ]
    new: dict[str, dict[str, Any]] = {}
    for name, need in sorted(
        zip(names, needs, strict=True), key=lambda pair: (-pair[1]["GPU"], -pair[1]["CPU"])
    ):
        for address in sorted(usable, key=lambda address: (idle[address] < need["CPU"], address)):
            room = rooms[address]
            free = [gpu for gpu in gpus.get(address, ()) if (room["host"], gpu) not in busy_gpus]
            if room["CPU"] >= need["CPU"] and room["memory"] >= need["memory"] and len(free) >= need["GPU"]:
                new[name] = {**need, "client": client, "worker": address, "gpus": free[: need["GPU"]]}
                book(new[name])
                idle[address] -= need["CPU"]
                break
        else:
            return None
    claims.update(new)
    return [(new[name]["worker"], new[name]["gpus"]) for name in names]


def give_back(dask_scheduler: Any, names: list[str]) -> None:
    for name in names:
        vars(dask_scheduler).get("_torchgang_claims_1", {}).pop(name, None)


class _NodeHandler:
    """A handler for the worker's own server, which passes calls on to a node's host.

    It is also a plug-in, as a worker that closes waits for those while its server still answers.
    """

    def __init__(self, host: Any, threads: int, grace: float) -> None:
        self.host, self.missing, self._grace = host, threads, grace
        self.occupied, self.left = asyncio.Event(), threading.Event()
        self._latest: dict[str, tuple[int, asyncio.Future[Any]]] = {}  # by method

    def count_thread(self) -> None:
        self.missing -= 1
        if not self.missing:
            self.occupied.set()

    def let_workers_save(self) -> None:
        self.host.give_notice("its Dask worker is retiring")
        deadline = time.monotonic() + self._grace + _LEAVING_TIME
        while self.host.runs and time.monotonic() < deadline:
            time.sleep(0.1)

    async def teardown(self, worker: Any) -> None:
        await asyncio.to_thread(self.let_workers_save)
        await asyncio.sleep(1)  # for the agent's last words to be read

    async def handle(self, method: str, args: list[Any], number: int) -> dict[str, Any]:
        """A call that is repeated, with its number, is carried out once."""
        if method == "occupied":
            try:
                return {"value": await asyncio.wait_for(self.occupied.wait(), *args)}
            except asyncio.TimeoutError:
                return {"value": False}
        if method not in self._latest or self._latest[method][0] != number:
            self._latest[method] = number, asyncio.ensure_future(getattr(self.host, method)(*args))
        return {"value": await asyncio.shield(self._latest[method][1])}


def add_handler(dask_worker: Any, name: str, host: type, threads: int, grace: float) -> None:
    node = dask_worker.plugins[name] = _NodeHandler(host(), threads, grace)
    dask_worker.handlers[name] = node.handle


def occupy(name: str) -> None:
    """Keep a thread from other work, and end the agent when this task is cancelled, as a lost client's is."""
    from distributed import get_worker

    worker: Any = get_worker()
    if (handler := worker.handlers.get(name)) is None:
        return
    node, key = handler.__self__, worker.get_current_task()
    worker.loop.add_callback(node.count_thread)
    while not node.left.wait(0.1) and worker.status.name in _AT_WORK:
        if getattr(worker.state.tasks.get(key), "state", None) != "executing":
            break
    if worker.status.name in _AT_WORK:
        worker.loop.add_callback(worker.plugins.pop, name, None)
    else:
        node.let_workers_save()
    node.left.set()
    node.host.hang_up()
    # Calls may still be on their way, and the worker logs an error for each that has no handler.
    worker.loop.add_callback(worker.loop.call_later, 30, worker.handlers.pop, name, None)
