"""Raw access to tensor storage, so that moving a tensor needs no second copy of it."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import IO, Any, cast

from torchgang._serialize import old_names

# From the device that a tensor was on, to the one that it is loaded onto.
Placement = Callable[[str], str]

FULL_STATE_DICT = (
    "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)) "
    "from torch.distributed.checkpoint.state_dict, called on every rank"
)
_PIECE = 16 << 20  # what a GPU's storage takes of host memory on its way


def split_storage(value: object) -> tuple[Any, str] | None:
    """The untyped storage and the dtype's name if `value` is a storage. Never imports torch."""
    module = sys.modules.get("torch.storage")
    if module is None:
        return None
    if isinstance(value, module.TypedStorage):
        untyped, dtype = value._untyped_storage, str(value.dtype).removeprefix("torch.")
    elif isinstance(value, module.UntypedStorage):
        untyped, dtype = value, "uint8"  # as torch's own pickles load it
    else:
        return None
    return None if untyped.device.type == "meta" else (untyped, dtype)


def memory_of(storage: Any) -> memoryview:
    """The bytes of a CPU storage, valid while the storage lives."""
    import ctypes

    if storage.nbytes() == 0:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def pieces(storage: Any) -> Iterator[memoryview]:
    """The bytes of a storage on any device. Each piece is valid until the next is asked for."""
    if storage.device.type != "cuda":
        on_cpu = storage.cpu()
        yield memory_of(on_cpu)
        return
    for on_gpu, on_cpu in _staged(storage):
        yield memory_of(on_cpu.copy_(on_gpu))


def read_storage(size: int, device: str, fill: Callable[[memoryview], object]) -> Any:
    """A new storage, whose bytes `fill` supplies in order."""
    import torch

    storage = torch.UntypedStorage(size, device=device)
    if device == "cpu":
        fill(memory_of(storage))
        return storage
    for on_gpu, on_cpu in _staged(storage):
        fill(memory_of(on_cpu))
        on_gpu.copy_(on_cpu)
    return storage


def _staged(storage: Any) -> Iterator[tuple[Any, Any]]:
    """Each piece of a GPU's storage, with as much of one buffer in host memory."""
    import torch

    size = storage.nbytes()
    buffer = torch.UntypedStorage(min(size, _PIECE), device="cpu")
    for start in range(0, size, _PIECE):
        length = min(_PIECE, size - start)
        yield storage[start : start + length], buffer[0:length]


def where_it_was(saved_on: str) -> str:
    """The same GPU if this process has it, else the CPU."""
    import torch

    kind, _, index = saved_on.partition(":")
    present = kind == "cuda" and torch.cuda.is_available() and int(index or 0) < torch.cuda.device_count()
    return saved_on if present else "cpu"


def is_dtensor(value: object) -> bool:
    return "DTensor" in distributed_bases(cast(Hashable, type(value)))


def is_sharded_model(value: object) -> bool:
    return "FSDPModule" in distributed_bases(cast(Hashable, type(value)))


def is_part(value: Any) -> bool:
    """Whether it is one rank's part of a tensor that is spread over several."""
    if is_dtensor(value):
        sizes = value.device_mesh.shape
        return any(
            size > 1 and not how.is_replicate() for size, how in zip(sizes, value.placements, strict=True)
        )
    return "ShardedTensor" in distributed_bases(cast(Hashable, type(value)))


@functools.lru_cache(256)
def distributed_bases(kind: Any) -> list[str]:
    """By name, because these classes have moved between releases of torch."""
    return [base.__name__ for base in kind.__mro__ if str(base.__module__).startswith("torch.distributed.")]


def with_dtype(storage: Any, dtype: str) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=getattr(torch, dtype), _internal=True)


def torch_load(file: IO[bytes], map_location: object) -> Any:
    """Open a checkpoint, whichever release has written it."""
    import torch

    return torch.load(file, map_location=map_location, pickle_module=old_names, weights_only=False)


def load_on_cpu(file: IO[bytes]) -> Any:
    return torch_load(file, "cpu")
