"""Slurm's commands. Each costs its controller a request, so callers ask seldom. None needs accounting."""

import functools
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from torchgang._spec.errors import PlacementError
from torchgang._spec.options import RANK_VARIABLES

_SETTINGS = r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|TIME_FORMAT)"
_OF_THE_ALLOCATION = (
    r"SLURM_(JOB_?ID|JOB_NUM_NODES|JOB_NODELIST|HET_SIZE|PACK_SIZE|(?!MEM_|CPU).*_HET_GROUP_\d+)"
)
_OF_A_JOB = r"(SLURMD?|SRUN|PMIX?|OMPI)_.*|SBATCH_(CPU|MEM)_BIND.*"
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_ENDED = "COMPLETED CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE OUT_OF_MEMORY GONE"
_LONGEST_CALL = 120
_LONGEST_SILENCE = 600
_NO_ANSWER = re.compile(
    r"(?i)timed out|unable to contact|zero bytes|connection (refused|reset|failure)"
    r"|temporarily|(standby|backup) mode"
)
# No wait cures these. InvalidAccount is not one: without accounting, Slurm 23.11 says it of any queued job.
_HOPELESS = r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|DependencyNever|Max\w+Per(Job|Node)"
# A site's wrappers may print lines of their own, so only those that have the form asked for are read.
_QUEUE_LINE = re.compile(r"(?m)^\s*(?!STATE\|)([A-Z_]+)\|(.*)\|([^|\n]*)\|([\w:/-]*)\s*$")
_T = TypeVar("_T")
Wait = Callable[[str, float], bool]  # shows a reason, waits for so many seconds, and says whether to go on


class NoAnswer(PlacementError):
    """Slurm's controller is busy or away. It may have done what it was asked all the same."""


class JobId(NamedTuple):
    number: str
    cluster: str = ""  # if sbatch was told to choose one. The number means another job on any other

    def __str__(self) -> str:
        return f"{self.number} on {self.cluster}" if self.cluster else self.number


@dataclass(frozen=True)
class QueueEntry:
    state: str  # GONE once Slurm has forgotten the job
    reason: str = ""
    start: str = ""
    seconds_left: float | None = None

    @property
    def ended(self) -> bool:
        return self.state in _ENDED.split()

    @property
    def hopeless(self) -> bool:
        return self.state == "PENDING" and re.search(_HOPELESS, self.reason) is not None

    def describe(self, job: JobId) -> str:
        if self.hopeless:
            fix = "Ask for less, or for another partition or QoS"
            return f"Slurm will never start job {job}: {self.reason}. {fix}"
        if self.state != "PENDING":
            return f"waiting for Slurm job {job} to start its nodes"
        why = f" ({self.reason})" if self.reason not in ("", "None") else ""
        start = f", expected to start at {self.start}" if self.start[:1].isdecimal() else ""
        return f"waiting in Slurm's queue as job {job}{why}{start}"


def environment(in_allocation: bool = False, given: Collection[str] = ()) -> dict[str, str]:
    """Copy the caller's variables, less those of a job around it and those that would beat `given`."""
    kept = f"{_SETTINGS}|{_OF_THE_ALLOCATION}" if in_allocation else _SETTINGS
    names = {"time": "timelimit", "mem": "mem-per-node"}
    overruled = {f"SBATCH_{names.get(name, name).upper().replace('-', '_')}" for name in given}
    dropped = {*RANK_VARIABLES, *_DEVICES, *overruled}
    return {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch(kept, name) or not (name in dropped or re.fullmatch(_OF_A_JOB, name))
    }


def call(*command: str, env: dict[str, str] | None = None, cwd: Path | None = None) -> str:
    # The user's own formats and filters for squeue and the like are not meant for us.
    theirs = ("SQUEUE_", "SCANCEL_", "SINFO_")
    plain = {name: value for name, value in environment().items() if not name.startswith(theirs)}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=plain if env is None else env,
            cwd=cwd,
            timeout=_LONGEST_CALL,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} has not answered in {_LONGEST_CALL} s.") from None
    except FileNotFoundError:
        raise PlacementError(
            f"There is no `{command[0]}` on PATH. Run this on one of Slurm's login nodes."
        ) from None
    if done.returncode:
        said = ". ".join(
            line.split("error: ")[-1].strip(" .") for line in done.stderr.splitlines() if line.strip()
        )
        error = NoAnswer if _NO_ANSWER.search(said) else PlacementError
        raise error(f"{command[0]} says: {said or f'exit code {done.returncode}'}.")
    return done.stdout


def for_a_while(tell: Callable[[str], None]) -> Wait:
    """Make the `Wait` of a caller who is blocked meanwhile."""
    deadline, told = time.monotonic() + _LONGEST_SILENCE, set[str]()

    def wait(reason: str, seconds: float) -> bool:
        if reason not in told:
            told.add(reason)
            tell(reason)
        time.sleep(seconds)
        return time.monotonic() < deadline

    return wait


def briefly(reason: str, seconds: float) -> bool:
    """The `Wait` of a caller who cannot be told why: two more tries."""
    if go_on := seconds <= 2:
        time.sleep(seconds)
    return go_on


def persist(ask: Callable[[], _T], wait: Wait) -> _T:
    """Ask until the controller answers, ever more seldom."""
    pause = 1.0
    while True:
        try:
            return ask()
        except NoAnswer as error:
            if not wait(f"waiting for Slurm's controller ({str(error).rstrip('.')})", pause):
                raise PlacementError(str(error)) from None
        pause = min(60.0, 2 * pause)


def on(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def cancel(job: JobId, *filters: str) -> None:
    call("scancel", *on(job.cluster), *filters, job.number)


def control(job: JobId, *words: str) -> str:
    return call("scontrol", *on(job.cluster), *words)


def detail(job: JobId, name: str) -> str:
    """Return a field of `scontrol show job`, if it is set for any of the job's components."""
    values = re.findall(rf"(?<!\S){name}=(\S+)", control(job, "show", "job", job.number))
    return next((value for value in values if value not in ("None", "N/A", "Unknown", "(null)")), "")


def look_up(job: JobId) -> QueueEntry:
    words = ["--noheader", "--states=all", f"--jobs={job.number}", "--format=%T|%r|%S|%L"]
    try:
        said = call("squeue", *on(job.cluster), *words)
    except PlacementError as error:
        if "Invalid job id" not in str(error):
            raise
        said = ""
    if not (found := _QUEUE_LINE.search(said)):
        if re.search(rf"(?m)^\s*{job.number}\b", said):
            raise PlacementError(f"squeue has ignored --format, and printed {said[:200]!r}.")
        return QueueEntry("GONE")
    state, reason, start, left = found.groups()
    parts = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left)
    seconds = parts and sum(
        int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True)
    )
    return QueueEntry(state, reason, start, seconds)


def cluster_name() -> str:
    return _cluster_name(*(os.environ.get(f"SLURM_{name}") for name in ("CONF", "CONF_SERVER", "CLUSTERS")))


@functools.cache
def _cluster_name(*settings: str | None) -> str:
    said = persist(lambda: call("scontrol", "show", "config"), briefly)
    found = re.search(r"(?m)^ClusterName\s*=\s*(\S+)", said)
    return found[1] if found else ""


def nodes_of_this_job() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)


def this_job() -> JobId:
    cluster = os.environ.get("SLURM_CLUSTER_NAME", "") if "SLURM_CLUSTERS" in os.environ else ""
    return JobId(os.environ["SLURM_JOB_ID"], cluster)
