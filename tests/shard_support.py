"""For the tests of shards, most of which need no process."""

import contextlib

import pyarrow
import pytest

import torchgang as tg
from torchgang._data import order, spool


def numbered(rows, first=0):
    return pyarrow.table({"id": pyarrow.array(range(first, first + rows), "int64")})


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return [item for inner in lists for item in inner]


def as_rank(data, rank, ranks, columns=None):
    """A shard as that rank of a script would get it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(rank))
        patch.setenv("WORLD_SIZE", str(ranks))
        len(shard := tg.shard(data, columns))
    return shard


def all_ranks(data, ranks):
    return [as_rank(data, rank, ranks) for rank in range(ranks)]


@contextlib.contextmanager
def small_windows(size=800):
    """A small table is then read in as many pieces as a large one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "_BATCH_BYTES", size // 4)
        patch.setattr(order, "_SHUFFLED_BYTES", size)
        patch.setattr(order, "_ORDERED_BYTES", size // 2)
        yield
