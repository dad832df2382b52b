"""Where the other end of a link dials in. It is open only until all who are expected have."""

from __future__ import annotations

import contextlib
import functools
import ssl
import threading
from collections.abc import Callable, Sequence

from torchgang._os import network
from torchgang._os.reactor import Reactor
from torchgang._protocol import tls
from torchgang._protocol.link import Connection

_HANDSHAKE_TIME = 20.0
_SPARE_VISITORS = 128  # past this, the one that has waited longest is dropped


class TlsListener:
    """A visitor without the pool's certificate gets no further than the handshake."""

    def __init__(
        self,
        identity: str,
        ports: Sequence[int] | None,
        seats: Sequence[Callable[[Connection], None]],
        first_seat: int = 0,
    ) -> None:
        self._context = tls.context(identity, server=True)
        self._listener = network.listen(None, ports)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._free = dict(enumerate(seats, first_seat))
        self._visitors: dict[ssl.SSLSocket, bytes] = {}
        self._reactor = Reactor()
        self._reactor.watch(self._listener.fileno(), self._accept)
        self.thread = threading.Thread(target=self._run, name="torchgang-door", daemon=True)
        self.thread.start()

    @property
    def arrived(self) -> bool:
        return not self._free

    def close(self) -> None:
        self._reactor.post(self._reactor.stop)

    def _run(self) -> None:
        try:
            self._reactor.run()
        finally:
            for visitor in (*self._visitors, self._listener):
                visitor.close()
            self._reactor.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as plain:
            plain.setblocking(False)
            visitor = self._context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
            self._visitors[visitor] = b""
            self._reactor.later(_HANDSHAKE_TIME, functools.partial(self._turn_away, visitor))
            self._listen_to(visitor)
        if len(self._visitors) > len(self._free) + _SPARE_VISITORS:
            self._turn_away(next(iter(self._visitors)))

    def _listen_to(self, visitor: ssl.SSLSocket) -> None:
        again = functools.partial(self._listen_to, visitor)
        try:
            visitor.do_handshake()
            while (missing := tls.SEAT.size - len(self._visitors[visitor])) and (
                data := visitor.recv(missing)
            ):
                self._visitors[visitor] += data
        except ssl.SSLWantReadError:
            self._reactor.watch(visitor.fileno(), again)
        except ssl.SSLWantWriteError:
            self._reactor.watch(visitor.fileno(), None, again)
        except OSError:
            self._turn_away(visitor)
        else:
            self._turn_away(visitor) if missing else self._admit(visitor)

    def _admit(self, visitor: ssl.SSLSocket) -> None:
        (number,) = tls.SEAT.unpack(self._visitors[visitor])
        if number not in self._free:
            self._turn_away(visitor)
            return
        del self._visitors[visitor]
        self._reactor.watch(visitor.fileno())
        self._free.pop(number)(tls.Tls(visitor))
        if not self._free:
            self._reactor.stop()

    def _turn_away(self, visitor: ssl.SSLSocket) -> None:
        if self._visitors.pop(visitor, None) is not None:
            self._reactor.watch(visitor.fileno())
            visitor.close()
