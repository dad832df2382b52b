"""Pods for a controller that stays with the caller, and reaches each by exec."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchgang._os.processes import command
from torchgang._protocol.messages import Failure
from torchgang._spec.errors import logged
from torchgang.engines import NodeRequest
from torchgang.engines._kubernetes import trouble
from torchgang.engines._kubernetes.api import Api, Object, Refused
from torchgang.engines._kubernetes.objects import GANG, Objects, find_scheduler, no_scheduler, owned
from torchgang.engines._kubernetes.trouble import Trouble
from torchgang.engines._shared.allocation import Allocation
from torchgang.engines._shared.cleanup_guard import CleanupGuard
from torchgang.engines._shared.grouping import runs

if TYPE_CHECKING:
    from torchgang.engines._kubernetes.engine import Kubernetes

_FIRST_LOOK, _RAREST_LOOK = 3.0, 20.0  # at events, when a pod is slow
_AUTOSCALER_TIME = 15.0  # in which one would have answered
_LAST_WORD = 3.0  # for the kubelet to say why a pod has died


class PodGang:
    """A gang's objects in the cluster, and its pods as they change."""

    def __init__(self, api: Api, objects: Objects, changed: threading.Condition) -> None:
        self.api, self.objects, self._changed = api, objects, changed
        self.pods: dict[str, Object] = {}
        self._owner: Object | None = None
        self._refusal: Refused | None = None
        self._watching = True
        self._guard: CleanupGuard | None = None
        self.begin_wait()

    def begin_wait(self) -> None:
        self._since, self._look_pause = time.monotonic(), _FIRST_LOOK
        self._look_due = self._since + _FIRST_LOOK

    def create(self, bodies: Sequence[Object]) -> None:
        if self._guard is None:
            self._guard = CleanupGuard(
                command("kubernetes-cleanup", json.dumps(self.api.where), self.objects.owner)
            )
            threading.Thread(target=self._watch, name="torchgang-pods", daemon=True).start()
        for body in bodies:
            made = self.api.create(owned(body, self._owner) if self._owner else body)
            self._owner = self._owner or made

    def let_go(self) -> None:
        self._watching = False
        if self._guard:
            self._guard.dismiss()

    def remove(self) -> None:
        try:
            self.api.delete_job(self.objects.owner)
        except Refused:
            if self._guard:
                self._guard.take_over()
        self.let_go()

    def newest(self) -> dict[int | None, Object]:
        if self._refusal:
            raise self._refusal
        with self._changed:
            return trouble.newest(self.pods.values())

    def diagnose(self, jobs: dict[int | None, str], queued: bool) -> Trouble:
        """Find out why the pods of these numbers, which belong to these Jobs, do not run."""
        pods, now = self.newest(), time.monotonic()
        found = {number: trouble.of_pod(pods[number], self.api) for number in jobs if number in pods}
        # A pod that does not exist counts as one that gives a reason to wait.
        number = max(jobs, key=lambda each: found[each].weight if each in found else (False, True))
        queue = f"waiting in the queue {self.objects.engine.queue}" if queued else ""
        worst = found.get(number, Trouble(queue))
        if worst.fatal or now < self._look_due:
            return worst if worst.fatal or worst.unschedulable else Trouble("")
        self._look_pause = min(_RAREST_LOOK, self._look_pause * 1.5)
        self._look_due = now + self._look_pause
        if worst.unschedulable:
            late = now - self._since > _AUTOSCALER_TIME and not queued
            why = late and trouble.never_fits(self.api, pods[number])
            return Trouble(why, fatal=True) if why else worst
        if number in pods and not trouble.has_ended(pods[number]):
            return trouble.from_events(self.api, pods[number]["metadata"]["name"]) or worst
        if self.has_ended(jobs[number]):
            return Trouble(worst.text or f"the Job {jobs[number]} has ended", fatal=True)
        return trouble.from_events(self.api, jobs[number]) or worst

    def has_ended(self, name: str) -> bool:
        try:
            job = self.api.get("jobs", name)
        except Refused as error:
            if not error.may_pass:
                raise
            return False  # an outage must not cost the place in the queue
        conditions = job["status"].get("conditions", ()) if job else ()
        return job is None or any(
            each["type"] in ("Failed", "FailureTarget", "Complete") for each in conditions
        )

    def _watch(self) -> None:
        selector = f"{GANG}={self.objects.name}"
        while self._watching:
            try:
                for kind, pod in self.api.watch_pods(selector):
                    with self._changed:
                        if kind == "DELETED":  # its last state says why
                            pod["metadata"].setdefault("deletionTimestamp", "")
                        if kind != "ERROR":
                            self.pods[pod["metadata"]["name"]] = pod
                        self._changed.notify_all()
                    if not self._watching:
                        return
                present = {pod["metadata"]["name"] for pod in self.api.list("pods", labelSelector=selector)}
                with self._changed:
                    self.pods = {name: pod for name, pod in self.pods.items() if name in present}
            except Refused as error:
                if error.status == 403:
                    self._refusal = error
                    return
                time.sleep(1)


