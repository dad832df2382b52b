"""NCCL on a node: the site's own settings, and what torch's watchdog says before it aborts a worker."""

import contextlib
import os
import re
import signal
from dataclasses import replace
from pathlib import Path

from torchgang._protocol.messages import Failure, Prepare

INTERFACE = "NCCL_SOCKET_IFNAME"
_TIMEOUT = "Watchdog caught collective operation timeout"
_WATCHDOG = re.compile(rf"{_TIMEOUT}.*|watchdog thread terminated with exception.*|watchdog got stuck.*")


def with_interface(order: Prepare) -> Prepare:
    """NCCL prefers a variable to its files, so ours is set only where those name no interface."""
    if not order.nccl_interface or INTERFACE in order.env:
        return order
    for path in (order.env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if re.search(f"(?m)^{INTERFACE}=", Path(path).read_text(errors="replace")):
                return order
    return replace(order, env={**order.env, INTERFACE: order.nccl_interface})


class WatchdogLines:
    """The first that each rank has printed."""

    def __init__(self) -> None:
        self._lines: dict[int | None, str] = {}

    def read_output(self, rank: int, data: bytes) -> None:
        if b"atchdog " in data and (found := _WATCHDOG.search(data.decode(errors="replace"))):
            self._lines.setdefault(rank, found[0].strip()[:500])

    def explain(self, failure: Failure) -> Failure:
        line = self._lines.get(failure.rank)
        if line is None or failure.exit_code != -signal.SIGABRT:
            return failure
        failure = replace(failure, note=f"NCCL's watchdog aborted rank {failure.rank}: {line}")
        if _TIMEOUT in line:
            return replace(failure, kind="hang", summary="waited in a collective until its group's time-out")
        if error := re.search("CUDA error.*", line):  # the rank's own kernel, and no lost peer
            return replace(failure, kind="exception", summary=f"was aborted after a {error[0]}")
        return failure
