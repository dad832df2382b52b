"""Finding a rank's rows: in what the controller has sent, in a Spark task's file, or at the source."""

from __future__ import annotations

import datetime
import os
import sys
from dataclasses import dataclass, field

from torchgang._data import part, steps
from torchgang._data.frames import Frame
from torchgang._data.part import Part
from torchgang._data.shard import Shard
from torchgang._data.sources import Source
from torchgang._errors import UsageError
from torchgang._wire import tables
from torchgang._worker import channel
from torchgang._worker.context import context

_COUNTING_TIME = datetime.timedelta(minutes=30)


@dataclass
class Opened:
    part: Part
    rank: int
    counts: list[int]  # of each rank's rows
    told: list[steps.Plan] = field(default_factory=list)


def open_here(source: Source | Frame) -> Opened:
    """Without a launcher, this process is the only rank."""
    if isinstance(source, Frame):
        raise UsageError("The shard of a Spark DataFrame is read by workers. Pass it to a gang on Spark.")
    rank, ranks = context().role_rank, context().role_size
    distributed = sys.modules.get("torch.distributed")
    if (
        "RANK" not in os.environ
        and distributed
        and distributed.is_available()
        and distributed.is_initialized()
    ):
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
    rows = source.count()
    file, _ = source.spool(tables.span(rows, rank, ranks))
    with file:
        return Opened(Part(f"/proc/self/fd/{file.fileno()}"), rank, _even_counts(rows, ranks))


# A call's pickle refers to the next three.


def read_there(source: Source) -> Shard:
    return _as_shard(open_here(source))


def sent(number: int, rows: int) -> Shard:
    own = channel.current()
    assert own is not None
    section = tables.find(own.assignment.tables, number)
    rank = context().role_rank if "RANK" in own.assignment.worker.env else own.rank
    span = tables.span(rows, rank, section.ranks)
    within = range(span.start - section.first_row, span.stop - section.first_row)
    found = Part(section.path, section.start, section.size, within)
    return _as_shard(Opened(found, rank, _even_counts(rows, section.ranks)))


def fed(number: int) -> Shard:
    """Only Spark's tasks know how many rows they have got, so the ranks tell each other."""
    import torch.distributed

    me, path = context(), frame_files()[number]
    found = Part(path, rows=tables.span(part.count_rows(path), me.local_rank, me.local_world_size))
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = torch.distributed.TCPStore(*address, is_master=False, timeout=_COUNTING_TIME)
    keys = [f"torchgang/rows/{number}/{rank}" for rank in range(me.role_size)]
    store.set(keys[me.role_rank], str(found.rows))
    return _as_shard(Opened(found, me.role_rank, list(map(int, store.multi_get(keys)))))


def frame_files() -> list[str]:
    """As this node's Spark task has written them."""
    return os.environ["TORCHGANG_FRAMES"].split(os.pathsep)


def _as_shard(opened: Opened) -> Shard:
    shard = Shard()
    shard._opened = opened
    return shard


def _even_counts(rows: int, ranks: int) -> list[int]:
    return [len(tables.span(rows, rank, ranks)) for rank in range(ranks)]
