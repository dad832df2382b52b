"""What a child process would inherit from the caller, though a worker is the child of an older agent."""

import contextlib
import os
import re
import resource
from dataclasses import replace
from pathlib import Path

from torchgang._protocol.messages import Program

_LIMITS = [name for name in vars(resource) if name.startswith("RLIMIT_")]


def capture(program: Program, remote: bool) -> Program:
    """Another machine has CPUs and limits of its own."""
    umask = None
    with contextlib.suppress(OSError):  # `os.umask` can only read it by changing it, for all threads
        if found := re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text()):
            umask = int(found[1], 8)
    if remote:
        return replace(program, umask=umask)
    limits = {name: list(resource.getrlimit(getattr(resource, name))) for name in _LIMITS}
    affinity = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return replace(program, umask=umask, limits=limits, affinity=affinity)


def apply(program: Program) -> None:
    if program.umask is not None:
        # Where it has no limits from the caller it is on another machine, whose own rule holds too.
        os.umask(program.umask | (0 if program.limits else os.umask(0o077)))
    for name, (soft, hard) in program.limits.items():
        with contextlib.suppress(ValueError, OSError):  # only root can raise a hard one
            resource.setrlimit(getattr(resource, name), (soft, hard))
    if program.affinity:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, program.affinity)
