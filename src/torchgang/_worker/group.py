"""The `backend` option, and the defaults of every process group in a worker."""

import datetime
import os
import sys
import warnings
from typing import Any

from torchgang._worker import gpu
from torchgang._worker.context import context

_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def set_defaults(timeout: float | None) -> None:
    """Set the defaults of all groups, the user's own too. Torch must have been imported."""
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if version < (2, 13) and not os.environ.keys() & _RECORDER_SIZES:
        # The flight recorder names the collective of a hang. Later releases have it on.
        os.environ[_RECORDER_SIZES[version < (2, 8)]] = "2000"
    if timeout and (c10d := sys.modules.get("torch.distributed.distributed_c10d")):
        limit = datetime.timedelta(seconds=timeout)
        vars(c10d).update(default_pg_timeout=limit, default_pg_nccl_timeout=limit)


def join_group(backend: str, timeout: datetime.timedelta | None = None) -> None:
    import torch.distributed as dist

    place = context()
    if backend == "rpc":
        from torch.distributed import rpc

        gpu.select()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using a Backend")  # torch's complaint about itself
            rpc.init_rpc(place.name, rank=place.rank, world_size=place.world_size)
        return
    timeout = timeout or dist.distributed_c10d.default_pg_timeout
    rendezvous: dict[str, Any] = {}
    if backend == "auto":
        if os.environ.get("TORCHGANG_DEVICE", "cpu") != "cpu":
            gpu.require("gpus_per_worker gives it a GPU")
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        backend = _agree(dist.PrefixStore(f"torchgang/{place.attempt}", store), place.world_size)
        store = dist.PrefixStore("default_pg", store)
        rendezvous = {"store": store, "rank": place.rank, "world_size": place.world_size}
    if backend == "gloo":
        gpu.select()
        dist.init_process_group("gloo", timeout=timeout, **rendezvous)
        return
    gpu.require("NCCL needs a GPU")
    dist.init_process_group("cpu:gloo,cuda:nccl", timeout=timeout, **rendezvous)
    # Much code takes `get_backend() == "nccl"` to mean that its tensors belong on the GPU.
    groups = dist.distributed_c10d._world.pg_map
    groups[dist.group.WORLD] = (dist.Backend.NCCL, *groups[dist.group.WORLD][1:])


_agreed: str | None = None


def _agree(store: Any, ranks: int) -> str:
    """NCCL if every rank has a GPU of its own. No rank can tell that alone, so they ask the store, once."""
    global _agreed
    if _agreed is None:
        own = gpu.identity()
        if own is None or store.add(own, 1) > 1:
            store.set("backend", "gloo")
        elif store.add("gpus", 1) == ranks:
            store.set("backend", "nccl")
        _agreed = str(store.get("backend").decode())
    return _agreed
