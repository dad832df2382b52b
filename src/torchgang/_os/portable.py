"""What /proc, prctl and ioctls give on Linux, through psutil. Only other systems import this."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped]

_LOOK_EVERY, _LOOK_AT_THE_END = 1.0, 0.05
_WORKING = 0.1  # of one CPU

_cpu_at: dict[int, tuple[float, float]] = {}


class _Row(NamedTuple):
    process: Any  # it equals no later process that gets its id
    parent: int
    session: int | None
    is_alive: bool


class Descendants:
    """Stands in for a subreaper. An orphan goes to the system here, so it is known by memory or by session.

    Each belongs to a branch: the child of this process below which it was first seen. One escapes only if it
    has left its session, and lost its parent, between two looks.
    """

    def __init__(self) -> None:
        self._lock, self._changed = threading.RLock(), threading.Event()
        self._branches: dict[Any, int] = {}  # by process
        self._sessions: dict[int, int] = {}  # the branch of each
        self._children: set[int] = set()
        self._others: set[int] = set()  # whose end brings no SIGCHLD
        self._is_watching = False

    def look(self, sparing: Collection[int] = ()) -> list[int]:
        """Return those that live, less the branches in `sparing`. It goes on looking while there are any."""
        with self._lock:
            table = _table()
            found = self._find(table)
            self._branches = {table[pid].process: branch for pid, branch in found.items()}
            self._sessions = {
                session: branch
                for pid, branch in found.items()
                if table[pid].is_alive or pid == branch
                for session in (pid, table[pid].session)  # it may yet begin one, which then has its id
                if session and session != os.getsid(0)
            }
            alive = [pid for pid in found if table[pid].is_alive]
            if self._others.difference(alive):
                os.kill(os.getpid(), signal.SIGCHLD)
            self._children = {pid for pid in alive if table[pid].parent == os.getpid()}
            self._others = set(alive) - self._children
            if alive and not self._is_watching:
                threading.Thread(target=self._watch, name="torchgang-descendants", daemon=True).start()
                self._is_watching = True
            self._changed.set()
            return [pid for pid in alive if found[pid] not in sparing]

    def of(self, child: int) -> list[Any]:
        """Its branch at the last look."""
        return [process for process, branch in self._branches.items() if branch == child]

    def _find(self, table: dict[int, _Row]) -> dict[int, int]:
        # A session's id may have gone to a stranger since.
        sessions = {
            session: branch
            for session, branch in self._sessions.items()
            if session not in table or table[session].process in self._branches
        }
        found: dict[int, int] = {}
        children: dict[int, list[int]] = {}
        for pid, row in table.items():
            children.setdefault(row.parent, []).append(pid)
            if row.parent == os.getpid():
                found[pid] = pid
            elif branch := self._branches.get(row.process) or sessions.get(row.session or 0):
                found[pid] = branch
        queue = list(found)
        for pid in queue:
            queue += (new := [child for child in children.pop(pid, ()) if child not in found])
            found.update(dict.fromkeys(new, found[pid]))
        return found

    def _watch(self) -> None:
        while True:
            self._changed.clear()
            if not self._changed.wait(_LOOK_EVERY if self._children else _LOOK_AT_THE_END):
                with self._lock, contextlib.suppress(OSError):  # such as a lack of descriptors
                    if not self.look():
                        self._is_watching = False
                        return


descendants = Descendants()


def _table() -> dict[int, _Row]:
    table = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error), (process := psutil.Process(pid)).oneshot():
            is_alive = process.status() != psutil.STATUS_ZOMBIE
            table[pid] = _Row(process, process.ppid(), _session(pid), is_alive)
    return table


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:  # a Mac tells nothing of a zombie
        return None


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def is_working(pid: int) -> bool:
    """Judged by its CPU time since the last call, as a Mac says that every process is running."""
    with contextlib.suppress(psutil.Error):
        now, used = time.monotonic(), sum(psutil.Process(pid).cpu_times()[:2])
        then, earlier = _cpu_at.get(pid, (now, used))
        _cpu_at[pid] = now, used
        return bool(used - earlier >= _WORKING * (now - then))
    return False


def usage(pid: int) -> tuple[float, int]:
    cpu, resident = 0.0, 0
    for process in descendants.of(pid):
        with contextlib.suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])
            if process.pid == pid:
                resident = process.memory_info().rss
    return cpu, resident


def available_memory() -> int:
    return int(psutil.virtual_memory().available)


def addresses() -> dict[tuple[str, bool], str]:
    """By interface, and whether it is IPv6. Those that hold only on one link have a % and are left out."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found: dict[tuple[str, bool], str] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if name in up and entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
                found.setdefault((name, entry.family == socket.AF_INET6), entry.address)
    return found
