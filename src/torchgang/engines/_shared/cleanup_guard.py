"""Cleaning up after a caller that is killed."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Mapping, Sequence

_lifelines: set[int] = set()


class CleanupGuard:
    """A shell that runs a command if this process dies before it is dismissed."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        theirs, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        try:
            self._process = subprocess.Popen(
                ["sh", "-c", 'read -r _ || exec "$@"', "torchgang-cleanup", *command],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=env,
                start_new_session=True,
            )
        finally:
            os.close(theirs)

    def take_over(self) -> None:
        """Have it run its command now, in the background."""
        if self._lifeline in _lifelines:
            _lifelines.remove(self._lifeline)
            os.close(self._lifeline)
            self._lifeline = -1
            threading.Thread(target=self._process.wait, daemon=True).start()

    def dismiss(self) -> None:
        if self._lifeline in _lifelines:
            _lifelines.remove(self._lifeline)
            with contextlib.suppress(OSError):
                os.write(self._lifeline, b"\n")
            os.close(self._lifeline)
            self._lifeline = -1
            self._process.wait()


def _let_go() -> None:
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_let_go)
