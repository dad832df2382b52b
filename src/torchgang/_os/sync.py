"""Waiting in the user's thread, where an interrupt may come between any two calls.

`threading.Event` and `Condition` take their lock in Python code, so an interrupt can leave it held for ever.
"""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

_LONGEST_SLEEP = 1.0  # a signal that comes just before a sleep is handled only after it


class Notifier:
    def __init__(self) -> None:
        self._listeners: set[queue.SimpleQueue[None]] = set()

    def notify(self) -> None:
        for listener in list(self._listeners):
            listener.put(None)

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Whoever makes the condition true notifies afterwards."""
        listener, deadline = (
            queue.SimpleQueue[None](),
            time.monotonic() + (math.inf if timeout is None else timeout),
        )
        try:
            self._listeners.add(listener)
            while not condition() and (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    listener.get(timeout=min(left, _LONGEST_SLEEP))
        finally:
            self._listeners.discard(listener)


class SafeEvent(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._notifier, self._raised = Notifier(), False

    def is_set(self) -> bool:
        return self._raised

    def set(self) -> None:
        self._raised = True
        self._notifier.notify()

    def clear(self) -> None:
        self._raised = False

    def wait(self, timeout: float | None = None) -> bool:
        self._notifier.wait_for(self.is_set, timeout)
        return self._raised
