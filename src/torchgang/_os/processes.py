"""Starting torchgang's own processes, a process's limits, and describing how one ended."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from torchgang._os.system import LINUX, WINDOWS

if not WINDOWS:
    import resource

BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_boot.py")
# Of no use to training code. Where a handler cannot be seen from outside, it is one that does no harm.
SPARE_SIGNAL = signal.SIGRTMIN + 7 if LINUX else getattr(signal, "SIGWINCH", 0)
_MOST_DESCRIPTORS_ON_A_MAC = 10240  # though its hard limit is "unlimited"


def command(role: str, *args: object, python: str | None = None) -> list[str]:
    return [python or sys.executable, "-u", BOOT, role, *map(str, args)]


def allow_descriptors(more: int) -> None:
    """Linux's usual limit of 1,024 is raised only for a gang that needs it, and a Mac's of 256 always."""
    if more > 256 or not LINUX:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = hard if LINUX else min(hard, _MOST_DESCRIPTORS_ON_A_MAC)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(most, more + 1024)), hard))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(code: int) -> str:
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def cpu_count() -> int:
    """The CPUs that this process may run on."""
    return len(affinity()) or os.cpu_count() or 1


def affinity() -> list[int]:
    """Empty on a system that binds no process to CPUs."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def set_affinity(cpus: Sequence[int]) -> None:
    if cpus and LINUX:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)


def umask() -> int | None:
    """`os.umask` can only read it by changing it, for all threads."""
    with contextlib.suppress(OSError):
        if LINUX:
            with open("/proc/self/status", "rb") as status:
                return next((int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")), None)
        import tempfile

        os.mkdir(probe := os.path.join(tempfile.gettempdir(), f"torchgang-{os.urandom(8).hex()}"))
        mode = os.stat(probe).st_mode
        os.rmdir(probe)
        return ~mode & 0o777
    return None


def peak_bytes(maxrss: int) -> int:
    """Linux counts kilobytes there, and a Mac bytes."""
    return maxrss << 10 if LINUX else maxrss


def own_peak() -> int:
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def wait_for_sender(numbers: set[signal.Signals]) -> int:
    """Take one of these blocked signals, and return who has sent it. Only on Linux."""
    return signal.sigwaitinfo(numbers).si_pid
