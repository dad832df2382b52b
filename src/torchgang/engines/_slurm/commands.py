"""Slurm's commands. Each costs its controller a request, so callers ask seldom. None needs accounting."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchgang._spec.errors import PlacementError
from torchgang._spec.options import RANK_VARIABLES
from torchgang.engines import Resources
from torchgang.engines._slurm.script import job_name

_SETTINGS = r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|TIME_FORMAT)"
_OF_THE_ALLOCATION = (
    r"SLURM_(JOB_?ID|JOB_NUM_NODES|JOB_NODELIST|HET_SIZE|PACK_SIZE|(?!MEM_|CPU).*_HET_GROUP_\d+)"
)
_OF_A_JOB = r"(SLURMD?|SRUN|PMIX?|OMPI)_.*|SBATCH_(CPU|MEM)_BIND.*"
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_ENDED = "COMPLETED CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE OUT_OF_MEMORY GONE"
_LONGEST_CALL = 120
# No wait cures these.
_HOPELESS = (
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|DependencyNever|Invalid|Max\w+Per(Job|Node)"
)
# A site's wrappers may print lines of their own, so only those that have the form asked for are read.
_JOB_ID = re.compile(r"(?m)^\s*(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$")
_QUEUE_LINE = re.compile(r"(?m)^\s*(?!STATE\|)([A-Z_]+)\|(.*)\|([^|\n]*)\|([\w:/-]*)\s*$")
_PARTITION_LINE = re.compile(r"(?m)^\s*([^|\s]+)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(\S*)\s*$")


@dataclass(frozen=True)
class NodeKind:
    count: int
    cpus: int
    memory: int
    gpus: int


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

    def describe(self, job: str) -> str:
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
    plain = {
        name: value for name, value in environment().items() if not name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=plain if env is None else env,
            cwd=cwd,
            timeout=None if command[0] == "sbatch" else _LONGEST_CALL,  # its job's id must not be lost
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise PlacementError(f"{command[0]} has not answered in {_LONGEST_CALL} s.") from None
    except FileNotFoundError:
        raise PlacementError(
            f"There is no `{command[0]}` on PATH. Run this on one of Slurm's login nodes."
        ) from None
    if done.returncode:
        said = ". ".join(
            line.split("error: ")[-1].strip(" .") for line in done.stderr.splitlines() if line.strip()
        )
        raise PlacementError(f"{command[0]} says: {said or f'exit code {done.returncode}'}.")
    return done.stdout


def submit(folder: Path, script: str, resources: Sequence[Resources], partition: str | None) -> str:
    """Submit a script, and return the job's id. Its output goes to that folder."""
    (folder / "job.sh").write_bytes(os.fsencode(script))
    given = re.findall(r"(?m)^#SBATCH --([a-z-]+)", script)
    try:
        said = call("sbatch", "--parsable", "job.sh", env=environment(given=given), cwd=folder)
    except PlacementError as error:
        if not re.search(r"(?i)node|resource|memory|cpu|gres", str(error)):
            raise
        raise PlacementError(f"{error} {_arithmetic(resources, partition)}") from None
    if not (ids := _JOB_ID.findall(said)):
        with contextlib.suppress(PlacementError):  # it may be in the queue all the same
            call("scancel", f"--user={os.getuid()}", f"--name={job_name(folder)}")
        raise PlacementError(f"sbatch has printed no job id, but {said[:200]!r}.")
    return str(ids[-1])


def look_up(job: str) -> QueueEntry:
    try:
        said = call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%S|%L")
    except PlacementError as error:
        if "Invalid job id" not in str(error):
            raise
        said = ""
    if not (found := _QUEUE_LINE.search(said)):
        if re.search(rf"(?m)^\s*{re.escape(job)}\b", said):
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
    found = re.search(r"(?m)^ClusterName\s*=\s*(\S+)", call("scontrol", "show", "config"))
    return found[1] if found else ""


def nodes_of_this_job() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)


def node_kinds(partition: str | None) -> list[NodeKind]:
    wanted = (partition or os.environ.get("SBATCH_PARTITION") or "").split(",")
    kinds = []
    for name, count, cpus, megabytes, resources in _partitions(os.environ.get("SLURM_CONF")):
        if name.rstrip("*") in wanted or (wanted == [""] and name.endswith("*")):
            plain = re.sub(r"\(.*?\)", "", resources)  # less the sockets
            gpus = sum(map(int, re.findall(r"(?:^|,)gpu[^,]*:(\d+)(?=,|$)", plain)))
            kinds.append(NodeKind(int(count), int(cpus), int(megabytes) << 20, gpus))
    return kinds


@functools.cache
def _partitions(cluster: str | None) -> list[tuple[str, ...]]:
    return _PARTITION_LINE.findall(call("sinfo", "--noheader", "--all", "--exact", "--format=%P|%D|%c|%m|%G"))


def _arithmetic(resources: Sequence[Resources], partition: str | None) -> str:
    def show(cpus: float, gpus: int, memory: int) -> str:
        return f"{cpus:g} CPUs, {gpus} GPUs" + (f" and {memory / 2**30:.1f} GiB" if memory else "")

    most = show(*(max(getattr(each, name) or 0 for each in resources) for name in ("cpus", "gpus", "memory")))
    have = "; ".join(
        f"{kind.count} with {show(kind.cpus, kind.gpus, kind.memory)}" for kind in node_kinds(partition)
    )
    return f"The job needs {len(resources)} nodes with {most}" + (
        f", and the partition has {have}." if have else "."
    )
