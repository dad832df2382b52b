"""Reading a job's timeline."""

import contextlib
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torchgang._os.files import read_json_lines


class Sample(NamedTuple):
    time: float
    cpu: float  # seconds so far
    memory: float  # MiB
    awaited: float  # seconds so far


@dataclass
class RankRun:
    """One rank in one attempt."""

    host: str
    start: float
    end: float | None = None
    state: str = "running"
    samples: list[Sample] = field(default_factory=list)


def read(path: Path) -> dict[int, dict[int, RankRun]]:
    """Read the runs by attempt, and by rank. A damaged line is left out."""
    attempts: dict[int, dict[int, RankRun]] = {}

    def apply(entry: dict[str, Any]) -> None:
        _apply(entry, float(entry["time"]), attempts.setdefault(int(entry["attempt"]), {}))

    with contextlib.suppress(OSError):
        list(read_json_lines(path, apply))
    return {number: runs for number, runs in attempts.items() if runs}


def _apply(entry: dict[str, Any], time: float, runs: dict[int, RankRun]) -> None:
    runs.update({int(rank): RankRun(str(entry["host"]), time) for rank in entry.get("started", ())})
    unknown = functools.partial(RankRun, "an unknown host", time)  # the line with its start was damaged
    for rank, *numbers in entry.get("usage", ()):
        runs.setdefault(int(rank), unknown()).samples.append(Sample(time, *map(float, numbers[:3])))
    for state in ("finished", "failed"):
        if state in entry:
            run = runs.setdefault(int(entry[state]), unknown())
            run.end, run.state = time, state
    if "ended" in entry:
        for run in runs.values():
            if run.end is None:
                run.end, run.state = time, "stopped"
