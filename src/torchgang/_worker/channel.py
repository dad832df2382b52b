"""A worker's blocking link to its supervisor."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence

from torchgang._protocol.frames import MAX_BODY, Decoder, frame
from torchgang._protocol.messages import Assignment, Chunk, Message, Release

# Ignored by default, and of no use to training code.
PULSE = signal.SIGURG
# Has a worker write its stack, even while native code holds the GIL.
DUMP = getattr(signal, "SIGRTMIN", signal.SIGXCPU - 7) + 7

_current: Channel | None = None


def current() -> Channel | None:
    """None outside a torchgang worker."""
    return _current if _current and _current.mine else None


def receive_assignment(fd: int) -> Assignment:
    decoder = Decoder()
    while data := os.read(fd, decoder.missing):  # and no further: the rest is for the listener
        for message, _ in decoder.feed(data):
            if isinstance(message, Assignment):
                return message
    raise SystemExit(1)


class Channel:
    """A thread of its own listens, so that a worker answers while its main thread is blocked."""

    def __init__(self, fd: int, assignment: Assignment) -> None:
        self.assignment = assignment
        self.key = assignment.job, assignment.attempt
        self.rank = assignment.worker.rank
        self._fd = fd
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()  # with the sizes written so far
        self._sender: int | None = None
        self._released = threading.Event()
        for own in (fd, assignment.payload_fd, assignment.pulse_fd, assignment.dump_fd):
            os.set_inheritable(own, False)
        signal.signal(PULSE, self._answer_pulse)
        signal.siginterrupt(PULSE, False)

    @property
    def mine(self) -> bool:
        """False in a process that the user's code has forked."""
        return os.getpid() == self._pid

    @property
    def interrupted(self) -> bool:
        """Whether this is a signal handler that has cut into a `send`."""
        return self._sender == threading.get_ident()

    def listen(self, handlers: Sequence[Callable[[Message | None], object]]) -> None:
        """Each handler gets every message, and then None if the supervisor has gone."""
        global _current
        _current = self
        # Not `threading`, so that code which joins all threads, or counts them, does not meet this one.
        _thread.start_new_thread(self._listen, (handlers,))

    def _listen(self, handlers: Sequence[Callable[[Message | None], object]]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        decoder = Decoder()
        with contextlib.suppress(OSError):
            while data := os.read(self._fd, 65536):
                for message, _ in decoder.feed(data):
                    if isinstance(message, Release):
                        self._released.set()
                    for handler in handlers:
                        handler(message)
        self._released.set()
        for handler in handlers:
            handler(None)

    def send(self, message: Message, body: bytes | memoryview = b"") -> None:
        """Safe from any thread, and from a signal handler."""
        self._unsent.append((memoryview(frame(message, body)), []))
        if self.interrupted:
            return
        with self._lock:
            try:
                self._sender = threading.get_ident()
                while self._unsent:
                    data, written = self._unsent[0]
                    if rest := data[sum(written) :]:
                        # In one native call, so that no handler can raise between the write and its note.
                        written.extend(map(os.write, [self._fd], [rest]))
                    else:
                        self._unsent.popleft()
            finally:
                self._sender = None

    def writer(self, stream: str) -> Callable[[memoryview], None]:
        chunk = Chunk(self.assignment.job, self.assignment.attempt, stream, self.assignment.worker.rank)

        def write(data: memoryview) -> None:
            for start in range(0, len(data), MAX_BODY):
                self.send(chunk, data[start : start + MAX_BODY])

        return write

    def wait_for_release(self, timeout: float | None) -> None:
        self._released.wait(timeout)

    def _answer_pulse(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            os.write(self.assignment.pulse_fd, struct.pack("i", os.getpid()))
