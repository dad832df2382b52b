"""Which gradients are state: those that an optimizer has yet to use, or that are never cleared."""

import weakref
from collections.abc import Sequence
from typing import Any


class OptimizerWatch:
    """Notes an optimizer's steps, and whether the loop clears its gradients between two of them."""

    def __init__(self, optimizer: Any) -> None:
        self.stepped = False  # since the batch began
        self.clears: bool | None = None  # None until that has been seen
        self._optimizer = optimizer
        self._left: tuple[Any, weakref.ref[Any]] | None = None  # a parameter and its gradient, after a step
        self._hook = optimizer.register_step_pre_hook(self._before_step)

    def parameters(self) -> list[Any]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def begin_batch(self) -> None:
        if self.stepped:
            left = next((each for each in self.parameters() if each.grad is not None), None)
            self._left = None if left is None else (left, weakref.ref(left.grad))
        self.stepped = False

    def close(self) -> None:
        self._hook.remove()

    def _before_step(self, *_: object) -> None:
        """Gradients that are zeroed in place look like those that are kept, and so count as state."""
        if self._left and self.clears is not False:
            parameter, gradient = self._left
            self.clears = gradient() is None or gradient() is not parameter.grad
        self.stepped, self._left = True, None


def pending(parameters: Sequence[Any], watches: Sequence[OptimizerWatch]) -> dict[int, Any]:
    """The gradients that a later step will use, by the number of their parameter."""
    used = {id(each) for watch in watches if watch.stepped and watch.clears for each in watch.parameters()}
    return {
        number: parameter.grad
        for number, parameter in enumerate(parameters)
        if id(parameter) not in used and parameter.grad is not None
    }
