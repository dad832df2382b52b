"""Checkpoints on their way to a node's workers. Ranks that want the same file share one copy."""

from __future__ import annotations

import os
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import IO

from torchgang._protocol.messages import Load, Loaded


class Loads:
    def __init__(self, send_up: Callable[[Load], object], tell: Callable[[int, Loaded], object]) -> None:
        self._send_up, self._tell = send_up, tell
        self._asked: deque[Load] = deque()
        self._arriving: IO[bytes] | None = None
        self._problem = ""
        self._latest: tuple[str, IO[bytes]] | None = None
        self._lent: dict[int, IO[bytes]] = {}  # a file closes with its last reference

    def ask(self, request: Load) -> None:
        self._asked.append(request)
        if len(self._asked) == 1:
            self._ask_next()

    def write(self, data: bytes) -> None:
        try:
            self._arriving = self._arriving or tempfile.TemporaryFile()  # noqa: SIM115
            self._arriving.write(data)
            self._arriving.flush()
        except OSError as error:
            self._problem = f"it does not fit into {tempfile.gettempdir()} on this node ({error.strerror})"

    def loaded(self, reply: Loaded) -> None:
        if self._problem:
            reply = replace(reply, problem=self._problem)
        elif self._arriving:
            self._latest = reply.digest, self._arriving
        if reply.digest and not reply.problem and self._latest:
            self._lent[reply.rank] = self._latest[1]
            reply = replace(reply, path=f"/proc/{os.getpid()}/fd/{self._latest[1].fileno()}")
        self._arriving, self._problem = None, ""
        self._tell(reply.rank, reply)
        self._asked.popleft()
        if self._asked:
            self._ask_next()

    def _ask_next(self) -> None:
        self._send_up(replace(self._asked[0], have=self._latest[0] if self._latest else ""))
