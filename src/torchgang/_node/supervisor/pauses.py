"""The links to threads that stand in a debugger.

Each makes a socket pair, and passes one end through a socket that all workers inherit. So a worker's
children can do that too, and the end of a link tells that a pause is over, however that came about.
"""

import contextlib
import functools
import socket
from collections.abc import Callable

from torchgang._node.supervisor.uplink import Uplink
from torchgang._os.reactor import Reactor
from torchgang._protocol.link import Link
from torchgang._protocol.messages import Chunk, Message, Paused, Resumed, decode


class PauseLinks:
    def __init__(self, reactor: Reactor, uplink: Uplink, drain_output: Callable[[int], object]) -> None:
        self._reactor, self._uplink, self._drain_output = reactor, uplink, drain_output
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        # A Mac has room for only a few by default, and refuses the rest.
        self._ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)
        self.fd = self._theirs.fileno()  # for the workers
        self._links: dict[str, tuple[Paused, Link]] = {}
        self._is_closed = False
        self._ours.setblocking(False)
        reactor.watch(self._ours.fileno(), self.accept)

    def accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                data, fds, *_ = socket.recv_fds(self._ours, 8192, 1)
                for fd in fds:
                    self._open(decode(data), socket.socket(fileno=fd))

    def tell(self, message: Message, body: bytes) -> None:
        """Each of a rank's pauses picks out what is meant for it."""
        for paused, link in self._links.values():
            if not isinstance(message, Chunk) or paused.pause.rank == message.rank:
                link.send(message, body)

    def end(self, rank: int) -> None:
        """The worker has ended. Children of its own may still hold its links."""
        self.accept()
        for name in [name for name, (paused, _) in self._links.items() if paused.pause.rank == rank]:
            self._forget(name)

    def close(self) -> None:
        """From now on, a debugger finds the end of its input."""
        self._is_closed = True
        for name in list(self._links):
            self._forget(name)

    def _open(self, paused: Message, connection: socket.socket) -> None:
        assert isinstance(paused, Paused)
        if self._is_closed:
            connection.close()
            return
        hear = functools.partial(self._hear, paused.pause.rank)
        link = Link(self._reactor, connection, hear, functools.partial(self._forget, paused.pause.id))
        self._links[paused.pause.id] = paused, link
        self._uplink.channels.append(link)
        self._uplink.send(paused)

    def _hear(self, rank: int, message: Message, body: bytes) -> None:
        self._drain_output(rank)  # so that what a step has printed comes before the next prompt
        self._uplink.send(message, body)

    def _forget(self, name: str) -> None:
        paused, link = self._links.pop(name)
        link.close()
        self._uplink.channels = [each for each in self._uplink.channels if each is not link]
        self._uplink.send(Resumed(paused.job, paused.attempt, name))
