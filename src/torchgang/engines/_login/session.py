"""This process's gateway on a login node: starting it, and finding it again when the connection drops."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
import shlex
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchgang._protocol import tls
from torchgang._protocol.link import socket_pair
from torchgang._protocol.manifests import FileTree
from torchgang._protocol.resumable import Resumable
from torchgang._protocol.startup import LINK_TIMEOUT, sized
from torchgang._spec.errors import Error, PlacementError
from torchgang._spec.settings import setting
from torchgang.engines._login import relay
from torchgang.engines._login.calls import Calls, Disconnected, in_background
from torchgang.engines._login.ssh import SharedConnection
from torchgang.engines._remote import quote_path
from torchgang.engines._shared.bundle import READY, bundle, source
from torchgang.engines._shared.cleanup_guard import CleanupGuard
from torchgang.engines._shared.identity import new_identity

_FORMAT = 1
_PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(15, 9, -1)), "python")
_FITS = "import ssl, sys; sys.exit(sys.version_info < (3, 10))"
_NO_PYTHON = "it has no Python 3.10 or newer on its PATH. Name one with `python`, or load one in `setup`"
_START_TIME = 120.0  # a busy login node may take long over its profile
_IDLE_TIME = 600.0


@dataclass(frozen=True)
class Login:
    """How a gateway is started. `setup` runs there only if Slurm or Python is missing without it."""

    destination: str
    config: str | None = None
    python: str | None = None
    setup: Sequence[str] = field(default=(), repr=False)

    @classmethod
    def from_json(cls, facts: Any) -> Login:
        if facts["format"] != _FORMAT:
            raise Error(f"The job's login has format {facts['format']}. Upgrade torchgang to reach it.")
        return cls(facts["destination"], facts["config"], facts["python"], tuple(facts["setup"]))


class _Refused(Exception):
    def __init__(self, code: int | None, said: str) -> None:
        super().__init__(said)
        self.code = code


class GatewaySession:
    """While it is held, the gateway outlives its connection, and calls wait until that is back."""

    def __init__(self, login: Login, connection: SharedConnection) -> None:
        self.login = login
        self.cut_at: float | None = None
        self.listeners: set[Callable[[str], object]] = set()  # of the news of the connection
        self.stored: dict[str, float] = {}  # by digest, when the gateway was last known to have it
        self.tree: tuple[str, FileTree] | None = None  # the list of files that it has got last, with its key
        self.used_at = time.monotonic()
        self._connection, self._identity = connection, new_identity()
        self._holds, self._holding = 0, threading.Lock()
        self._address: dict[str, Any] = {}
        self._guard: CleanupGuard | None = None
        self._cuts: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ssh: subprocess.Popen[bytes] | None = None
        self._timeout = setting("TORCHGANG_LINK_TIMEOUT", LINK_TIMEOUT)
        try:
            transport = self._start(bundle().arguments("gateway", None), READY)
        except _Refused as refusal:
            raise PlacementError(f"torchgang cannot start on {login.destination}: {refusal}.") from None
        settings = json.dumps({"identity": self._identity, "timeout": self._timeout})
        with contextlib.suppress(OSError):  # the first call then fails
            transport.sendall(bundle().data + sized(settings.encode()))
        ours, theirs = socket_pair()
        self._stream = Resumable(theirs, self._timeout, functools.partial(self._cuts.put, None))
        self._stream.attach(transport)
        self.calls = Calls(ours)
        in_background(self._watch)

    def hold(self, ports: Sequence[int] | None) -> None:
        with self._holding:
            if not self._holds:
                self._address = self.calls.ask("stay", ports)
                self._guard = CleanupGuard(self._connection.until_done("rm", "-f", self._address["lifeline"]))
            self._holds += 1

    def release(self) -> None:
        with self._holding:
            self._holds -= 1
            if self._holds or not self._guard:
                return
            if self.cut_at is None:
                with contextlib.suppress(Disconnected):
                    self.calls.ask("leave")
            (self._guard.take_over if self.calls.lost or self.cut_at else self._guard.dismiss)()

    @property
    def for_record(self) -> dict[str, Any]:
        """The login of a later process. The user's own `setup` may hold a secret."""
        setup = [shlex.join(["export", f"{name}={it}"]) for name, it in self._address["variables"].items()]
        return {"format": _FORMAT, **vars(self.login), "python": self._address["python"], "setup": setup}

    def _start(self, arguments: Sequence[str], greeting: bytes) -> socket.socket:
        """Run Python there, and return its streams once it has said that."""
        ours, theirs = socket_pair()
        self._stop_ssh()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with its ssh)
        with theirs, contextlib.ExitStack() as failed:
            failed.enter_context(ours)
            # A session of its own, or the terminal's Ctrl-C would cut the link before the job has stopped.
            self._ssh = subprocess.Popen(
                self._connection.command("bash", "-l"),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )
            theirs.close()
            heard = b""
            ours.settimeout(_START_TIME)
            try:
                ours.sendall(_script(self.login, arguments))
                while not heard.endswith(greeting) and (data := ours.recv(65536)):  # a profile may print
                    heard = heard[-len(greeting) :] + data
            except TimeoutError:
                self._connection.drop()
                raise _Refused(None, f"it has not answered in {_START_TIME:g} s") from None
            except OSError:
                pass
            if not heard.endswith(greeting):
                raise _Refused(self._ssh.wait(), self._last_words() or "its shell has ended")
            failed.pop_all()
        return ours

    def _last_words(self) -> str:
        size = os.fstat(self._errors.fileno()).st_size
        said = os.pread(self._errors.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
        return ". ".join(line.strip(" .") for line in said.strip().splitlines()[-2:])

    def _stop_ssh(self) -> None:
        if self._ssh:
            self._ssh.kill()
            self._ssh.wait()
            self._errors.close()

    def _watch(self) -> None:
        reason = ""
        while not reason:
            try:
                self._cuts.get(timeout=_IDLE_TIME)
                reason = self._reconnect()
            except queue.Empty:
                is_used = self._holds or self.calls.in_use or time.monotonic() < self.used_at + _IDLE_TIME
                reason = "" if is_used else "it was idle"
        self.calls.close(reason)
        self._stream.close()
        self._stop_ssh()

    def _reconnect(self) -> str:
        """Return why that cannot be done, if so."""
        name, address, told = self.login.destination, self._address, ""
        lost = f"the connection to {name} has ended. {self._last_words()}".rstrip(" .")
        self.cut_at = time.monotonic()
        if self._holds:
            self._tell(f"the connection to {name} is lost. The job goes on there")
        while self._holds:
            try:
                self._connection.open(is_unasked=True, is_unwanted=lambda: not self._holds)
                place = [str(address["port"]), address["host"], *address["addresses"]]
                plain = self._start(["-c", source("engines/_login/relay.py"), *place], relay.CONNECTED)
                client = tls.context(self._identity, server=False)
                self._stream.attach(tls.secure(plain, client, 0))
            except (_Refused, PlacementError, OSError) as error:
                if isinstance(error, _Refused) and error.code == relay.GONE:
                    return f"torchgang's process on the login node {address['host']} has been ended"
                if str(error) != told:
                    self._tell(f"still trying: {(told := str(error)).rstrip('.')}")
                time.sleep(1)
            else:
                self.cut_at = None
                self._tell(f"connected to {name} again")
                return ""
        return lost

    def _tell(self, text: str) -> None:
        for listener in list(self.listeners):
            listener(text)


def _script(login: Login, arguments: Sequence[str]) -> bytes:
    """Write the shell's input as one block, so that it has read all before Python reads on."""
    named = quote_path(login.python) if login.python else ""
    setup = "".join(f"eval {shlex.quote(line)} </dev/null >&2; " for line in login.setup)
    lines = [
        f"find_python() {{ for python in {named} {' '.join(_PYTHONS)}; do",
        f'  "$python" -I -c {shlex.quote(_FITS)} </dev/null &>/dev/null && return; done; }}',
        f"command -v sbatch >/dev/null && find_python || {{ {setup}find_python; }} ||",
        f"  {{ echo {shlex.quote(_NO_PYTHON)} >&2; exit 127; }}",
        f'exec "$python" {shlex.join(arguments)}',
    ]
    return os.fsencode("{\n" + "\n".join(lines) + "\n}\n")


_lock = threading.Lock()
_connections: dict[tuple[str, str | None], SharedConnection] = {}
_sessions: dict[Login, GatewaySession] = {}


def ask(login: Login, name: str, *args: object, is_unasked: bool = False) -> Any:
    return _with_session(login, lambda it: it.calls.ask(name, *args), is_unasked)[1]


def held_session(login: Login, ports: Sequence[int] | None) -> GatewaySession:
    return _with_session(login, lambda it: it.hold(ports))[0]


def live_session(login: Login) -> GatewaySession:
    return _with_session(login, lambda it: it.calls.ask("ping"))[0]


def _with_session(
    login: Login, use: Callable[[GatewaySession], Any], is_unasked: bool = False
) -> tuple[GatewaySession, Any]:
    """It tries twice, as a connection can have died unnoticed."""
    with contextlib.suppress(Disconnected):
        return (found := session(login, is_unasked)), use(found)
    return (found := session(login, is_unasked)), use(found)


def session(login: Login, is_unasked: bool = False) -> GatewaySession:
    with _lock:
        if login not in _sessions or _sessions[login].calls.lost:
            key = login.destination, login.config
            connection = _connections[key] = _connections.get(key) or SharedConnection(*key)
            packing = in_background(lambda: (bundle(), new_identity()))  # both are slow the first time
            connection.open(is_unasked)
            packing.join()
            _sessions[login] = GatewaySession(login, connection)
        _sessions[login].used_at = time.monotonic()
        return _sessions[login]


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _connections.clear()
    _sessions.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
