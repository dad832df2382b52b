"""All that the head of a detached job needs, as one stream. It is read by the release that wrote it."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._control.plans import JobPlan
from torchgang._protocol.frames import MAX_BODY, pieces
from torchgang._protocol.startup import LENGTH, sized
from torchgang._runtime.placement import JobInputs
from torchgang._serialize.tables import Layout, Table
from torchgang._tracking.trackers import Run
from torchgang.engines._shared.detached import Site


@dataclass(frozen=True)
class JobPackage:
    plan: JobPlan
    site: Site = field(repr=False)
    folder: str  # the record's, for the caller
    facts: dict[str, Any]
    left_out: dict[str, str]
    working_inode: int  # of the caller's working folder
    runs: list[Run] = field(repr=False)


@dataclass(frozen=True)
class _Manifest:
    policy: Policy = field(repr=False)
    places: dict[str, tuple[int, int]]
    sizes: list[int | None]  # of the contents, and then of each payload
    tables: list[tuple[int, Layout]]


def write(commission: JobPackage, inputs: JobInputs) -> Iterator[bytes]:
    files = [inputs.contents, *inputs.payloads]
    sizes = [os.fstat(file.fileno()).st_size if file else None for file in files]
    manifest = _Manifest(
        inputs.checkpoints.policy, inputs.places, sizes, [table[:2] for table in inputs.tables]
    )
    yield sized(pickle.dumps((commission, manifest), 5))
    for file in filter(None, [*files, *(table.file for table in inputs.tables)]):
        yield from pieces(file)


def read(stream: IO[bytes]) -> tuple[JobPackage, JobInputs]:
    commission, manifest = pickle.loads(_exactly(stream, *LENGTH.unpack(_exactly(stream, LENGTH.size))))
    contents, *payloads = (None if size is None else _spool(stream, size) for size in manifest.sizes)
    tables = [Table(role, layout, _spool(stream, layout.offsets[-1])) for role, layout in manifest.tables]
    return commission, JobInputs(Checkpoints(manifest.policy), payloads, contents, manifest.places, tables)


def _exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise SystemExit("the job's commission was cut short")
    return data


def _spool(stream: IO[bytes], size: int) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the inputs)
    for start in range(0, size, MAX_BODY):
        file.write(_exactly(stream, min(MAX_BODY, size - start)))
    file.flush()
    return file
