"""`tg.steps`."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from torchgang._protocol.series import named
from torchgang._spec.checks import refuse, whole
from torchgang._spec.errors import UsageError
from torchgang._worker.checkpoints.transfer import link

Batch = TypeVar("Batch")


def steps(
    data: Iterable[Batch], /, *state: Any, epochs: float | None = None, name: str | None = None
) -> "Steps[Batch]":
    """The batches of `data`, in a loop that goes on where it was after a restart. All ranks must run it.

    Args:
        data: A `DataLoader`, a shard's batches, a `range`, or anything else that `for` takes.
        state: All that the loop changes: models, optimizers, schedulers, scalers and whatever else has
            `state_dict` and `load_state_dict`, tensors, generators, and your own dicts, lists or objects.
        epochs: How many passes, or `math.inf`. With it, `set_epoch` is called before each. Default: one.
        name: What a restart knows the loop by. Default: its place among the program's loops.
    """
    from torchgang._resume.parts import is_keepable

    if hasattr(data, "named_parameters") or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise UsageError(
            f"tg.steps takes the data first, and got a {type(data).__name__}. "
            "Write tg.steps(loader, model, optimizer), or range(1000) for so many steps."
        )
    for number, value in enumerate(state, 2):
        if not is_keepable(value):
            raise UsageError(
                f"Argument {number} of tg.steps is a {type(value).__name__}, which cannot be restored in "
                "place. Put it into a dict, or give it state_dict and load_state_dict."
            )
    if epochs is not None and epochs != math.inf:
        epochs = whole("epochs", epochs)
    if epochs and epochs > 1 and isinstance(data, Iterator):
        refuse("epochs", epochs, "this data can be read only once. Give a DataLoader or a list")
    return Steps(data, state, epochs, named(name, most=60) or None)


class Steps(Generic[Batch]):
    """What `tg.steps` returns.

    Attributes:
        step: The number of the present batch, from 0 and across epochs. After the loop, how many there were.
        epoch: The number of the present epoch, from 0.
    """

    __module__ = "torchgang"

    def __init__(
        self, data: Iterable[Batch], state: tuple[Any, ...], epochs: float | None, name: str | None
    ) -> None:
        self.step = self.epoch = 0
        self._data, self._state, self._epochs, self._name = data, state, epochs, name

    def __repr__(self) -> str:
        return f"<Steps: at step {self.step}, in epoch {self.epoch}>"

    def __len__(self) -> int:
        if self._epochs == math.inf:
            raise TypeError("An endless loop has no length.")
        return len(self._data) * int(self._epochs or 1)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        self.step = self.epoch = 0
        if (channel := link()) is None:
            return self._plain()
        from torchgang._resume import loop

        return loop.run(self._data, self._state, self._epochs, self._name, self, channel)

    def _plain(self) -> Iterator[Batch]:
        from torchgang._resume.data.reader import set_epoch

        for self.epoch in itertools.count():
            if self._epochs is not None:
                set_epoch(self._data, self.epoch)
            began = self.step
            for batch in self._data:
                yield batch
                self.step += 1
            if self.epoch + 1 >= (self._epochs or 1) or began == self.step:
                return
