from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from torchgang._control.plans import NodePlan
from torchgang._runtime.placement import Pool
from torchgang._spec.errors import PlacementError, UsageError
from torchgang._spec.options import JobOptions

if TYPE_CHECKING:
    from torchgang._data.sources.frames import Frame
    from torchgang.engines._shared.detached import Departure, SchedulerJob


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What an engine promises. `torchgang.testing` tests each promise. More may be added.

    Attributes:
        remote: Nodes are other machines, so code travels and new files come back.
        holds_pool: Inside `with`, the machines are held and later runs start warm.
        live_logs: Output arrives while the job runs, and not only at its end.
        ends_with_caller: Workers stop within seconds when the caller is killed.
        detaches: A job can outlive its caller.
        runs_apps: It can run an `App`.
    """

    remote: bool = True
    holds_pool: bool = True
    live_logs: bool = True
    ends_with_caller: bool = True
    detaches: bool = True
    runs_apps: bool = True


class Engine(abc.ABC):
    """The base of all engines."""

    # True: equal engines share one pool, which stays for a while after each job. False: others
    # may be waiting for the machines, so a pool lasts for one job or one `with` block.
    shares_pool: ClassVar[bool] = True
    remote: ClassVar[bool] = True
    detaches: ClassVar[bool] = True
    runs_apps: ClassVar[bool] = True
    # True: a detached job's head runs in the cluster, and the engine has `submit_head` and `scheduler_job`.
    submits_head: ClassVar[bool] = False

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(remote=self.remote, detaches=self.detaches, runs_apps=self.runs_apps)

    def runs_controller_here(self) -> bool:
        return True

    def rejoin_timeout(self) -> float:
        return 0.0

    def default_node_count(self, detach: bool) -> int:
        """The nodes that a command line means when it gives no --nnodes."""
        return 1

    def plan_elastic(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        """The most nodes that an elastic job could ever use."""
        for workers in range(options.workers, options.fewest_workers or 0, -1):
            with contextlib.suppress(PlacementError):
                if workers == options.workers or workers % (options.workers_per_node or 1) == 0:
                    return self.plan(replace(options, workers=workers), env)
        return self.plan(replace(options, workers=options.fewest_workers or 1), env)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        """No node serves two roles."""
        numbers = itertools.count()
        return tuple(
            replace(node, role=role, name=f"{node.name.rpartition('-')[0]}-{next(numbers)}")
            for role, options in enumerate(roles)
            for node in self.plan(options, env)
        )

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[tuple[NodePlan, ...]]:
        """The nodes of each of the jobs that can run side by side. It has no end if a scheduler decides."""
        return itertools.repeat(self.plan(options, env))

    def plan_frames(
        self, nodes: Sequence[NodePlan], options: JobOptions, frames: Sequence[Frame], role: int
    ) -> tuple[tuple[NodePlan, ...], object]:
        """The nodes of a job that shards Spark DataFrames, and what their seats get to bring those."""
        raise UsageError(
            f"The shard of a Spark DataFrame needs a gang on Spark, and this one is on {self!r}. "
            "Pass on='spark', or write the DataFrame to Parquet and shard that."
        )

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        """What would be sent, less its secrets."""
        return "".join(f"{node.name}: {node.workers} worker{'s' * (node.workers > 1)}\n" for node in nodes)

    def submit_head(self, departure: Departure) -> dict[str, Any]:
        """Start a head there. Returns what `scheduler_job` needs as JSON, and a text under `kept`."""
        raise NotImplementedError

    @classmethod
    def scheduler_job(cls, place: Mapping[str, Any]) -> SchedulerJob:
        raise NotImplementedError

    @abc.abstractmethod
    def plan(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        """Where a job would run. Raises `PlacementError` if it never can."""

    @abc.abstractmethod
    def open(self) -> Pool:
        """A pool with no agents yet."""
