"""What samplers and iterables remember from pass to pass: a count, or a list that they shuffle in place."""

import contextlib
import io
import pickle
import sys
import zlib
from collections.abc import Collection, Iterator
from typing import Any

from torchgang._data.shard import Passes, Shard
from torchgang._resume.data.layers import fields, is_a, layers, notes

Values = dict[tuple[int, str], bytes]  # by layer and name

COUNTS = ("epoch", "iteration")
_ALWAYS = (*COUNTS, "seed", "initial_seed")  # a seed can be new in each process
_MOST_BYTES = 1 << 20  # of one value. They are stored at every step


class Attributes:
    """Only what has changed since the first loop over it began is kept. The program makes the rest again."""

    def __init__(self, data: Any) -> None:
        self._layers = layers(data)
        self._first: list[dict[str, tuple[type, int]]] = []
        for layer in self._layers:
            if "attributes" not in (noted := notes(layer)):
                noted["attributes"] = {name: (kind, zlib.crc32(value)) for name, kind, value in _of(layer)}
            self._first.append(noted["attributes"])

    def changed(self) -> Values:
        found = {}
        for key, kind, value in self._values():
            first_kind, digest = self._first[key[0]].get(key[1], (None, 0))
            if key[1] in _ALWAYS or (kind is first_kind and digest != zlib.crc32(value)):
                found[key] = value
        return found

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        before = {key: value for key, _, value in self._values()}
        yield
        self.restore(
            {key: before[key] for key, _, value in self._values() if before.get(key, value) != value}
        )

    def restore(self, values: Values, only: Collection[str] | None = None) -> None:
        for (number, name), pickled in values.items():
            holder = fields(self._layers[number]) if number < len(self._layers) else {}
            if name in holder and (only is None or name in only):
                if type(value := pickle.loads(pickled)) is type(holder[name]) is list:
                    holder[name][:] = value
                else:
                    holder[name] = value

    def _values(self) -> Iterator[tuple[tuple[int, str], type, bytes]]:
        for number, layer in enumerate(self._layers):
            yield from (((number, name), kind, value) for name, kind, value in _of(layer))


def _of(layer: Any) -> Iterator[tuple[str, type, bytes]]:
    remembers = _remembers(layer)
    for name, value in list(fields(layer).items()):
        is_kept = type(value) is int if name in _ALWAYS else remembers and _is_data(value)
        if is_kept:
            try:
                _DataPickler(file := _Limited()).dump(value)
            except (pickle.PicklingError, RuntimeError, TypeError):
                continue
            yield name, type(value), file.getvalue()


def _remembers(layer: Any) -> bool:
    """Not a dataset that is only indexed: what changes in it is a cache."""
    is_loader = is_a(layer, "torch.utils.data", "DataLoader") or "base_dataloader" in fields(layer)
    is_indexed = hasattr(type(layer), "__getitem__") and not is_a(
        layer, "torch.utils.data", "IterableDataset"
    )
    is_library = type(layer).__module__.startswith(("datasets.", "tqdm."))
    return not (is_loader or is_indexed or is_library or isinstance(layer, Passes | Shard))


def _is_data(value: Any) -> bool:
    is_array = is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor")
    return is_array or type(value) in (int, float) or isinstance(value, list | dict)


class _Limited(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise pickle.PicklingError
        return super().write(data)


class _DataPickler(pickle.Pickler):
    """Takes numbers, text and arrays. Equal ones give equal bytes, which a tensor's own pickle does not."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and value is torch.as_tensor:
            return NotImplemented
        if torch and type(value) is torch.Tensor:
            return torch.as_tensor, (value.numpy(),)
        module = str(getattr(value if callable(value) else type(value), "__module__", ""))
        is_data = module.partition(".")[0] in ("builtins", "collections", "numpy") and "random" not in module
        if not is_data or (not callable(value) and getattr(value, "nbytes", 0) > _MOST_BYTES):
            raise pickle.PicklingError
        return NotImplemented
