"""The report of a search, from its Optuna study."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from torchgang._report import charts
from torchgang._report.charts import Series
from torchgang._report.page import Markup, join, note, part_of, section, table, tag
from torchgang._spec.errors import UsageError
from torchgang._tuning import table as cells
from torchgang._tuning.results import PRUNED, SUCCEEDED, Trial, best_of
from torchgang._tuning.storage import KEY, Store
from torchgang._tuning.trial import stored_trial

_MOST_CURVES, _MOST_ROWS = 100, 1000
_STATES = (SUCCEEDED, PRUNED)


def body(storage: str, name: str | None) -> Markup:
    with contextlib.ExitStack() as stack:
        store = Store(storage, name, stack)
        store.load()
        study = store.study
        if KEY not in study.user_attrs:
            raise UsageError(f"The study in {store.shown} is not a search of torchgang's.")
        frozen, facts = study.get_trials(deepcopy=False), study.user_attrs[KEY]
    metric, maximize = facts["search"]["the metric"], study.direction.name == "MAXIMIZE"
    trials = [stored_trial(each, each.params, store.folder) for each in frozen]
    best = best_of(trials, maximize)
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    plots = [_progress(trials, metric, maximize), _curves(trials, frozen, metric)]
    plots += [_by_parameter(trials, name, metric) for name in names]
    listed = sorted(trials, key=lambda trial: (trial is not best, trial.number))[:_MOST_ROWS]
    return join(
        tag("h1", f"Search for the {'highest' if maximize else 'lowest'} {metric}"),
        note(f"Search {facts['id']} of {facts['target'].get('target', '')}."),
        tag("p", cells.summary(trials, best, metric)),
        note(store.damage),
        section("Trials", charts.grid(plots), charts.legend([*_STATES, "best so far"])),
        table(cells.cells(listed, metric)),
        note(part_of(_MOST_ROWS, len(trials), "trials are listed")),
    )


def _dots(trials: list[Trial], place: Callable[[Trial], float]) -> list[Series]:
    scored = [(trial.state, (place(trial), trial.value)) for trial in trials if trial.value is not None]
    return [
        Series(state, [point for its, point in scored if its == state], colour, joined=False)
        for colour, state in enumerate(_STATES)
    ]


def _progress(trials: list[Trial], metric: str, maximize: bool) -> Markup:
    done = {each.number: each.value for each in trials if each.state == SUCCEEDED and each.value is not None}
    so_far = list(zip(done, itertools.accumulate(done.values(), max if maximize else min), strict=True))
    dots = _dots(trials, lambda trial: trial.number)
    return charts.plot(metric, "trial", [Series("best so far", so_far, 2), *dots])


def _curves(trials: list[Trial], frozen: list[Any], metric: str) -> Markup:
    curves = [
        Series(f"trial {trial.number}", sorted(each.intermediate_values.items()), _STATES.index(trial.state))
        for trial, each in zip(trials, frozen, strict=True)
        if trial.state in _STATES and len(each.intermediate_values) > 1
    ]
    return charts.plot(f"{metric} in each trial", "step", curves[-_MOST_CURVES:])


def _by_parameter(trials: list[Trial], name: str, metric: str) -> Markup:
    trials = [trial for trial in trials if name in trial.params]
    title, values = f"{metric} by {name}", [trial.params[name] for trial in trials]
    if all(type(value) in (int, float) for value in values):
        return charts.plot(title, name, _dots(trials, lambda trial: trial.params[name]))
    labels = sorted(set(map(cells.show, values)))
    dots = _dots(trials, lambda trial: labels.index(cells.show(trial.params[name])))
    return charts.plot(title, name, dots, names=labels)
