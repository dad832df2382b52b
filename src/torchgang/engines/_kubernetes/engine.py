from __future__ import annotations

import importlib.util
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torchgang._control.plans import NodePlan
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import Pool, Timeouts
from torchgang._spec.checks import positive, refuse
from torchgang._spec.errors import UsageError, warn
from torchgang._spec.options import JobOptions
from torchgang.engines._shared.remote import RemoteEngine, requested_nodes, text_option

if TYPE_CHECKING:
    from torchgang.engines._shared.detached import Departure, SchedulerJob

_TEXTS = ("image", "namespace", "context", "kubeconfig", "service_account", "queue", "gpu_resource")
_QUEUE_TIME = 30 * 86400.0


@dataclass(frozen=True)
class Kubernetes(RemoteEngine):
    """Pods of Indexed Jobs, through the user's kubeconfig. Each pod is one node.

    Args:
        image: An image with Python and torch.
        namespace, context, kubeconfig: Default: as for kubectl.
        service_account: That of the pods. They need no permission.
        volumes: By the path to mount it at: the name of a claim, or a volume's source as a dict.
        node_selector, tolerations: As in a pod's spec.
        pod_patch: Merged into the pods' template, which has `metadata` and `spec`. The container is `main`.
        head_patch: The same for the pod that runs a detached job's controller, after `pod_patch`.
        queue: A queue of Volcano or Kueue, which then starts all pods or none.
        scheduler: "volcano" or "kueue". Default: the one that the cluster has.
        gpu_resource: The name under which nodes offer GPUs.
        keep_days: How long a detached job's result waits in the cluster to be fetched.
        python: The image's interpreter. Default: `python3`.
        start_timeout: Seconds to wait for a pod. A wait in a `queue` does not count.
    """

    image: str | None = None
    namespace: str | None = field(default=None, kw_only=True)
    context: str | None = field(default=None, kw_only=True)
    kubeconfig: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    service_account: str | None = field(default=None, kw_only=True)
    volumes: Mapping[str, str | Mapping[str, Any]] | None = field(default=None, kw_only=True, hash=False)
    node_selector: Mapping[str, str] | None = field(default=None, kw_only=True, hash=False)
    tolerations: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True, hash=False)
    pod_patch: Mapping[str, Any] | None = field(default=None, kw_only=True, hash=False, repr=False)
    head_patch: Mapping[str, Any] | None = field(default=None, kw_only=True, hash=False, repr=False)
    queue: str | None = field(default=None, kw_only=True)
    scheduler: Literal["volcano", "kueue"] | None = field(default=None, kw_only=True)
    gpu_resource: str = field(default="nvidia.com/gpu", kw_only=True)
    keep_days: float = field(default=7.0, kw_only=True)

    shares_pool: ClassVar[bool] = False
    submits_head: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _TEXTS:
            self._settle(name, text_option(name, getattr(self, name)))
        for name in ("volumes", "node_selector", "pod_patch", "head_patch"):
            self._settle(name, _plain(name, getattr(self, name) or {}, dict))
        self._settle("tolerations", _plain("tolerations", self.tolerations or [], list))
        self._settle("keep_days", positive("keep_days", self.keep_days))
        if self.kubeconfig:
            self._settle("kubeconfig", os.path.abspath(os.path.expanduser(self.kubeconfig)))
        if not all(isinstance(toleration, dict) for toleration in self.tolerations):
            refuse("tolerations", self.tolerations, "give a list of dicts, such as [{'operator': 'Exists'}]")
        for path, source in (self.volumes or {}).items():
            if not path.startswith("/") or not isinstance(source, str | dict):
                refuse(
                    "volumes", self.volumes, "give each path with its claim, such as {'/data': 'my-claim'}"
                )
        for name in ("pod_patch", "head_patch"):
            for key in getattr(self, name).keys() - {"metadata", "spec"}:
                raise UsageError(
                    f"{name} has the key {key!r}: give a pod's template, as in {{'spec': {{...}}}}."
                )
        if self.scheduler not in (None, "volcano", "kueue") or (self.scheduler and not self.queue):
            refuse("scheduler", self.scheduler, "give 'volcano' or 'kueue' beside a `queue`, or leave it out")

    def __repr__(self) -> str:
        return f"Kubernetes(image={self.image!r})"

    def rejoin_timeout(self) -> float:
        return 0.0  # a pod that is pending is awaited anyway

    def _patience(self) -> Timeouts:
        """With a queue, the pods' own supervisor keeps the time."""
        return replace(super()._patience(), start=_QUEUE_TIME if self.queue else self.start_timeout)

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        if importlib.util.find_spec("kubernetes") is None:
            raise UsageError(
                "on='kubernetes' needs its client. Install it: pip install 'torchgang[kubernetes]'"
            )
        if (options.gpus_per_worker or 0) >= 1 and options.workers > 1 and not options.workers_per_node:
            warn(
                "Each worker gets a pod of its own, and NCCL uses NVLink only inside a pod. Set "
                "workers_per_node to what fills a machine's GPUs, or to 1 to keep it so."
            )
        sharers = math.floor(1 / options.gpus_per_worker + 1e-9) if options.gpus_per_worker else 1
        return requested_nodes(options, options.workers_per_node or max(1, sharers), self.image or "")

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[tuple[NodePlan, ...]]:
        """Nothing would limit the number of pods that ask for nothing."""
        asks = options.cpus_per_worker or options.gpus_per_worker or options.memory_per_worker
        return itertools.islice(super().plan_parallel(options, env), None if asks else 1)

    def open(self) -> Pool:
        from torchgang.engines._kubernetes.api import Api
        from torchgang.engines._kubernetes.pods import Pods
        from torchgang.engines._shared.allocation import Allocations
        from torchgang.engines._shared.identity import new_identity

        patience, identity, api = self._patience(), new_identity(), Api.of(self)
        batches = Allocations(lambda seats: Pods(self, api, seats, identity))
        return ControlLoop(batches.place, patience, batches.close)

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        from torchgang.engines._kubernetes.objects import render

        return render(self, nodes, options, job)

    def submit_head(self, departure: Departure) -> dict[str, Any]:
        from torchgang.engines._kubernetes.detached import depart

        return depart(self, departure)

    @classmethod
    def scheduler_job(cls, place: Mapping[str, Any]) -> SchedulerJob:
        from torchgang.engines._kubernetes.detached import KubernetesOutpost

        return KubernetesOutpost(place)


def _plain(name: str, value: object, kind: type) -> Any:
    """A copy, as JSON would carry it."""
    try:
        copy = json.loads(json.dumps(value, default=dict))
    except (TypeError, ValueError):
        copy = None
    if not isinstance(copy, kind):
        raise UsageError(f"{name} is a {type(value).__name__}: give a {kind.__name__} of plain values.")
    return copy
