"""Lays the output of several ranks onto one stream. Pure: bytes and the time go in, bytes come out."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchgang._records.rank_log import as_last_shown

_LINE_START = re.compile(rb"(?<=\n)(?=[^\r]|\r\n)|(?<=\r)(?=[^\r\n])")
_REDRAWS = re.compile(rb"[^\n]*\r[^\r\n]")
_LONGEST_BAR = 4096
_LONGEST_HELD = 8 << 20

Speaker = TypeVar("Speaker", bound=Hashable)


@dataclass
class _Line:
    """A speaker's unfinished line."""

    held: bytes = b""  # not shown yet
    due: float = 0.0
    latest: float = 0.0  # a line that trickles in is shown by then, finished or not
    bar: bytes | None = None  # what it looks like, if it redraws itself


class Screen(Generic[Speaker]):
    """Only one speaker at a time has an unfinished line on the screen, so lines never merge.

    A progress bar gives way to other lines and comes back. Any other unfinished line is held for a
    moment, since its end usually follows at once; if it is interrupted later, it goes on below.
    """

    def __init__(self, prefix: Callable[[Speaker], bytes], interactive: bool) -> None:
        self._prefix = prefix
        self._interactive = interactive
        self._hold_time = 0.05 if interactive else 0.5
        self._lines: dict[Speaker, _Line] = {}
        self._owner: Speaker | None = None
        self._at_line_start = True
        self._width = 0  # of the owner's line, which may be more than its bar's latest text covers
        self._column = 0

    @property
    def in_a_line(self) -> bool:
        return self._owner is not None

    def write(self, speaker: Speaker, data: bytes, now: float) -> bytes:
        line = self._lines.setdefault(speaker, _Line())
        text = line.held + data
        cut = text.rfind(b"\n") + 1
        rest = text[cut:]
        continues = not cut and (self._owner == speaker or line.bar is not None)
        if continues or b"\r" in rest[:-1] or len(rest) > _LONGEST_HELD:
            cut = len(text)
        if cut or not line.held:
            line.latest = now + 4 * self._hold_time
        line.held, line.due = text[cut:], min(now + self._hold_time, line.latest)
        return self._show(speaker, text[:cut]) + self._bring_back_a_bar() if cut else b""

    def deadline(self) -> float | None:
        return min((line.due for line in self._lines.values() if line.held), default=None)

    def tick(self, now: float) -> bytes:
        shown = []
        for speaker, line in self._lines.items():
            if line.held and line.due <= now:
                held, line.held = line.held, b""
                shown.append(self._show(speaker, held))
        return b"".join(shown)

    def close(self) -> bytes:
        shown = self.tick(float("inf"))
        if self._owner is not None and (self._interactive or self._prefix(self._owner)):
            shown += self._show(self._owner, b"\n")
        return shown

    def _show(self, speaker: Speaker, text: bytes) -> bytes:
        line = self._lines[speaker]
        cleared = b""
        before = line.bar or b""
        if self._owner != speaker:
            cleared = self._clear(for_a_bar=line.bar is not None or bool(_REDRAWS.match(text)))
            if line.bar is not None:
                text, before = b"\r" + as_last_shown(line.bar + text), b""
        prefixed = self._prefixed(self._prefix(speaker), text)
        _, newline, unfinished = text.rpartition(b"\n")
        if newline:
            line.bar, before = None, b""
        if line.bar is not None or b"\r" in unfinished:
            bar = as_last_shown(before + unfinished)
            line.bar = bar if len(bar) <= _LONGEST_BAR else None
        self._owner = speaker if unfinished else None
        self._at_line_start = text.endswith((b"\n", b"\r"))
        self._measure(prefixed)
        return cleared + prefixed

    def _measure(self, shown: bytes) -> None:
        _, newline, unfinished = shown.rpartition(b"\n")
        if newline:
            self._width = self._column = 0
        for index, part in enumerate(unfinished.decode(errors="replace").split("\r")):
            self._column = len(part) + (0 if index else self._column)
            self._width = max(self._width, self._column)

    def _prefixed(self, prefix: bytes, text: bytes) -> bytes:
        if not prefix or not text:
            return text
        fresh = (
            self._at_line_start and not text.startswith(b"\r") and (self._owner is None or text[:1] != b"\n")
        )
        if b"\r" in text:
            body = _LINE_START.sub(lambda _: prefix, text)
        else:
            body = text[:-1].replace(b"\n", b"\n" + prefix) + text[-1:]
        return prefix + body if fresh else body

    def _clear(self, for_a_bar: bool) -> bytes:
        """Make room by erasing the owner's bar, or else by ending its line."""
        owner, self._owner, self._at_line_start = self._owner, None, True
        width, self._width, self._column = self._width, 0, 0
        if owner is None:
            return b""
        bar = self._lines[owner].bar
        if bar is None or not (self._interactive or for_a_bar):
            return b"\n"
        return b"\r" + b" " * width + b"\r"

    def _bring_back_a_bar(self) -> bytes:
        if self._interactive and self._owner is None:
            for speaker, line in self._lines.items():
                if line.bar is not None:
                    return self._show(speaker, b"")
        return b""
