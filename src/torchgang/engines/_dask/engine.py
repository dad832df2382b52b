import functools
import itertools
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torchgang._spec.checks import refuse
from torchgang._spec.errors import PlacementError, UsageError, require
from torchgang.engines import Capabilities, JobOptions, Nodes, Pool, RemoteEngine, Resources, option
from torchgang.engines._options import text
from torchgang.engines._shared import packing
from torchgang.engines._shared.hosted import Call, Reservation, by_value, open_hosted
from torchgang.engines._shared.packing import Amounts
from torchgang.engines._shared.reasons import one_line


@dataclass(frozen=True)
class Dask(RemoteEngine):
    """The workers of a Dask cluster. A node takes one of a worker's threads for each of its CPUs.

    Args:
        client: A `distributed.Client`. Default: the current one.
        address: A scheduler to connect to instead.
        python: The nodes' interpreter. Default: that of Dask's workers.
        interface, ports, scratch: As for every `RemoteEngine`.
        start_timeout: Seconds to wait for busy workers.
    """

    client: Any = option(form="object")
    _: KW_ONLY
    address: str | None = option(check=text)
    _made: Any = field(default=None, init=False, repr=False, compare=False)

    capabilities = Capabilities(detaches=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.client is not None and not hasattr(self.client, "run_on_scheduler"):
            refuse("client", self.client, "give a distributed.Client. A scheduler's address goes in address=")
        if self.client is not None and self.address:
            raise UsageError("Dask takes a client or an address. Leave out one of them.")

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> Nodes:
        machines = self._machines(bool(options.gpus_per_worker))
        return _checked(packing.fewest_nodes(options, _need, machines), machines)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> Nodes:
        nodes = super().plan_app(roles, env)
        return _checked(nodes, self._machines(any(node.resources.gpus for node in nodes)))

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[Nodes]:
        nodes, machines = self.plan(options, env), self._machines(bool(options.gpus_per_worker))
        return packing.copies(nodes, [_need(node.resources) for node in nodes], machines)

    def open(self) -> Pool:
        return open_hosted(self, functools.partial(_Claim, self._client()))

    def _machines(self, with_gpus: bool) -> list[Amounts]:
        """List what the workers have. Those that see the same GPUs get equal parts of them."""
        client, side = self._client(), by_value("_dask/cluster_side")
        try:
            workers = client.run_on_scheduler(side["list_workers"])
            gpus = _gpus(client) if with_gpus else {}
        except Exception as error:
            raise PlacementError(f"Dask says: {one_line(error)}.") from error
        owners: dict[tuple[str, str], str] = {}
        for _ in range(max(map(len, gpus.values()), default=0)):
            for address in workers.keys() & gpus:
                free = (gpu for gpu in gpus[address] if (workers[address]["host"], gpu) not in owners)
                if (gpu := next(free, None)) is not None:
                    owners[workers[address]["host"], gpu] = address
        shares = list(owners.values())
        return [
            {"CPU": worker["CPU"], "memory": worker["memory"], "GPU": shares.count(address)}
            for address, worker in workers.items()
        ]

    def _client(self) -> Any:
        distributed = require("distributed", "on='dask'", "dask")
        client = self.client or self._made
        if client is None and not self.address:
            try:
                client = distributed.get_client()
            except ValueError:
                raise UsageError(
                    "There is no Dask client. Create a distributed.Client first, or name a scheduler: "
                    "Dask(address=...), or -o address=... on the command line."
                ) from None
        elif client is None:
            try:
                object.__setattr__(
                    self, "_made", client := distributed.Client(self.address, set_as_default=False)
                )
            except (OSError, ValueError) as error:
                raise PlacementError(f"Dask's scheduler cannot be reached: {error}") from error
        if client.asynchronous:
            raise UsageError("The Dask client is asynchronous. Give one made without asynchronous=True.")
        if client.status in ("closing", "closed"):
            raise PlacementError("The Dask client has been closed. Create a new one.")
        return client


def _need(resources: Resources) -> dict[str, int]:
    """Round a node's needs up to whole threads and whole GPUs."""
    wanted = {"CPU": math.ceil(resources.cpus or 1), "GPU": resources.gpus, "memory": resources.memory}
    return {name: amount for name, amount in wanted.items() if amount}


def _checked(nodes: Nodes, machines: Sequence[Amounts]) -> Nodes:
    if packing.fits(needs := [_need(node.resources) for node in nodes], machines):
        return nodes
    raise PlacementError(
        f"{packing.shortage(nodes, needs, machines, 'Dask worker')} (a thread counts as a CPU). Use fewer "
        "workers, share threads with a fractional cpus_per_worker, or scale up and call "
        "client.wait_for_workers."
    )


def _gpus(client: Any) -> dict[str, list[str]]:
    found: dict[str, list[str]] = client.run(by_value("_dask/cluster_side")["find_gpus"], on_error="ignore")
    return found


class _Claim(Reservation):
    """The scheduler keeps a ledger of all clients' claims, so no job holds a part and waits for another's."""

    def __init__(self, client: Any, resources: Sequence[Resources], avoid: frozenset[str]) -> None:
        self._avoid, self._grace = avoid, max(each.grace for each in resources)
        self._client, self._side = client, by_value("_dask/cluster_side")
        self._needs = [{"GPU": 0, "memory": 0, **_need(each)} for each in resources]
        token = os.urandom(6).hex()
        self._names = [f"torchgang_{token}_{index}" for index in range(len(resources))]
        self._places: list[tuple[str, list[str]]] | None = None
        self._numbers = itertools.count()
        self._tasks: dict[str, list[Any]] = {}
        self._gpus: tuple[float, dict[str, list[str]]] = -math.inf, {}

    def take(self, timeout: float) -> str | None:
        client = self._client
        if self._places is None:
            if any(need["GPU"] for need in self._needs) and time.monotonic() > self._gpus[0] + 10:
                self._gpus = time.monotonic(), _gpus(client)
            wish = {"client": client.id, "names": self._names, "needs": self._needs, "gpus": self._gpus[1]}
            hosts = client.run(socket.gethostname, on_error="ignore") if self._avoid else {}
            bad = [worker for worker, host in hosts.items() if host in self._avoid]
            self._places = client.run_on_scheduler(self._side["claim"], **wish, avoid=bad)
            if self._places is None:
                time.sleep(timeout)
                return "waiting for Dask workers that are missing, or that other torchgang jobs hold"
            for name, need, (worker, _) in zip(self._names, self._needs, self._places, strict=True):
                self._occupy(name, need["CPU"], worker)
        if all(self._call(index, "occupied", timeout) for index in range(len(self._names))):
            return None
        return "waiting for tasks to end on the Dask workers"

    def _occupy(self, name: str, threads: int, worker: str) -> None:
        host = by_value("_shared/host")["AgentParent"]
        self._client.run(
            self._side["add_handler"],
            name=name,
            host=host,
            threads=threads,
            grace=self._grace,
            workers=[worker],
        )
        keys = [f"torchgang-{name[10:]}_{number}" for number in range(threads)]
        submit = functools.partial(self._client.submit, self._side["occupy"], name, workers=[worker])
        self._tasks[name] = [submit(key=key, priority=1 << 30) for key in keys]

    def _call(self, index: int, method: str, *args: object) -> Any:
        """Call a node's handler by way of the scheduler, as a client often cannot reach the workers."""
        assert self._places is not None
        message = {"op": self._names[index], "method": method, "args": args, "number": next(self._numbers)}
        if self._client.scheduler is None:
            raise ConnectionError("the client has been closed")
        worker = self._places[index][0]
        send = functools.partial(self._client.sync, self._client.scheduler.proxy, msg=message, worker=worker)
        try:
            return send().get("value")
        except OSError:
            if not self._has_retired(worker):
                raise
        return send().get("value")

    def _has_retired(self, worker: str) -> bool:
        """The scheduler then cuts the calls that are under way, though the worker still answers."""
        events = self._client.get_events(worker) if self._client.status == "running" else ()
        return any(event.get("expected") or event.get("action") == "retired" for _, event in events)

    def open(self, index: int) -> tuple[Call, dict[str, str], Callable[[], object]]:
        assert self._places is not None
        gpus = self._places[index][1]
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        return functools.partial(self._call, index), env, lambda: self._give_back([self._names[index]])

    def _give_back(self, names: list[str]) -> None:
        self._client.cancel([task for name in names for task in self._tasks.pop(name, ())])
        self._client.run_on_scheduler(self._side["give_back"], names=names)

    def free(self) -> None:
        if self._places is not None:
            self._give_back(self._names)

    def explain(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return "its Dask worker cannot be reached"
        return f"Dask says: {one_line(error)}"
