"""Raw access to tensor storage, so that moving a tensor needs no second copy of it."""

from __future__ import annotations

import sys
from typing import IO, Any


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


def new_storage(size: int) -> Any:
    import torch

    return torch.UntypedStorage(size, device="cpu")


def to_device(storage: Any, saved_on: str, own_device: str | None) -> Any:
    """Move CUDA data back to a GPU if this process has that one, else leave it on the CPU."""
    import torch

    if not saved_on.startswith("cuda") or not torch.cuda.is_available():
        return storage
    device = torch.device(own_device or saved_on)
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        return storage
    return storage.cuda(device)


def with_dtype(storage: Any, dtype: str) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=getattr(torch, dtype), _internal=True)


def load_on_cpu(file: IO[bytes]) -> Any:
    import torch

    return torch.load(file, map_location="cpu", weights_only=False)
