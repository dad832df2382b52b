"""Keeps old records within bounds. Only logs are removed, and records that hold nothing else."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from torchgang._records.record import Record
from torchgang._spec.errors import Error
from torchgang._spec.settings import setting, size_setting

REMOVED = ".removed"  # marks a folder of logs in which only the user's data is left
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
    newest_first = [record for _, record in sorted(finished, key=lambda pair: -pair[0])]
    # Searches have bounds of their own, or a long one would push out all that came before it.
    _tidy([record for record in newest_first if "trial" not in record.facts], limits)
    _tidy([record for record in newest_first if "trial" in record.facts], limits)


def _tidy(records: list[Record], limits: Limits) -> None:
    """The trials of a search count as one job, and its best one is left alone."""
    ages: dict[str, int] = {}
    size = 0
    for index, record in enumerate(records):
        age = ages.setdefault(str(record.facts.get("search") or record.id), len(ages))
        if record.facts.get("best") or (record.logs / REMOVED).exists():
            continue
        with contextlib.suppress(OSError):
            if age >= limits.jobs and not record.has_users_data() and not _users_files(record):
                shutil.rmtree(record.folder)
                continue
            if age < limits.jobs:
                size += sum(_size(path) for path in _logs(record))
            if age >= limits.jobs or (size > limits.log_bytes and index > 0):
                _remove_logs(record)


def _users_files(record: Record) -> list[Path]:
    """Among the logs: its reports, and the files that its outputs have replaced."""
    return [path for path in (record.metrics, record.logs / "replaced") if path.exists()]


def _logs(record: Record) -> set[Path]:
    return {*record.logs.iterdir()} - {*_users_files(record)}


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def _remove_logs(record: Record) -> None:
    if not _users_files(record):
        shutil.rmtree(record.logs)
        return
    for path in _logs(record):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (record.logs / REMOVED).touch()
