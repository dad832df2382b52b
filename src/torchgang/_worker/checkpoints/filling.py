"""Filling a state from a checkpoint. All is checked first, so a misfit changes nothing."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from torchgang._serialize import sharded
from torchgang._serialize.parts import ABSENT, Saved, children, is_stateful, is_tensor, leaves, with_children
from torchgang._serialize.sharded import MismatchError, Pieces
from torchgang._serialize.tensors import is_dtensor, is_part
from torchgang._worker.context import tell_user

Step = Callable[[], Any]  # changes one place in the state, and returns what belongs there

_SHAPED_AS_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer")


def fill(state: Any, saved: Saved, other: int | None) -> Any:
    """At a new world size, `other` is a part to compare with the one that gives all that is not sharded."""
    plan = _Plan(saved, other)
    step = plan.visit(state, saved)
    while plan.new_values:
        plan.new_values.popleft()()
    if plan.left_out:
        tell_user(f"`into` has no place for {_some(plan.left_out)}, which the checkpoint has. It is left out")
    if plan.differing:
        tell_user(f"the world size has changed, so every rank gets rank 0's {_some(plan.differing)}")
    return step()


class _Plan:
    def __init__(self, root: Saved, other: int | None) -> None:
        self.new_values: deque[Callable[[], object]] = deque()  # made last, when all layouts are known
        self.left_out: list[str] = []
        self.differing: list[str] = []
        self._root, self._other = root, other
        self._weights: set[str] = set()
        self._targets: dict[object, list[Any]] = defaultdict(list)  # by the form in which they were saved

    def visit(self, target: Any, saved: Saved) -> Step:
        if saved.value is ABSENT:
            raise saved.misfit("that was not saved")
        if isinstance(target, torch.Tensor):
            return self._tensor(target, saved)
        if is_stateful(target):
            return self._object(target, saved.as_state_dict())
        if children(target) is None:
            return self._new(saved)
        if is_stateful(saved.value):
            saved = saved.as_state_dict()
        if _is_optimizer_state(target) and _is_optimizer_state(saved.value):
            return self._optimizer(target, saved, {})
        if isinstance(target, list | tuple):
            return self._sequence(target, saved)
        return self._mapping(target, saved)

    def _tensor(self, target: Any, saved: Saved) -> Step:
        if not is_tensor(saved.value):
            raise saved.misfit(f"it is a tensor here, and was saved as {type(saved.value).__name__}")
        try:
            copies = sharded.copies(target, saved.pieces())
        except MismatchError as error:
            raise saved.misfit(error) from None
        if any(here.is_meta for here, _ in copies):
            raise saved.misfit("it is on the meta device, which holds no data. Call to_empty() first")
        if is_dtensor(target) or not is_part(target):  # a ShardedTensor cannot be a pattern for new ones
            self._targets[_form(saved.value)].append(target)
        self._compare(saved)

        def step() -> Any:
            for here, there in copies:
                here.copy_(there)
            return target

        return step

    def _object(self, target: Any, saved: Saved) -> Step:
        present = target.state_dict()
        if isinstance(target, torch.nn.Module):
            self._weights.update(f"{saved.name}[{name!r}]" for name, _ in target.named_parameters())
        if isinstance(target, torch.optim.Optimizer) and _is_optimizer_state(present):
            if not _is_optimizer_state(saved.value):
                raise saved.misfit("it is an optimizer here, and was saved as something else")
            parameters = (each for group in target.param_groups for each in group["params"])
            inner = self._optimizer(present, saved, dict(enumerate(parameters)))
        elif isinstance(target, torch.nn.Module) or _has_pieces(saved.value) or _has_weights(present):
            inner = self.visit(present, saved)
        else:  # such as a loader, whose keys depend on how far it has come
            inner = self._new(saved)

        def step() -> Any:
            target.load_state_dict(inner())
            return target

        return step

    def _mapping(self, target: Any, saved: Saved) -> Step:
        here, there = children(target), children(saved.value)
        if here is None or there is None or isinstance(saved.value, list | tuple):
            raise _other_kind(target, saved)
        steps = {key: self.visit(value, saved[key]) for key, value in here.items()}
        of_a_model = bool(here) and all(map(is_tensor, here.values()))
        for key in (key for key in there if key not in here):
            if of_a_model and is_tensor(there[key]):
                raise saved[key].misfit("that was saved, and has no place here")
            if here and saved.name == self._root.name and _has_pieces(there[key]):
                self.left_out.append(saved[key].name)
            else:
                steps[key] = self._new(saved[key])

        def step() -> Any:
            for key, inner in steps.items():
                here[key] = inner()
            return target

        return step

    def _sequence(self, target: Any, saved: Saved) -> Step:
        if not isinstance(saved.value, list | tuple):
            raise _other_kind(target, saved)
        if not any(is_tensor(each) or is_stateful(each) for each in leaves(target)):
            values = self._new(saved)  # such as a history, which grows
        elif len(target) == len(saved.value):
            steps = [self.visit(value, saved[number]) for number, value in enumerate(target)]

            def values() -> Any:
                return with_children(target, {number: inner() for number, inner in enumerate(steps)})
        else:
            raise saved.misfit(f"it was saved with {len(saved.value)} items, and has {len(target)} here")

        def step() -> Any:
            if isinstance(target, tuple):
                return values()
            target[:] = values()
            return target

        return step

    def _optimizer(self, target: Any, saved: Saved, parameters: dict[Any, Any]) -> Step:
        """Its state appears with the first step, so the checkpoint alone says what there is."""
        ours, theirs = (
            [list(group["params"]) for group in each["param_groups"]] for each in (target, saved.value)
        )
        if ours != theirs:
            sizes = [", ".join(str(len(group)) for group in each) for each in (theirs, ours)]
            how = "other names" if sizes[0] == sizes[1] else "{} of them, and has {} here".format(*sizes)
            raise saved["param_groups"].misfit(f"the optimizer's parameters differ. It was saved with {how}")
        steps = {key: self._new(saved[key]) for key in saved.value if key != "state"}
        states = {
            key: self._parameter_state(target["state"].get(key), saved["state"][key], parameters.get(key))
            for key in saved.value["state"]
        }

        def step() -> Any:
            target.update({key: inner() for key, inner in steps.items()})
            target["state"] = {key: inner() for key, inner in states.items()}
            return target

        return step

    def _parameter_state(self, present: Any, saved: Saved, parameter: Any) -> Step:
        if not isinstance(saved.value, dict):
            return self._new(saved)
        steps = {}
        for key, value in saved.value.items():
            here = present.get(key) if isinstance(present, dict) else None
            if is_tensor(here) and is_tensor(value):
                steps[key] = self._tensor(here, saved[key])
            elif key == "step":
                steps[key] = self._new(saved[key])
            else:
                required = key in _SHAPED_AS_PARAMETER
                steps[key] = self._new(
                    saved[key], lambda each, must=required: self._moment(each, parameter, must)
                )
        return lambda: {key: inner() for key, inner in steps.items()}

    def _moment(self, saved: Saved, parameter: Any, must_fit: bool) -> Any:
        """A tensor of an optimizer's state, laid out as its parameter."""
        is_sharded = isinstance(saved.value, Pieces)
        if parameter is None:
            parameter = self._saved_alike(saved) if is_sharded or saved.value.dim() else None
        if parameter is not None and tuple(parameter.shape) == tuple(saved.value.shape):
            return saved.assemble(parameter) if is_sharded or is_dtensor(parameter) else None
        if parameter is not None and must_fit:
            shapes = tuple(saved.value.shape), tuple(parameter.shape)
            raise saved.misfit("it was saved with the shape {}, and its parameter has {}".format(*shapes))
        if is_sharded and (parameter is None or is_dtensor(parameter)):
            raise saved.misfit(_NO_LAYOUT)
        return None

    def _new(self, saved: Saved, tensor: Callable[..., Any] | None = None) -> Step:
        """A value for which the state has nothing to fill."""
        made: list[Any] = []

        def like_its_kind(each: Saved) -> Any:
            like = self._saved_alike(each) if isinstance(each.value, Pieces) else None
            return None if like is None else each.assemble(like)

        self._compare(saved)
        self.new_values.append(lambda: made.append(saved.copy(tensor or like_its_kind)))
        return made.pop

    def _saved_alike(self, saved: Saved) -> Any:
        """A tensor of the state that was saved in the same form, and so shows the layout for this one."""
        found = self._targets.get(_form(saved.value), [])
        spread = [each for each in found if is_dtensor(each)]
        if any(
            (each.device_mesh, each.placements) != (spread[0].device_mesh, spread[0].placements)
            for each in spread
        ):
            raise saved.misfit(_NO_LAYOUT)
        return next(iter(spread or found), None)

    def _compare(self, saved: Saved) -> None:
        if self._other is None or _same(saved.value, saved.in_part(self._other)):
            return
        if saved.name in self._weights:
            raise saved.misfit(
                "it differs between the ranks and is no DTensor, so it loads only at the same world size"
            )
        self.differing.append(saved.name)


