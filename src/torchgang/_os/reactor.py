"""A small event loop. Asyncio is slow to import, and its state does not survive a fork."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import selectors
import signal
import time
import weakref
from collections import deque
from collections.abc import Callable

Callback = Callable[[], object]


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Reactor:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, tuple[Callback | None, Callback | None]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._posted: deque[Callback] = deque()
        self._running = True
        self._bell, self._ringer = os.pipe()
        os.set_blocking(self._ringer, False)
        self.watch(self._bell, lambda: os.read(self._bell, 4096))

    def watch(self, fd: int, readable: Callback | None = None, writable: Callback | None = None) -> None:
        """Replace the callbacks of `fd`. With none, stop watching it."""
        events = (selectors.EVENT_READ if readable else 0) | (selectors.EVENT_WRITE if writable else 0)
        if events:
            (self._selector.modify if fd in self._watched else self._selector.register)(fd, events)
            self._watched[fd] = (readable, writable)
        elif self._watched.pop(fd, None):
            self._selector.unregister(fd)

    def later(self, delay: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), timer))
        return timer

    def post(self, callback: Callback) -> None:
        """Run `callback` in the loop. Safe from any thread, and from a signal handler."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._ringer, b".")

    def on_signal(self, number: int, callback: Callback) -> None:
        # The wake-up descriptor covers a signal that another thread happens to receive.
        signal.set_wakeup_fd(self._ringer, warn_on_full_buffer=False)
        signal.signal(number, lambda *_: self.post(callback))

    def run(self) -> None:
        while self._running:
            for key, events in self._selector.select(self._next_timeout()):
                for index, event in enumerate((selectors.EVENT_READ, selectors.EVENT_WRITE)):
                    # Looked up now, because an earlier callback may have closed the descriptor.
                    if events & event and (callback := self._watched.get(key.fd, (None, None))[index]):
                        callback()
                self._run_posted()  # a cancel does not wait until a thousand links have had their turn
            self._run_posted()
            while self._timers and self._timers[0][0] <= time.monotonic():
                if due := heapq.heappop(self._timers)[2].callback:
                    due()

    def _run_posted(self) -> None:
        while self._posted:
            self._posted.popleft()()

    def stop(self) -> None:
        self._running = False

    def close(self) -> None:
        """Call it after `run`. Another thread may still post, so the bell goes with the last reference."""
        self._selector.close()
        self._watched.clear()
        self._timers.clear()
        for fd in (self._bell, self._ringer):
            weakref.finalize(self, os.close, fd).atexit = False

    def _next_timeout(self) -> float | None:
        while self._timers and self._timers[0][2].callback is None:
            heapq.heappop(self._timers)
        # epoll refuses a timeout of more than 24 days.
        return min(max(0.0, self._timers[0][0] - time.monotonic()), 86400) if self._timers else None
