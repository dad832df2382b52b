"""The part of `horovod.torch` that training code uses, on `torch.distributed`."""

import os
from typing import Any

import torch.distributed as dist

from torchgang._spec.errors import UsageError
from torchgang._worker.context import Context, context
from torchgang._worker.group import join_group
from torchgang.compat.horovod._agreement import HorovodInternalError, joined
from torchgang.compat.horovod._collectives import (
    Average,
    Compression,
    Max,
    Min,
    Product,
    Sum,
    allgather,
    allgather_object,
    allreduce,
    allreduce_,
    barrier,
    broadcast,
    broadcast_,
    broadcast_object,
    rank,
    size,
)
from torchgang.compat.horovod._optimizer import (
    DistributedOptimizer,
    broadcast_optimizer_state,
    broadcast_parameters,
)

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]

_SIZES_OF_OTHER_LAUNCHERS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def init() -> None:
    """Join the job's workers. With no launcher, this process is the only one."""
    if dist.is_initialized():
        return
    if "RANK" in os.environ:
        join_group("auto")
        return
    for name in _SIZES_OF_OTHER_LAUNCHERS:
        if (count := os.environ.get(name, "1")) != "1":
            raise UsageError(
                f"horovodrun or MPI has started this process ({name}={count}), so it cannot find its peers "
                f"and would train alone. Start it with `torchgang run --nproc-per-node {count}`."
            )
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def shutdown() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def is_initialized() -> bool:
    return bool(dist.is_initialized())


def local_rank() -> int:
    return _context().local_rank


def local_size() -> int:
    return _context().local_world_size


def cross_rank() -> int:
    return _context().node_rank


def cross_size() -> int:
    return _context().num_nodes


def _context() -> Context:
    joined()
    return context()


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"horovod.torch.{name} is not part of torchgang's replacement. Use torch.distributed for that: "
        "after hvd.init() its default group has all workers.",
        name=name,
    )
