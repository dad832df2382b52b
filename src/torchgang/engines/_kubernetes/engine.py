import contextlib
import importlib.util
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from torchgang._runtime.placement import Timeouts
from torchgang._spec.checks import positive, refuse
from torchgang._spec.errors import UsageError, warn
from torchgang.engines import JobOptions, NodePlan, Nodes, Pool, option, requested_nodes
from torchgang.engines._options import local_path, parse_json, text
from torchgang.engines._shared.detached import HeadRequest, SchedulerEngine, SchedulerJob

_QUEUE_TIME = 30 * 86400.0


def _plain(name: str, value: object, kind: type = dict) -> Any:
    """Copy a value as JSON would carry it."""
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(copy := json.loads(json.dumps(value or kind(), default=dict)), kind):
            return copy
    raise UsageError(f"{name} is a {type(value).__name__}: give a {kind.__name__} of plain values.")


def _volumes(name: str, value: object) -> object:
    volumes = _plain(name, value)
    if not all(at.startswith("/") and isinstance(source, str | dict) for at, source in volumes.items()):
        refuse(name, volumes, "give each path with its claim, such as {'/data': 'my-claim'}")
    return volumes


def _tolerations(name: str, value: object) -> object:
    tolerations = _plain(name, value, list)
    if not all(isinstance(toleration, dict) for toleration in tolerations):
        refuse(name, tolerations, "give a list of dicts, such as [{'operator': 'Exists'}]")
    return tolerations


def _patch(name: str, value: object) -> object:
    patch = _plain(name, value)
    for key in patch.keys() - {"metadata", "spec"}:
        raise UsageError(f"{name} has the key {key!r}: give a pod's template, as in {{'spec': {{...}}}}.")
    return patch


def _size(name: str, value: object) -> object:
    if value is not None and not re.fullmatch(r"\d+(\.\d+)?([KMGT]i|[kMGT])", str(value)):
        refuse(name, value, "give a size as Kubernetes writes it, such as '20Gi'")
    return value


def _user(name: str, value: object) -> object:
    if value is not None and (type(value) is not int or value < 1):
        refuse(name, value, "give the number of a user other than root, such as 1000")
    return value


def _days(name: str, value: object) -> object:
    return None if value is None else positive(name, value)


@dataclass(frozen=True)
class Kubernetes(SchedulerEngine):
    """Pods of Indexed Jobs, through the user's kubeconfig. Each pod is one node.

    Args:
        image: An image with Python and torch.
        namespace, context, kubeconfig: Default: as for kubectl.
        service_account: That of the pods. They need no permission.
        volumes: By the path to mount it at: the name of a claim, or a volume's source as a dict.
        node_selector, tolerations: As in a pod's spec.
        pod_patch: Merged into the pods' template, which has `metadata` and `spec`. The container is `main`.
        head_patch: The same for the pod that runs a detached job's controller, after `pod_patch`.
        head_volume: A size, such as "20Gi". That pod then keeps the job and its record on a volume of
            their own, and both outlive it.
        storage_class: That volume's. Default: the cluster's.
        run_as_user: A user's number. The pods run as that, and meet the "restricted" security standard.
        queue: A queue of Volcano or Kueue, which then starts all pods or none.
        scheduler: "volcano" or "kueue". Default: the one that the cluster has.
        gpu_resource: The name under which nodes offer GPUs.
        keep_days: How long a detached job's result waits in the cluster to be fetched. Default: for ever.
        python: The image's interpreter. Default: `python3`.
        start_timeout: Seconds to wait for a pod. A wait in a `queue` does not count.
    """

    image: str | None = option(check=text, shown=True)
    _: KW_ONLY
    namespace: str | None = option(check=text)
    context: str | None = option(check=text)
    kubeconfig: str | os.PathLike[str] | None = option(check=local_path)
    service_account: str | None = option(check=text)
    volumes: Mapping[str, str | Mapping[str, Any]] | None = option(
        None, _volumes, form="table", parse=parse_json
    )
    node_selector: Mapping[str, str] | None = option(check=_plain, form="table")
    tolerations: Sequence[Mapping[str, Any]] = option((), _tolerations, parse=parse_json)
    pod_patch: Mapping[str, Any] | None = option(check=_patch, form="table", parse=parse_json)
    head_patch: Mapping[str, Any] | None = option(check=_patch, form="table", parse=parse_json)
    head_volume: str | None = option(check=_size)
    storage_class: str | None = option(check=text)
    run_as_user: int | None = option(check=_user, parse=int)
    queue: str | None = option(check=text)
    scheduler: Literal["volcano", "kueue"] | None = option()
    gpu_resource: str = option("nvidia.com/gpu", text)
    keep_days: float | None = option(check=_days, parse=float)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheduler not in (None, "volcano", "kueue") or (self.scheduler and not self.queue):
            refuse("scheduler", self.scheduler, "give 'volcano' or 'kueue' beside a `queue`, or leave it out")

    def timeouts(self) -> Timeouts:
        """Lift the limit for a start where there is a queue. `Pods` then keeps the time."""
        return replace(super().timeouts(), start=_QUEUE_TIME if self.queue else self.start_timeout)

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> Nodes:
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

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[Nodes]:
        """Plan only one job if its pods ask for nothing, as nothing would limit their number."""
        asks = options.cpus_per_worker or options.gpus_per_worker or options.memory_per_worker
        return itertools.islice(super().plan_parallel(options, env), None if asks else 1)

    def open(self) -> Pool:
        from torchgang.engines._kubernetes.api import Api
        from torchgang.engines._kubernetes.pods import Pods
        from torchgang.engines._shared.allocation import Allocations
        from torchgang.engines._shared.identity import new_identity

        identity, api = new_identity(), Api.of(self)
        machines: dict[str, set[str]] = {}
        allocations = Allocations(lambda requests: Pods(self, api, requests, identity, machines))
        return self.open_pool(allocations.place, allocations.close)

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        from torchgang.engines._kubernetes.objects import render

        return render(self, nodes, options, job)

    def submit_head(self, request: HeadRequest) -> dict[str, Any]:
        from torchgang.engines._kubernetes.detached import submit_head

        return submit_head(self, request)

    @classmethod
    def scheduler_job(cls, place: Mapping[str, Any]) -> SchedulerJob:
        from torchgang.engines._kubernetes.detached import KubernetesJob

        return KubernetesJob(place)
