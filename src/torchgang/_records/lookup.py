"""Finding jobs by their records."""

from __future__ import annotations

import contextlib

from torchgang._records import spare_home
from torchgang._records.record import Record
from torchgang._spec.errors import Error, UsageError
from torchgang._spec.settings import home

_SHORTEST = 4


def newest_first() -> tuple[list[Record], list[Error]]:
    """The records, and what is wrong with those that cannot be read."""
    records, problems = [], []
    for name in _names():
        try:
            records.append(Record.open(home() / "jobs" / name))
        except Error as error:
            problems.append(error)
    return sorted(records, key=lambda record: -record.facts["created"]), problems


def find(wanted: object) -> Record:
    if not isinstance(wanted, str) or not wanted.strip():
        raise UsageError(f"{wanted!r} is no job id. Give `job.id`, an id from `torchgang list`, or 'last'.")
    # TorchX's handles are SCHEDULER://SESSION/ID.
    text, names = wanted.strip().split("/")[3 if wanted.count("/") > 2 and "://" in wanted else 0], _names()
    if text == "last" and (records := newest_first()[0]):
        return _unless_overtaken(records[0], records)
    if (spare := spare_home.taken()) and (spare / "jobs" / text / "job.json").is_file():
        return Record.open(spare / "jobs" / text)
    partial = [
        name for name in names if len(text) >= _SHORTEST and (name.startswith(text) or name.endswith(text))
    ]
    found = [text] if text in names else sorted(partial)
    if len(found) > 1:
        raise UsageError(
            f"{len(found)} jobs match {text!r}, such as {' and '.join(found[-2:])}. Give more of the id."
        )
    if not found:
        raise UsageError(
            f"There is no job {text!r} in {home() / 'jobs'}. `torchgang list` shows those that are, "
            "and TORCHGANG_HOME names another place."
        )
    return Record.open(home() / "jobs" / found[0])


def _unless_overtaken(newest: Record, readable: list[Record]) -> Record:
    """`cancel last` must not stop an older job because the last one's record is damaged."""
    for folder in {*home().glob("jobs/*")} - {record.folder for record in readable}:
        try:
            if folder.is_dir() and folder.stat().st_mtime > newest.facts["created"]:
                Record.open(folder)  # it may have been made just now
        except OSError:
            continue
        except Error:
            raise UsageError(
                f"The record in {folder} cannot be read, and may be the last. Give a job's id, such as "
                f"{newest.id}, or delete that folder."
            ) from None
    return newest


def _names() -> list[str]:
    with contextlib.suppress(OSError):
        return [path.parent.name for path in home().glob("jobs/*/job.json")]
    return []
