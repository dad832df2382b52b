"""What the contract's workers run."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from torchgang._worker.context import context
from torchgang._worker.metrics import report


class DrillError(Exception):
    pass


def reduce_ranks(offset: int) -> tuple[int, Any]:
    import torch
    import torch.distributed as dist

    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return dist.get_rank(), total


def score(loss: int) -> str:
    """Goes on for ever if it is poor."""
    while True:
        report(loss=(total := reduce_ranks(loss)[1]))
        if total < 10:
            return "done"


def fail_in_a_collective(how: str) -> None:
    import torch.distributed as dist

    dist.barrier()
    if dist.get_rank() == 1:
        if how == "signal":
            os.kill(os.getpid(), signal.SIGKILL)
        raise DrillError("on purpose")
    dist.barrier()


def fail_once() -> int:
    if context().attempt == 0:
        fail_in_a_collective("exception")
    return context().attempt


def speak() -> None:
    print(f"out of {context().rank}, told {os.environ['DRILL_TOKEN'][::-1]}")
    print(f"err of {context().rank}", file=sys.stderr)


def speak_and_reduce() -> tuple[int, Any]:
    speak()
    return reduce_ranks(0)


def stay() -> None:
    time.sleep(600)


def ask_server() -> object:
    from torch.distributed import rpc

    return rpc.rpc_sync(context().names("server")[0], _introduce)


def _introduce() -> tuple[str, str]:
    return context().name, os.environ["DRILL_ROLE"]


def linger(mark: str) -> None:
    """Stay, with a child in a session of its own whose command line has the mark."""
    child = [sys.executable, "-c", "import time; time.sleep(600)", mark]
    subprocess.Popen(child, start_new_session=True)
    print(f"rank {context().rank} lingers as {_identity(Path('/proc', str(os.getpid())))}.")
    time.sleep(600)


def survivors(mark: str, pids: list[str], timeout: float) -> list[str]:
    """The command lines of what `linger` has left on this node, once that is nothing or time is up."""
    deadline = time.monotonic() + timeout
    while (found := _marked(mark, pids[context().rank : context().rank + 1])) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def _identity(process: Path) -> str:
    """With the time of its start, as every container counts its processes from 1."""
    return f"{process.name}@{(process / 'stat').read_text().rpartition(')')[2].split()[19]}"


def _marked(mark: str, pids: list[str]) -> list[str]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            line = (process / "cmdline").read_text(errors="replace")
            if mark in line or (_identity(process) in pids and "torchgang" in line):
                found.append(line)
    return found


def ancestry() -> tuple[int, int]:
    """This worker, and the fork server that it comes from."""
    supervisor = Path(f"/proc/{os.getppid()}/stat").read_text()
    return os.getpid(), int(supervisor.rpartition(")")[2].split()[1])
