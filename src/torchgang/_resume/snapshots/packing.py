"""A section of a snapshot: the bytes of its tensors, and then pickles that refer to them by number.

`torch.save` would take some 40 microseconds for each tensor, and a snapshot may be taken at every step.
"""

import ctypes
import io
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import torch

from torchgang._resume.peers import to_bytes
from torchgang._serialize import old_names, sharded
from torchgang._worker import gpu

ALIGNMENT = 64
_CACHED = 1 << 19  # so many bytes are summed at a time, while the processor still has them
_FOOTER = struct.Struct("!Q")  # where the index begins


class Replicas:
    """The tensors that are in the stripes, and their numbers there."""

    def __init__(self, tensors: Sequence[torch.Tensor] = ()) -> None:
        self.tensors, self._marks = tensors, _marks(tensors)
        self.by_id = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.by_address = {tensor.data_ptr(): number for number, tensor in enumerate(tensors)}

    def are(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._marks == _marks(tensors)


def _marks(tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    return [(id(tensor), tensor.data_ptr(), tensor.nbytes) for tensor in tensors]


def _tensor(number: int, in_stripes: bool) -> Any:
    """Stands for a tensor in a pickle. Its name is part of the format."""
    raise pickle.UnpicklingError("only a section can open its pickles")


class Packer:
    """Values are pickled as they are added. Their tensors are read by `write`."""

    def __init__(self, replicas: Replicas | None = None) -> None:
        self._replicas = replicas or Replicas()
        self._tensors: list[torch.Tensor] = []
        self._table: list[tuple[Any, ...]] = []
        self._pickles: dict[str, bytes] = {}
        self._end = 0
        self._index = b""

    def add(self, name: str, value: object) -> None:
        _Pickler(file := io.BytesIO(), self).dump(value)
        self._pickles[name] = file.getvalue()

    def add_tensor(self, tensor: torch.Tensor) -> int:
        strides = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        device = "cpu" if tensor.is_cpu else tensor.device.type
        self._table.append((self._end, tensor.dtype, tuple(tensor.shape), strides, device))
        self._tensors.append(tensor)
        self._end += _aligned(tensor.nbytes)
        return len(self._tensors) - 1

    def reduce(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            pieces = sharded.split(value)
            return NotImplemented if pieces is None else (_same, (pieces,))
        if id(value) in self._replicas.by_id:
            return _tensor, (self._replicas.by_id[id(value)], True)
        if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
            return NotImplemented
        number = self._replicas.by_address.get(value.data_ptr())
        if number is not None and _is_alias(value, self._replicas.tensors[number]):
            return _tensor, (number, True)
        return _tensor, (self.add_tensor(value), False)

    def finish(self) -> int:
        """Returns the size."""
        self._index = pickle.dumps((self._table, self._pickles), 5)
        return _aligned(self._end + len(self._index) + _FOOTER.size)

    def write(self, memory: torch.Tensor) -> int:
        """Returns the checksum. `memory` has as many bytes as `finish` has said."""
        base, total, summed = memory.data_ptr(), 0, 0
        for tensor, (offset, dtype, shape, strides, device) in zip(self._tensors, self._table, strict=True):
            if offset - summed >= _CACHED:
                total, summed = total + checksum(memory[summed:offset]), offset
            if device == "cpu" and strides is None and not (dtype.is_complex or tensor.is_neg()):
                ctypes.memmove(base + offset, tensor.data_ptr(), tensor.nbytes)
            else:
                _view(memory, offset, dtype, shape).copy_(tensor.detach())
        tail = self._index.ljust(len(memory) - self._end - _FOOTER.size, b"\0") + _FOOTER.pack(self._end)
        ctypes.memmove(base + self._end, tail, len(tail))
        return (total + checksum(memory[summed:])) % 2**64


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        super().__init__(file, 5)
        self._packer = packer

    def reducer_override(self, value: Any) -> Any:
        return self._packer.reduce(value) if isinstance(value, torch.Tensor) else NotImplemented


class Section:
    """What a `Packer` has written."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory
        (start,) = _FOOTER.unpack(to_bytes(memory[-_FOOTER.size :]))
        self._table, self._pickles = pickle.loads(to_bytes(memory[start:]))
        self._in_stripes: dict[int, tuple[Section, int]] = {}

    def use_stripes(self, stripes: list["Section"]) -> None:
        for stripe in stripes:
            numbers = stripe.get("numbers", copy=False)
            self._in_stripes.update({number: (stripe, place) for place, number in enumerate(numbers)})

    def get(self, name: str, copy: bool) -> Any:
        """With `copy`, tensors are new, and on the worker's device. Else they are views of the snapshot."""

        def tensor(number: int, in_stripes: bool) -> torch.Tensor:
            section, number = self._in_stripes[number] if in_stripes else (self, number)
            return section._read(number, copy)

        class Unpickler(old_names.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return tensor if found is _tensor else found

        return Unpickler(io.BytesIO(self._pickles[name])).load()

    def _read(self, number: int, copy: bool) -> torch.Tensor:
        offset, dtype, shape, strides, device = self._table[number]
        view = _view(self._memory, offset, dtype, shape)
        if not copy:
            return view
        device = gpu.own_device_for(device) if device == "cuda" else device
        return torch.empty_strided(shape, strides or view.stride(), dtype=dtype, device=device).copy_(view)


def checksum(memory: torch.Tensor) -> int:
    """A sum, which runs at the speed of memory. A CRC would take twice as long as the copy."""
    return int(memory.view(torch.int64).sum()) % 2**64 if len(memory) else 0


def _same(value: object) -> object:
    """Its name is part of the format."""
    return value


def _is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.stride(), one.dtype) == (other.shape, other.stride(), other.dtype)


def _view(memory: torch.Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    return memory[offset : offset + size].view(dtype).view(shape)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
