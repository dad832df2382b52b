"""Turning a state into the bytes of a checkpoint, which plain `torch.load` opens, and back."""

from __future__ import annotations

import io
import pickle
import types
import zlib
from collections.abc import Callable
from typing import Any

from torchgang._serialize import old_names, tensors
from torchgang._spec.errors import UsageError
from torchgang._worker import gpu
from torchgang._worker.checkpoints import zips


def write(state: Any, file: Any, *, whole: bool = False) -> None:
    """`torch.save` into the file that `transfer.save` hands out. `whole` refuses parts of tensors."""
    import torch

    pickler = _RefusesParts if whole else _Sealing
    with zips.crcs_left_to_node(file, torch.serialization) as target:
        torch.save(state, target, types.SimpleNamespace(__name__="pickle", Pickler=pickler))


def read(path: str, map_location: object = None, verify: Callable[[], object] = lambda: None) -> Any:
    """Without `map_location`, CUDA tensors go to this worker's own device.

    `verify` is that of `Stored.read`. It is called first unless the pickle is whole by its own checksum.
    """
    import torch

    class Unpickler(old_names.Unpickler):
        def __init__(self, file: Any, **options: Any) -> None:
            if not _is_sealed(file):
                verify()
            super().__init__(file, **options)

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    pickles = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=load)
    with open(path, "rb") as file:
        if file.read(4) != b"PK\3\4":  # torch would take it for one of its older formats
            verify()
        file.seek(0)
        return torch.load(file, map_location or _ToOwnDevice(), pickles, weights_only=False)


class _ToOwnDevice(dict[Any, Any]):
    """A mapping, because torch refuses a function as the `map_location` of tensor subclasses."""

    def get(self, saved_on: Any, default: Any = None, /) -> str:
        return gpu.own_device_for(str(saved_on))


class _Sealing(pickle.Pickler):
    """It puts the pickle's checksum after its end, where no unpickler looks."""

    def __init__(self, file: Any, *args: Any, **options: Any) -> None:
        super().__init__(file, *args, **options)
        self._file = file

    def dump(self, value: Any) -> None:
        super().dump(value)
        if isinstance(self._file, io.BytesIO):
            self._file.write(_seal(self._file.getvalue()))


def _seal(data: bytes | memoryview) -> bytes:
    return b"torchgang %08x" % zlib.crc32(data)


def _is_sealed(file: Any) -> bool:
    data, size = memoryview(file.getvalue() if isinstance(file, io.BytesIO) else b""), len(_seal(b""))
    return data[-size:] == _seal(data[:-size])


class _RefusesParts(_Sealing):
    def reducer_override(self, value: object) -> Any:
        if tensors.is_part(value) or tensors.is_sharded_model(value):
            raise UsageError(
                "This state has sharded tensors, so every rank would load rank 0's part. Call "
                "save_checkpoint(state, per_rank=True) on every rank, or save the full state dict:\n"
                + tensors.FULL_STATE_DICT
            )
        return NotImplemented
