"""torchgang's own state in a worker, which is stored beside each checkpoint and comes back with it."""

import json
from collections.abc import Callable
from typing import Any

_getters: dict[str, Callable[[], Any]] = {}
_restorers: dict[str, Callable[[Any], object]] = {}
_unclaimed: dict[str, Any] = {}  # loaded before its owner registered


def register(name: str, get: Callable[[], Any], restore: Callable[[Any], object]) -> None:
    """Store `get()`, which is small and fits JSON, with each checkpoint, and `restore` it on each load.

    If the load came first, `restore` is called now. It is not called for a checkpoint that has no such state.
    Every rank gets rank 0's state, or its own from a checkpoint that was saved with `per_rank`.
    """
    _getters[name], _restorers[name] = get, restore
    if name in _unclaimed:
        restore(_unclaimed.pop(name))


def collect() -> str:
    """The state of all owners, as JSON. What no one has claimed yet is passed on."""
    return json.dumps({**_unclaimed, **{name: get() for name, get in list(_getters.items())}})


def hand_out(text: str) -> None:
    _unclaimed.clear()
    for name, state in json.loads(text).items():
        if name in _restorers:
            _restorers[name](state)
        else:
            _unclaimed[name] = state
