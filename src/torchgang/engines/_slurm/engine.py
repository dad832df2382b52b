from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torchgang._control.gpus import workers_served
from torchgang._control.plans import NodePlan
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import Pool
from torchgang._spec.checks import refuse
from torchgang._spec.errors import PlacementError, UsageError
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import home
from torchgang.engines._shared.remote import RemoteEngine, requested_nodes, text_option, words_option
from torchgang.engines._slurm import commands as commands
from torchgang.engines._slurm import script as script

if TYPE_CHECKING:
    from torchgang.engines._shared.detached import Departure, SchedulerJob

_MONTH = 30 * 86400.0
_TIME = r"\d+(:\d+){0,2}|\d+-\d+(:\d+){0,2}|infinite|unlimited"
_SECRET = r"""(?i)((?:TOKEN|SECRET|KEY|PASS|CREDENTIAL|AUTH)\w*=)(?:'[^']*'|"[^"]*"|\S)+"""
# The layout and the life of the job depend on these.
_OWN_OPTIONS = (
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "array",
    "output",
    "error",
    "input",
    "chdir",
    "signal",
    "requeue",
    "no-requeue",
    "wait",
    "wrap",
    "clusters",
)


@dataclass(frozen=True, kw_only=True)
class Slurm(RemoteEngine):
    """A Slurm cluster, through `sbatch`, or through `srun` in the allocation that the caller is in.

    Args:
        partition, account, qos, constraint: As for sbatch.
        time: The time limit, in minutes or as for sbatch, such as "2:00:00".
        gpu_type: Such as "a100".
        setup: Bash lines that the batch script runs first, such as "module load cuda".
        sbatch: Any other of sbatch's long options, such as {"mem": "64G", "exclusive": True}.
        allocation: "current" or "new". Default: the current one, if there is one, the job is not
            detached and none of the options above is given.
        python: The nodes' interpreter. Default: the caller's path if it exists there, else `python3`.
        start_timeout: Seconds to wait in the queue. Default: 30 days.
    """

    partition: str | None = None
    account: str | None = None
    time: int | str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None
    setup: Sequence[str] | str = field(default=(), repr=False)
    sbatch: Mapping[str, str | float | bool] | None = field(default=None, repr=False, hash=False)
    allocation: Literal["current", "new"] | None = None
    start_timeout: float = _MONTH

    shares_pool: ClassVar[bool] = False
    submits_head: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("setup", words_option("setup", self.setup))
        for name in ("partition", "account", "qos", "constraint", "gpu_type"):
            _one_line(name, text_option(name, getattr(self, name)))
        if self.time is not None and not re.fullmatch(_TIME, str(self.time).lower()):
            refuse("time", self.time, "give minutes, or a text such as '2:00:00' or '1-12'")
        if self.allocation not in (None, "current", "new"):
            refuse("allocation", self.allocation, "give 'current' or 'new', or leave it out")
        if not isinstance(self.sbatch or {}, Mapping):
            refuse("sbatch", self.sbatch, "give a dict, such as {'mem': '64G', 'exclusive': True}")
        self._settle("sbatch", dict(map(_sbatch_option, (self.sbatch or {}).items())))

    def __repr__(self) -> str:
        return f"Slurm(partition={self.partition!r})" if self.partition else "Slurm()"

    def _queue_options(self) -> dict[str, str | float | bool]:
        typed = {name: getattr(self, name) for name in ("partition", "account", "time", "qos", "constraint")}
        return {**{name: value for name, value in typed.items() if value is not None}, **(self.sbatch or {})}

    def _stays(self, detach: bool = False) -> bool:
        """Whether the job runs in the caller's own allocation."""
        inside = "SLURM_JOB_ID" in os.environ
        if self.allocation == "current" and (detach or not inside):
            why = (
                "a detached job needs one of its own"
                if detach
                else "this process is in none (no SLURM_JOB_ID)"
            )
            raise UsageError(f"allocation='current': {why}. Leave it out.")
        if self.allocation:
            return self.allocation == "current"
        return inside and not (detach or self._queue_options() or self.setup or self.gpu_type)

    def rejoin_timeout(self) -> float:
        return 0.0  # a request that waits in the queue is awaited anyway, and one that is refused stays so

    def default_node_count(self, detach: bool) -> int:
        return commands.nodes_of_this_job() if self._stays(detach) else 1

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        stays = self._stays(options.detach)
        size = options.workers_per_node or (
            math.ceil(options.workers / commands.nodes_of_this_job()) if stays else self._node_size(options)
        )
        each = replace(options, cpus_per_worker=options.cpus_per_worker or 1)
        return self._fitting(requested_nodes(each, size), stays)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        if stays := self._stays(roles[0].detach):
            roles = [replace(role, workers_per_node=role.workers_per_node or role.workers) for role in roles]
        return self._fitting(super().plan_app(roles, env), stays)

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[tuple[NodePlan, ...]]:
        """Within an allocation, every job begins at its first node."""
        return itertools.islice(super().plan_parallel(options, env), 1 if self._stays(False) else None)

    def _fitting(self, nodes: tuple[NodePlan, ...], stays: bool) -> tuple[NodePlan, ...]:
        if stays and len(nodes) > (have := commands.nodes_of_this_job()):
            raise PlacementError(
                f"The job needs {len(nodes)} nodes, but the allocation that this process is in has {have}. "
                "Put more workers on each, or submit a job of its own with Slurm(allocation='new')."
            )
        return nodes

    def _node_size(self, options: JobOptions) -> int:
        """As few nodes as the partition's largest allow, filled evenly."""
        if options.fewest_workers or options.workers == 1:
            return 1
        fits = [1]
        for kind in commands.node_kinds(self.partition):
            limits = [int(kind.cpus / (options.cpus_per_worker or 1))]
            limits += [workers_served(kind.gpus, options.gpus_per_worker)] if options.gpus_per_worker else []
            limits += [kind.memory // options.memory_per_worker] if options.memory_per_worker else []
            fits.append(min(limits))
        return math.ceil(options.workers / math.ceil(options.workers / max(fits)))

    def open(self) -> Pool:
        from torchgang.engines._shared.allocation import Allocations
        from torchgang.engines._shared.identity import new_identity
        from torchgang.engines._slurm.allocations import CurrentJob, Submission

        patience, identity, spool = self._patience(), new_identity(), home() / "spool"
        if self._stays():
            return CurrentJob(self, identity, watches_clock=True).open(patience)
        batches = Allocations(lambda seats: Submission(self, seats, identity, spool))
        return ControlLoop(batches.place, patience, batches.close)

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        requests, spool = [node.resources for node in nodes], home() / "spool" / job
        if self._stays(options.detach):
            return script.render_steps(self, len(nodes))
        shown = self._without_secrets()
        if options.detach:
            return script.for_head(shown, nodes, options, spool)
        gangs = [[request] for request in requests] if options.fewest_workers else [requests]
        return "\n".join(script.for_porters(shown, gang, spool) for gang in gangs)

    def _without_secrets(self) -> Slurm:
        """Less the values of variables whose names suggest one."""

        def hide(text: str) -> str:
            return re.sub(_SECRET, r"\1(hidden)", text)

        sbatch = {
            name: hide(value) if isinstance(value, str) else value
            for name, value in (self.sbatch or {}).items()
        }
        return replace(self, setup=[*map(hide, self.setup)], sbatch=sbatch)

    def submit_head(self, departure: Departure) -> dict[str, Any]:
        from torchgang.engines._slurm.detached import depart

        return depart(self, departure)

    @classmethod
    def scheduler_job(cls, place: Mapping[str, Any]) -> SchedulerJob:
        from torchgang.engines._slurm.detached import SlurmOutpost

        return SlurmOutpost(place)


def _one_line(name: str, value: object) -> None:
    if re.search(r"[\0\n\r]", str(value)):
        refuse(name, value, "an option of sbatch cannot hold a line break. Remove it")


def _sbatch_option(entry: tuple[object, object]) -> tuple[str, str | float | bool]:
    key, value = entry
    name = str(key).lstrip("-").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        refuse("sbatch", key, "give the long name of an option, such as 'mem'")
    if name in _OWN_OPTIONS:
        refuse("sbatch", key, "torchgang sets this itself, from the job's options. Leave it out")
    if not isinstance(value, str | int | float):
        refuse(f"sbatch[{key!r}]", value, "give a text, a number, or True for a switch")
    _one_line(f"sbatch[{key!r}]", value)
    return name, value
