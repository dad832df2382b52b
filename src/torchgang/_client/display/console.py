"""Shows a job's output on the caller's own streams, in the caller's own thread."""

import codecs
import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Protocol

from torchgang._client.display.screen import Screen
from torchgang._protocol.messages import STDERR, STDOUT, Terminal
from torchgang._records.feed import NOTICE, Piece

# Rank 0's first output waits this long, to learn whether it will need a prefix.
_LISTEN = 0.3

_Speaker = tuple[int, str]


class Display(Protocol):
    def show(self, pieces: list[Piece]) -> float | None:
        """Show output. Return the seconds after which it wants to be called again, even with nothing new."""

    def status(self, text: str) -> bool:
        """Keep this below the output, until the next. Returns False if it shows no such line."""

    def close(self) -> None: ...


def _descriptor(stream: str) -> int | None:
    """Return a stream's descriptor, or None where it has been replaced, as in a notebook."""
    file = getattr(sys, stream)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return int(file.buffer.fileno())
    return None


def terminal() -> Terminal:
    fds = {stream: fd for stream in (STDOUT, STDERR) if (fd := _descriptor(stream)) is not None}
    ttys = [stream for stream, fd in fds.items() if os.isatty(fd)]
    columns, rows = os.get_terminal_size(fds[ttys[0]]) if ttys else (80, 24)
    try:
        merged = len(fds) == 2 and os.path.sameopenfile(*fds.values())
    except OSError:
        merged = False
    return Terminal(ttys, rows or 24, columns or 80, merged)


class Console:
    def __init__(
        self,
        workers: int,
        label: Callable[[int, str], bytes | None] = lambda rank, stream: None,
    ) -> None:
        """`label` may force a prefix for a rank's stream."""
        self._label = label
        found = terminal()
        errors = STDOUT if found.merged else STDERR
        self._sinks = {STDOUT: STDOUT, STDERR: errors, NOTICE: errors}
        self._screens: dict[str, Screen[_Speaker]] = {
            sink: Screen(self._prefix, interactive=sink in found.ttys or "ipykernel" in sys.modules)
            for sink in self._sinks.values()
        }
        self._decoders = {sink: codecs.getincrementaldecoder("utf-8")("replace") for sink in self._screens}
        self._several: set[str] = set()  # the sinks on which a rank other than 0 has spoken
        self._held: list[Piece] | None = [] if workers > 1 else None
        self._held_until: float | None = None
        # With either stream in a pipe, another program may be writing to the same terminal.
        self._has_status = len(found.ttys) == 2 and os.environ.get("TERM") != "dumb"
        self._status, self._status_shown = "", ""

    def show(self, pieces: list[Piece]) -> float | None:
        now = time.monotonic()
        pieces = [piece for piece in pieces if piece.stream in self._sinks]
        self._several.update(self._sinks[piece.stream] for piece in pieces if piece.rank)
        if self._held is not None:
            self._held += pieces
            if not self._held:
                return None
            self._held_until = self._held_until or now + _LISTEN
            if now < self._held_until and self._sinks[self._held[0].stream] not in self._several:
                return self._held_until - now
            pieces, self._held = self._held, None
        for piece in pieces:
            sink = self._sinks[piece.stream]
            self._write(sink, self._screens[sink].write((piece.rank, piece.stream), piece.data, now))
        for sink, screen in self._screens.items():
            self._write(sink, screen.tick(now))
        self._draw_status(self._status)
        deadlines = [due for screen in self._screens.values() if (due := screen.deadline()) is not None]
        return min(deadlines) - now if deadlines else None

    def status(self, text: str) -> bool:
        self._status = text
        self._draw_status(text)
        return self._has_status

    def _draw_status(self, text: str) -> None:
        """Draw the status line, which gives way to a worker's own bar or prompt."""
        if text == self._status_shown or not self._has_status:
            return
        with contextlib.suppress(OSError):
            if text and os.tcgetpgrp(2) != os.getpgrp():
                text = ""
        if any(screen.in_a_line for screen in self._screens.values()):
            text = ""
        if text != self._status_shown:
            self._status_shown = text
            # It starts at the cursor and puts that back, which spares the caller's own unfinished line.
            # With wrapping off it takes one row, however long it is.
            sys.stderr.write(f"\x1b[K\x1b7\x1b[?7l\x1b[2m {text}\x1b[0m\x1b[?7h\x1b8" if text else "\x1b[K")
            sys.stderr.flush()

    def close(self) -> None:
        self._held_until = time.monotonic()
        self.show([])
        for sink, screen in self._screens.items():
            self._write(sink, screen.close())

    def _prefix(self, speaker: _Speaker) -> bytes:
        rank, stream = speaker
        if stream == NOTICE:
            return b""
        if (label := self._label(rank, stream)) is not None:
            return label
        return b"[rank %d] " % rank if self._sinks[stream] in self._several else b""

    def _write(self, sink: str, data: bytes) -> None:
        file = getattr(sys, sink)
        if not data or file is None:
            return
        self._draw_status("")
        # A wrapper that forwards `buffer` to the real stream (a tee, say) must still see the text.
        if hasattr(type(file), "buffer"):
            file.flush()
            view = memoryview(data)
            while view:
                view = view[file.buffer.write(view) or 0 :]  # unbuffered, it may take only a part
        else:
            file.write(self._decoders[sink].decode(data))
        file.flush()
