"""Which checkpoint a training goes on from."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torchgang._resume.auto.archive import Label
from torchgang._spec.errors import Error

_Found = TypeVar("_Found")
# Parts of a folder's name that differ from run to run: times, temporary names and random ids.
_PASSING = re.compile(r"tmp\w{8}|[0-9a-f]{8,}|\d[-\d_:.T/]{4,}\d")


@dataclass(frozen=True)
class UsersCheckpoint:
    path: str
    step: int | None  # None if some rank cannot read it

    @property
    def name(self) -> str:
        return _digest([os.path.basename(self.path.rstrip("/")), self.step])


def identify(library: str, model: Any, places: list[str]) -> Label:
    # A lazy parameter has no shape yet, and its `data` is empty.
    shapes = [(name, tuple(each.data.shape)) for name, each in model.named_parameters()]
    places = [_PASSING.sub("", from_here(place)) for place in places]
    return Label(_digest([library, type(model).__name__, shapes]), _digest(places))


def from_here(path: str, here: str | None = None) -> str:
    """A job's working folder has another path on each node."""
    here = here or os.getcwd()
    return os.path.relpath(path, here) if f"{path}/".startswith(f"{here}/") else path


def search(
    ours: Label, number: int, follows: str, find: Callable[[int], tuple[Label, _Found] | None]
) -> tuple[int, str, tuple[Label, _Found] | None]:
    """The number of this training's series, the name of the training before it, and its checkpoint.

    Trainings are known by their order. But a program that restarts may leave out one that it has done, and
    the next must not take that one's weights.
    """
    first = number
    while found := find(number):
        label = found[0]
        if label.follows != follows:  # the training before has run again since
            break
        is_next = number == first and not label.finished
        if is_next and label.model != ours.model:
            raise Error(
                "auto_resume has found the checkpoint of a model of another class or shape. Give another "
                "checkpoint_dir, or change the model back."
            )
        if is_next or (label.model, label.place) == (ours.model, ours.place):
            return number, follows, found
        number, follows = number + 1, label.name if label.finished else follows
    return number, follows, None


def prefers_ours(ours: Label, theirs: UsersCheckpoint | None, job: str) -> bool:
    if theirs is None or theirs.step is None:
        return True
    if theirs.name == ours.origin or theirs.step == ours.users_step:
        return True  # ours has grown from it
    return ours.job == job and ours.step >= theirs.step


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]
