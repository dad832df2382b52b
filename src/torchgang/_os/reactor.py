"""A small event loop. Asyncio is slow to import, and its state does not survive a fork."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import os
import queue
import selectors
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

Callback = Callable[[], object]
T = TypeVar("T")


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Executor:
    """Runs calls that may block in a thread of its own, in order, and what follows each in the reactor."""

    def __init__(self, reactor: Reactor, name: str, on_error: Callable[[Exception], object]) -> None:
        self._post, self._name, self._on_error = reactor.post, name, on_error
        self._tasks: queue.SimpleQueue[Callback | None] | None = None

    def run(self, work: Callable[[], T], then: Callable[[T], object] | None = None) -> None:
        """If `work` raises, the reactor calls `on_error` in the place of `then`."""

        def task() -> None:
            try:
                result = work()
            except BaseException as error:  # even a library's SystemExit must not end the thread
                problem = error if isinstance(error, Exception) else RuntimeError(repr(error))
                self._post(functools.partial(self._on_error, problem))
            else:
                if then:
                    self._post(functools.partial(then, result))

        self._enqueue(task)

    def after_all(self, then: Callback) -> None:
        """Have the reactor call `then` once the calls so far are over, however they have ended."""
        self._enqueue(functools.partial(self._post, then))

    def close(self) -> None:
        """The thread ends after the calls that it has."""
        if self._tasks:
            self._tasks.put(None)
        self._tasks = None

    def _enqueue(self, task: Callback) -> None:
        if self._tasks is None:
            tasks: queue.SimpleQueue[Callback | None] = queue.SimpleQueue()
            try:
                threading.Thread(target=_serve, args=[tasks], name=self._name, daemon=True).start()
            except RuntimeError:  # Python is exiting, and starts no more threads
                task()
                return
            self._tasks = tasks
        self._tasks.put(task)


def _serve(tasks: queue.SimpleQueue[Callback | None]) -> None:
    while task := tasks.get():
        task()
        del task  # it may hold a body, or a file


class Reactor:
    """All of a loop's time, waiting and threads come from here, so a simulation can replace them."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, tuple[Callback | None, Callback | None]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._posted: deque[Callback] = deque()
        self._running = True
        self._wakeup, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self.watch(self._wakeup, lambda: os.read(self._wakeup, 4096))

    def watch(self, fd: int, readable: Callback | None = None, writable: Callback | None = None) -> None:
        """Replace the callbacks of `fd`. With none, stop watching it."""
        events = (selectors.EVENT_READ if readable else 0) | (selectors.EVENT_WRITE if writable else 0)
        if events:
            (self._selector.modify if fd in self._watched else self._selector.register)(fd, events)
            self._watched[fd] = (readable, writable)
        elif self._watched.pop(fd, None):
            self._selector.unregister(fd)

    def now(self) -> float:
        return time.monotonic()

    def start(self, run: Callback) -> None:
        """Give the loop a thread of its own."""
        threading.Thread(target=run, name="torchgang", daemon=True).start()

    def executor(self, name: str, on_error: Callable[[Exception], object]) -> Executor:
        return Executor(self, f"torchgang-{name}", on_error)

    def later(self, delay: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (self.now() + delay, next(self._order), timer))
        return timer

    def post(self, callback: Callback) -> None:
        """Run `callback` in the loop. Safe from any thread, and from a signal handler."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def on_signal(self, number: int, callback: Callback) -> None:
        # The wake-up descriptor covers a signal that another thread happens to receive.
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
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
        """Call it after `run`. Another thread may still post, so the pipe goes with the last reference."""
        self._selector.close()
        self._watched.clear()
        self._timers.clear()
        for fd in (self._wakeup, self._waker):
            weakref.finalize(self, os.close, fd).atexit = False

    def _next_timeout(self) -> float | None:
        while self._timers and self._timers[0][2].callback is None:
            heapq.heappop(self._timers)
        # epoll refuses a timeout of more than 24 days.
        return min(max(0.0, self._timers[0][0] - time.monotonic()), 86400) if self._timers else None
