"""The order in which a rank reads its rows. It can be worked out without them, for any rank."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

_SHUFFLED_BYTES, _ORDERED_BYTES = 16 << 20, 2 << 20  # in a window
_RUNS = 512  # of rows in a shuffled window

Window = tuple[list[range], Any]  # runs of rows, and the places among those in the order of their reading


def windows(
    rows: int, size: int, seed: Sequence[int] | None, skip: int = 0, keep: Any = None
) -> Iterator[Window]:
    """Over and over, for a part of `size` bytes. `keep` marks the rows to read, and `skip` counts those."""
    random = None if seed is None else numpy.random.default_rng(seed)
    for runs in _runs(rows, size, random):
        order = numpy.arange(sum(map(len, runs)))
        if random:
            random.shuffle(order)
        if keep is not None:
            order = order[keep[_numbers(runs)[order]]]
        if skip < len(order):
            yield runs, order[skip:]
        skip = max(0, skip - len(order))


def first_rows(count: int, coming: Iterator[Window]) -> Iterator[Any]:
    """The numbers of so many rows, a window at a time."""
    while count > 0:
        runs, order = next(coming)
        yield _numbers(runs)[order[:count]]
        count -= len(order)


def _numbers(runs: list[range]) -> Any:
    return numpy.fromiter(itertools.chain.from_iterable(runs), "int64", sum(map(len, runs)))


def _runs(rows: int, size: int, random: Any) -> Iterator[list[range]]:
    """A shuffled window has a run of rows from every stretch of the part."""
    count = min(rows, -(-size // (_SHUFFLED_BYTES if random else _ORDERED_BYTES)))
    while count:
        if not random or count == 1:
            for number in range(count):
                yield [range(rows * number // count, rows * (number + 1) // count)]
            continue
        run = max(1, rows // (count * _RUNS))
        stretches = numpy.arange(0, rows, run * count)
        shifts = random.integers(count, size=len(stretches))
        for number in random.permutation(count):
            starts = (stretches + (shifts + number) % count * run).tolist()
            yield [range(start, min(start + run, rows)) for start in starts if start < rows]
