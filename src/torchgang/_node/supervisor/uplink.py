"""A supervisor's link to its agent, and the flow control on it.

What workers print counts against the window OUTPUT, and what they send on their channels against DATA.
While a window is full, its sources are not read, so the workers block on them.
"""

import socket
from collections import deque
from collections.abc import Callable

from torchgang._node.supervisor.output import OutputReader
from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.link import Link
from torchgang._protocol.messages import DATA, OUTPUT, WINDOW, Failed, Failure, Message, Prepare, WindowUpdate
from torchgang._protocol.window import cost


class Uplink:
    def __init__(
        self,
        reactor: Reactor,
        fd: int,
        order: Prepare,
        on_message: Callable[[Message, bytes], object],
        on_close: Callback,
    ) -> None:
        self.outputs: deque[OutputReader] = deque()
        self.channels: list[Link] = []
        self._order = order
        self._sizes = {OUTPUT: order.window, DATA: WINDOW}
        self._in_flight = {OUTPUT: 0, DATA: 0}
        self._streams: deque[Callback] | None = deque()  # each waits to send a piece of a checkpoint
        self._on_flushed: Callback | None = None
        self._link = Link(reactor, socket.socket(fileno=fd), on_message, on_close, self._drained)

    def send(self, message: Message, body: bytes = b"", window: str = DATA) -> None:
        self._in_flight[window] += cost(message, body)
        self._link.send(message, body)
        if self._is_full(window):
            self.throttle()

    def fail(self, failure: Failure) -> None:
        self.send(Failed(self._order.job, self._order.attempt, failure))

    def acknowledge(self, update: WindowUpdate) -> None:
        self._in_flight[update.window] -= update.size
        self.outputs.rotate(-1)  # so that each is read first in its turn
        self.throttle()

    def throttle(self) -> None:
        for output in self.outputs:
            output.pause(self._is_full(OUTPUT))
        for channel in self.channels:
            channel.pause(self._is_full(DATA))
        # These leave part of the window free, so that workers are heard during a save in the background.
        while self._streams and self._link.flushed and self._in_flight[DATA] < WINDOW - 3 * MAX_BODY:
            self._streams.popleft()()

    def when_roomy(self, send: Callback) -> None:
        if self._streams is not None:
            self._streams.append(send)
            self.throttle()

    def stop_streams(self) -> None:
        self._streams = None

    def when_flushed(self, callback: Callback) -> None:
        self._on_flushed = callback
        if self._link.flushed:
            callback()

    def _is_full(self, window: str) -> bool:
        """Without an agent all goes nowhere, but a worker must not block on it."""
        waits = self._in_flight[window] >= self._sizes[window] and not self._link.closed
        return waits or self._link.congested

    def _drained(self) -> None:
        self.throttle()
        if self._on_flushed and self._link.flushed:
            self._on_flushed()
