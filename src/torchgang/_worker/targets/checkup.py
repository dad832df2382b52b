"""What the workers of `torchgang doctor` run."""

import datetime
import os
import platform
import socket
import sys
import time
import warnings
from typing import Any

from torchgang._os import memory
from torchgang._os.devices import ask_driver, has_nvidia_card, visible_gpus
from torchgang._worker.checkpoints.api import load_checkpoint, save_checkpoint
from torchgang._worker.context import context
from torchgang._worker.group import join_group

TIMEOUT = 15.0
_CPU_BYTES, _GPU_BYTES = 8 << 20, 128 << 20
_MEASURING_TIME = 0.5


def examine() -> dict[str, Any]:
    try:
        import torch
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        problem = f"{sys.executable} cannot import torch: {reason}"
        return {"host": socket.gethostname(), "torch_problem": problem}

    gpus, problem = _try_gpus(torch)
    return {
        "host": socket.gethostname(),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "shared_memory": _free_shared_memory(),
        "offered": len(visible_gpus(os.environ)),
        "driver_problem": _driver_problem(),
        "gpus": gpus,
        "gpu_problem": problem,
    }


def _free_shared_memory() -> int:
    if memory.SHARED is None:  # then it has no limit of its own
        return memory.available()
    room = memory.shared_room()
    return room[1] if room and os.access(memory.SHARED, os.W_OK) else 0


def _driver_problem() -> str:
    """Nodes without GPUs often have `nvidia-smi` too."""
    if "CUDA_VISIBLE_DEVICES" in os.environ and not visible_gpus(os.environ):
        return ""
    problem = ask_driver()[1]
    no_card = "couldn't communicate" in problem and not has_nvidia_card()
    return "" if no_card or problem.startswith("No devices") else problem


def _try_gpus(torch: Any) -> tuple[list[str], str]:
    """The names of those that torch sees, and why it cannot use them."""
    if not torch.version.cuda and not getattr(torch.version, "hip", None):
        return [], f"torch {torch.__version__} is built without CUDA. Install a CUDA build there"
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
            torch.ones(2, device=context().device if names else "cuda").sum().item()
        except Exception as error:
            reason = str(said[0].message if said else error).partition("\n")[0].rstrip(".")
            advice = f"Check `nvidia-smi` there, and that its driver suits CUDA {torch.version.cuda}"
            return [], f"{reason}. {advice}"
    return names, ""


def exercise() -> dict[str, Any]:
    join_group("auto", datetime.timedelta(seconds=TIMEOUT))
    found = _reduce()
    try:
        return {**found, "device": context().device, "training_problem": _train()}
    except Exception as error:
        return {**found, "training_problem": f"{type(error).__name__}: {str(error).splitlines()[0]}"}


def _train() -> str:
    """A step that needs cuDNN and cuBLAS on a GPU, and a checkpoint of its result."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(24, 1)), torch.rand(16, 2, 8)
    gradients = []
    for device in ("cpu", context().device):
        loss = model.to(device)(data.to(device)).square().mean()
        gradients.append(torch.autograd.grad(loss, model[0].weight)[0])
    if not torch.allclose(gradients[0], gradients[1].cpu(), atol=1e-2):
        return "its gradients differ from the CPU's"
    if context().rank == 0 and not (save_checkpoint(gradients[1]) and load_checkpoint().equal(gradients[1])):
        return "a checkpoint did not come back as it was saved"
    return ""


def _reduce() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    backend, ranks = str(dist.get_backend()), context().world_size
    device = context().device if backend == "nccl" else "cpu"
    size = _GPU_BYTES if backend == "nccl" else _CPU_BYTES
    times, right, go_on = list[float](), True, torch.ones(1, device=device)
    while go_on.item():
        values = torch.full([size // 4], float(context().rank % 2), device=device)
        start = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # waits for the GPU
        times.append(time.perf_counter() - start)
        right &= bool((values == ranks // 2).all())
        dist.broadcast(go_on.fill_(sum(times[1:]) < _MEASURING_TIME and len(times) < 20), 0)
    # As NCCL's own tests count it: what crosses each link.
    bandwidth = size * 2 * (ranks - 1) / ranks / min(times)
    return {"backend": backend, "right": right, "size": size, "seconds": min(times), "bandwidth": bandwidth}
