"""Mutual TLS, on loopback."""

import contextlib
import os
import queue
import socket
import ssl
import struct

import pytest
from support import listening, wait_until

from torchgang._os.reactor import Reactor
from torchgang._protocol import tls
from torchgang._protocol.frames import frame
from torchgang._protocol.link import Link
from torchgang._protocol.messages import Chunk, Hello
from torchgang._protocol.tls_listener import TlsListener
from torchgang.engines._shared.identity import new_identity


@pytest.fixture
def listener():
    identity, arrivals = new_identity(), queue.SimpleQueue()
    listener = TlsListener(identity, None, [arrivals.put])
    yield listener, identity, arrivals
    listener.close()


def is_dropped(connection, data):
    with connection, contextlib.suppress(ConnectionError, ssl.SSLError):
        connection.settimeout(10)
        connection.sendall(data)
        while connection.recv(4096):  # at most a TLS alert
            pass
    return True


def test_strangers_are_dropped_and_the_agent_still_gets_in(listener):
    listener, identity, arrivals = listener

    def connect():
        return socket.create_connection(("127.0.0.1", listener.port))

    silent = [connect() for _ in range(200)]
    claim = tls.NUMBER.pack(0) + frame(Hello("0", "stranger"))
    for data in (claim, os.urandom(5000), struct.pack("!II", 1 << 31, 1 << 31), b"GET / HTTP/1.0\r\n\r\n"):
        assert is_dropped(connect(), data)
    for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tls.context(new_identity(), server=False)):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        assert is_dropped(context.wrap_socket(connect()), claim)
    assert is_dropped(tls.context(identity, server=False).wrap_socket(connect()), tls.NUMBER.pack(7))
    assert arrivals.empty()

    agent, reactor, heard = tls.dial(["127.0.0.1"], listener.port, identity, 0), Reactor(), []
    body = os.urandom(1 << 20)
    link = Link(reactor, agent, print, reactor.stop)
    for _ in range(20):
        link.send(Chunk("j", 0, "result"), body)

    def hear(message, data):
        heard.append(data)
        if len(heard) == 20:
            reactor.stop()

    Link(reactor, arrivals.get(timeout=10), hear, reactor.stop)
    reactor.run()
    assert heard == [body] * 20
    wait_until(lambda: not listening(listener.port))
    for connection in silent:
        connection.close()


def test_an_agent_trusts_no_other_pools_listener(listener):
    with pytest.raises(OSError, match=r"127\.0\.0\.1 \(.*certificate verify failed"):
        tls.dial(["127.0.0.1"], listener[0].port, new_identity(), 0)
