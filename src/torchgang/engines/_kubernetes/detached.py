"""Detached jobs on Kubernetes. The head is a pod, which dials the others by their names in the Service."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from torchgang._protocol import tls
from torchgang._protocol.messages import Failure
from torchgang._protocol.redial import ListenerLink, dialer
from torchgang._runtime.head import Site
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import Timeouts
from torchgang._spec.errors import PlacementError
from torchgang._spec.status import State
from torchgang.engines import NodeRequest, Pool, Release
from torchgang.engines._kubernetes import credentials, queues, trouble
from torchgang.engines._kubernetes.api import Api, Object, Refused
from torchgang.engines._kubernetes.objects import (
    GANG,
    HEAD_SOCKET,
    UNSTARTED_KEEP,
    Objects,
    fewest_pods,
    main_container,
)
from torchgang.engines._kubernetes.own_api import LostPod
from torchgang.engines._kubernetes.pod_gang import PodGang
from torchgang.engines._shared.detached import HeadRequest, SchedulerStatus
from torchgang.engines._shared.grouping import node_number
from torchgang.engines._shared.identity import new_identity

if TYPE_CHECKING:
    from torchgang.engines._kubernetes.engine import Kubernetes

_IMAGE_TIME = 10.0


@dataclass(frozen=True)
class _InPod(Site):
    """It needs no permission: pods that are lost are replaced by their Job, though later."""

    listeners: Sequence[tuple[str, int]]
    identity: str = field(repr=False)
    timeouts: Timeouts
    variables: Mapping[str, str] = field(repr=False)  # for the head's own process
    gang: str | None  # its name, if the head has a service account that may have pods replaced

    shares_files: ClassVar[bool] = False

    def open(self) -> Pool:
        links: dict[int, tuple[ListenerLink, str]] = {}  # the latest of each number, and its address
        return ControlLoop(lambda requests: [self._call(each, links) for each in requests], self.timeouts)

    def _call(self, request: NodeRequest, links: dict[int, tuple[ListenerLink, str]]) -> Release:
        released, number = threading.Event(), node_number(request.node)
        client, (host, port) = tls.context(self.identity, server=False), self.listeners[number]

        def dial() -> None:
            start = time.monotonic()
            lost = LostPod(self.gang, number, links[number][1]) if self.gang and number in links else None
            while not released.is_set():
                with contextlib.suppress(OSError), socket.create_connection((host, port), 3) as plain:
                    redial = dialer(address := plain.getpeername()[0], port)
                    link = ListenerLink(plain, client, number, self.timeouts.link, redial)
                    if number in links:
                        links[number][0].close()
                    links[number] = link, address
                    request.fill(link.connection)
                    return
                if (waited := time.monotonic() - start) > 10:
                    request.wait("waiting for pods to start")
                if lost:
                    lost.discard(is_silent=waited > self.timeouts.link / 3)
                released.wait(min(3.0, 0.2 + waited / 30))

        def release(lost: bool) -> str:
            released.set()
            return f"the link to the pod {host.partition('.')[0]} has closed"

        threading.Thread(target=dial, daemon=True).start()
        return release


def submit_head(engine: Kubernetes, request: HeadRequest) -> dict[str, Any]:
    plan, api, identity, changed = request.plan, Api.of(engine), new_identity(), threading.Condition()
    insist: Any = functools.partial(api.insist, seconds=engine.start_timeout, tell=request.tell)
    scheduler, timeouts = (
        insist(lambda: queues.choose_scheduler(engine, api, request.tell)),
        engine.timeouts(),
    )
    if not scheduler:
        timeouts = replace(timeouts, start=engine.start_timeout)
    resources, name = [node.resources for node in plan.nodes], f"torchgang-{plan.id[-8:]}"
    objects = Objects(engine, name, resources, scheduler, True, fewest_pods(plan.nodes, plan.options))
    first = objects.first(identity)
    # The head takes none of the queue's quota, unless Kueue lets no Job start outside a queue.
    if scheduler == "kueue" and insist(lambda: api.create(first[0], dryRun="All"))["spec"].get("suspend"):
        first[0]["metadata"]["labels"][queues.QUEUE_LABEL] = engine.queue
    hosts = [(f"{host}.{api.namespace}.svc", objects.port(at)) for at, host in enumerate(objects.hosts())]
    pod = first[0]["spec"]["template"]["spec"]
    site = _InPod(
        hosts, identity, timeouts, _variables(request, pod), name if "serviceAccountName" in pod else None
    )
    gang = PodGang(api, objects, changed)
    try:
        gang.create(first, insist)
        head = _wait_for_head(gang, changed, request)
        with insist(lambda: api.connect(head, objects.python, HEAD_SOCKET)) as connection:
            _hand_over(connection, request, site, head)
        # Only now, as no GPU should wait for the head.
        gang.create(objects.rest(), insist)
        if not scheduler and len({each.image for each in resources}) > 1:
            _check_images(gang, changed)
    except BaseException:
        gang.remove()
        raise
    gang.let_go()
    where = f"on the volume {objects.owner}" if engine.head_volume else f"in the pod {head}"
    limit = f", for {engine.keep_days:g} days after its end at most" if engine.keep_days else ""
    kept = f"Its logs and results are kept {where} until you ask for them{limit}, and then move to RECORD"
    if not engine.head_volume:
        kept += ". With the engine's `head_volume` option, they and the job would outlive that pod"
    facts = {
        "name": name,
        "python": objects.python,
        "where": api.where,
        "on_volume": bool(engine.head_volume),
    }
    return {"engine": "kubernetes", "own_record": True, **facts, "kept": kept}


def _variables(request: HeadRequest, pod: Object) -> dict[str, str]:
    plan = request.plan
    given = {name: value for role in plan.roles for name, value in role.options.env.items()}
    has_own = credentials.has_own(pod, main_container(pod))
    found = credentials.for_head(plan.options.checkpoint_dir or "", given, os.environ, has_own)
    if names := sorted(found.keys() - given.keys()):
        request.tell(f"for checkpoint_dir, the job's first pod gets your {', '.join(names)}")
    return found


def _wait_for_head(gang: PodGang, changed: threading.Condition, request: HeadRequest) -> str:
    limit, reason = gang.objects.engine.start_timeout, ""
    deadline = time.monotonic() + limit
    while (pod := gang.newest().get(None)) is None or not trouble.runs(pod):
        found = gang.diagnose({None: gang.objects.owner}, queued=False)
        if found.fatal or time.monotonic() > deadline:
            late = f"its first pod did not start within {limit:g} s ({reason or 'no reason is known'})"
            raise PlacementError(f"the job could not start: {found.text if found.fatal else late}")
        if found.text and found.text != reason:
            request.tell(reason := found.text)
        with changed:
            changed.wait_for(lambda: gang.newest().get(None) != pod, 1)
    return str(pod["metadata"]["name"])


def _check_images(gang: PodGang, changed: threading.Condition) -> None:
    """Wait for a wrong image to show, which takes seconds. The head has tried the first role's."""
    numbers, deadline = range(len(gang.objects.resources)), time.monotonic() + _IMAGE_TIME
    while (left := deadline - time.monotonic()) > 0:
        pods = gang.newest()
        begun = {number for number, pod in pods.items() if trouble.has_begun(pod)}
        starting = [pods.get(number) for number in numbers if number not in begun]
        for found in (trouble.of_pod(pod, gang.api) for pod in starting if pod):
            if found.fatal:
                raise PlacementError(f"the job could not start: {found.text}")
        if not starting:
            return
        with changed:
            changed.wait_for(lambda pods=pods: gang.newest() != pods, left)  # type: ignore[misc]


