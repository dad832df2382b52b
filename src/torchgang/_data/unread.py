"""What is left of an epoch over a shard that gangs of other sizes have begun."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from torchgang._data import order, steps
from torchgang._serialize.tables import Deal


class Unread(NamedTuple):
    """A rank's share of it."""

    keep: Any  # marks its rows. None: all of them
    rows: int
    steps: int

    def sizes(self, size: int) -> Iterator[int]:
        return steps.sizes(self.rows, size, self.steps)


def unread(stages: Sequence[dict[str, Any]], deal: Deal, rank: int, size: int, drop_last: bool) -> Unread:
    """Each stage says how a gang was dealt the table, and how many batches it took."""
    left: Any = None
    for stage in stages:
        old = Deal(*stage["deal"])
        shares = list(_shares(left, old, stage["size"], stage["drop_last"]))
        left = numpy.ones(old.rows, bool) if left is None else left
        for each, (share, (part_size, seed)) in enumerate(zip(shares, stage["parts"], strict=True)):
            count = sum(itertools.islice(share.sizes(stage["size"]), stage["taken"]))
            coming = order.windows(old.counts()[each], part_size, seed, keep=share.keep)
            for places in order.first_rows(count, coming):
                left[old.numbers(each, places)] = False
    return list(_shares(left, deal, size, drop_last))[rank]


def _shares(left: Any, deal: Deal, size: int, drop_last: bool) -> Iterator[Unread]:
    if left is None:
        count = steps.plan(deal.counts(), size, drop_last).steps
        yield from (Unread(None, rows, count) for rows in deal.counts())
        return
    keeps = [left[deal.numbers(rank, numpy.arange(rows))] for rank, rows in enumerate(deal.counts())]
    count = steps.plan([int(keep.sum()) for keep in keeps], size, False).steps
    for keep in keeps:
        # A rank that is short of rows repeats some, so that no other has to leave any out.
        yield Unread(keep if keep.any() else None, count * size if drop_last else int(keep.sum()), count)
