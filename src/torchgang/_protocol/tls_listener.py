"""Where the other end of a link dials in. Unless it `stays`, it is open only until all have."""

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
_SPARE_CLIENTS = 128  # past this, the one that has waited longest is dropped


class TlsListener:
    """A client without the pool's certificate gets no further than the handshake."""

    def __init__(
        self,
        identity: str,
        ports: Sequence[int] | None,
        receivers: Sequence[Callable[[Connection], None]],
        first_number: int = 0,
        stays: bool = False,
    ) -> None:
        self._stays = stays
        self._context = tls.context(identity, server=True)
        self._listener = network.listen(None, ports)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._free = dict(enumerate(receivers, first_number))
        self._clients: dict[ssl.SSLSocket, bytes] = {}
        self._reactor = Reactor()
        self._reactor.watch(self._listener.fileno(), self._accept)
        self.thread = threading.Thread(target=self._run, name="torchgang-listener", daemon=True)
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
            for client in (*self._clients, self._listener):
                client.close()
            self._reactor.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as plain:
            plain.setblocking(False)
            client = self._context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
            self._clients[client] = b""
            self._reactor.later(_HANDSHAKE_TIME, functools.partial(self._refuse, client))
            self._listen_to(client)
        if len(self._clients) > len(self._free) + _SPARE_CLIENTS:
            self._refuse(next(iter(self._clients)))

    def _listen_to(self, client: ssl.SSLSocket) -> None:
        again = functools.partial(self._listen_to, client)
        try:
            client.do_handshake()
            while (missing := tls.NUMBER.size - len(self._clients[client])) and (
                data := client.recv(missing)
            ):
                self._clients[client] += data
        except ssl.SSLWantReadError:
            self._reactor.watch(client.fileno(), again)
        except ssl.SSLWantWriteError:
            self._reactor.watch(client.fileno(), None, again)
        except OSError:
            self._refuse(client)
        else:
            self._refuse(client) if missing else self._admit(client)

    def _admit(self, client: ssl.SSLSocket) -> None:
        (number,) = tls.NUMBER.unpack(self._clients[client])
        if number not in self._free:
            self._refuse(client)
            return
        del self._clients[client]
        self._reactor.watch(client.fileno())
        (self._free[number] if self._stays else self._free.pop(number))(tls.Tls(client))
        if not self._free:
            self._reactor.stop()

    def _refuse(self, client: ssl.SSLSocket) -> None:
        if self._clients.pop(client, None) is not None:
            self._reactor.watch(client.fileno())
            client.close()
