"""Which of an attempt's failures caused the others.

The first to arrive is often a victim's. Clocks of different hosts cannot be compared, so
failures are ordered by what they are, and only then by arrival.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torchgang._control.hangs import name_ranks
from torchgang._protocol.events import Report
from torchgang._protocol.messages import Failure

_DEATH, _OWN_ERROR, _LATE, _ABORT, _SECONDARY = range(5)
# What a notice to all of a node's processes does to those that a worker has started.
_SIGNALLED = re.compile(
    r"killed by signal: (Terminated|User defined)|DataLoader worker .* exited unexpectedly"
)


def weight(failure: Failure) -> int:
    """The lower, the likelier to be the root cause."""
    if failure.secondary:
        return _SECONDARY
    if failure.kind == "signal" and failure.exit_code == -signal.SIGABRT:
        return _ABORT  # also how NCCL's watchdog ends a rank whose peer is gone
    if failure.late:
        return _LATE
    # A dying process closes its sockets before its death can be seen, so it may be heard of second.
    return (
        _DEATH
        if failure.kind in ("signal", "node_lost") or failure.exit_code == -signal.SIGKILL
        else _OWN_ERROR
    )


def conclusive(failures: Iterable[Failure]) -> bool:
    """Whether there is no need to wait for a better explanation."""
    return any(weight(failure) <= _OWN_ERROR for failure in failures)


def order(
    reports: Iterable[Report], drain: Report | None, finished_first: Sequence[int]
) -> tuple[Report, ...]:
    """The root cause first. `drain` is why the attempt was asked to end, if it was."""
    ordered = sorted(reports, key=lambda report: weight(report.failure))
    root = ordered[0].failure if ordered else None
    if drain:
        # Exits and deaths are how workers answer it. An error of their own is not.
        own = ("exception", "out_of_memory", *(["node_lost"] if drain.failure.kind != "preempted" else []))
        if not (root and root.kind in own and conclusive([root]) and not _SIGNALLED.search(root.summary)):
            return drain, *ordered
    elif root and root.secondary and finished_first:
        note = (
            f"{name_ranks(finished_first).capitalize()} had returned already, while others still needed it."
        )
        ordered[0] = replace(ordered[0], failure=replace(root, note=note))
    return tuple(ordered)
