"""Optuna's samplers and pruners, by their short names."""

import copy
import hashlib
import math
from typing import Any

from torchgang._spec.checks import refuse, suggest
from torchgang._tuning.space import Space
from torchgang._tuning.storage import Store, load_optuna, quiet

SAMPLERS = ("tpe", "random", "grid")
_PRUNERS = {
    "median": ("MedianPruner", {}),
    "asha": ("SuccessiveHalvingPruner", {"min_resource": 1, "reduction_factor": 3}),
    "hyperband": ("HyperbandPruner", {}),
}


class Sampling:
    """Gives each trial its sampler."""

    def __init__(self, choice: Any, space: Space, seed: int | None) -> None:
        self._optuna, self._choice, self._space, self._seed = load_optuna(), choice, space, seed
        self.set_aside: set[int] = set()  # the trials of searches that were given up
        if not isinstance(choice, self._optuna.samplers.BaseSampler) and choice not in SAMPLERS:
            refuse(
                "sampler", choice, f"give a name or an Optuna sampler. {suggest(str(choice), SAMPLERS)[:-1]}"
            )
        if seed is not None and not isinstance(choice, str):
            refuse("seed", seed, "a sampler of your own has its own seed. Give it there")
        self.grid = space.grid() if choice == "grid" else None
        self.size = math.prod(map(len, self.grid.values())) if self.grid else math.inf
        if self.grid:  # without the seed, so that every run has the points in one order
            self._choice = _grid_sampler(self.grid, self.set_aside)

    def resume(self) -> None:
        """Reseed a sampler of the user's, which would draw its first values again."""
        if not isinstance(self._choice, str):
            self._choice.reseed_rng()

    def ask(self, store: Store, place: int) -> Any:
        """Begin a trial. `place` is its number among those that count."""
        store.study.sampler = self._sampler(place)
        return store.study.ask()

    def reopen(self, store: Store, frozen: Any) -> Any:
        """Go on with a trial of an earlier caller."""
        study, place = store.study, frozen.number - sum(n < frozen.number for n in self.set_aside)
        study_id = store.backend.get_study_id_from_name(study.study_name)
        trial_id = store.backend.get_trial_id_from_study_id_trial_number(study_id, frozen.number)
        repeats = isinstance(self._choice, str) and self._seed is not None
        if repeats and 0 < len(frozen.params) < len(self._space.dimensions):
            # The caller died between two parameters. Drawn alone, the rest would get other random numbers.
            with quiet():
                twin = self._optuna.create_study(direction=study.direction, sampler=self._sampler(place))
            twin.add_trials(study.get_trials(deepcopy=False)[: frozen.number])
            self._space.draw(again := twin.ask())
            for name in again.params.keys() - frozen.params.keys():
                kind = again.distributions[name]
                store.backend.set_trial_param(trial_id, name, kind.to_internal_repr(again.params[name]), kind)
        study.sampler = self._sampler(place)
        return self._optuna.Trial(study, trial_id)

    def _sampler(self, number: int) -> Any:
        """Seed it by the number, so that a resumed search draws what an uninterrupted one would."""
        if not isinstance(self._choice, str):
            return self._choice
        digest = hashlib.sha256(f"{self._seed} {number}".encode()).digest()
        seed = None if self._seed is None else int.from_bytes(digest[:4], "big")
        if self._choice == "random":
            return self._optuna.samplers.RandomSampler(seed=seed)
        return self._optuna.samplers.TPESampler(seed=seed, constant_liar=True)


def _grid_sampler(grid: dict[str, list[Any]], set_aside: set[int]) -> Any:
    class Grid(load_optuna().samplers.GridSampler):  # type: ignore[misc]
        """Optuna's own would take trials that had no point, or were set aside, for points that are done."""

        def before_trial(self, study: Any, trial: Any) -> None:
            earlier = study.get_trials(deepcopy=False)[: trial.number]
            trial = copy.copy(trial)
            trial.number = sum(has_point(each) and each.number not in set_aside for each in earlier)
            super().before_trial(study, trial)

        def after_trial(self, *args: Any) -> None:
            """The search counts the points itself."""

        def __reduce__(self) -> tuple[Any, ...]:
            """A pickled study gets Optuna's own, which has a name."""
            return type(self).__base__, (grid,), vars(self)

    return Grid(grid)


def has_point(frozen: Any) -> bool:
    """Whether the grid has given it one. A damaged journal may have lost either attribute."""
    return "grid_id" in frozen.system_attrs or "search_space" in frozen.system_attrs


def pruner(choice: Any) -> Any:
    pruners = load_optuna().pruners
    if choice is None or isinstance(choice, pruners.BasePruner):
        return choice
    if not isinstance(choice, str) or choice not in _PRUNERS:
        refuse("pruner", choice, f"give a name or an Optuna pruner. {suggest(str(choice), _PRUNERS)[:-1]}")
    name, settings = _PRUNERS[choice]
    return getattr(pruners, name)(**settings)
