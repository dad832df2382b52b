"""Submitting a script so that exactly one job runs it, even if sbatch gets no answer.

Such a job may be in the queue all the same, or turn up there later. So the jobs of a spool are found by
their working folder, and only the one that `script.CLAIM` names gets past the script's first lines.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torchgang._spec.errors import PlacementError
from torchgang.engines import Resources
from torchgang.engines._slurm import commands, containers, nodes, script
from torchgang.engines._slurm.commands import JobId

if TYPE_CHECKING:
    from torchgang.engines._slurm.engine import Slurm

# A site's wrappers may print lines of their own.
_JOB_ID = re.compile(r"(?m)^\s*(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$")


def submit(
    engine: Slurm, folder: Path, text: str, resources: Sequence[Resources], wait: commands.Wait
) -> JobId:
    """Submit a script, whose output goes to that folder. `wait` is as for `commands.persist`."""
    containers.check(engine, resources)
    (folder / "job.sh").write_bytes(os.fsencode(text))
    env = commands.environment(given=re.findall(r"(?m)^#SBATCH --([a-z-]+)", text))
    clusters, in_doubt = nodes.clusters(engine), False
    # Slurm's variables would beat a line of the script.
    command = ["sbatch", "--parsable", *commands.on(clusters), "job.sh"]

    def send() -> JobId:
        nonlocal in_doubt
        if in_doubt and (found := _jobs_of(folder, clusters)):
            return found[0]
        try:
            said = commands.call(*command, env=env, cwd=folder)
        except commands.NoAnswer:
            in_doubt = True
            raise
        except PlacementError:  # the first may have turned up meanwhile, and count against a limit
            if in_doubt and (found := _jobs_of(folder, clusters)):
                return found[0]
            raise
        if ids := _JOB_ID.findall(said):
            return JobId(*ids[-1])
        in_doubt = True
        if found := _jobs_of(folder, clusters):
            return found[0]
        raise PlacementError(f"sbatch has printed no job id, but {said[:200]!r}.")

    try:
        job = commands.persist(send, wait)
    except BaseException as error:
        if in_doubt:
            _cancel_all(folder, clusters)
        elif isinstance(error, PlacementError) and re.search(
            r"(?i)node|resource|memory|cpu|gres", str(error)
        ):
            raise PlacementError(f"{error} {nodes.arithmetic(engine, resources)}") from None
        raise
    return _only_one(folder, clusters, job, wait) if in_doubt else job


def _jobs_of(folder: Path, clusters: str) -> list[JobId]:
    words = [*commands.on(clusters), "--all", "--states=all", f"--user={os.getuid()}", "--format=%Z|%i"]
    pattern = rf"(?m)^CLUSTER: (\S+)|/{re.escape(folder.name)}\|(\d+)(?:\+0)?\s*$"
    found, cluster = [], ""
    for heading, number in re.findall(pattern, commands.call("squeue", *words)):
        cluster = heading or cluster
        if number:
            found.append(JobId(number, cluster))
    return found


def _only_one(folder: Path, clusters: str, job: JobId, wait: commands.Wait) -> JobId:
    """Settle which job runs the script. Any other would end as it starts, and need not wait for that."""
    with contextlib.suppress(OSError):  # one that has started has been first
        os.symlink(job.number, folder / script.CLAIM)
    with contextlib.suppress(OSError):
        job = job._replace(number=os.readlink(folder / script.CLAIM))
    with contextlib.suppress(PlacementError):
        found = commands.persist(lambda: _jobs_of(folder, clusters), wait)
        job = next((each for each in found if each.number == job.number), job)
        for other in set(found) - {job}:
            commands.cancel(other, "--state=PENDING")
    return job


def _cancel_all(folder: Path, clusters: str) -> None:
    """One that escapes this finds no spool, and so ends as it starts."""
    with contextlib.suppress(PlacementError):
        for job in _jobs_of(folder, clusters):
            commands.cancel(job)
