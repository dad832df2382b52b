"""Finding, signalling and reaping a process's descendants."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Collection, Iterable

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

if sys.platform == "linux":
    import ctypes

    _prctl = ctypes.CDLL(None).prctl
    _prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
else:

    def _prctl(*args: int) -> None:
        pass


def adopt_orphans() -> None:
    """Descendants whose parent dies become this process's children, whatever their session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def reap(peaks: dict[int, int] | None = None) -> tuple[dict[int, int], bool]:
    """The exit codes of the children that have ended, and whether any child is left.

    `peaks` gets the most memory that each of them has had.
    """
    ended = {}
    try:
        while (waited := os.wait4(-1, os.WNOHANG))[0]:
            ended[waited[0]] = os.waitstatus_to_exitcode(waited[1])
            if peaks is not None:
                peaks[waited[0]] = waited[2].ru_maxrss << 10
    except ChildProcessError:
        return ended, False
    return ended, True


def descendants(sparing: Collection[int] = ()) -> list[int]:
    """All processes below this one, less those in `sparing` and all below them."""
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if name.isdigit() and (fields := stat(int(name))):
            children.setdefault(int(fields[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found.extend(child for child in children.pop(pid, ()) if child not in sparing)
    return found[1:]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def is_working(pid: int) -> bool:
    """Whether the main thread computes or waits for a disk, as opposed to sleeping."""
    fields = stat(pid)
    return bool(fields) and fields[0] in (b"R", b"D")


def usage(pid: int) -> tuple[float, int]:
    """The CPU time of a process and its children, such as a DataLoader's, and its own resident bytes."""
    children: list[str] = []
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/children") as listing:
        children = listing.read().split()
    own, *others = (stat(int(each)) for each in (str(pid), *children))
    ticks = sum(int(field) for fields in (own, *others) for field in fields[11:15])
    return ticks / os.sysconf("SC_CLK_TCK"), int(own[21]) * os.sysconf("SC_PAGE_SIZE") if own else 0


def is_stopped(pid: int) -> bool:
    return stat(pid)[:1] in ([b"T"], [b"t"])


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for the signal. True where that cannot be told."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return True


def open_descriptors() -> set[int]:
    """Left out is the descriptor that the listing itself used."""
    found = set()
    for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"):
        with contextlib.suppress(OSError):
            os.get_inheritable(int(name))
            found.add(int(name))
    return found


def stat(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(1024).rpartition(b")")[2].split()
    except OSError:
        return []


def group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
