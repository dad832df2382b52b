"""Classes that travel by value: where cloudpickle's way of making them again would change them."""

import contextlib
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torchgang._serialize.reducers import is_the_users

# Those that this process has sent, or has received whole.
_present: weakref.WeakSet[type] = weakref.WeakSet()


def note_sent(cls: Any, reduced: tuple[Any, ...]) -> None:
    _present.add(cls)
    if reduced[0].__name__ == "_make_skeleton_class":
        body = reduced[1][3]
        body["__module__"] = cls.__module__  # which a NamedTuple needs
        if vars(cls).get("__slots__"):
            body["__slots__"] = cls.__slots__  # or its instances would get a dict


def make_empty(make: Callable[..., type], meta: type, name: str, bases: tuple[type, ...], *rest: Any) -> type:
    """The user's hooks have seen the whole class, and what they did travels. They must not see this one."""
    known: type | None = sys.modules[make.__module__]._DYNAMIC_CLASS_TRACKER_BY_ID.get(rest[1])
    if known is not None:
        return known
    places = {(owner, "__init_subclass__") for base in bases for owner in getattr(base, "__mro__", ())}
    places |= {(owner, method) for owner in meta.__mro__ for method in ("__new__", "__init__")}
    with contextlib.ExitStack() as hidden:
        for owner, method in places:
            hook = vars(owner).get(method)
            if isinstance(getattr(hook, "__func__", hook), types.FunctionType) and is_the_users(hook):
                delattr(owner, method)
                hidden.callback(setattr, owner, method, hook)
        return make(meta, name, bases, *rest)


def fill(set_state: Callable[[type, Any], type], cls: type, state: Any) -> type:
    """A class that is here already would get copies of its methods, cut off from their globals."""
    if cls not in _present:
        set_state(cls, state)
        _present.add(cls)
    return cls
