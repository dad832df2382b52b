"""Optimizers' steps, and which gradients are state: those that a later step will use."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook


class StepWatch:
    """Sees the step of every optimizer until it is closed, as the user's may leave that to one inside it."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.has_stepped = not optimizers  # in the latest batch. Without an optimizer, each batch is a step
        self.clears: list[bool | None] = [None] * len(optimizers)  # whether the loop does, once that is seen
        self._optimizers = optimizers
        self._trained = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        self._stepped: set[int] = set()
        self._left: dict[int, tuple[Any, weakref.ref[Any]]] = {}  # a parameter and its gradient, after a step
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    def begin_batch(self) -> None:
        for number in self._stepped:
            for parameter in parameters_of(self._optimizers[number]):
                if parameter.grad is not None:
                    self._left[number] = parameter, weakref.ref(parameter.grad)
                    break
        self.has_stepped, self._stepped = not self._optimizers, set()

    def pending(self, parameters: Sequence[Any]) -> dict[int, Any]:
        """The gradients to keep, by the number of their parameter."""
        cleared = (self._optimizers[number] for number in self._stepped if self.clears[number])
        used = {id(parameter) for optimizer in cleared for parameter in parameters_of(optimizer)}
        return {
            number: parameter.grad
            for number, parameter in enumerate(parameters)
            if id(parameter) not in used and parameter.grad is not None
        }

    def close(self) -> None:
        self._hook.remove()

    def _before_step(self, optimizer: Any, *_: object) -> None:
        # One rank alone may step an optimizer that has nothing to do with the loop, as for a probe.
        self.has_stepped |= not self._trained.isdisjoint(map(id, parameters_of(optimizer)))
        if optimizer in self._optimizers:
            self._stepped.add(number := self._optimizers.index(optimizer))
            if (left := self._left.pop(number, None)) and self.clears[number] is not False:
                # Gradients that are zeroed in place look like those that stay, and so are kept.
                parameter, gradient = left
                self.clears[number] = gradient() is None or gradient() is not parameter.grad


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
