"""A head in a pod. It shares no files with attached jobs, so it serves them its record.

If its folder is on a volume, it keeps the job's package there too, and a later pod goes on from that.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any, cast

from torchgang._checkpoint.claim import claim
from torchgang._checkpoint.store import Checkpoints
from torchgang._client.detached import head, mirror
from torchgang._records.record import Record
from torchgang._runtime.head import JobPackage, read_package
from torchgang._runtime.placement import JobInputs
from torchgang._spec.errors import UsageError

_PACKAGE_TIMEOUT = 600.0
_STORAGE_TIMEOUT = 90.0  # less than the caller waits
_LAST_LOOK = 2.0  # for attached jobs, when the head is being evicted


class _Copying:
    def __init__(self, source: IO[bytes], copy: IO[bytes]) -> None:
        self._source, self._copy = source, copy

    def read(self, size: int) -> bytes:
        self._copy.write(data := self._source.read(size))
        return data


def main(args: list[str]) -> None:
    """Run the job that the first connection sends. After its end, stay for those who ask for the record."""
    settings = json.loads(os.environ.pop("TORCHGANG_HEAD"))
    folder, is_kept = Path(settings["folder"]), settings["on_volume"]
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))  # a container's first process has no default
    if is_kept:  # the signal must not cancel the job, so no handler gets it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_leave_when_told, daemon=True).start()
    listener = socket.create_server(settings["socket"], family=socket.AF_UNIX)
    package, terminated = folder / "package", False
    if earlier := next(folder.glob("jobs/*/job.json"), None):
        record = Record.open(earlier.parent)
        work = None if record.ended else _read(package)
    else:
        record, work = _take_job(listener, folder, package if is_kept else None)
    threading.Thread(target=mirror.serve, args=(listener, record), daemon=True).start()
    if work:
        terminated = head.run(*work, record)
    package.unlink(missing_ok=True)  # it may hold secrets
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    stay = settings["keep" if record.facts["sizes"] else "keep_unstarted"]
    if stay is None and not terminated:
        threading.Event().wait()
    time.sleep(_LAST_LOOK if terminated else max(0, (record.facts["ended"] or 0) + stay - time.time()))
    os._exit(0)


def _leave_when_told() -> None:
    signal.sigwait([signal.SIGTERM])
    os._exit(128 + signal.SIGTERM)


def _read(package: Path) -> tuple[JobPackage, JobInputs]:
    with package.open("rb") as stream:
        return _enter(*read_package(stream))


def _enter(job: JobPackage, inputs: JobInputs) -> tuple[JobPackage, JobInputs]:
    os.environ.update(cast(Any, job.site).variables)  # before fsspec is imported, which reads them
    return job, inputs


def _take_job(
    listener: socket.socket, folder: Path, package: Path | None
) -> tuple[Record, tuple[JobPackage, JobInputs]]:
    listener.settimeout(_PACKAGE_TIMEOUT)
    try:
        first = listener.accept()[0]
    except TimeoutError:
        print("the caller has not sent the job", file=sys.stderr, flush=True)
        os._exit(0)  # so that no other pod is started
    listener.settimeout(None)
    with first, first.makefile("rb") as stream:
        try:
            job, inputs = _enter(*(_read_and_keep(stream, package) if package else read_package(stream)))
            if job.plan.options.checkpoint_dir:
                trial = Checkpoints(inputs.checkpoints.policy)
                claim(trial, _STORAGE_TIMEOUT, lambda reason: None)
                trial.release()
        except (UsageError, OSError) as error:
            first.sendall(f"refused: {error}".replace("\n", " ").encode() + b"\n")
            while first.recv(1 << 20):  # until the caller has read that
                pass
            os._exit(0)
        record = Record(folder / "jobs" / job.plan.id, job.for_owner.facts)
        record.update()
        first.sendall(b"taken\n")
    return record, (job, inputs)


def _read_and_keep(stream: IO[bytes], package: Path) -> tuple[JobPackage, JobInputs]:
    with open(os.open(package, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as copy:
        found = read_package(cast(IO[bytes], _Copying(stream, copy)))
        copy.flush()
        os.fsync(copy.fileno())
    return found
