"""Reading what the controller's chronicle has written."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Sample(NamedTuple):
    time: float
    cpu: float  # seconds so far
    memory: float  # MiB
    awaited: float  # seconds so far


@dataclass
class Life:
    """Of one rank in one attempt."""

    host: str
    start: float
    end: float | None = None
    fate: str = "running"
    samples: list[Sample] = field(default_factory=list)


def read(path: Path) -> dict[int, dict[int, Life]]:
    """By attempt, and by rank. A damaged line is left out."""
    attempts: dict[int, dict[int, Life]] = {}
    with contextlib.suppress(OSError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                entry = json.loads(line)
                _apply(entry, float(entry["time"]), attempts.setdefault(int(entry["attempt"]), {}))
    return {number: lives for number, lives in attempts.items() if lives}


def _apply(entry: dict[str, Any], time: float, lives: dict[int, Life]) -> None:
    lives.update({int(rank): Life(str(entry["host"]), time) for rank in entry.get("started", ())})
    for rank, *numbers in entry.get("usage", ()):
        lives[rank].samples.append(Sample(time, *map(float, numbers[:3])))
    for fate in ("finished", "failed"):
        if fate in entry:
            lives[entry[fate]].end, lives[entry[fate]].fate = time, fate
    for life in lives.values() if "ended" in entry else ():
        if life.end is None:
            life.end, life.fate = time, "stopped"
