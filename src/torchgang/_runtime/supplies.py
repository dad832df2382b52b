"""The controller's end of what nodes ask for before they are ready."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from torchgang._os.reactor import Reactor
from torchgang._protocol import messages as m
from torchgang._protocol.events import Waiting
from torchgang._protocol.frames import Frame
from torchgang._protocol.window import Sender
from torchgang._runtime.placement import JobInputs

_PAUSE = 30.0  # between two lines about one step, however many nodes report it


class SupplyTraffic:
    """Its methods are for the reactor's thread."""

    def __init__(
        self,
        inputs: JobInputs,
        reactor: Reactor,
        publish: Callable[[m.Message], None],
        abort: Callable[[Exception], object],
    ) -> None:
        self._downloads = reactor.executor("wheels", abort)
        self._inputs, self._now, self._publish = inputs, reactor.now, publish
        self._quiet_until: dict[str, float] = {}  # by step

    def hear(self, message: m.SupplyMessage, sender: Sender) -> None:
        if isinstance(message, m.Fetch):
            sender.stream(self._contents(message))
        elif isinstance(message, m.WheelsWanted):
            self._downloads.run(lambda: self._wheels(message), sender.send)
        elif isinstance(message, m.Supplying) and self._now() >= self._quiet_until.get(
            message.step, -math.inf
        ):
            self._quiet_until[message.step] = self._now() + _PAUSE
            self._publish(Waiting(message.job, message.text))

    def close(self) -> None:
        self._downloads.close()

    def _wheels(self, wanted: m.WheelsWanted) -> m.WheelsFound:
        fetch = self._inputs.fetch_wheels
        answer = fetch(wanted.request) if fetch else {"files": {}, "problem": "the caller is out of reach"}
        return m.WheelsFound(wanted.job, wanted.attempt, wanted.number, answer)

    def _contents(self, request: m.Fetch) -> Iterator[Frame]:
        chunk = m.Chunk(request.job, request.attempt, m.CONTENTS, request.number)
        for digest in request.digests:
            with contextlib.suppress(OSError):  # the node finds it cut short, and knows its name
                yield from ((chunk, piece) for piece in self._inputs.content(digest))
            yield chunk, b""
