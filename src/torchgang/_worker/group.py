"""The `backend` option."""

from __future__ import annotations

import warnings

from torchgang._worker.context import context


def best_backend() -> str:
    """NCCL refuses two ranks on one GPU."""
    import torch

    place, gpus = context(), torch.cuda.device_count() if torch.cuda.is_available() else 0
    own_gpu = place.device != "cpu" and gpus >= place.local_world_size
    return "nccl" if own_gpu and torch.distributed.is_nccl_available() else "gloo"


def join_group(backend: str | None) -> None:
    if backend is None:
        return
    import torch
    import torch.distributed as dist

    place = context()
    on_gpu = place.device != "cpu" and torch.cuda.is_available()
    backend = best_backend() if backend == "auto" else backend
    if on_gpu:
        torch.cuda.set_device(place.device)
    if backend == "rpc":
        from torch.distributed import rpc

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using a Backend")  # torch's complaint about itself
            rpc.init_rpc(place.name, rank=place.rank, world_size=place.world_size)
    else:
        dist.init_process_group(backend)
