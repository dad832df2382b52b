"""The kinds of objects that `tg.steps` keeps: how each gives its state, and takes it back."""

import collections
import random
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from torchgang._serialize import sharded


class Part:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    @property
    def kind(self) -> str:
        return type(self.value).__name__

    def get(self) -> Any:
        return self.value.state_dict()

    def set(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def layout(self) -> Any:
        """A state with a tensor in the place of each sharded one, which says how that lies on the ranks."""
        return self.get()

    def trained(self, state: Any) -> list[Any]:
        """The tensors of a state that every rank must have alike, if another rank is to take them over."""
        return []


class Model(Part):
    kind = "model"

    def __init__(self, name: str, value: Any) -> None:
        # A job that has shrunk to one worker may no longer wrap its model.
        while isinstance(value, torch.nn.parallel.DistributedDataParallel) or "_orig_mod" in value._modules:
            value = value._orig_mod if "_orig_mod" in value._modules else value.module
        super().__init__(name, value)

    def trained(self, state: Any) -> list[Any]:
        return [state.get(name) for name, _ in self.value.named_parameters()]


class Optimizer(Part):
    kind = "optimizer"

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        self.stepping = value  # inside wrappers, such as Accelerate's
        while isinstance(inner := getattr(self.stepping, "optimizer", None), torch.optim.Optimizer):
            self.stepping = inner
        # ZeroRedundancyOptimizer has no state of its own until one rank has collected all of it.
        self._local = value.optim if hasattr(value, "consolidate_state_dict") else value

    def get(self) -> Any:
        settings = [{**group, "params": None} for group in self.value.param_groups]
        return {**self._local.state_dict(), "outer": settings if self._local is not self.value else []}

    def set(self, state: Any) -> None:
        for group, settings in zip(self.value.param_groups, state.pop("outer"), strict=False):
            group.update(settings, params=group["params"])
        self._local.load_state_dict(state)

    def layout(self) -> Any:
        parameters = (each for group in self._local.param_groups for each in group["params"])
        return {"state": {number: _always(each) for number, each in enumerate(parameters)}}

    def trained(self, state: Any) -> list[Any]:
        return [value for values in state.get("state", {}).values() for value in values.values()]


class Tensors(Part):
    kind = "tensor"

    def get(self) -> Any:
        return [tensor.detach() for tensor in self.value]

    def set(self, state: Any) -> None:
        saved, own = ([tuple(tensor.shape) for tensor in tensors] for tensors in (state, self.value))
        if saved != own:
            raise ValueError(f"the shapes were {saved[:5]}, and are {own[:5]}")
        for tensor, saved_tensor in zip(self.value, state, strict=True):
            tensor.detach().copy_(saved_tensor)

    def trained(self, state: Any) -> list[Any]:
        return [saved for saved, own in zip(state, self.value, strict=False) if own.requires_grad]


class Generator(Part):
    def get(self) -> Any:
        if isinstance(self.value, random.Random):
            return self.value.getstate()
        return self.value.get_state() if hasattr(self.value, "get_state") else self.value.bit_generator.state

    def set(self, state: Any) -> None:
        if isinstance(self.value, random.Random):
            self.value.setstate(state)
        elif hasattr(self.value, "set_state"):
            self.value.set_state(state)
        else:
            self.value.bit_generator.state = state


class Values(Part):
    """A dict or a list of the loop's own. It changes in place, as the user's code holds it."""

    def __init__(self, name: str, value: Any, apart: Sequence[Any] = ()) -> None:
        super().__init__(name, value)
        self._apart = apart  # keys whose values are parts themselves

    def get(self) -> Any:
        if isinstance(self.value, list):
            return list(self.value)
        return {key: value for key, value in self.value.items() if key not in self._apart}

    def set(self, state: Any) -> None:
        if isinstance(self.value, list):
            self.value[:] = state
            return
        for key, saved in state.items():
            if type(present := self.value.get(key)) is list and type(saved) is list:
                present[:] = saved
            else:
                self.value[key] = saved


def parts_of(name: str, value: Any) -> Iterator[Part]:
    """`is_keepable` has passed the value."""
    if part := _single(name, value):
        yield part
    elif isinstance(value, MutableMapping):
        inner = {key: part for key, each in value.items() if (part := _single(f"{name}[{key!r}]", each))}
        yield Values(name, value, list(inner))
        yield from inner.values()
    elif isinstance(value, tuple) or (isinstance(value, list) and _are_objects(value)):
        for index, each in enumerate(value):
            yield from parts_of(f"{name}[{index}]", each)
    elif isinstance(value, list):
        yield Values(name, value)
    elif isinstance(value, torch.Tensor):
        yield Tensors(name, [value])


def is_keepable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_keepable, value))
    return (
        value is None or isinstance(value, MutableMapping | list | torch.Tensor) or bool(_single("", value))
    )


def rebuild(saved: Any, others: Sequence[Any], layout: Callable[[], Any]) -> Any:
    """Turn the pieces in a state into sharded tensors. `others` are the states of the other old ranks."""
    if isinstance(saved, sharded.Pieces):
        return sharded.assemble([saved, *others], layout())
    keys: Iterable[Any] = ()
    if isinstance(saved, dict | list):
        keys = list(saved) if isinstance(saved, dict) else range(len(saved))
    for key in keys:
        if isinstance(saved[key], sharded.Pieces | dict | list):
            theirs = [inner for other in others if (inner := _item(other, key)) is not None]
            saved[key] = rebuild(saved[key], theirs, lambda key=key: _item(layout(), key))  # type: ignore[misc]
    return saved


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return None


def _always(value: Any) -> dict[Any, Any]:
    return collections.defaultdict(lambda: value)


def _are_objects(values: list[Any]) -> bool:
    return bool(values) and all(_single("", each) for each in values)


def _single(name: str, value: Any) -> Part | None:
    if isinstance(value, torch.nn.Module):
        return Model(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return Optimizer(name, value)
    if isinstance(value, torch.Tensor):
        return Tensors(name, [value]) if value.requires_grad and value.is_leaf else None
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Part(name, value)
    is_numpys = type(value).__module__.startswith("numpy.random.") and hasattr(value, "normal")
    return Generator(name, value) if is_numpys or isinstance(value, torch.Generator | random.Random) else None
