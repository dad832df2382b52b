"""The controller of one job as a process of its own, in the cluster.

Its parent writes a pickled `Commission` to its input, and a line with a seat and the reason if its own
agent cannot start. The end of the input ends it. It prints a line of JSON that says where agents
can dial, and then the job's journal.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import IO

from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._control.plans import JobPlan
from torchgang._control.restarts import DISRUPTIONS
from torchgang._os import network
from torchgang._protocol.tls_listener import TlsListener
from torchgang._runtime import cluster_checkpoints
from torchgang._runtime.event_log import Journal
from torchgang._runtime.loop import ControlLoop, Timeouts
from torchgang._runtime.placement import JobInputs, NodeRequest, Release
from torchgang._serialize.tables import Layout, Table
from torchgang._spec.errors import UsageError


@dataclass(frozen=True)
class Commission:
    plan: JobPlan
    payload: bytes | None = field(repr=False)
    contents: bytes | None = field(repr=False)
    places: dict[str, tuple[int, int]]
    checkpoints: Policy = field(repr=False)
    identity: str = field(repr=False)
    ports: Sequence[int] | None
    patience: Timeouts
    tables: Sequence[tuple[Layout, bytes]] = field(repr=False)


def _as_file(data: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the inputs)
    file.write(data)
    file.flush()
    return file


def main(args: list[str]) -> None:
    commission: Commission = pickle.load(sys.stdin.buffer)
    journal = open(1, "wb", closefd=False)  # noqa: SIM115 (lives as long as the process)
    taken: list[NodeRequest] = []
    chosen = commission.plan.options.checkpoint_dir
    location = chosen or cluster_checkpoints.prepare(commission.plan.id)
    checkpoints = Checkpoints(replace(commission.checkpoints, location=location))
    try:
        announcement = checkpoints.claim() if chosen else None
    except UsageError as error:
        sys.exit(str(error).rstrip("."))

    def place(seats: Sequence[NodeRequest]) -> list[Release]:
        if taken:
            raise OSError("one was lost, and this engine cannot replace it")
        taken.extend(seats)
        try:
            door = TlsListener(commission.identity, commission.ports, [seat.fill for seat in seats])
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        journal.write(
            json.dumps({"hosts": list(network.own_addresses()), "port": door.port}).encode() + b"\n"
        )
        journal.flush()
        if announcement:
            observer.tell(announcement)
        return [lambda lost: "its agent ended"] * len(seats)

    def follow_parent() -> None:
        for line in sys.stdin.buffer:
            seat, _, reason = line.decode().strip().partition(" ")
            taken[int(seat)].give_up(reason)
        checkpoints.release()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    payload, contents = (
        None if data is None else _as_file(data) for data in (commission.payload, commission.contents)
    )
    tables = [Table(0, layout, _as_file(data)) for layout, data in commission.tables]
    inputs = JobInputs(checkpoints, [payload], contents, commission.places, tables)
    observer = Journal(journal.write, journal.flush)
    pool = ControlLoop(place, commission.patience)
    pool.submit(commission.plan, inputs, observer, idle_time=0)
    pool.retire().wait()
    if not chosen:
        reports = observer.outcome.reports if observer.outcome else ()
        with contextlib.suppress(OSError):
            cluster_checkpoints.send_back(
                checkpoints, observer, not (reports and reports[0].failure.kind in DISRUPTIONS)
            )
        journal.flush()
    os._exit(0)
