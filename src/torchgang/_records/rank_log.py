"""A rank's saved log: both streams, line by line, with each progress bar in its last state."""

import re
from collections.abc import Callable
from pathlib import Path

from torchgang._os.files import size_so_far

_OVERWRITTEN = re.compile(rb"(?m)^[^\n]*\r(?=[^\r\n])")
_UP_AND_DOWN = b"\x1b[A\n"  # how a nested bar returns to its own line
_LONGEST_BAR = 64 << 10
_KEPT_END = 16 << 10


def as_last_shown(text: bytes) -> bytes:
    """Return `text` without what a carriage return has overwritten."""
    return _OVERWRITTEN.sub(b"", text.replace(_UP_AND_DOWN, b"\r")) if b"\r" in text else text


class RankLog:
    def __init__(self, path: Path, write: Callable[[Path, int, bytes], bool]) -> None:
        """`write` replaces the file from an offset on, and returns whether it could."""
        self._path, self._write = path, write
        self._missed, self.unwritten_end = 0, b""  # the size of what is not in the file, and its end
        self._settled = size_so_far(path)  # the file up to here will not change
        self._open_lines: dict[str, bytes] = {}

    def write(self, stream: str, data: bytes) -> None:
        text = as_last_shown(self._open_lines.pop(stream, b"") + data)
        cut = text.rfind(b"\n") + 1
        if len(text) - cut > _LONGEST_BAR:
            cut = len(text)
        if cut < len(text):
            self._open_lines[stream] = text[cut:]
        # Unfinished lines are written too, for whoever reads the log now, and rewritten later. They have
        # no newline between them, so that a reader can trust all up to the last one.
        self._store(text[:cut], b" ".join(self._open_lines.values()))

    def skip(self, data: bytes) -> None:
        """Leave this out. Only the end of what is left out reaches the file, when the rank is done."""
        self._missed += len(data)
        self.unwritten_end = (self.unwritten_end + data[-_KEPT_END:])[-_KEPT_END:]

    def close(self) -> None:
        if self._missed:
            self.conclude(b"")
        if len(self._open_lines) > 1:
            self._store(b"", b"\n".join(self._open_lines.values()))

    def _store(self, settled: bytes, unfinished: bytes) -> None:
        lead = _left_out(self._missed) if settled else b""
        if not self._write(self._path, self._settled, lead + settled + unfinished):
            self.skip(settled)
            return
        self._settled += len(lead) + len(settled)
        if lead:
            self._missed, self.unwritten_end = 0, b""

    def conclude(self, text: bytes) -> None:
        """Add `text` after all that the rank has written."""
        missed, end, self._missed, self.unwritten_end = self._missed, self.unwritten_end, 0, b""
        for stream in list(self._open_lines):
            self.write(stream, b"\n")
        lead = _left_out(missed - len(end))
        if end and not end.endswith(b"\n"):
            end += b"\n"
        self.write("", lead + end + text)


def _left_out(size: int) -> bytes:
    return b"... %d bytes are left out ...\n" % size if size else b""
