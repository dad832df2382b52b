"""Ending an attempt in good order, so that its ranks can save. See _worker/stops.py for their side."""

from __future__ import annotations

from torchgang._control.hangs import name_ranks
from torchgang._control.plans import Report


class Drain:
    def __init__(self, cause: Report, deadline: float | None) -> None:
        self.cause = cause
        self.deadline = deadline
        self.answered: set[int] = set()
        self.decided = False
        self.stop_at: int | None = None  # None: no rank calls should_stop, so they get SIGTERM

    def decide(self, calls: dict[int, int]) -> None:
        self.decided = True
        self.stop_at = max(calls.values()) + 1 if any(calls.values()) else None


def unequal_use(calls: dict[int, int], workers: int, at_the_end: bool) -> str | None:
    """While they run, ranks may be some calls apart. Only one that never calls is surely wrong."""
    counts = [calls.get(rank, 0) for rank in range(workers)]
    least, most = min(counts), max(counts)
    if least == most or (not at_the_end and (least or most < 3)):
        return None

    def ranks(count: int) -> str:
        return name_ranks(rank for rank in range(workers) if counts[rank] == count)

    return (
        f"should_stop() was called {most} times by {ranks(most)}, but {least} times by {ranks(least)}. "
        "All ranks must call it equally often, or they will not stop together"
    )
