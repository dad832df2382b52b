"""What runs in a Ray actor or a Dask worker: the parent of an agent, whose link is calls of its methods.

It travels by value, so it imports nothing of torchgang's. The agent ends when this process does.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from typing import Any

_MOST_AT_ONCE = 4 << 20
_EXIT_TIME = 5.0
# The engine has set these for the whole node, or for its own process.
# Dask's threshold makes malloc give back, and fault in again, the memory of each training step.
_NOT_INHERITED = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_")
_DRAIN_POLL = 2.0
DRAINED = "Ray is draining its node"


class AgentParent:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._notice = ""

    async def start(self, order: dict[str, Any]) -> str:
        """Returns why the agent has not started, or nothing."""
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [order["python"] or sys.executable, *order["arguments"]],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    env={**env, **order["env"]},
                    start_new_session=True,
                )
            except OSError as error:
                problem = f"{error.filename} cannot be run ({error.strerror})"
                return f"{os.uname().nodename}: {problem}. Check the engine's `python` option"
        heard = b""
        while order["ready"] not in heard:
            if not (data := await self.read()):
                return await self.finish()
            heard += data
        await self.write(order["input"])
        if order.get("on_ray"):
            self._watcher = asyncio.ensure_future(self._watch_for_drain())
        return ""

    @property
    def runs(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def give_notice(self, reason: str) -> None:
        """The node is about to be taken away, so its workers should save."""
        if self._process and not self._notice:
            self._notice = reason
            self._process.send_signal(signal.SIGTERM)

    async def _watch_for_drain(self) -> None:
        """Ray tells no actor of it, so we have to ask."""
        ray = sys.modules["ray"]
        node = ray.get_runtime_context().get_node_id()
        while self.runs and not self._notice:
            await asyncio.sleep(_DRAIN_POLL)
            with contextlib.suppress(Exception):  # the head may be away, or too old to say
                if node in await asyncio.to_thread(ray._private.state.state.get_draining_nodes):
                    self.give_notice(DRAINED)

    async def ray_gpus(self) -> str:
        """Those that Ray has reserved for this actor. In a Ray job it hides no others."""
        return ",".join(map(str, sys.modules["ray"].get_gpu_ids()))

    async def read(self) -> bytes:
        """Nothing, once the agent has ended."""
        data = bytearray()
        with contextlib.suppress(OSError):
            data += await asyncio.get_running_loop().sock_recv(self._socket, _MOST_AT_ONCE)
            while len(data) < _MOST_AT_ONCE and (more := self._socket.recv(_MOST_AT_ONCE)):
                data += more
        return bytes(data)

    async def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def finish(self) -> str:
        """Let the agent go, and return how it has ended."""
        return await asyncio.to_thread(self.hang_up)

    def hang_up(self) -> str:
        if self._process is None:
            return ""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIME)
        said = b""
        if self._process.returncode == 1:
            size = os.fstat(self._errors.fileno()).st_size
            said = os.pread(self._errors.fileno(), 4096, max(0, size - 4096))
        last = said.decode(errors="replace").strip().splitlines()[-1:]
        return f"{os.uname().nodename}: {''.join(last) or self._notice or 'its agent ended'}"