def _hand_over(connection: socket.socket, request: HeadRequest, site: Site, pod: str) -> None:
    with contextlib.suppress(OSError):
        connection.settimeout(120)
        for part in request.package(site):
            connection.sendall(part)
        with connection.makefile("rb") as reader:
            word, _, why = reader.readline().decode(errors="replace").strip().partition(": ")
        if word == "taken":
            return
        if why:
            raise PlacementError(f"the job could not start: in the pod {pod}, {why}")
    raise PlacementError(
        f"the job could not start: the pod {pod} has not taken it. Is its Python 3.10 or newer?"
    )


class KubernetesJob:
    def __init__(self, place: Mapping[str, Any]) -> None:
        self._api, self._name, self._python = Api(**place["where"]), place["name"], place["python"]
        self._on_volume = place.get("on_volume", False)

    def status(self) -> SchedulerStatus:
        pods = self._pods()
        head = pods.pop(None, None)
        if self._on_volume and not (head and trouble.runs(head)):
            job = self._api.get("jobs", f"{self._name}-head")
            if job and not trouble.is_finished(job):
                why = trouble.of_pod(head, self._api).text if head else queues.why_suspended(self._api, job)
                return SchedulerStatus(f"waiting for a new pod for its controller{why and f' ({why})'}")
        if head is None or trouble.has_ended(head):
            cause = trouble.ending(head) if head else f"the Job {self._name}-head was deleted, or has expired"
            text = cause.summary if isinstance(cause, Failure) else cause
            expiry = f"One that cannot start is removed after {UNSTARTED_KEEP / 60:g} minutes"
            if head and not self._on_volume:
                expiry = "With the engine's `head_volume` option, a job outlives that pod"
            return SchedulerStatus(f"{text}. It held the job's record. {expiry}", State.FAILED)
        troubles = [trouble.of_pod(pod, self._api) for pod in pods.values() if not trouble.runs(pod)]
        if not pods and (job := self._api.get("jobs", f"{self._name}-0")):
            why = queues.why_suspended(self._api, job)
            troubles += filter(
                None, [trouble.Trouble(why) if why else trouble.from_events(self._api, f"{self._name}-0")]
            )
        worst = max(troubles, key=lambda found: found.weight, default=trouble.Trouble(""))
        return SchedulerStatus(worst.text, State.FAILED if worst.fatal else None, "placement", head_runs=True)

    def remove(self) -> None:
        self._api.delete_job(f"{self._name}-head")

    def connect(self) -> socket.socket | None:
        if (head := self._pods().get(None)) is None or not trouble.runs(head):
            return None
        try:
            return self._api.connect(head["metadata"]["name"], self._python, HEAD_SOCKET)
        except Refused as error:
            if error.status in (0, 401, 403):
                raise
            return None

    def _pods(self) -> dict[int | None, Object]:
        return trouble.newest(self._api.list("pods", labelSelector=f"{GANG}={self._name}"))
