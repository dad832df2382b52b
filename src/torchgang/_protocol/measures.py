"""Metrics as they travel and are stored: a line of JSON for each report."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple


class Measure(NamedTuple):
    step: int
    values: dict[str, Any]
    time: float = 0.0
    attempt: int = 0
    rank: int = 0
    returned: bool = False  # these are the numbers in the function's value. One by itself has no name

    @property
    def numbers(self) -> dict[str, float]:
        """Ray Tune's reports may hold other values too."""
        return {name: value for name, value in self.values.items() if isinstance(value, int | float)}

    def line(self) -> bytes:
        return json.dumps(self._asdict(), separators=(",", ":")).encode() + b"\n"


def from_json(line: dict[str, Any]) -> Measure:
    found = Measure(**{key: value for key, value in line.items() if key in Measure._fields})
    step, attempt, rank = int(found.step), int(found.attempt), int(found.rank)
    return Measure(step, dict(found.values), float(found.time), attempt, rank, found.returned)


def parse(data: bytes) -> Iterator[Measure]:
    """A line that is cut short, or damaged, is left out."""
    for line in data.splitlines():
        with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            yield from_json(json.loads(line))
