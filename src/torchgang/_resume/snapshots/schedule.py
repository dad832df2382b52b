"""When a loop takes a snapshot, and when it stores one.

Clocks differ, and all ranks must act at the same step. So at steps that they have agreed on, they hold a
review: they exchange what they have measured, and each draws the same conclusions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torchgang._resume.budget import Budget

# Together under 2%. Storing gets little, as the node goes on working after the worker's stall.
_SNAPSHOTS, _STORES, _REVIEWS = (
    Budget(0.0125, floor=0.0),
    Budget(0.0025, floor=30.0),
    Budget(0.002, floor=0.0),
)
_LONGEST_PAUSE = 3.0  # between reviews, if they are cheap
_GROWTH = 4  # of the steps between two reviews, since early steps may say little about later ones


class Measures(NamedTuple):
    """One rank's, in seconds."""

    per_step: float
    since_snapshot: float
    since_store: float
    snapshot_stall: float
    store_stall: float
    store_time: float  # infinite while the last one is on its way
    review_stall: float


class Decision(NamedTuple):
    snapshot: bool
    store: bool
    steps: int  # until the next review


def decide(ranks: Sequence[Measures], last_steps: int, every_step: bool, in_memory: bool) -> Decision:
    """`in_memory`: a snapshot is of use even if it is not stored."""
    most = Measures(*map(max, zip(*ranks, strict=True)))
    until_snapshot = 0.0 if every_step else _SNAPSHOTS.pause(most.snapshot_stall, 0) - most.since_snapshot
    store = until_snapshot <= 0 and most.since_store >= _STORES.pause(most.store_stall, most.store_time)
    snapshot = store or (in_memory and until_snapshot <= 0)
    pause = _LONGEST_PAUSE
    if in_memory and not every_step:
        pause = _SNAPSHOTS.pause(most.snapshot_stall, 0) if snapshot else until_snapshot
    # The rank that came last has not waited for the others.
    pause = max(pause, _REVIEWS.pause(min(rank.review_stall for rank in ranks), 0))
    return Decision(
        snapshot, store, max(1, min(_GROWTH * last_steps, math.ceil(pause / max(most.per_step, 1e-6))))
    )
