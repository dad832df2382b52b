"""The kinds of objects that `tg.steps` keeps: how each gives its state, and takes it back."""

import collections
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from torchgang._resume.values import Original, entries_of, item
from torchgang._serialize import sharded


class StatePart:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    @property
    def kind(self) -> str:
        return type(self.value).__name__

    def get(self) -> Any:
        return self.value.state_dict()

    def prepare(self, state: Any) -> None:
        """Before `layout` and `set`."""

    def set(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def layout(self) -> Any:
        """A state with a tensor in the place of each sharded one, which says how that lies on the ranks."""
        return self.get()

    def trained(self, state: Any) -> list[Any]:
        """The tensors of a state that every rank must have alike, if another rank is to take them over."""
        return []


class Model(StatePart):
    kind = "model"

    def __init__(self, name: str, value: Any) -> None:
        # A job that has shrunk to one worker may no longer wrap its model.
        while isinstance(value, torch.nn.parallel.DistributedDataParallel) or "_orig_mod" in value._modules:
            value = value._orig_mod if "_orig_mod" in value._modules else value.module
        super().__init__(name, value)
        self._modules, self._parameters = list(value.modules()), list(value.parameters())

    def get(self) -> Any:
        """A loop may unfreeze layers, or freeze a batch norm's statistics."""
        return {
            "state": self.value.state_dict(),
            "training": bytes(bool(module.training) for module in self._modules),
            "requires_grad": bytes(parameter.requires_grad for parameter in self._parameters),
        }

    def set(self, state: Any) -> None:
        self.value.load_state_dict(state["state"])
        for name, holders in (("training", self._modules), ("requires_grad", self._parameters)):
            if len(holders) == len(state[name]):
                for holder, flag in zip(holders, state[name], strict=True):
                    setattr(holder, name, bool(flag))

    def trained(self, state: Any) -> list[Any]:
        return [state["state"].get(name) for name, _ in self.value.named_parameters()]


class Optimizer(StatePart):
    kind = "optimizer"
    parameters: Sequence[Any] = ()  # all of the loop's, by whose numbers a group that it adds is rebuilt
    numbers: Mapping[int, int] = {}  # of those, by id

    def __init__(self, name: str, value: Any, is_inner: bool = False) -> None:
        while (inner := getattr(value, "optimizer", None)) and getattr(inner, "state", None) is value.state:
            value = inner  # a mere wrapper, such as Accelerate's
        super().__init__(name, value)
        self.is_inner = is_inner
        # ZeroRedundancyOptimizer has none until one rank has collected it all from the optimizers inside.
        self._has_state = not hasattr(value, "consolidate_state_dict")

    def inner(self) -> list["Optimizer"]:
        """Those that do the work for such as SAM."""
        found = vars(self.value).items()
        kinds = torch.optim.Optimizer
        return [Optimizer(f"{self.name}.{key}", each, True) for key, each in found if isinstance(each, kinds)]

    def get(self) -> Any:
        groups = self.value.param_groups
        members = [[self.numbers.get(id(each)) for each in group["params"]] for group in groups]
        if self._has_state:
            return {"state": self.value.state_dict(), "members": members}
        return {"settings": [{**group, "params": None} for group in groups], "members": members}

    def prepare(self, state: Any) -> None:
        for numbers in state["members"][len(self.value.param_groups) :]:
            if all(number is not None and number < len(self.parameters) for number in numbers):
                self.value.add_param_group({"params": [self.parameters[number] for number in numbers]})

    def set(self, state: Any) -> None:
        groups = self.value.param_groups  # the user's code may hold them, to set a rate
        if self._has_state:
            self.value.load_state_dict(state["state"])
        for group, saved in zip(groups, state.get("settings") or self.value.param_groups, strict=True):
            group.update(saved, params=group["params"])
        self.value.param_groups = groups

    def layout(self) -> Any:
        parameters = (each for group in self.value.param_groups for each in group["params"])
        return {"state": {"state": {number: _always(each) for number, each in enumerate(parameters)}}}

    def trained(self, state: Any) -> list[Any]:
        states = state.get("state", {}).get("state", {}).values()
        return [value for values in states if isinstance(values, dict) for value in values.values()]


class Tensors(StatePart):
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


class Generator(StatePart):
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


class Values(StatePart):
    """A dict, a list or a plain object of the loop's own."""

    def __init__(self, name: str, original: Original) -> None:
        super().__init__(name, original.value)
        self._original = original

    def get(self) -> Any:
        value, kept = self._original.capture()
        return [dict(value) if isinstance(value, dict) else value, kept]

    def set(self, state: Any) -> None:
        if self._original.restore(*state) is not self.value and not isinstance(self.value, tuple):
            raise ValueError("what was saved in its place is of another kind or shape")


def parts_of(objects: Sequence[Any]) -> list[StatePart]:
    """`is_keepable` has passed them all."""
    found: dict[int, StatePart] = {}

    def claim(name: str, value: Any) -> bool:
        if part := _single(name, value):
            for each in [part, *(part.inner() if isinstance(part, Optimizer) else ())]:
                found.setdefault(id(each.value if isinstance(each, Model | Optimizer) else value), each)
        return part is not None

    for number, value in enumerate(objects, 2):
        original = Original(name := f"argument {number}", value, claim)
        if value is not None and not original.is_apart:
            found[id(value)] = Values(name, original)
    return list(found.values())


def is_keepable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_keepable, value))
    return (
        value is None or torch.is_tensor(value) or entries_of(value) is not None or bool(_single("", value))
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
            theirs = [inner for other in others if (inner := item(other, key)) is not None]
            saved[key] = rebuild(saved[key], theirs, lambda key=key: item(layout(), key))  # type: ignore[misc]
    return saved


def _always(value: Any) -> dict[Any, Any]:
    return collections.defaultdict(lambda: value)


def _single(name: str, value: Any) -> StatePart | None:
    if isinstance(value, torch.nn.Module):
        return Model(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return Optimizer(name, value)
    if isinstance(value, torch.Tensor):
        return Tensors(name, [value]) if value.requires_grad and value.is_leaf else None
    if not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return StatePart(name, value)
    is_numpys = type(value).__module__.startswith("numpy.random.") and hasattr(value, "normal")
    return Generator(name, value) if is_numpys or isinstance(value, torch.Generator | random.Random) else None
