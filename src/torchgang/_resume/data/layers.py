"""The objects that a loop's data is made of: a loader, its samplers and its dataset."""

import contextlib
import sys
import weakref
from typing import Any

_INNER = ("iterable", "base_dataloader", "batch_sampler", "sampler", "dataset")
_notes: dict[int, dict[str, Any]] = {}


def layers(data: Any) -> list[Any]:
    """From the outside in, each once."""
    found = [data]
    for outer in found:
        for name in _INNER:
            inner = fields(outer).get(name)
            if inner is not None and not any(inner is each for each in found):
                found.append(inner)
    return found


def fields(value: Any) -> dict[str, Any]:
    """Its own attributes, without what a `__getattr__` makes up."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def notes(value: Any) -> dict[str, Any]:
    """Ours about it, for as long as it lives. A program may start a new loop over it for each epoch."""
    if id(value) not in _notes:
        with contextlib.suppress(TypeError):
            weakref.finalize(value, _notes.pop, id(value), None)
            _notes[id(value)] = {}
    return _notes.get(id(value), {})


def is_a(value: Any, module: str, name: str) -> bool:
    """For classes of libraries that may not be installed. Accelerate's loaders lie about `__class__`."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def iterates_as(value: Any, module: str, *names: str) -> bool:
    """Whether it is of one of these classes, or of a subclass that leaves the iterating to it."""
    own = getattr(type(value), "__iter__", None)
    return any(
        is_a(value, module, name) and own is getattr(sys.modules[module], name).__iter__ for name in names
    )


def length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None
