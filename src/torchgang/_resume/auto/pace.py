"""Choosing the steps at which all ranks save."""

import time
from collections.abc import Callable

from torchgang._resume.budget import Budget

BUDGET = Budget()


class Pace:
    """Rank 0's clock decides. The ranks agree at steps that were named ahead, so most steps cost nothing."""

    def __init__(
        self,
        agree: Callable[[tuple[bool, int]], tuple[bool, int]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._agree, self._clock = agree, clock
        self._saved_at = self._agreed_at = clock()
        self._stall = self._background = 0.0
        self._is_stored: Callable[[], bool] = lambda: True
        self._steps, self._stride = 0, 1  # since the last agreement, and from that to the next

    def is_due(self, wanted: bool = False) -> bool:
        """All ranks ask after each step. What is `wanted` waits only for the save that is on its way."""
        self._steps += 1
        if self._steps < self._stride and not wanted:
            return False
        due, self._stride = self._agree(self._propose(wanted))
        self._steps, self._agreed_at = 0, self._clock()
        return due

    def saved(self, stall: float, is_stored: Callable[[], bool]) -> None:
        self._saved_at = self._agreed_at = self._clock()
        self._stall, self._background, self._is_stored = stall, 0.0, is_stored

    def _propose(self, wanted: bool) -> tuple[bool, int]:
        now = self._clock()
        passed, per_step = now - self._saved_at, (now - self._agreed_at) / self._steps
        if is_busy := not self._is_stored():
            self._background = passed
        left = BUDGET.steps(self._stall, self._background, per_step, passed)
        if not is_busy and (wanted or not left):
            return True, 1
        # Steps may get slower, so look no further ahead than the floor, or twice as far as last time.
        return False, max(1, min(left, 2 * self._stride, BUDGET.steps(0, 0, per_step)))
