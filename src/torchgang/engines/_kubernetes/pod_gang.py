"""A gang's objects in the cluster, and its pods as they change."""

from __future__ import annotations

import functools
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torchgang._os.processes import command
from torchgang.engines._kubernetes import queues, trouble
from torchgang.engines._kubernetes.api import Api, Object, Refused
from torchgang.engines._kubernetes.objects import GANG, Objects, owned
from torchgang.engines._kubernetes.trouble import Trouble
from torchgang.engines._shared.cleanup_guard import CleanupGuard

_FIRST_LOOK, _RAREST_LOOK = 3.0, 20.0  # at events, when a pod is slow
# In which one would have answered. The cluster autoscaler holds back for 30 s before it adds GPUs.
_AUTOSCALER_TIME = 90.0


class PodGang:
    def __init__(self, api: Api, objects: Objects, changed: threading.Condition) -> None:
        self.api, self.objects, self._changed = api, objects, changed
        self.pods: dict[str, Object] = {}
        self._discarded: set[str] = set()
        self._owner: Object | None = None
        self._refusal: Refused | None = None
        self._watching = True
        self._guard: CleanupGuard | None = None
        self.begin_wait()

    def begin_wait(self) -> None:
        self._look_due, self._look_pause = time.monotonic() + _FIRST_LOOK, _FIRST_LOOK
        self._unschedulable_since: float | None = None

    def create(self, bodies: Sequence[Object], insist: Callable[[Callable[[], Object]], Any]) -> None:
        if self._guard is None:
            self._guard = CleanupGuard(
                command("kubernetes-cleanup", json.dumps(self.api.where), self.objects.owner)
            )
            threading.Thread(target=self._watch, name="torchgang-pods", daemon=True).start()
        for body in bodies:
            made = insist(
                functools.partial(self.api.create, owned(body, self._owner) if self._owner else body)
            )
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

    def discard(self, name: str) -> bool:
        """Have a pod replaced at once. Return False if that is not permitted."""
        try:
            self.api.discard_pod(name)
            self._discarded.add(name)
        except Refused as error:
            return error.may_pass
        return True

    def look_at(self, name: str) -> Object | None:
        """Ask for a pod, as what has been watched may be out of date."""
        pod = self.api.pod(name)
        with self._changed:
            if pod:
                self.pods[name] = pod
            elif name in self.pods:
                self.pods[name]["metadata"].setdefault("deletionTimestamp", "")
        return pod

    def newest(self) -> dict[int | None, Object]:
        if self._refusal:
            raise self._refusal
        with self._changed:
            return trouble.newest(pod for name, pod in self.pods.items() if name not in self._discarded)

    def diagnose(self, jobs: dict[int | None, str], queued: bool) -> Trouble:
        """Find out why the pods of these numbers, which belong to these Jobs, do not run."""
        pods, now = self.newest(), time.monotonic()
        found = {number: trouble.of_pod(pods[number], self.api) for number in jobs if number in pods}
        # A pod that does not exist counts as one that gives a reason to wait.
        number = max(jobs, key=lambda each: found[each].weight if each in found else (False, True))
        queue = f"waiting in the queue {self.objects.engine.queue}" if queued else ""
        worst = found.get(number, Trouble(queue))
        since = self._unschedulable_since = (
            (self._unschedulable_since or now) if worst.unschedulable else None
        )
        if worst.fatal or worst.is_retried or now < self._look_due:
            return worst if worst.fatal or worst.is_retried or worst.unschedulable else Trouble("")
        self._look_pause = min(_RAREST_LOOK, self._look_pause * 1.5)
        self._look_due = now + self._look_pause
        if since is not None:
            why = now - since > _AUTOSCALER_TIME and not queued and trouble.never_fits(self.api, pods[number])
            return Trouble(why, fatal=True) if why else worst
        if number in pods and not trouble.has_ended(pods[number]):
            return trouble.from_events(self.api, pods[number]["metadata"]["name"]) or worst
        try:
            job = self.api.get("jobs", jobs[number])
        except Refused as error:
            if not error.may_pass:
                raise
            return Trouble(error.as_reason)  # an outage must not cost the place in the queue
        if job is None or trouble.is_finished(job):
            return Trouble(worst.text or f"the Job {jobs[number]} has ended", fatal=True)
        if why := queues.why_suspended(self.api, job):
            return Trouble(why)
        return trouble.from_events(self.api, jobs[number]) or worst

    def _watch(self) -> None:
        selector = f"{GANG}={self.objects.name}"
        while self._watching:
            try:
                if self.pods:  # some may have gone since the last watch
                    present = {
                        pod["metadata"]["name"] for pod in self.api.list("pods", labelSelector=selector)
                    }
                    with self._changed:
                        self.pods = {name: pod for name, pod in self.pods.items() if name in present}
                for kind, pod in self.api.watch_pods(selector):
                    with self._changed:
                        if kind == "DELETED":  # its last state says why
                            pod["metadata"].setdefault("deletionTimestamp", "")
                        if kind != "ERROR":
                            self.pods[pod["metadata"]["name"]] = pod
                        self._changed.notify_all()
                    if not self._watching:
                        return
            except Refused as error:
                if error.status == 403 and not error.may_pass:
                    self._refusal = error
                    return
                time.sleep(1)
