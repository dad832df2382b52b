"""Trials as a table, in text and in HTML."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchgang._client.display import status_line
from torchgang._tuning.space import label

if TYPE_CHECKING:
    from torchgang._tuning.results import Trial

Cells = list[list[str]]  # the first row is the head


def show(value: object) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else value if isinstance(value, str) else label(value)
    return status_line.printable(text)


def assignments(trial: Trial) -> str:
    return " ".join(f"{show(name)}={show(value)}" for name, value in trial.params.items())


def brief_cause(trial: Trial) -> str:
    return show((trial.cause or "").partition("\n")[0])


def cells(trials: Sequence[Trial], metric: str) -> Cells:
    names = list(dict.fromkeys(name for trial in trials for name in trial.params))
    rows = [["trial", "state", show(metric), *map(show, names), "step", "time", "cause"]]
    for trial in trials:
        value = "" if trial.value is None else show(trial.value)
        params = (show(trial.params[name])[:40] if name in trial.params else "" for name in names)
        step = "" if trial.step is None else str(trial.step)
        time = "" if trial.seconds is None else f"{trial.seconds:.1f} s"
        rows.append([str(trial.number), trial.state, value, *params, step, time, brief_cause(trial)])
    used = [index for index in range(len(rows[0])) if index < 3 or any(row[index] for row in rows[1:])]
    return [[row[index] for index in used] for row in rows]


def summary(
    trials: Sequence[Trial], best: Trial | None = None, metric: str = "", total: int | None = None
) -> str:
    states = collections.Counter(trial.state for trial in trials)
    count = f"{len(trials)} of {total}" if total and total > len(trials) else str(len(trials))
    text = "1 trial" if count == "1" else f"{count} trials"
    text += f" ({', '.join(f'{number} {state}' for state, number in states.items())})" if states else ""
    if best is None:
        return text
    return f"{text}. Best: trial {best.number}, {show(metric)}={show(best.value)} with {assignments(best)}"


def as_lines(rows: Cells) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_html(rows: Cells, caption: str = "", best: Trial | None = None) -> str:
    return status_line.as_html(rows, caption, str(best.number) if best else None)
