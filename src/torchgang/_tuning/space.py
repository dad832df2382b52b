"""The values that a parameter may take."""

import decimal
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchgang._spec.errors import UsageError

_LARGEST_GRID = 1_000_000


@dataclass(frozen=True)
class Interval:
    """Both ends belong to it."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    whole: bool = False


def uniform(low: float, high: float, *, step: float | None = None) -> Interval:
    """Any number from `low` to `high`, or with `step` only those that are so far apart."""
    call = f"uniform({low!r}, {high!r})"
    _check_bounds(call, low, high, numbers.Real)
    if step is not None and not (isinstance(step, numbers.Real) and 0 < step < math.inf):
        raise UsageError(f"{call}: give a step above 0, or none.")
    return Interval(float(low), float(high), step=step and float(step))


def loguniform(low: float, high: float) -> Interval:
    """Any number from `low` to `high`, with each order of magnitude as likely as the next."""
    _check_bounds(call := f"loguniform({low!r}, {high!r})", low, high, numbers.Real)
    if low <= 0:
        raise UsageError(f"{call}: give the bounds themselves, above 0, such as 1e-4 and 1e-1.")
    return Interval(float(low), float(high), log=True)


def randint(low: int, high: int, *, log: bool = False) -> Interval:
    """A whole number from `low` up to, but not including, `high`."""
    _check_bounds(call := f"randint({low!r}, {high!r})", low, high, numbers.Integral)
    if log and low < 1:
        raise UsageError(f"{call}: with log=True, start at 1 or above.")
    return Interval(int(low), int(high) - 1, log=log, step=1, whole=True)


def _check_bounds(call: str, low: Any, high: Any, kind: type) -> None:
    if not all(isinstance(bound, kind) for bound in (low, high)) or not -math.inf < low < high < math.inf:
        words = "whole" if kind is numbers.Integral else "finite"
        raise UsageError(f"{call}: give two {words} numbers, the lower one first.")


class Typed(list[Any]):
    """Choices from a command line. A script gets each as it was typed."""

    def __init__(self, values: Sequence[Any], texts: Sequence[str]) -> None:
        """If two are the same number, as 3.1 and 3.10 are, all stay texts."""
        clash = any(
            values.index(value) != texts.index(text) for value, text in zip(values, texts, strict=True)
        )
        super().__init__(texts if clash else values)
        self.texts = list(texts)


class Choices:
    """Optuna stores only plain values, so it gets a label for each of a list that has others."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = self.labels = list(values)
        plain = all(value is None or type(value) in (bool, int, float, str) for value in values)
        if not plain or len(set(values)) < len(values):
            labels = list(map(label, values))
            distinct = len(set(labels)) == len(labels)
            self.labels = labels if distinct else [f"{index}: {text}" for index, text in enumerate(labels)]

    def value_of(self, stored: object) -> Any:
        return self.values[self.labels.index(stored)] if self.labels is not self.values else stored


def label(value: object) -> str:
    """Name a value, in the same way in every process."""
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    text = repr(value)
    unstable = " at 0x" in text or isinstance(value, set | frozenset) or len(text) > 80
    return type(value).__name__ if unstable else text


class Space:
    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise UsageError(
                "The space must be a dict of parameters, such as {'lr': tg.loguniform(1e-4, 1)}."
            )
        self.dimensions = {name: _dimension(name, value) for name, value in given.items()}
        self._typed = {name: value for name, value in given.items() if isinstance(value, Typed)}

    def as_text(self, name: str, value: object) -> str:
        typed = self._typed.get(name)
        return typed.texts[typed.index(value)] if typed and value in typed else str(value)

    def choices(self) -> list[Any]:
        return [
            value for each in self.dimensions.values() if isinstance(each, Choices) for value in each.values
        ]

    def draw(self, trial: Any) -> dict[str, Any]:
        """Return the parameters of an Optuna trial, drawing those that it lacks."""
        drawn = dict(trial.params)
        for name, each in self.dimensions.items():
            if name in drawn:
                continue
            if isinstance(each, Choices):
                drawn[name] = trial.suggest_categorical(name, each.labels)
            elif each.whole:
                drawn[name] = trial.suggest_int(name, each.low, each.high, step=each.step, log=each.log)
            else:
                drawn[name] = trial.suggest_float(name, each.low, each.high, step=each.step, log=each.log)
        return self.values_of(drawn)

    def values_of(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: each.value_of(stored[name]) if isinstance(each, Choices) else stored[name]
            for name, each in self.dimensions.items()
            if name in stored
        }

    def example(self) -> dict[str, Any]:
        dimensions = self.dimensions.items()
        return {name: each.values[0] if isinstance(each, Choices) else each.low for name, each in dimensions}

    def outline(self) -> dict[str, Any]:
        """What must stay as it is for Optuna to go on with a study."""
        return {
            name: repr(each.labels) if isinstance(each, Choices) else f"whole={each.whole}, log={each.log}"
            for name, each in self.dimensions.items()
        }

    def grid(self) -> dict[str, list[Any]]:
        counts = {name: _count(name, each) for name, each in self.dimensions.items()}
        if (size := math.prod(counts.values())) > _LARGEST_GRID:
            raise UsageError(f"The grid has {size:,} points. Give fewer values, or use sampler='random'.")
        return {name: _points(each, counts[name]) for name, each in self.dimensions.items()}


def _exact(number: float | None) -> decimal.Decimal:
    return decimal.Decimal(str(number))


def _count(name: str, each: Interval | Choices) -> int:
    if isinstance(each, Choices):
        return len(each.labels)
    if each.step is None:
        raise UsageError(f"space[{name!r}] has endless values, so there is no grid. Give a list, or a step.")
    return int((_exact(each.high) - _exact(each.low)) / _exact(each.step)) + 1


def _points(each: Interval | Choices, count: int) -> list[Any]:
    if isinstance(each, Choices):
        return each.labels
    kind = int if each.whole else float
    return [kind(_exact(each.low) + index * _exact(each.step)) for index in range(count)]


def _unwrapped(value: Any) -> Any:
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _dimension(name: str, value: Any) -> Interval | Choices:
    if isinstance(value, Interval):
        return value
    if any(kind.__name__ == "BaseDistribution" for kind in type(value).__mro__):
        if hasattr(value, "choices"):
            return Choices(value.choices)
        return Interval(value.low, value.high, value.log, value.step, whole=isinstance(value.low, int))
    if isinstance(value, range) and value:
        low, high = sorted((value[0], value[-1]))
        return Interval(low, high, step=abs(value.step), whole=True)
    if isinstance(values := value.tolist() if hasattr(value, "tolist") else value, list) and values:
        return Choices(list(map(_unwrapped, values)))
    fix = "One value for all trials goes in fixed="
    if isinstance(value, tuple):
        fix = "A tuple could mean either"
    raise UsageError(
        f"space[{name!r}] is {label(value)}: give a list of choices, or tg.uniform, tg.loguniform or "
        f"tg.randint for a range. {fix}."
    )