class Pods(Allocation):
    def __init__(self, engine: Kubernetes, api: Api, requests: Sequence[NodeRequest], identity: str) -> None:
        super().__init__(requests, identity)
        self._engine, self._api = engine, api
        self._gang: PodGang | None = None
        self._dialing: dict[int, threading.Thread] = {}
        self._linked: dict[int, str] = {}  # the pod at the end of each link
        self._denial: Refused | None = None

    def supervise(self) -> str:
        engine, resources = self._engine, [request.resources for request in self.members]
        scheduler = find_scheduler(engine, self._api)
        if engine.queue and not scheduler:
            self._tell(no_scheduler(engine))
        objects = Objects(engine, f"torchgang-{os.urandom(4).hex()}", resources, scheduler)
        gang = self._gang = PodGang(self._api, objects, self.changed)
        gang.create([*objects.first(self.identity), *objects.rest()])
        jobs = {
            number: f"{objects.name}-{group}"
            for group, (_, numbers) in enumerate(runs(resources))
            for number in numbers
        }
        deadline, reason = time.monotonic() + engine.start_timeout, ""
        while not self.unwanted:
            waiting, pods = self.awaited(), gang.newest()
            if self._denial:
                raise self._denial
            absent: dict[int | None, str] = {}
            for number, request in waiting.items():
                if number in pods and trouble.runs(pods[number]):
                    self._dial(objects, number, request, pods[number]["metadata"]["name"])
                else:
                    absent[number] = jobs[number]
            found = gang.diagnose(absent, queued=scheduler is not None) if absent else Trouble("")
            if found.fatal:
                return found.text
            if found.text and found.text != reason:
                self._tell(reason := found.text)
            if not waiting:
                gang.begin_wait()
            if not waiting or (scheduler and not any("nodeName" in pod["spec"] for pod in pods.values())):
                deadline = time.monotonic() + engine.start_timeout
            elif engine.queue and time.monotonic() > deadline:
                late = (
                    f"{len(waiting)} of {len(resources)} pods did not start within {engine.start_timeout:g} s"
                )
                more = "The engine's `start_timeout` option allows more"
                return f"{late} ({reason or 'no reason is known'}). {more}"
            self._wait_for_news(gang, waiting, pods)
        return ""

    def free(self) -> None:
        if gang := self._gang:
            with logged("look whether a Job was deleted"):
                if self.reached and self._api.get("jobs", gang.objects.owner) is None:
                    self.cancellation = f"the Job {gang.objects.owner} was deleted"
            gang.remove()

    def ending(self, number: int) -> str | Failure:
        gang, name = self._gang, self._linked.get(number)
        if gang is None or name not in gang.pods:
            return "its pod is gone"
        with self.changed:
            self.changed.wait_for(
                lambda: name not in gang.pods or trouble.has_ended(gang.pods[name]), _LAST_WORD
            )
            return trouble.ending(gang.pods[name]) if name in gang.pods else "its pod is gone"

    def _wait_for_news(
        self, gang: PodGang, waiting: dict[int, NodeRequest], pods: dict[int | None, Object]
    ) -> None:
        with self.changed:
            self.changed.wait_for(
                lambda: self.unwanted or (self.awaited(), gang.newest()) != (waiting, pods),
                1 if waiting else 30,
            )

    def _tell(self, reason: str) -> None:
        for request in self.awaited().values():
            request.wait(reason)

    def _dial(self, objects: Objects, number: int, request: NodeRequest, pod: str) -> None:
        def dial() -> None:
            try:
                self._linked[number] = pod
                self.admit(number, request, self._api.connect(pod, objects.python, objects.port))
            except Refused as error:
                self._denial = error if error.status in (401, 403) else None
                request.wait(f"waiting for a connection to a pod: {str(error).rstrip('.')}")
            except OSError:
                pass  # the pod's status will say why

        if number not in self._dialing or not self._dialing[number].is_alive():
            self._dialing[number] = threading.Thread(target=dial, name="torchgang-dial", daemon=True)
            self._dialing[number].start()
