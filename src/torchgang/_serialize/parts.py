"""The parts of a checkpoint, mapped into memory and opened without a process group."""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchgang._serialize import old_names, sharded, tensors
from torchgang._serialize.sharded import MismatchError, Pieces
from torchgang._spec.errors import Error

ABSENT: Any = object()


class Parts:
    """Opens each part when it is first needed. Sharded tensors are `Pieces` in it."""

    def __init__(self, path: Callable[[int], str], order: Sequence[int], place: tensors.Placement) -> None:
        self.order = order  # in which to look for pieces
        self._path, self._place = path, place
        self._opened: dict[int, Any] = {}
        self._saved_on: dict[int, str] = {}  # by the address of a storage
        self.has_pieces = False  # in those opened so far

    def open(self, index: int) -> Any:
        if index not in self._opened:
            self._opened[index] = self._load(self._path(index))
        return self._opened[index]

    def close(self) -> None:
        """Let go of the files now. The garbage collector may not come by for long."""
        self._opened.clear()

    def device_for(self, tensor: Any) -> str:
        with contextlib.suppress(RuntimeError):  # sparse tensors have no storage
            return self._place(self._saved_on.get(tensor.untyped_storage().data_ptr(), "cpu"))
        return self._place("cpu")

    def _load(self, path: str) -> Any:
        import torch

        parts = self

        class Unpickler(old_names.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
                    return functools.partial(parts._rebuild, found)
                if isinstance(found, type) and "DeviceMesh" in tensors.distributed_bases(found):
                    return _without_groups(found)
                return found

            def load(self) -> Any:
                storage_for = self.persistent_load

                def note_device(saved: Any) -> Any:
                    storage = storage_for(saved)
                    parts._saved_on[storage._untyped_storage.data_ptr()] = saved[3]
                    return storage

                self.persistent_load = note_device  # type: ignore[method-assign]
                return super().load()

        module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
        return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False, mmap=True)

    def _rebuild(self, as_usual: Any, make: Any, kind: Any, args: Any, state: Any) -> Any:
        bases = tensors.distributed_bases(kind)
        if "ShardedTensor" in bases:
            self.has_pieces = True
            return sharded.from_shards(*state[:2])
        if "DTensor" not in bases:
            return as_usual(make, kind, args, state)
        self.has_pieces = True
        fields = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
        local, spec = fields["_local_tensor"], fields["_spec"]
        local = getattr(local, "elem", local).detach()  # it may be wrapped as the result of a collective
        return sharded.from_mesh(
            local, spec.shape, spec.mesh.shape, spec.mesh.get_coordinate(), spec.placements
        )


@functools.cache
def _without_groups(mesh: type) -> type:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    return type(mesh.__name__, (mesh,), {"__setstate__": set_state})


class Saved:
    """One place in the saved state, such as `state['model']`, in every part."""

    def __init__(self, parts: Parts, main: int, name: str, find: Callable[[int], Any]) -> None:
        self.parts, self.name = parts, name
        self.in_part = functools.cache(find)
        self._main = main  # the part that gives all that is not sharded
        self.value = self.in_part(main)

    def __getitem__(self, key: Any) -> Saved:
        return self.child(key, self._main)

    def child(self, key: Any, main: int) -> Saved:
        def find(index: int) -> Any:
            value = self.in_part(index)
            if isinstance(value, list | tuple) and isinstance(key, int):
                return value[key] if key < len(value) else ABSENT
            return (children(value) or {}).get(key, ABSENT)

        return Saved(self.parts, main, f"{self.name}[{key!r}]", find)

    def as_state_dict(self) -> Saved:
        """An object may have been pickled whole."""

        def find(index: int) -> Any:
            value = self.in_part(index)
            return value.state_dict() if is_stateful(value) else value

        return Saved(self.parts, self._main, self.name, find)

    def pieces(self) -> Iterator[Pieces]:
        if not isinstance(self.value, Pieces):
            return iter([sharded.whole(self.value)])
        found = map(self.in_part, self.parts.order)
        return (each for each in found if isinstance(each, Pieces))

    def misfit(self, why: object) -> Error:
        return Error(f"The checkpoint does not fit at {self.name}: {why}. Nothing has been loaded.")

    def assemble(self, like: Any = None) -> Any:
        """A new tensor. Without `like` it is whole."""
        try:
            made = sharded.assemble(self.pieces(), like)
        except MismatchError as error:
            raise self.misfit(error) from None
        if like is not None:
            return made
        blocks = (block for each in self.pieces() for _, block in each.blocks)
        return made.to(self.parts.device_for(next(blocks, made)))

    def copy(self, tensor: Callable[[Saved], Any] | None = None, *, merge: bool = False) -> Any:
        """The value, apart from the files. `tensor` may make each tensor, or leave that by returning None.

        With `merge`, dicts get the keys of all parts.
        """
        value = self.value
        if is_tensor(value) and tensor and (made := tensor(self)) is not None:
            return made
        if isinstance(value, Pieces):
            return self.assemble()
        inner, merges = children(value), merge and isinstance(value, dict)
        if inner is None or not (merges or any(map(is_tensor, leaves(value)))):
            return self._deep_copy()
        mains = dict.fromkeys(inner, self._main)
        if merges:
            for index in self.parts.order:
                for key in children(self.in_part(index)) or ():
                    mains.setdefault(key, index)
        made = {key: self.child(key, main).copy(tensor, merge=merge) for key, main in mains.items()}
        return with_children(value, made)

    def _deep_copy(self) -> Any:
        import torch

        if type(self.value) is torch.Tensor:  # a deep copy would take all of a storage that it is a view of
            made = self.value.detach().to(self.parts.device_for(self.value), copy=True)
            return made.requires_grad_(self.value.requires_grad)
        memo: dict[int, Any] = {}
        made = copy.deepcopy(self.value, memo)
        for original in memo.get(id(memo), ()):
            if isinstance(original, Pieces):
                raise self.misfit(
                    f"it is a pickled {type(self.value).__name__} with sharded tensors. Save its state_dict()"
                )
            if isinstance(original, torch.Tensor) and (device := self.parts.device_for(original)) != "cpu":
                memo[id(original)].data = original.data.to(device)
        return made


def is_tensor(value: object) -> bool:
    import torch

    return isinstance(value, torch.Tensor | Pieces)


def is_stateful(value: object) -> bool:
    kind = type(value)  # not the instance, whose __getattr__ may make up anything
    return callable(getattr(kind, "state_dict", None)) and callable(getattr(kind, "load_state_dict", None))


def children(value: Any) -> dict[Any, Any] | None:
    """What a plain container holds, by key, index or attribute."""
    if is_stateful(value) or isinstance(value, Pieces | type):
        return None
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return dict(enumerate(value))
    of_dataclass = getattr(type(value), "__dataclass_params__", None)
    is_record = of_dataclass is not None and not of_dataclass.frozen
    if is_record or isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return getattr(value, "__dict__", None)
    return None


def with_children(container: Any, new: dict[Any, Any]) -> Any:
    """A copy of the container, with other values."""
    if isinstance(container, list | tuple):
        return getattr(container, "_make", type(container))(new.values())
    made = copy.copy(container)
    for key, value in new.items():
        (made if isinstance(made, dict) else vars(made))[key] = value
    return made


def leaves(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """What the containers hold, less numbers and texts, of which there may be millions."""
    seen = set() if seen is None else seen
    if (inner := children(value)) is None:
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for each in inner.values():
            if type(each) not in (int, float, str):
                yield from leaves(each, seen)
