"""The pipes and pseudo-terminals that workers write to."""

import contextlib
import fcntl
import os
import struct
import termios
from collections.abc import Callable

from torchgang._os import descriptors
from torchgang._os.reactor import Reactor
from torchgang._os.system import LINUX
from torchgang._protocol.messages import Terminal

_PIPE_SIZE = 256 << 10
# Workers are unbuffered. Waking for each of their writes would take a core from them.
_TRICKLE, _REST = 2048, 0.004


def open_stream(name: str, terminal: Terminal) -> tuple[int, int]:
    """(our end, the worker's end). The worker has a terminal if the caller does."""
    if name in terminal.ttys:
        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            modes = termios.tcgetattr(theirs)
            modes[1] &= ~termios.OPOST  # keep the bytes as written
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", terminal.rows, terminal.columns, 0, 0))
            if not LINUX:
                os.dup(theirs)  # a Mac drops what is unread when the last such end closes
            return ours, theirs
    ours, theirs = os.pipe()
    descriptors.widen_pipe(ours, _PIPE_SIZE)
    return ours, theirs


class OutputReader:
    """Reads one of them, at most `most` bytes at a time."""

    def __init__(self, reactor: Reactor, fd: int, deliver: Callable[[bytes], None], most: int) -> None:
        self._most = min(most, _PIPE_SIZE)
        os.set_blocking(fd, False)
        self._reactor, self._fd, self._deliver = reactor, fd, deliver
        self._open, self._paused, self._resting = True, False, False
        self._rewatch()

    def pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._rewatch()

    def drain(self) -> None:
        # Bounded, in case a process outside the job holds the other end and keeps writing.
        for _ in range(256):
            if not self._read():
                return

    def _readable(self) -> None:
        if 0 < self._read() < min(_TRICKLE, self._most):
            self._rest(True)
            self._reactor.later(_REST, lambda: self._rest(False))

    def _rest(self, resting: bool) -> None:
        self._resting = resting
        self._rewatch()

    def _read(self) -> int:
        try:
            data = os.read(self._fd, self._most)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""  # how a pseudo-terminal ends
        if data:
            self._deliver(data)
        else:
            self._open = False
            self._rewatch()
        return len(data)

    def _rewatch(self) -> None:
        listening = self._open and not self._paused and not self._resting
        self._reactor.watch(self._fd, self._readable if listening else None)
