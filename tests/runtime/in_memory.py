"""A clock, threads and connections for the real control loop, all in memory and in one real thread."""

import heapq
import itertools
import math
from collections import deque

from torchgang._os.reactor import Executor, Reactor, Timer

CAPACITY = 2 << 20  # of a connection, in each direction


class NeverEnds(BaseException):
    """No `except Exception` of the loop may hide it."""


class Clock:
    def __init__(self, limit):
        self.now, self.limit, self.in_loop = 0.0, limit, False
        self._due, self._order = [], itertools.count()

    def later(self, delay, callback, in_loop=False):
        timer = Timer(callback)
        heapq.heappush(self._due, (self.now + max(0, delay), next(self._order), timer, in_loop))
        return timer

    def step(self):
        if not self._due or self._due[0][0] > self.limit:
            raise NeverEnds(f"at {self.now:g} s")
        self.now, _, timer, self.in_loop = heapq.heappop(self._due)
        if timer.callback:
            timer.callback()


class MemoryReactor(Reactor):
    """`duration(name)` says how long the next call in the thread of that name takes."""

    def __init__(self, clock, duration=None):
        self.clock, self.duration, self.is_loop = clock, duration, duration is not None
        self.threads, self.errors, self.ends, self.running = [], [], {}, True

    def now(self):
        return self.clock.now

    def start(self, run):
        self.main = run

    def executor(self, name, on_error):
        self.threads.append(MemoryExecutor(self, name, on_error))
        return self.threads[-1]

    def later(self, delay, callback):
        # A timer never fires early, whatever the rounding.
        return self.clock.later(delay + 1e-9 if delay > 0 else 0, callback, self.is_loop)

    def post(self, callback):
        self.later(0, callback)

    def watch(self, fd, readable=None, writable=None):
        self.ends[fd].watch(readable, writable)

    def run(self):
        try:
            while self.running:
                self.clock.step()
        except Exception as error:
            self.errors.append(error)
            raise

    def stop(self):
        self.running = False

    def close(self):
        pass


class MemoryExecutor(Executor):
    def __init__(self, reactor, name, on_error):
        super().__init__(reactor, name, on_error)
        self.clock, self.duration = reactor.clock, reactor.duration(name)
        self.free_at, self.is_open = 0.0, False

    def _enqueue(self, task):
        self.is_open = True
        self.free_at = max(self.free_at, self.clock.now) + self.duration() + 1e-7
        if self.free_at < math.inf:
            self.clock.later(self.free_at - self.clock.now, task)

    def close(self):
        self.is_open = False


class End:
    """One end of a connection. Bytes keep their order, and each write takes a time of its own."""

    def __init__(self, reactor, latency):
        self.reactor, self.latency = reactor, latency
        self.peer, self.arrived, self.unread, self.latest = None, deque(), 0, 0.0
        self.closed = self.cut = self.waking = False
        self.readable = self.writable = None
        reactor.ends[id(self)] = self

    def fileno(self):
        return id(self)

    def setblocking(self, blocking):
        pass

    def watch(self, readable, writable):
        self.readable, self.writable = readable, writable
        self.wake()

    def send(self, data):
        if self.peer.closed and not self.cut:
            raise BrokenPipeError
        if self.peer.unread >= CAPACITY:
            raise BlockingIOError
        self.transmit(taken := bytes(data[: CAPACITY - self.peer.unread]))
        return len(taken)

    def recv(self, size):
        if not self.arrived:
            raise BlockingIOError
        data = self.arrived.popleft()
        self.unread -= len(data)
        self.peer.wake()
        return data

    def close(self):
        if not self.closed:
            self.closed = True
            self.transmit(b"")

    def transmit(self, data):
        def arrive():
            if not self.cut:
                self.peer.arrived.append(data)
                self.peer.wake()

        clock = self.reactor.clock
        self.peer.unread += len(data)
        self.latest = max(self.latest + 1e-7, clock.now + self.latency())
        clock.later(self.latest - clock.now, arrive)

    def can_write(self):
        return self.writable and (self.peer.unread < CAPACITY or (self.peer.closed and not self.cut))

    def wake(self):
        def serve():
            self.waking = False
            try:
                if self.readable and self.arrived:
                    self.readable()
                if self.can_write():
                    self.writable()
            finally:
                self.wake()

        if not self.waking and not self.closed and ((self.readable and self.arrived) or self.can_write()):
            self.waking = True
            self.reactor.post(serve)


def connect(one, other, latency):
    first, second = End(one, latency), End(other, latency)
    first.peer, second.peer = second, first
    return first, second