_NO_LAYOUT = (
    "nothing in `into` shows how to shard it. Give a tensor in its place, the optimizer itself, or what "
    "torch.distributed.checkpoint.state_dict.get_state_dict returns"
)


def _is_optimizer_state(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("state"), dict)
        and isinstance(value.get("param_groups"), list)
        and all(isinstance(group, dict) and "params" in group for group in value["param_groups"])
    )


def _has_pieces(value: Any) -> bool:
    return any(isinstance(each, Pieces) for each in leaves(value))


def _has_weights(value: Any) -> bool:
    return any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in leaves(value))


def _form(value: Any) -> object:
    if isinstance(value, Pieces):
        return value.shape, value.layout, tuple((offset, block.shape) for offset, block in value.blocks)
    return tuple(value.shape)


def _same(one: Any, other: Any) -> bool:
    """Whether two ranks have saved the same, as far as that can be told."""
    if isinstance(one, torch.Tensor) and one.layout == torch.strided:
        if not isinstance(other, torch.Tensor) or (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        return torch.equal(one, other) or bool(((one == other) | (one != one)).all())  # NaN equals nothing
    if isinstance(one, int | float | str | bytes):
        return repr(one) == repr(other)
    ours, theirs = children(one) or {}, children(other) or {}
    return ours.keys() == theirs.keys() and all(_same(value, theirs[key]) for key, value in ours.items())


def _other_kind(target: Any, saved: Saved) -> Exception:
    kind = "a tensor" if is_tensor(saved.value) else type(saved.value).__name__
    return saved.misfit(f"it is a {type(target).__name__} here, and was saved as {kind}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
