"""All that the objects given to `tg.steps` hold, with the gradients and DDP's own state."""

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from torchgang._resume import buckets, gradients, parts
from torchgang._resume.snapshots.packing import Packer, Section
from torchgang._resume.snapshots.replicas import ReplicatedState
from torchgang._serialize import sharded
from torchgang._spec.errors import UsageError

_START_OVER = "To start from the beginning, give another checkpoint_dir."


class TrainingState:
    """Its `watch` must be closed."""

    def __init__(self, objects: Sequence[Any]) -> None:
        found = parts.parts_of(objects)
        # Models load first, while the GPU has room for a second copy of them.
        self._parts = sorted(found, key=lambda part: not isinstance(part, parts.Model))
        optimizers = [part for part in found if isinstance(part, parts.Optimizer)]
        given = {id(each): each for part in found for each in _parameters(part)}
        loose = {id(each): each for part in optimizers for each in gradients.parameters_of(part.value)}
        if others := [each for key, each in loose.items() if key not in given]:
            self._parts.append(parts.Tensors("the optimizers' other parameters", others))
        self._parameters = list((given | loose).values())
        self.is_sharded = any(
            sharded.split(each) or hasattr(each, "_fsdp_flattened") for each in self._parameters
        )
        self.replicated = ReplicatedState(
            self._parameters, [part.value for part in optimizers if not part.is_inner]
        )
        self.watch = gradients.StepWatch([part.value for part in optimizers])
        numbers = {id(each): number for number, each in enumerate(self._parameters)}
        for optimizer in optimizers:
            optimizer.parameters, optimizer.numbers = self._parameters, numbers

    def pack(self, packer: Packer) -> None:
        packer.add("kinds", self._kinds())
        for part in self._parts:
            try:
                packer.add(part.name, part.get())
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                raise UsageError(
                    f"tg.steps cannot keep {part.name}, the {part.kind}: {error}. "
                    "Give it only values that pickle can store."
                ) from error
        packer.add("gradients", self.watch.pending(self._parameters))
        packer.add("clears", self.watch.clears)
        models = self.replicated.models
        packer.add(
            "ddp", [(tuple(buckets.order(ddp) or ()), ddp.require_forward_param_sync) for ddp in models]
        )

    def load(self, own: Section, others: Sequence[Section]) -> None:
        """`others` has the rest of the old ranks, if the job has changed its size."""
        if (kinds := own.get("kinds", copy=False)) != self._kinds():
            saved, given = (", ".join(each.values()) or "nothing" for each in (kinds, self._kinds()))
            raise UsageError(f"This loop was saved with: {saved}. Now tg.steps has: {given}. {_START_OVER}")
        for part in self._parts:
            theirs = [other.get(part.name, copy=False) for other in others]
            if theirs and not _are_alike(part, [own.get(part.name, copy=False), *theirs]):
                raise UsageError(
                    f"The {part.kind} ({part.name} of tg.steps) differs from rank to rank, so this loop goes "
                    f"on only with the {len(others) + 1} workers that saved it."
                )
            try:
                part.prepare(state := own.get(part.name, copy=True))
                part.set(parts.rebuild(state, theirs, functools.cache(part.layout)))
            except (RuntimeError, ValueError, KeyError, sharded.MismatchError) as error:
                if isinstance(error, torch.cuda.OutOfMemoryError):
                    raise
                raise UsageError(
                    f"What this loop has saved does not fit the {part.kind} ({part.name} of tg.steps). "
                    f"{_START_OVER}\n{error}"
                ) from None

    def go_on_training(self, own: Section, others: Sequence[Section]) -> None:
        """After `load`, so that the next step is that of an undisturbed run."""
        self.watch.clears = own.get("clears", copy=False)
        theirs = [other.get("gradients", copy=False) for other in others]
        saved = parts.rebuild(own.get("gradients", copy=True), theirs, lambda: self._parameters)
        for number, parameter in enumerate(self._parameters):
            parameter.grad = gradient = saved.get(number)
            if others and type(gradient) is torch.Tensor:  # DDP would have taken the mean of all ranks
                for other in (each[number] for each in theirs if number in each):
                    gradient.add_(other.to(gradient.device))
                gradient.div_(len(others) + 1)
        for ddp, (order, syncs) in zip(self.replicated.models, own.get("ddp", copy=False), strict=False):
            buckets.restore(ddp, buckets.Order(*order) if order else None)
            ddp.require_forward_param_sync = syncs or bool(others)

    def _kinds(self) -> dict[str, str]:
        return {part.name: part.kind for part in self._parts}


def _parameters(part: parts.StatePart) -> list[Any]:
    if isinstance(part, parts.Model):
        return list(part.value.parameters())
    return [each for each in part.value if each.requires_grad] if isinstance(part, parts.Tensors) else []


def _are_alike(part: parts.StatePart, states: list[Any]) -> bool:
    first, *rest = ([each for each in part.trained(state) if torch.is_tensor(each)] for state in states)
    return all(len(other) == len(first) and all(map(_is_same, first, other)) for other in rest)


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.is_sparse or one.data_ptr() == other.data_ptr() or torch.equal(one, other))
