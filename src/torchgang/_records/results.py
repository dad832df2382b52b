"""What the record of a job that has ended gives its caller: a value, or an error."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from torchgang._records.explain import recount
from torchgang._records.record import Record
from torchgang._spec.errors import Error, JobCancelled, JobFailed, PlacementError
from torchgang._spec.status import State


def raise_unless_succeeded(record: Record, load_cause: bool = True) -> None:
    status, failure = record.status, record.facts["failure"]
    if status.state is State.CANCELLED:
        raise JobCancelled(f"Job {record.id} was cancelled.")
    if status.state is State.SUCCEEDED or failure is None:
        return
    if failure["kind"] == "placement":
        raise PlacementError(failure["text"])
    rank = failure["rank"]
    log = record.logs if rank is None else record.log(status.attempt, rank)
    kept = record.facts["options"].get("checkpoint_dir") or (
        record.checkpoints.exists() and record.checkpoints
    )
    resumable = kept and "trial" not in record.facts
    resume = f"To resume, run it again with checkpoint_dir={str(kept)!r}.\n" if resumable else ""
    parts = [failure["text"], recount(record.facts["history"]), f"{resume}Log: {log}"]
    error = JobFailed(
        "\n\n".join(filter(None, parts)),
        kind=failure["kind"],
        rank=rank,
        role=failure.get("role"),
        host=failure["host"],
        exit_code=failure["exit_code"],
        job_id=record.id,
    )
    summary = failure.get("summary", "raised an exception" if failure["kind"] == "exception" else "")
    if load_cause and summary.startswith("raised "):
        raise error from _cause(record.exception(status.attempt, rank or 0), summary)
    raise error


def value(record: Record, rank: int, map_location: str | None = None) -> Any:
    """None for a script, and for a function that has called sys.exit(0)."""
    path, facts = record.result(rank), record.facts
    cause: Exception | None = None
    if kept := record.in_memory.get(path):
        path = Path(f"/proc/self/fd/{kept.fileno()}")
    if not kept and (unsaved := facts["unsaved"].get(str(rank))):
        problem = f"could not be saved in {path.parent}: {unsaved}. Free some space, or set TORCHGANG_HOME"
    elif not path.exists():
        if rank in facts["returned"] or 0 < facts["returning"] <= rank:
            raise Error(
                f"The result of rank {rank} is not in {path.parent}. `submit` keeps results, `run` none."
            )
        return None
    else:
        try:
            return _load(path, map_location)
        except Exception as error:
            cause = error
            fix = (
                f"tg.attach({record.id!r}).result(map_location='cpu') needs no GPU"
                if "CUDA" in str(error)
                else "Its classes must be importable in the caller too"
            )
            problem = f"cannot be loaded here: {type(error).__name__}: {error}. {fix}. It is kept in {path}"
    role = record.role_of(rank) or "default"
    raise JobFailed(
        f"The job has finished, but the result of rank {rank} {problem}.",
        rank=rank,
        role=role,
        job_id=record.id,
    ) from cause


def _cause(path: Path, summary: str) -> BaseException:
    with contextlib.suppress(Exception):
        if isinstance(cause := _load(path, "cpu"), BaseException):
            return cause
    return RuntimeError(f"{summary.removeprefix('raised ')} (the exception itself cannot be loaded here)")


def _load(path: Path, map_location: str | None) -> Any:
    from torchgang._serialize import values  # scripts do without cloudpickle

    return values.load_result(path, map_location)
