"""Keeps old records within bounds. Results, outputs, checkpoints and running jobs are never removed."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from torchgang._client.record import Record
from torchgang._errors import Error
from torchgang._settings import setting, size_setting

_EVERY = 20
_launches = itertools.count()


@dataclass(frozen=True)
class Limits:
    jobs: int
    log_bytes: int

    @classmethod
    def from_env(cls) -> Limits:
        size = size_setting("TORCHGANG_KEEP_LOGS", "1GiB")
        return cls(int(setting("TORCHGANG_KEEP_JOBS", 200)), size)


def tidy_now_and_then(jobs: Path, limits: Limits) -> None:
    if next(_launches) % _EVERY == 0:
        threading.Thread(target=tidy, args=(jobs, limits), name="torchgang-tidy").start()


def tidy(jobs: Path, limits: Limits) -> None:
    finished = []
    for folder in jobs.glob("*"):
        # Records that are damaged, newer than this release or being removed by another process stay.
        with contextlib.suppress(Error, OSError, KeyError, TypeError, ValueError):
            record = Record.open(folder)
            if not record.in_use():
                finished.append((float(record.facts["ended"] or record.facts["created"]), record))
    size = 0
    for age, (_, record) in enumerate(sorted(finished, key=lambda pair: -pair[0])):
        with contextlib.suppress(OSError):
            if age >= limits.jobs:
                shutil.rmtree(record.logs if record.has_users_data() else record.folder)
                continue
            size += sum(path.stat().st_size for path in record.logs.rglob("*") if path.is_file())
            if size > limits.log_bytes and age > 0:
                shutil.rmtree(record.logs)
