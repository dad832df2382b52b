"""Volcano and Kueue: which of them a cluster has, and why they hold a Job."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torchgang._spec.errors import PlacementError
from torchgang.engines._kubernetes.api import Api, Object, Refused

if TYPE_CHECKING:
    from torchgang.engines._kubernetes.engine import Kubernetes

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_GROUPS = {"volcano": "scheduling.volcano.sh", "kueue": "kueue.x-k8s.io"}


def find_scheduler(engine: Kubernetes, api: Api) -> str | None:
    if not engine.queue or engine.scheduler:
        return engine.scheduler
    groups = api.groups()
    return next((name for name, group in _GROUPS.items() if group in groups), None)


def choose_scheduler(engine: Kubernetes, api: Api, tell: Callable[[str], object]) -> str | None:
    """Find the scheduler, and refuse a queue that it lacks, in which a Job would wait for ever."""
    if (scheduler := find_scheduler(engine, api)) is None:
        if engine.queue:
            tell(no_scheduler(engine))
        return None
    queues = _list(api, scheduler, "localqueues" if scheduler == "kueue" else "queues")
    if queues is not None and engine.queue not in (names := [each["metadata"]["name"] for each in queues]):
        place = f"the namespace {api.namespace}" if scheduler == "kueue" else "the cluster"
        raise PlacementError(
            f"{scheduler.capitalize()} has no queue {engine.queue!r} in {place}. "
            f"It has {', '.join(names[:20]) or 'none'}. Correct `queue`."
        )
    return scheduler


def no_scheduler(engine: Kubernetes) -> str:
    return (
        f"the cluster has neither Volcano nor Kueue, so queue={engine.queue!r} is not used. "
        f"Pods start one by one, and are given back unless all run within {engine.start_timeout:g} s"
    )


def why_suspended(api: Api, job: Object) -> str:
    """Return "" if it is not."""
    if not job["spec"].get("suspend"):
        return ""
    if not (queue := job["metadata"].get("labels", {}).get(QUEUE_LABEL)):
        return (
            f"waiting for the Job {job['metadata']['name']}, which the cluster has suspended. "
            "If Kueue manages all Jobs there, give the engine's `queue` option"
        )
    selector = f"kueue.x-k8s.io/job-uid={job['metadata']['uid']}"
    for workload in _list(api, "kueue", "workloads", labelSelector=selector) or ():
        for each in workload.get("status", {}).get("conditions", ()):
            if each["type"] == "QuotaReserved" and each["status"] == "False" and each.get("message"):
                return f"waiting in the queue {queue}: {each['message'][:500].rstrip('.')}"
    return f"waiting in the queue {queue}"


def _list(api: Api, scheduler: str, resource: str, **query: Any) -> Sequence[Object] | None:
    """Return None if that cannot be known. It needs a permission that a user may lack."""
    with contextlib.suppress(Refused, KeyError):
        return api.list(resource, f"apis/{api.groups()[_GROUPS[scheduler]]}", **query)
    return None
