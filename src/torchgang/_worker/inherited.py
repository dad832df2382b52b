"""What a child process would inherit from the caller, though a worker is the child of an older agent."""

import contextlib
import os
import resource
from dataclasses import replace

from torchgang._os import processes
from torchgang._protocol.messages import Program

_LIMITS = [name for name in vars(resource) if name.startswith("RLIMIT_")]


def capture(program: Program, remote: bool) -> Program:
    """Another machine has CPUs and limits of its own."""
    umask = processes.umask()
    if remote:
        return replace(program, umask=umask)
    limits = {name: list(resource.getrlimit(getattr(resource, name))) for name in _LIMITS}
    return replace(program, umask=umask, limits=limits, affinity=processes.affinity())


def apply(program: Program) -> None:
    if program.umask is not None:
        # Where it has no limits from the caller it is on another machine, whose own rule holds too.
        os.umask(program.umask | (0 if program.limits else os.umask(0o077)))
    for name, (soft, hard) in program.limits.items():
        with contextlib.suppress(ValueError, OSError):  # only root can raise a hard one
            resource.setrlimit(getattr(resource, name), (soft, hard))
    processes.set_affinity(program.affinity)
