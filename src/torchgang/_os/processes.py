"""Starting torchgang's own processes, and describing how a process ended."""

from __future__ import annotations

import os
import signal
import sys

BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_boot.py")


def command(role: str, *args: object, python: str | None = None) -> list[str]:
    return [python or sys.executable, "-u", BOOT, role, *map(str, args)]


def allow_descriptors(more: int) -> None:
    """The usual limit of 1,024 is raised only for a gang that needs it."""
    if more > 256:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, more + 1024)), hard))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(code: int) -> str:
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def cpu_count() -> int:
    """The CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
