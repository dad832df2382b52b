"""Shows a session's output: what several ranks have written alike is shown once."""

import math
import time
from collections import deque
from typing import Any

from torchgang._client.display.console import Console
from torchgang._client.display.status_line import notebook_display
from torchgang._control.hangs import name_ranks
from torchgang._protocol.messages import STDERR, STDOUT
from torchgang._records.feed import NOTICE, Piece

# Output waits for that of other ranks until all are quiet, but not for long.
_QUIET, _LONGEST = 0.1, 0.4
_MOST_RICH = 10_000
_RICH = "rich"


class FoldingConsole:
    """A `Display` that goes on after `close`, which ends one call's output."""

    def __init__(self, labels: bool) -> None:
        # Another thread adds to it: the number of pieces that came before, the rank, and the data.
        self.rich: deque[tuple[int, int, dict[str, Any]]] = deque(maxlen=_MOST_RICH)
        self.outputs = 0  # the pieces of standard output and error that it has got
        self.pause = math.inf  # until it wants to be called again
        self._labels = labels
        self._console: Console | None = None
        self._held: dict[int, deque[tuple[str, Any]]] = {}
        self._first = self._last = 0.0
        self._in_a_line: set[tuple[int, str]] = set()
        self._speakers: list[tuple[int, ...]] = [(0,)]  # to the console, each is a rank

    def show(self, pieces: list[Piece]) -> float | None:
        for piece in pieces:
            self._take_rich(self.outputs)
            if piece.stream in (STDOUT, STDERR):
                self.outputs += 1
                self._hold(piece.rank, piece.stream, bytearray(piece.data))
            elif piece.stream == NOTICE:
                self._release()
                self._shown_on().show([piece])
        self._take_rich(self.outputs)
        pause = min(self._last + _QUIET, self._first + _LONGEST) - time.monotonic()
        if pause <= 0:
            self._release()
        pauses = [pause if self._held else None, self._console.show([]) if self._console else None]
        self.pause = min((each for each in pauses if each is not None), default=math.inf)
        return None if self.pause == math.inf else self.pause

    def status(self, text: str) -> bool:
        return self._shown_on().status(text)

    def close(self) -> None:
        self._take_rich(math.inf)
        self._release()
        if console := self._console:
            console.close()
            self._console, self._in_a_line, self._speakers = None, set(), [(0,)]

    def _take_rich(self, outputs: float) -> None:
        while self.rich and self.rich[0][0] <= outputs:
            _, rank, data = self.rich.popleft()
            self._hold(rank, _RICH, data)

    def _hold(self, rank: int, stream: str, data: Any) -> None:
        self._last = time.monotonic()
        self._first = self._first if self._held else self._last
        held = self._held.setdefault(rank, deque())
        if held and held[-1][0] == stream != _RICH:
            held[-1][1].extend(data)
        else:
            held.append((stream, data))

    def _release(self) -> None:
        """Each rank's first output, then each one's second, and so on."""
        held, self._held = dict(sorted(self._held.items())), {}
        while held := {rank: outputs for rank, outputs in held.items() if outputs}:
            alike: dict[tuple[str, object], tuple[Any, list[int]]] = {}
            for rank, outputs in held.items():
                stream, data = outputs.popleft()
                key = repr(data) if stream == _RICH else self._key(rank, stream, bytes(data))
                alike.setdefault((stream, key), (data, []))[1].append(rank)
            for (stream, _), (data, ranks) in alike.items():
                self._write(tuple(ranks), stream, data)

    def _key(self, rank: int, stream: str, data: bytes) -> object:
        """Only whole lines are folded. The rest of a line, or of a progress bar, must find its beginning."""
        began_earlier = (rank, stream) in self._in_a_line
        if data.endswith(b"\n"):
            self._in_a_line.discard((rank, stream))
            return rank if began_earlier else data
        self._in_a_line.add((rank, stream))
        return rank

    def _write(self, ranks: tuple[int, ...], stream: str, data: Any) -> None:
        if ranks not in self._speakers:
            self._speakers.append(ranks)
        speaker, console = self._speakers.index(ranks), self._shown_on()
        if stream != _RICH:
            console.show([Piece(0, speaker, stream, bytes(data))])
        elif data.keys() - {"text/plain"} and (display := notebook_display()):
            if self._labels:
                console.show([Piece(0, speaker, STDOUT, b"\n")])
            display(data, raw=True)
        else:
            console.show(
                [Piece(0, speaker, STDOUT, f"{data.get('text/plain', '')}\n".encode(errors="replace"))]
            )

    def _shown_on(self) -> Console:
        self._console = self._console or Console(1, self._label)
        return self._console

    def _label(self, speaker: int, stream: str) -> bytes:
        return f"[{name_ranks(self._speakers[speaker])}] ".encode() if self._labels else b""
