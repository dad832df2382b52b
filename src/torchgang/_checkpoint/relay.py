"""Checkpoints for workers that torch's elastic agent starts, where no controller spans the nodes.

The first node's agent keeps them. A worker connects to its own node's agent, and the other nodes' agents
pass those bytes on through torch's rendezvous store, so no further port is opened.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from torchgang._checkpoint.service import CheckpointService
from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._os.reactor import Reactor
from torchgang._protocol.link import Link, socket_pair
from torchgang._protocol.messages import CheckpointMessage, Chunk, Message
from torchgang._protocol.window import Sender
from torchgang._spec.errors import say

_PIECE = 512 << 10  # etcd takes little more
_WINDOW = 32  # so many pieces may wait in the store
_SHORTEST_LOOK, _LONGEST_LOOK = 0.002, 0.1
_FIRST_ANSWER, _ENDING_TIME = 60.0, 2.0
_KEY = "torchgang/checkpoints"


class CheckpointRelay:
    """Lives in the agent's process."""

    def __init__(self, policy: Policy, claims: bool) -> None:
        """`claims`: the user has named the folder, so another job may have used it."""
        self._checkpoints, self._claims = Checkpoints(policy), claims
        self._attempt: _RelayedAttempt | None = None

    def begin(self, address: str, store: Any, node: int, workers: int, restarts: int) -> None:
        """Before an attempt's workers start. They connect to the socket at `address`.

        `restarts` tells attempts apart where they share the store.
        """
        self.close()
        if node == 0 and self._claims and (announcement := self._checkpoints.claim()):
            say(announcement)
        self._attempt = _RelayedAttempt(
            address, store, f"{_KEY}/{restarts}", self._checkpoints if node == 0 else None, workers
        )

    def close(self, succeeded: bool = False) -> None:
        if self._attempt:
            self._attempt.close(drop_internal=succeeded and not self._claims)
        self._attempt = None


class _RelayedAttempt:
    def __init__(
        self, address: str, store: Any, key: str, checkpoints: Checkpoints | None, workers: int
    ) -> None:
        self._key = key
        # The agent's own calls may block the connection that it has.
        self._store = store
        with contextlib.suppress(AttributeError, RuntimeError):
            self._store = store.clone()
        self._ended = threading.Event()
        self._service: CheckpointService | None = None
        self._links: list[Link] = []
        self._threads: list[threading.Thread] = []
        self._relayed: list[socket.socket] = []
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        if checkpoints:
            self._reactor = Reactor()
            self._service = CheckpointService(checkpoints, self._reactor, say, say)
            self._reader = self._reactor.executor("relay", say)
            self._service.begin_attempt(workers)
            self._serving = self._start(self._reactor.run)
            self._store.set(f"{self._key}/kept", "1")
            self._start(self._accept_from_nodes)
        self._start(self._accept_from_workers)

    def close(self, drop_internal: bool) -> None:
        """Returns when all that has arrived is stored."""
        self._ended.set()
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        if service := self._service:
            self._reactor.post(service.end_attempt)
            if drop_internal:
                self._reactor.post(service.drop_internal)
            self._reactor.post(lambda: service.close(self._reactor.stop))
            self._serving.join()
            for link in self._links:
                link.close()
            self._reader.close()
            self._reactor.close()
            # Or a worker on another node would wait for its answer for ever, and its node never restart.
            with contextlib.suppress(OSError, RuntimeError):
                self._store.set(f"{self._key}/closed", "1")
        for connection in self._relayed:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        # A thread that is inside torch while Python shuts down aborts the process.
        for thread in self._threads:
            thread.join(_ENDING_TIME)

    def _start(self, work: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            with contextlib.suppress(OSError, RuntimeError):  # the worker, or the store, has gone
                work()

        thread = threading.Thread(target=run, name="torchgang-relay", daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _accept_from_workers(self) -> None:
        while True:
            connection = self._listener.accept()[0]
            if self._service:
                self._serve(connection)
            elif self._wait_for(f"{self._key}/kept", _FIRST_ANSWER):
                number = self._store.add(f"{self._key}/workers", 1)
                self._store.set(f"{self._key}/{number}", "1")
                self._join(connection, f"{self._key}/{number}/up", f"{self._key}/{number}/down")
            else:
                say("the first node keeps no checkpoints. Start it with torchgang too")
                connection.close()

    def _accept_from_nodes(self) -> None:
        for number in itertools.count(1):
            if not self._wait_for(f"{self._key}/{number}"):
                return
            ours, theirs = socket_pair()
            self._serve(ours)
            self._join(theirs, f"{self._key}/{number}/down", f"{self._key}/{number}/up")

    def _serve(self, connection: socket.socket) -> None:
        service = self._service
        assert service is not None

        def open_link() -> None:
            def hear(message: Message, body: bytes) -> None:
                if isinstance(message, Chunk):
                    service.receive(message, body, lambda: link.pause(False))
                    link.pause(True)  # until the piece is on disk
                elif isinstance(message, CheckpointMessage):
                    service.answer(message, sender)

            link = Link(self._reactor, connection, hear, lambda: None, lambda: sender.resume())
            sender: Sender = Sender(link, self._reader, math.inf)  # a worker reads for itself
            self._links.append(link)

        self._reactor.post(open_link)

    def _join(self, connection: socket.socket, outgoing: str, incoming: str) -> None:
        def send() -> None:
            for number in itertools.count():
                data = connection.recv(_PIECE)
                if not data or (number >= _WINDOW and not self._take(f"{outgoing}/{number - _WINDOW}/read")):
                    return
                self._store.set(f"{outgoing}/{number}", data)

        def receive() -> None:
            with connection:
                for number in itertools.count():
                    if not (data := self._take(f"{incoming}/{number}")):
                        connection.shutdown(socket.SHUT_RDWR)
                        return
                    self._store.set(f"{incoming}/{number}/read", "1")
                    connection.sendall(data)

        self._relayed.append(connection)
        self._start(send)
        self._start(receive)

    def _take(self, key: str) -> bytes | None:
        if not self._wait_for(key):
            return None
        data: bytes = self._store.get(key)
        try:
            self._store.delete_key(key)
        except RuntimeError:  # not every store can
            self._store.set(key, "")
        return data

    def _wait_for(self, key: str, timeout: float = math.inf) -> bool:
        """A store's own `wait` cannot be ended, and blocks all other use of its connection."""
        pause = _SHORTEST_LOOK
        while not self._store.check([key]):
            timeout -= pause
            if self._ended.wait(pause) or timeout < 0:
                return False
            if pause == _LONGEST_LOOK and self._store.check([f"{self._key}/closed"]):
                return bool(self._store.check([key]))
            pause = min(_LONGEST_LOOK, pause * 1.5)
        return True
