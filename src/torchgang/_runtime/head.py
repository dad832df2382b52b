"""The head: a process that runs one job's controller away from its caller.

The caller writes all that it needs as one stream, which only the release that wrote it reads.
"""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, ClassVar

from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._control.plans import JobPlan
from torchgang._protocol.events import Notice
from torchgang._protocol.frames import MAX_BODY, pieces
from torchgang._protocol.startup import LENGTH, sized
from torchgang._runtime.placement import JobInputs, JobOwner, Pool
from torchgang._serialize.tables import Layout, Table


class Site:
    """How a head gets its agents. It is pickled, and opened where the head runs."""

    # SIGTERM means that the scheduler takes the machines, and may start the head again later.
    may_return: ClassVar[bool] = False
    # False: the head's record is its own, and followers copy it.
    shares_files: ClassVar[bool] = True

    def open(self) -> Pool:
        raise NotImplementedError

    def was_cancelled(self, spool: Path) -> bool:
        """Whether a person has ended the job through the scheduler."""
        return False

    def preempted(self, tell: Callable[[str], None]) -> None:
        """An attempt has ended after a notice, and another is due. It must not block."""


@dataclass(frozen=True)
class JobPackage:
    plan: JobPlan
    site: Site = field(repr=False)
    for_owner: Any = field(default=None, repr=False)  # what the job's owner in the head needs


def start(plan: JobPlan, inputs: JobInputs, pool: Pool, owner: JobOwner, spare_folder: str) -> None:
    """Checkpoints go to `spare_folder` unless the user has named one. Raises `UsageError` if it is unfit."""
    if not plan.options.checkpoint_dir:
        inputs.checkpoints = Checkpoints(replace(inputs.checkpoints.policy, location=spare_folder))
    elif announcement := inputs.checkpoints.claim():
        owner.publish(Notice(plan.id, announcement))
    pool.submit(plan, inputs, owner, idle_time=0)


@dataclass(frozen=True)
class _Manifest:
    policy: Policy = field(repr=False)
    places: dict[str, tuple[int, int]]
    sizes: list[int | None]  # of the contents, and then of each payload
    tables: list[tuple[int, Layout]]


def write_package(package: JobPackage, inputs: JobInputs) -> Iterator[bytes]:
    files = [inputs.contents, *inputs.payloads]
    sizes = [os.fstat(file.fileno()).st_size if file else None for file in files]
    manifest = _Manifest(
        inputs.checkpoints.policy, inputs.places, sizes, [table[:2] for table in inputs.tables]
    )
    yield sized(pickle.dumps((package, manifest), 5))
    for file in filter(None, [*files, *(table.file for table in inputs.tables)]):
        yield from pieces(file)


def read_package(stream: IO[bytes]) -> tuple[JobPackage, JobInputs]:
    package, manifest = pickle.loads(_exactly(stream, *LENGTH.unpack(_exactly(stream, LENGTH.size))))
    contents, *payloads = (None if size is None else _spool(stream, size) for size in manifest.sizes)
    tables = [Table(role, layout, _spool(stream, layout.offsets[-1])) for role, layout in manifest.tables]
    return package, JobInputs(Checkpoints(manifest.policy), payloads, contents, manifest.places, tables)


def _exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise SystemExit("the job's package was cut short")
    return data


def _spool(stream: IO[bytes], size: int) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the inputs)
    for start in range(0, size, MAX_BODY):
        file.write(_exactly(stream, min(MAX_BODY, size - start)))
    file.flush()
    return file
