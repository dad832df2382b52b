"""Ending an attempt in good order, so that its ranks can save. See _worker/stops.py for their side."""

from torchgang._control.hangs import name_ranks
from torchgang._protocol.events import Report
from torchgang._protocol.messages import Counted


class Drain:
    """It begins when `cause` is set. Ranks report their calls of `should_stop` then, and as they return."""

    def __init__(self, workers: int) -> None:
        self.cause: Report | None = None
        self.deadline: float | None = None
        self.decided = False
        self.stop_at: int | None = None  # None: no rank calls should_stop, so they get SIGTERM
        self.undisturbed: set[int] = set()  # those that have returned, and knew of no notice
        self._calls = [0] * workers
        self._answered: set[int] = set()

    def count(self, message: Counted) -> None:
        self._calls[message.rank] = message.calls
        if message.undisturbed:
            self.undisturbed.add(message.rank)
        if self.cause:
            self._answered.add(message.rank)

    def decide(self, busy: set[int]) -> bool:
        """Name the last call, once all busy ranks have answered. Return whether that has happened now."""
        if self.cause is None or self.decided or not busy <= self._answered:
            return False
        self.decided = True
        self.stop_at = max(self._calls) + 1 if any(self._calls) else None
        return True

    def unequal_use(self, at_the_end: bool) -> str | None:
        """While they run, ranks may be some calls apart. Only one that never calls is surely wrong."""
        least, most = min(self._calls), max(self._calls)
        if least == most or (not at_the_end and (least or most < 3)):
            return None

        def ranks(count: int) -> str:
            return name_ranks(rank for rank, calls in enumerate(self._calls) if calls == count)

        return (
            f"should_stop() was called {most} times by {ranks(most)}, but {least} times by {ranks(least)}. "
            "All ranks must call it equally often, or they will not stop together"
        )
