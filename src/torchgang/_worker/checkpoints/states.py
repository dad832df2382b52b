"""Turning a state into the bytes of a checkpoint, which plain `torch.load` opens, and back."""

from __future__ import annotations

import pickle
import types
from typing import Any

from torchgang._serialize import tensors
from torchgang._spec.errors import UsageError
from torchgang._worker import gpu


def write(state: Any, file: Any, *, whole: bool = False) -> None:
    """`torch.save` into the file that `transfer.save` hands out. `whole` refuses parts of tensors."""
    import torch

    torch.save(state, file, _WHOLE_TENSORS_ONLY if whole else pickle)


def read(path: str, map_location: object = None) -> Any:
    """Without `map_location`, CUDA tensors go to this worker's own device."""
    with open(path, "rb") as file:
        return tensors.torch_load(file, map_location or _ToOwnDevice())


class _ToOwnDevice(dict[Any, Any]):
    """A mapping, because torch refuses a function as the `map_location` of tensor subclasses."""

    def get(self, saved_on: Any, default: Any = None, /) -> str:
        return gpu.own_device_for(str(saved_on))


class _RefusesParts(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if tensors.is_part(value) or tensors.is_sharded_model(value):
            raise UsageError(
                "This state has sharded tensors, so every rank would load rank 0's part. Call "
                "save_checkpoint(state, per_rank=True) on every rank, or save the full state dict:\n"
                + tensors.FULL_STATE_DICT
            )
        return NotImplemented


_WHOLE_TENSORS_ONLY = types.SimpleNamespace(__name__="pickle", Pickler=_RefusesParts)
