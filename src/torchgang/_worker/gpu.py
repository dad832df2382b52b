"""A worker's use of its GPU. Nothing here starts CUDA in a worker that would not have started it."""

import os
import socket
import sys
from collections.abc import Callable

from torchgang._os.devices import visible_gpus
from torchgang._worker.channel import current
from torchgang._worker.context import context


def own_device_for(saved_on: str) -> str:
    """Where a tensor of an argument or a checkpoint goes."""
    import torch

    if not saved_on.startswith("cuda") or not torch.cuda.is_available():
        return "cpu"
    channel = current()
    if channel and not {"LOCAL_RANK", "TORCHGANG_DEVICE"} & os.environ.keys():  # as under torch's spawn
        return f"cuda:{channel.rank % torch.cuda.device_count()}"
    return context().device


def when_started(callback: Callable[[], object]) -> None:
    """Call back as torch starts CUDA, or now if it has. Torch must have been imported."""
    torch = sys.modules["torch"]
    if torch.backends.cuda.is_built():
        torch.cuda._lazy_call(callback)


def select() -> None:
    """Make the worker's own GPU the current one, when it first uses any. A context takes time and memory."""
    import torch

    def set_device() -> None:
        index = torch.device(context().device).index
        if index is not None and index < torch.cuda.device_count():  # the target may have hidden some
            torch.cuda.set_device(index)

    when_started(set_device)


def identity() -> str | None:
    """What tells this worker's GPU from those of other ranks. None if it has none that NCCL can use."""
    import torch

    if os.environ.get("TORCHGANG_DEVICE") == "cpu" or not torch.cuda.is_available():
        return None
    index = torch.device(context().device).index
    card = torch.cuda.get_device_properties(index)
    if "MIG" in card.name or not torch.distributed.is_nccl_available():
        return None
    # An older torch knows no UUID. NCCL takes ranks with different NCCL_HOSTID for different machines.
    visible = visible_gpus(os.environ)[index : index + 1]
    name = getattr(card, "uuid", None) or (socket.gethostname(), visible, index)
    return f"{name} {os.environ.get('NCCL_HOSTID', '')}"


def require(need: str) -> None:
    """Raises with the cause if torch cannot use a GPU here."""
    import torch

    if not torch.backends.cuda.is_built():
        raise RuntimeError(
            f"{need}, but torch {torch.__version__} is built without CUDA. Install a CUDA build."
        )
    if context().device == "cpu":
        raise RuntimeError(f"{need}, but this worker has no GPU. With backend='auto' it runs without one.")
    torch.cuda.set_device(context().device)  # says itself what is wrong with the driver


def synchronize() -> None:
    """Wait for queued work: peers may need it, and its errors are this rank's."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return
    for index in filter(sys.modules["torch"]._C._cuda_hasPrimaryContext, range(cuda.device_count())):
        try:
            cuda.synchronize(index)
        except RuntimeError as error:
            raise RuntimeError(f"the work that it left on cuda:{index} has failed: {error}") from None
