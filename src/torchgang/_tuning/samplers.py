"""Optuna's samplers and pruners, by their short names."""

from __future__ import annotations

import hashlib
import math
from typing import Any

from torchgang._spec import refuse, suggest
from torchgang._tuning.space import Space
from torchgang._tuning.storage import load_optuna

SAMPLERS = ("tpe", "random", "grid")
_PRUNERS = {
    "median": ("MedianPruner", {}),
    "asha": ("SuccessiveHalvingPruner", {"min_resource": 1, "reduction_factor": 3}),
    "hyperband": ("HyperbandPruner", {}),
}


class Sampling:
    def __init__(self, choice: Any, space: Space, seed: int | None) -> None:
        self._optuna, self._seed = load_optuna(), seed
        self._choice = choice
        if not isinstance(choice, self._optuna.samplers.BaseSampler) and choice not in SAMPLERS:
            refuse(
                "sampler", choice, f"give a name or an Optuna sampler. {suggest(str(choice), SAMPLERS)[:-1]}"
            )
        if seed is not None and not isinstance(choice, str):
            refuse("seed", seed, "a sampler of your own has its own seed. Give it there")
        self.grid = space.grid() if choice == "grid" else None
        self.size = math.prod(map(len, self.grid.values())) if self.grid else math.inf
        if self.grid:  # without the seed, so that every run has the points in one order
            self._choice = self._optuna.samplers.GridSampler(self.grid)

    def resume(self) -> None:
        """A seeded sampler would draw its first values again."""
        if not isinstance(self._choice, str):
            self._choice.reseed_rng()

    def for_trial(self, number: int) -> Any:
        """Seeded by the number, so that a resumed search draws what an uninterrupted one would."""
        if not isinstance(self._choice, str):
            return self._choice
        digest = hashlib.sha256(f"{self._seed} {number}".encode()).digest()
        seed = None if self._seed is None else int.from_bytes(digest[:4], "big")
        if self._choice == "random":
            return self._optuna.samplers.RandomSampler(seed=seed)
        return self._optuna.samplers.TPESampler(seed=seed, constant_liar=True)


def pruner(choice: Any) -> Any:
    pruners = load_optuna().pruners
    if choice is None or isinstance(choice, pruners.BasePruner):
        return choice
    if not isinstance(choice, str) or choice not in _PRUNERS:
        refuse("pruner", choice, f"give a name or an Optuna pruner. {suggest(str(choice), _PRUNERS)[:-1]}")
    name, settings = _PRUNERS[choice]
    return getattr(pruners, name)(**settings)
