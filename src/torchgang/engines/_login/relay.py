"""Joins its standard streams to a gateway's port, sent as text: `python -c TEXT PORT HOST ADDRESS...`.

A cluster may have several login nodes behind one name, so this need not run where the gateway does.
"""

import contextlib
import os
import shlex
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
    is_here = host == socket.gethostname()
    for place in ["localhost"] if is_here else [host, *addresses]:
        try:
            peer = socket.create_connection((place, int(port)), 5)
        except OSError:
            continue
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        os.write(1, CONNECTED)
        threading.Thread(target=_carry, args=(0, peer.fileno())).start()
        _carry(peer.fileno(), 1)
    if is_here:
        sys.exit(GONE)
    print(
        f"this login has led to {socket.gethostname()}, which cannot reach {host}",
        file=sys.stderr,
        flush=True,
    )
    if addresses:  # a firewall between login nodes usually lets SSH through. One line suits every shell
        text = f"exec(bytes.fromhex({sys.orig_argv[2].encode().hex()!r}))"
        there = shlex.join([sys.executable, "-c", text, port, host])
        os.execvp("ssh", ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=10", "--", host, there])
    sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
