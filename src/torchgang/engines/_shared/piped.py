"""An agent at the far end of a command's standard streams."""

import contextlib
import os
import random
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from torchgang._os.processes import describe_exit
from torchgang._protocol.link import socket_pair
from torchgang._protocol.messages import Failure
from torchgang._protocol.startup import AgentSettings
from torchgang.engines import NodeRequest
from torchgang.engines._shared.bundle import READY, bundle

_MOST_NOISE = 1 << 20
_MOST_TRIES, _QUIET_TRIES = 20, 3


def pauses() -> Iterator[float]:
    """Yield the seconds before each further try of a login: a minute in all, and other ones for each."""
    chance = random.SystemRandom()  # the caller's random state is not ours to use
    return (chance.uniform(0, min(8, 0.5 * 2**number)) for number in range(_MOST_TRIES - 1))


class PipedAgent:
    """`RemoteEngine.pipe_agent` describes its arguments."""

    def __init__(
        self,
        request: NodeRequest,
        command: Sequence[str],
        script: bytes,
        settings: AgentSettings,
        explain: Callable[[int | None, list[str]], str | Failure] | None,
        env: Mapping[str, str] | None,
        is_passing: Callable[[list[str]], bool] | None = None,
    ) -> None:
        self._command, self._env = command, env
        self._explain, self._is_passing = explain or _explain, is_passing
        self._lock = threading.Lock()  # so that no command starts after the release
        self._released = threading.Event()
        self._login_said: int | None = None  # so many bytes of errors, once the bootstrap runs
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed after the release)
        self._spawn()
        threading.Thread(target=self._bootstrap, args=(request, script, settings), daemon=True).start()

    def _spawn(self) -> None:
        self._connection, theirs = socket_pair()
        with theirs:
            # A session of its own, or the terminal's Ctrl-C would cut the link before the job has stopped.
            self._process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                env=self._env,
                start_new_session=True,
            )

    def _bootstrap(self, request: NodeRequest, script: bytes, settings: AgentSettings) -> None:
        with contextlib.suppress(OSError):
            if self._log_in(request, script):
                self._login_said = os.fstat(self._errors.fileno()).st_size
                self._connection.sendall(bundle().agent_input(settings))
        request.fill(self._connection)  # if the command has failed, the link ends at once
        self._released.wait()
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self._process.terminate()  # the agent stops its workers by itself
            self._process.wait()
        self._errors.close()

    def _log_in(self, request: NodeRequest, script: bytes) -> bool:
        for number, pause in enumerate(pauses(), 1):
            if self._is_ready(script):
                return True
            if not (self._is_passing and self._is_passing(self._last_errors())):
                return False
            if number == _QUIET_TRIES:
                request.wait(f"waiting to try again: {self._ending()}")
            self._released.wait(pause)
            with self._lock:
                if self._released.is_set() or self._process.poll() is None:
                    return False
                self._connection.close()
                self._errors.truncate(self._errors.seek(0))
                self._spawn()
        return self._is_ready(script)

    def _is_ready(self, script: bytes) -> bool:
        heard = b""  # a login's own greetings come first
        with contextlib.suppress(OSError):
            self._connection.sendall(script)
            while READY not in heard and (data := self._connection.recv(65536)):
                heard = heard[-_MOST_NOISE:] + data
        return READY in heard

    def release(self, lost: bool) -> str | Failure:
        with self._lock:
            try:
                if self._login_said is None and not lost:
                    self._process.terminate()
                return self._ending() if lost else ""
            finally:
                self._released.set()

    def _ending(self) -> str | Failure:
        errors = self._last_errors()
        return self._explain(self._process.returncode, errors)

    def _last_errors(self) -> list[str]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        start = max(self._login_said or 0, os.fstat(self._errors.fileno()).st_size - 4096)
        lines = os.pread(self._errors.fileno(), 4096, start).decode(errors="replace").splitlines()
        return [line.strip() for line in lines if line.strip()]


def _explain(code: int | None, errors: list[str]) -> str:
    if code and code > 0 and errors:
        return errors[-1].rstrip(".")
    return "its link closed" if code is None else f"the agent {describe_exit(code)}"
