"""Cutting ranks' rows into the same number of batches. It needs no word between the ranks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Plan(NamedTuple):
    """One epoch. The rows that are dropped and repeated are those of all ranks."""

    steps: int
    dropped: int
    repeated: int


def plan(counts: Sequence[int], size: int, drop_last: bool) -> Plan:
    if drop_last:
        steps = min(counts) // size
        return Plan(steps, sum(counts) - steps * size * len(counts), 0)
    steps = -(-max(counts) // size)
    return Plan(steps, 0, sum(max(0, steps - count) for count in counts))


def sizes(rows: int, size: int, steps: int) -> Iterator[int]:
    """A rank that would run out of rows early makes its last batches smaller instead."""
    rows = min(max(rows, steps), steps * size)
    short = steps * size - rows
    smaller = min(steps, 1 if short < size else -(-short // (size // 2)))
    yield from itertools.repeat(size, steps - smaller)
    rest = rows - (steps - smaller) * size
    yield from (rest // smaller + (number < rest % smaller) for number in range(smaller))


def aligned_sizes(rows: int, size: int, steps: int) -> Iterator[int]:
    """Full batches while the rows last, so that a step has the same stretch of the table on all ranks."""
    return (max(1, min(size, rows - step * size)) for step in range(steps))
