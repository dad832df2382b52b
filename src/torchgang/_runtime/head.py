"""The head: a process that runs one job's controller away from its caller.

The caller writes all that it needs as one stream, which only the release that wrote it reads.
"""

from __future__ import annotations

import contextlib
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
from torchgang._protocol.startup import read_sized, sized
from torchgang._runtime.placement import JobInputs, JobOwner, Pool
from torchgang._serialize.tables import Layout, Table
from torchgang._spec.errors import UsageError
from torchgang._spec.settings import home


class Site:
    """How a head gets its agents. It is pickled, and opened where the head runs."""

    # SIGTERM means that the scheduler takes the machines, and may start the head again later.
    may_return: ClassVar[bool] = False
    # False: the head's record is its own, and followers copy it.
    shares_files: ClassVar[bool] = True

    def open(self) -> Pool:
        raise NotImplementedError

    def sees(self, path: str) -> bool:
        """Whether the head is sure to find this file of the caller's, so that it needs no copy."""
        with contextlib.suppress(OSError):
            # It finds the records. A disk of this machine's own may be shared only in part.
            own = {os.stat(folder).st_dev for folder in ("/", tempfile.gettempdir())}
            return self.shares_files and os.stat(path).st_dev in {os.stat(home()).st_dev} - own
        return False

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


def start(
    plan: JobPlan, inputs: JobInputs, pool: Pool, owner: JobOwner, spare_folder: str, idle_time: float = 0
) -> None:
    """Checkpoints go to `spare_folder` unless the user has named one. Raises `UsageError` if it is unfit."""
    if not plan.options.checkpoint_dir:
        inputs.checkpoints = Checkpoints(replace(inputs.checkpoints.policy, location=spare_folder))
    elif announcement := inputs.checkpoints.claim():
        owner.publish(Notice(plan.id, announcement))
    pool.submit(plan, inputs, owner, idle_time)


@dataclass(frozen=True)
class _Manifest:
    policy: Policy = field(repr=False)
    places: dict[str, tuple[int, int]]
    sizes: list[int | None]  # of the contents, and then of each payload
    tables: list[tuple[int, Layout]]
    paths: dict[str, str]


def write_package(package: JobPackage, inputs: JobInputs) -> Iterator[bytes]:
    """Those of `inputs.paths` that the head may not see become part of its contents."""
    files = [inputs.contents, *inputs.payloads]
    sizes = [os.fstat(file.fileno()).st_size if file else None for file in files]
    places, paths, copied = dict(inputs.places), {}, {}
    for digest, path in inputs.paths.items():
        if package.site.sees(path):
            paths[digest] = path
        elif digest not in places:
            copied[path] = size = os.path.getsize(path)
            places[digest], sizes[0] = (sizes[0] or 0, size), (sizes[0] or 0) + size
    tables = [table[:2] for table in inputs.tables]
    yield sized(
        pickle.dumps((package, _Manifest(inputs.checkpoints.policy, places, sizes, tables, paths)), 5)
    )
    if inputs.contents:
        yield from pieces(inputs.contents)
    for path, size in copied.items():
        with open(path, "rb") as source:
            yield from pieces(source, 0, size)
            if os.fstat(source.fileno()).st_size != size:
                raise UsageError(f"{path} has changed while it was sent. Submit the job again.")
    for file in filter(None, [*inputs.payloads, *(table.file for table in inputs.tables)]):
        yield from pieces(file)


def read_package(stream: IO[bytes]) -> tuple[JobPackage, JobInputs]:
    package, manifest = pickle.loads(read_sized(lambda size: _exactly(stream, size)))
    contents, *payloads = (None if size is None else _spool(stream, size) for size in manifest.sizes)
    tables = [Table(role, layout, _spool(stream, layout.offsets[-1])) for role, layout in manifest.tables]
    checkpoints = Checkpoints(manifest.policy)
    inputs = JobInputs(checkpoints, payloads, contents, manifest.places, tables, paths=manifest.paths)
    if package.plan.packages:
        from torchgang._runtime.wheels import Wheels  # slow to import

        inputs.fetch_wheels = Wheels(package.plan.packages, inputs)
    return package, inputs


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
