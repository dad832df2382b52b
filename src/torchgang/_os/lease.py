"""A lock on storage that has none, such as an object store or a database.

Each claimant writes an entry of its own, and then looks for others. So of two, at least one sees the other.
"""

from __future__ import annotations

import contextlib
import os
import random
import threading
import time
from pathlib import Path
from typing import Any, Protocol

from torchgang._os import process_tree
from torchgang._spec.errors import logged

RENEWAL = 5.0
SILENCE = 30.0  # after which a holder on another machine is taken for dead
_LONG_AGO = 3600.0  # long, because it compares two machines' clocks
_TRIES = 3

Entry = dict[str, Any]


class Entries(Protocol):
    def read(self) -> dict[str, Entry]: ...
    def write(self, token: str, entry: Entry | None) -> None:
        """None removes it."""


class Lease:
    def __init__(self, entries: Entries) -> None:
        self._entries, self._token = entries, os.urandom(8).hex()
        self._owner = {"machine": _machine(), "pid": os.getpid(), "started": _start_of(os.getpid())}
        self._released = threading.Event()
        self._turn = threading.Lock()
        self._held = False

    def acquire(self) -> bool:
        """Returns False if another holder is alive. One that may have died elsewhere is watched first."""
        for _ in range(_TRIES):
            if not self._clear_the_dead():
                return False
            self._sign()
            if not self._others():
                self._held = True
                threading.Thread(target=self._renew, name="torchgang-lease", daemon=True).start()
                return True
            self._entries.write(self._token, None)
            time.sleep(random.SystemRandom().random() / 2)  # both have stepped back, and one comes first
        return False

    def is_lost(self) -> bool:
        """Whether another has taken over, as it may from a holder that was suspended."""
        with self._turn:
            return self._held and self._token not in self._entries.read()

    def release(self) -> None:
        self._released.set()
        with self._turn, logged("remove a lock"):  # the next claimant clears it
            if self._held and self._owner["pid"] == os.getpid():
                self._held = False
                self._entries.write(self._token, None)

    def _sign(self) -> None:
        self._entries.write(self._token, {**self._owner, "renewed": time.time()})

    def _others(self) -> dict[str, Entry]:
        return {token: entry for token, entry in self._entries.read().items() if token != self._token}

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL):
            with self._turn, logged("renew a lock"):  # storage may be back by the next time
                if not self._held or self._token not in self._entries.read():
                    return
                self._sign()

    def _clear_the_dead(self) -> bool:
        """Returns whether all the others were."""
        first, deadline = self._others(), time.monotonic() + SILENCE
        others = first
        while others:
            for token, entry in others.items():
                alive = self._is_alive(entry)
                if alive or (alive is None and entry != first.get(token)):
                    return False
                if alive is False or time.monotonic() > deadline:
                    self._entries.write(token, None)
            if others := self._others():
                time.sleep(RENEWAL / 10)
        return True

    def _is_alive(self, entry: Entry) -> bool | None:
        if self._owner["machine"] and entry.get("machine") == self._owner["machine"]:
            return bool(_start_of(entry["pid"]) == entry["started"])
        return False if time.time() - entry.get("renewed", time.time()) > _LONG_AGO else None


def _machine() -> str | None:
    """The same for processes that can see each other."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return None


def _start_of(pid: int) -> str | None:
    """None for a process that has ended."""
    fields = process_tree.stat(pid)
    return fields[19].decode() if fields and fields[0] != b"Z" else None
