"""Mutual TLS. Both ends show the pool's one certificate, and trust no other."""

import contextlib
import os
import socket
import ssl
import struct
import tempfile
from collections.abc import Callable, Sequence
from typing import TypeVar

from torchgang._os.descriptors import own_path

# The first bytes after the handshake: which of the expected agents this is.
_T = TypeVar("_T")
NUMBER = struct.Struct("!I")
_CERTIFICATE_END = "-----END CERTIFICATE-----\n"


def context(identity: str, server: bool) -> ssl.SSLContext:
    """Make a context from an identity, which is the certificate and then its key, as PEM."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.set_ecdh_curve("prime256v1")  # with OpenSSL 3.0's default, a handshake can take four times as long
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    certificate, end, key = identity.partition(_CERTIFICATE_END)
    made.load_verify_locations(cadata=certificate + end)
    if server:
        made.num_tickets = 0
    # OpenSSL reads a key only from a path. These lead to files that have no name, each read once.
    with tempfile.TemporaryFile() as public, tempfile.TemporaryFile() as secret:
        os.pwrite(public.fileno(), (certificate + end).encode(), 0)
        os.pwrite(secret.fileno(), key.encode(), 0)
        made.load_cert_chain(own_path(public.fileno()), own_path(secret.fileno()))
    return made


class Tls:
    """A TLS socket that says "not now" as a plain one does."""

    def __init__(self, secured: ssl.SSLSocket) -> None:
        if secured.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):  # a Mac refuses once the peer has reset it. A read tells
                secured.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = secured
        self.fileno, self.setblocking, self.close = secured.fileno, secured.setblocking, secured.close

    def recv(self, size: int, /) -> bytes:
        try:
            return self._socket.recv(size)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None

    def send(self, data: memoryview, /) -> int:
        try:
            return self._socket.send(data)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None


def secure(plain: socket.socket, client: ssl.SSLContext, number: int) -> Tls:
    with plain:
        plain.settimeout(10)
        secured = client.wrap_socket(plain)
    try:
        secured.sendall(NUMBER.pack(number))
    except OSError:
        secured.close()
        raise
    return Tls(secured)


def dial(hosts: Sequence[str], port: int, identity: str, number: int) -> Tls:
    client = context(identity, server=False)
    return try_each(hosts, port, lambda plain: secure(plain, client, number), first_timeout=2.0)


def try_each(hosts: Sequence[str], port: int, use: Callable[[socket.socket], _T], first_timeout: float) -> _T:
    """Dial until `use` accepts a connection. Raise OSError, with what became of each address."""
    problems: dict[str, OSError] = {}
    for timeout in (first_timeout, 10.0):  # a dead address must not hold up a good one for long
        for host in hosts:
            if host in problems and not isinstance(problems[host], TimeoutError):
                continue
            try:
                return use(socket.create_connection((host, port), timeout))
            except OSError as error:
                problems[host] = error
    raise OSError(", ".join(f"{host} ({error.strerror or 'timed out'})" for host, error in problems.items()))
