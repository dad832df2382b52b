"""Restoring the loop's own dicts, lists and plain objects, to whose insides the user's code may refer.

What was inside one as the loop began, and still is, gets its state in place. What the loop has put there
since is replaced by a copy.
"""

import copy
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

Kept = dict[Any, Any]  # the keys of the entries that are the first ones still, each with its own such keys


class Original:
    """A value as the loop began, with the entries in it that can change in place."""

    def __init__(
        self, name: str, value: Any, claim: Callable[[str, Any], bool], above: tuple[int, ...] = ()
    ) -> None:
        """`claim` says whether an object is kept apart, as a model is."""
        self.value, self.is_apart = value, claim(name, value)
        self._inner: dict[Any, Original] = {}
        entries = None if self.is_apart or id(value) in above else entries_of(value)
        for key, each in entries.items() if isinstance(entries, dict) else enumerate(entries or ()):
            if not isinstance(each, str | int | float | None):
                inner = Original(f"{name}[{key!r}]", each, claim, (*above, id(value)))
                if inner.is_apart or _is_array(each) or entries_of(each) is not None:
                    self._inner[key] = inner

    def capture(self) -> tuple[Any, Kept]:
        """The value without the objects that are kept apart."""
        if self.is_apart:
            return None, {}
        value, kept = self.value, {}
        for key, inner in self._inner.items():
            if item(entries_of(self.value), key) is inner.value:
                stripped, kept[key] = inner.capture()
                if stripped is not inner.value:
                    if value is self.value:
                        value = list(value) if isinstance(value, tuple) else copy.copy(value)
                    entries_of(value)[key] = stripped
        return value, kept

    def restore(self, saved: Any, kept: Kept) -> Any:
        """Returns what belongs in the value's place."""
        value = self.value
        if self.is_apart:
            return value
        if _is_array(value):
            if not _is_array(saved) or (saved.shape, saved.dtype) != (value.shape, value.dtype):
                return saved
            if torch.is_tensor(value):
                value.detach().copy_(saved)
            elif value.flags.writeable:
                value[...] = saved
            return value
        ours, theirs = entries_of(value), entries_of(saved)
        if theirs is None or isinstance(ours, dict) != isinstance(theirs, dict):
            return saved
        merged: Any = dict(theirs) if isinstance(theirs, dict) else list(theirs)
        for key in kept.keys() & self._inner.keys():
            merged[key] = self._inner[key].restore(merged[key], kept[key])
        if isinstance(ours, tuple):
            return value if kept.keys() & self._inner.keys() else saved
        if isinstance(ours, list):
            ours[:] = merged
        else:
            for key, each in merged.items():  # a Counter's `update` would add
                ours[key] = each
        return value


def entries_of(value: Any) -> Any:
    """The dict, list or tuple that holds what is in the value. None if it is no such container."""
    if isinstance(value, dict | list | tuple):
        return value
    kind: Any = type(value)
    is_plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    # The test of the module leaves out functions, classes and modules.
    if is_plain and kind.__module__ != "builtins" and not hasattr(kind, "__setstate__"):
        return None if isinstance(value, type) else getattr(value, "__dict__", None)
    return vars(value) if isinstance(value, types.SimpleNamespace) else None


def item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return None


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return torch.is_tensor(value) or bool(numpy and isinstance(value, numpy.ndarray))
