"""How often to save, so that saving takes a small share of a training's time."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """All times are seconds. `stall` is how long the last save held training up, and `background` how
    long it went on after that."""

    share: float = 0.02
    floor: float = 3.0

    def pause(self, stall: float, background: float) -> float:
        """The time from the end of one save's stall to the next save."""
        # The link and the disk have other users, so they stay idle for half of the time.
        return max(self.floor, stall / self.share, 2 * background)

    def steps(self, stall: float, background: float, per_step: float, passed: float = 0.0) -> int:
        """In how many steps the next save is due, if so much of the pause has `passed`. 0 is now."""
        return max(0, math.ceil((self.pause(stall, background) - passed) / max(per_step, 1e-6)))
