"""Joins its standard streams to a gateway's port, sent as text: `python -c TEXT PORT HOST ADDRESS...`.

A cluster may have several login nodes behind one name, so this need not run where the gateway does.
"""

import contextlib
import os
import socket
import sys
import threading

CONNECTED = b"\ntorchgang has reached its gateway\n"
GONE = 43


def _carry(source: int, sink: int) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(source, 1 << 18):
            while data:
                data = data[os.write(sink, data) :]
    os._exit(0)


def _main(port: str, host: str, *addresses: str) -> None:
    own_name = "localhost" if host == socket.gethostname() else host
    for place in (own_name, *addresses):
        try:
            peer = socket.create_connection((place, int(port)), 5)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) and place == own_name:
                sys.exit(GONE)
            continue
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        os.write(1, CONNECTED)
        threading.Thread(target=_carry, args=(0, peer.fileno())).start()
        _carry(peer.fileno(), 1)
    sys.exit(f"{socket.gethostname()} cannot reach {host} on port {port}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
