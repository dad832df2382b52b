"""What the record of a job that has ended gives its caller: a value, or an error."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from torchgang._os.descriptors import own_path
from torchgang._os.files import retried
from torchgang._records.explain import recount
from torchgang._records.facts import failure_of_the_job
from torchgang._records.record import Record
from torchgang._spec.errors import Error, JobCancelled, JobFailed, PlacementError, logged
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
    kept = record.facts["options"].get("checkpoint_dir")
    if not kept and os.path.exists(record.checkpoints):
        kept = str(record.checkpoints)
    resumable = kept and "trial" not in record.facts
    resume = f"To resume, run it again with checkpoint_dir={kept!r}.\n" if resumable else ""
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
    """Load a rank's result. It is None for a script, and for a function that has called sys.exit(0)."""
    path, facts = record.result(rank), record.facts

    def failure(problem: str) -> JobFailed:
        text = f"The job has finished, but the result of rank {rank} {problem}."
        return JobFailed(text, rank=rank, role=record.role_of(rank) or "default", job_id=record.id)

    if kept := record.in_memory.get(path):
        path = Path(own_path(kept.fileno()))
    elif why := facts["unsaved"].get(str(rank)):
        raise failure(f"could not be saved in {path.parent}: {why}. Free some space, or set TORCHGANG_HOME")
    try:
        size = retried(path.stat).st_size
    except (FileNotFoundError, NotADirectoryError):
        if rank in facts["returned"] or 0 < facts["returning"] <= rank:
            text = f"The result of rank {rank} is not in {path.parent}. `submit` keeps results, `run` none."
            raise Error(text) from None
        return None
    except OSError as error:
        raise failure(f"cannot be read from {path}: {error.strerror}") from error
    try:
        return _load(path, map_location)
    except Exception as error:
        if _is_cut_short(path):
            raise failure(f"is cut short after {size:,} bytes, so {path} is of no use") from error
        fix = "Its classes must be importable in the caller too"
        if "CUDA" in str(error):
            fix = f"tg.attach({record.id!r}).result(map_location='cpu') needs no GPU"
        problem = f"cannot be loaded here: {type(error).__name__}: {error}. {fix}. It is kept in {path}"
        raise failure(problem) from error


def write_end(record: Record, state: State, kind: str = "", why: str = "", when: float | None = None) -> None:
    """End the record of a job whose own process could not."""
    lead = "the job could not start" if kind == "placement" else "the job has not finished"
    record.end(state, failure_of_the_job(kind, f"{lead}: {why}") if state is State.FAILED else None, when)
    discard_unfinished(record)
    shutil.rmtree(record.spool, ignore_errors=True)


def discard_unfinished(record: Record) -> list[Path]:
    """Remove, and return, the results that were cut off by the end of their worker or of the caller."""
    discarded = []
    with contextlib.suppress(OSError):
        for path in {*record.results.iterdir()} - {*map(record.result, record.facts["returned"])}:
            if _is_cut_short(path):
                path.unlink()
                discarded.append(path)
    return discarded


def _cause(path: Path, summary: str) -> BaseException:
    with logged("load a worker's exception"):
        if isinstance(cause := _load(path, "cpu"), BaseException):
            return cause
    return RuntimeError(f"{summary.removeprefix('raised ')} (the exception itself cannot be loaded here)")


def _load(path: Path, map_location: str | None) -> Any:
    from torchgang._serialize import values  # scripts do without cloudpickle

    return retried(lambda: values.load_result(path, map_location))


def _is_cut_short(path: Path) -> bool:
    from torchgang._serialize import values

    with contextlib.suppress(OSError):
        return values.is_cut_short(path)
    return False
