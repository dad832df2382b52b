"""The one shared SSH connection to a login node, so that a second factor is asked for once."""

import contextlib
import hashlib
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

from torchgang._node.bootstrap import private_folder
from torchgang._os import locks
from torchgang._os.processes import describe_exit
from torchgang._spec.errors import PlacementError
from torchgang.engines._ssh import hosts

_PLAIN = ("-T", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oConnectTimeout=20")
_MASTER = ("-N", "-f", "-oControlMaster=auto", "-oControlPersist=1h", "-oServerAliveInterval=15")
# Each try may ring a phone, or count towards locking the account.
_REFUSALS = ("Permission denied", "Too many authentication failures", "Host key verification failed")
_AFTER_REFUSAL, _AFTER_FAILURE = 900.0, 2.0
# For a week. After a refusal it only waits for a connection that the user opens.
_UNTIL_DONE = f"""for try in $(seq 20160); do
    said=$(ssh "$@" 2>&1) && break
    case $said in {"|".join(f"*'{sign}'*" for sign in _REFUSALS)}) set -- -oProxyCommand=false "$@";; esac
    sleep 30
done"""
_QUIET = 1.0  # what ssh says before then is a banner, or the reason for its failure


class SharedConnection:
    """It uses the user's own master connection if there is one, and else keeps one for an hour."""

    def __init__(self, login: str, config: str | None) -> None:
        host = hosts.parse(login, "login")
        self._name = login
        self._options = [*(["-F", config] if config else []), *(["-p", str(host.port)] if host.port else [])]
        self._destination = host.destination
        # Not in TMPDIR: a Mac's is too long for a socket's path.
        self._folder = os.path.join(private_folder("/tmp"), f"ssh-{_digest(login, config)}")
        self._own = [f"-oControlPath={self._folder}/master"]
        self._control = self._own
        self._trusts_users_master = True
        self._failure, self._failed_at, self._pause = "", -math.inf, 0.0
        self._lock = threading.Lock()

    def command(self, *words: str) -> list[str]:
        """Return what runs these words there. The login shell may be of any kind, so keep them plain."""
        options = [*_PLAIN, *self._control, "-oControlMaster=no", "-oBatchMode=yes"]
        return self._ssh(*options, remote=shlex.join(words))

    def until_done(self, *words: str) -> list[str]:
        """Return what runs them as soon as that can be done without a question."""
        return ["sh", "-c", _UNTIL_DONE, "torchgang-retry", *self.command(*words)[1:]]

    def open(self, is_unasked: bool = False, is_unwanted: Callable[[], object] = lambda: False) -> None:
        """Log in, unless that is done. With `is_unasked`, a try that has failed is not repeated at once."""
        if not shutil.which("ssh"):
            raise PlacementError("There is no `ssh` on PATH. Install OpenSSH's client.")
        os.makedirs(self._folder, exist_ok=True)
        with self._lock, contextlib.ExitStack() as stack:
            if (lock := locks.lock_folder(self._folder)) is not None:
                stack.callback(locks.unlock, lock)
            for control in (self._own, []) if self._trusts_users_master else (self._own,):
                if self._tell_master(control, "check"):
                    self._control = control
                    return
            if is_unasked and time.monotonic() < self._failed_at + self._pause:
                raise PlacementError(self._failure)
            self._control = self._own
            self._log_in(is_unwanted)

    def drop(self) -> None:
        """The connection does not answer. The user's own is left alone, and no longer used."""
        self._trusts_users_master = False
        self._tell_master(self._own, "stop")

    def _ssh(self, *options: str, remote: str = "") -> list[str]:
        return ["ssh", *self._options, *options, "--", self._destination, *([remote] if remote else [])]

    def _tell_master(self, control: list[str], order: str) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            command = self._ssh(*control, "-O", order)
            return not subprocess.run(command, input=b"", capture_output=True, timeout=10).returncode
        return False

    def _log_in(self, is_unwanted: Callable[[], object]) -> None:
        can_ask = _has_terminal() or "SSH_ASKPASS" in os.environ
        command = self._ssh(*_PLAIN, *_MASTER, *self._own, *([] if can_ask else ["-oBatchMode=yes"]))
        with tempfile.TemporaryFile("a+b") as errors:
            # It needs the terminal for its questions, but a Ctrl-C there must not end a jump host's ssh.
            process = subprocess.Popen(
                ["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            try:
                _show_until_done(process, errors.fileno(), can_ask, is_unwanted)
            finally:
                process.terminate()
            said = os.pread(errors.fileno(), 1 << 16, 0).decode(errors="replace").strip()
        if code := process.wait():
            last = ". ".join(line.strip(" .") for line in said.splitlines()[-2:]) or describe_exit(code)
            is_refused = any(sign in said for sign in _REFUSALS)
            by_hand = shlex.join(self._ssh(*_MASTER, *self._own))
            fix = f"If it has questions, answer them in a terminal: {by_hand}" if is_refused else ""
            self._failure = f"ssh cannot log in to {self._name}: {last}. {fix}".strip()
            self._failed_at, self._pause = time.monotonic(), _AFTER_REFUSAL if is_refused else _AFTER_FAILURE
            raise PlacementError(self._failure)


def _show_until_done(
    process: "subprocess.Popen[bytes]", errors: int, shows: bool, is_unwanted: Callable[[], object]
) -> None:
    """The instructions for a second factor come on the error stream, and only its prompt on the terminal."""
    shown, start = 0, time.monotonic()
    while process.poll() is None and not is_unwanted():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.02)
        if shows and time.monotonic() > start + _QUIET and (data := os.pread(errors, 1 << 16, shown)):
            shown += len(data)
            print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _has_terminal() -> bool:
    """Whether this process is in a terminal's foreground. One in the background would be stopped."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
