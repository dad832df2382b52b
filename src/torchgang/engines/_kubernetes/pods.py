"""Pods for a controller that stays with the caller, and reaches each by exec."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from torchgang._protocol.messages import Failure
from torchgang._protocol.redial import Outage
from torchgang._spec.errors import Error, logged, say
from torchgang.engines import NodeRequest
from torchgang.engines._kubernetes import queues, trouble
from torchgang.engines._kubernetes.api import Api, Object, Refused
from torchgang.engines._kubernetes.objects import Objects
from torchgang.engines._kubernetes.pod_gang import PodGang
from torchgang.engines._kubernetes.trouble import Trouble
from torchgang.engines._shared.allocation import Allocation
from torchgang.engines._shared.grouping import runs

if TYPE_CHECKING:
    from torchgang.engines._kubernetes.engine import Kubernetes

_T = TypeVar("_T")
_WORTH_TELLING = 2.0  # of an outage
_LAST_WORD = 3.0  # for the kubelet to say why a pod has died


class Pods(Allocation):
    def __init__(
        self,
        engine: Kubernetes,
        api: Api,
        requests: Sequence[NodeRequest],
        identity: str,
        machines: dict[str, set[str]],
    ) -> None:
        """`machines` is the pool's: those that pods have run on, by the host names that they gave."""
        super().__init__(requests, identity)
        self._engine, self._api, self._machines = engine, api, machines
        self._settings = engine.agent_settings()
        self._gang: PodGang | None = None
        self._dialing: dict[str, threading.Thread] = {}  # by pod, as a dial to a dead one may hang
        self._linked: dict[int, str] = {}  # the pod at the end of each link
        self._answered: set[str] = set()
        self._unanswered: dict[str, float] = {}  # since when a pod that has had a link is dialed again
        self._denial: Refused | None = None
        self._outage: tuple[float, int | None] | None = None  # its start, and the status that was told

    def supervise(self) -> str:
        engine, resources = self._engine, [request.resources for request in self.members]
        scheduler = self._insist(lambda: queues.choose_scheduler(engine, self._api, self._tell))
        avoid = {at for each in self.members for host in each.avoid for at in self._machines.get(host, ())}
        objects = Objects(engine, f"torchgang-{os.urandom(4).hex()}", resources, scheduler, avoid=avoid)
        gang = self._gang = PodGang(self._api, objects, self.changed)
        gang.create([*objects.first(self.identity), *objects.rest()], self._insist)
        jobs = {
            number: f"{objects.name}-{group}"
            for group, (_, numbers) in enumerate(runs(resources))
            for number in numbers
        }
        deadline, reason = time.monotonic() + engine.start_timeout, ""
        while not self.unwanted:
            self.check_hosts()
            waiting = self.awaited()
            if self._denial:
                raise self._denial
            if problem := self._discard_lost(gang, waiting):
                return problem
            pods = gang.newest()
            absent: dict[int | None, str] = {}
            for number, request in waiting.items():
                if number in pods and trouble.runs(pods[number]):
                    self._dial(gang, number, request, pods[number])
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

    def _insist(self, call: Callable[[], _T]) -> _T:
        def pause(seconds: float) -> bool:
            with self.changed:
                return self.changed.wait_for(lambda: self.unwanted, seconds)

        return self._api.insist(call, self._engine.start_timeout, self._tell, pause)

    def _discard_lost(self, gang: PodGang, waiting: dict[int, NodeRequest]) -> str:
        """Left to itself, a Job is slow to replace a pod, and never does if a sidecar or its status lives on.

        Returns why all must be asked for anew, if so.
        """
        now, pods = time.monotonic(), gang.newest()
        for number in waiting.keys() & pods.keys():
            pod, name = pods[number], pods[number]["metadata"]["name"]
            if name not in self._answered or trouble.is_hopeless(pod):
                continue
            if self._outage:
                self._unanswered.clear()
            is_silent = now - self._unanswered.setdefault(name, now) > self._settings.link_timeout / 3
            if (trouble.has_ended(pod) or is_silent) and not gang.discard(name):
                if pod["status"].get("phase") != "Failed" and "deletionTimestamp" not in pod["metadata"]:
                    return f"the pod {name} is lost, and may not be deleted"
                self._answered.remove(name)  # its Job will replace it
        return ""

    def _dial(self, gang: PodGang, number: int, request: NodeRequest, pod: Object) -> None:
        name = pod["metadata"]["name"]
        connect = functools.partial(self._api.connect, name, gang.objects.python, gang.objects.port(number))

        def dial() -> None:
            try:
                redial = functools.partial(self._redial, gang, name, functools.partial(connect, wait=False))
                plain = redial() if name in self._answered else connect()
                self._linked[number] = name
                self.admit(number, request, plain, redial=redial)
                self._answered.add(name)
                self._unanswered.pop(name, None)
                self._machines.setdefault(self.hosts.get(request.node, ""), set()).add(
                    pod["spec"]["nodeName"]
                )
            except Refused as error:
                self._denial = error if error.status in (401, 403) and not error.may_pass else None
                request.wait(f"waiting for a connection to a pod: {str(error).rstrip('.')}")
            except (Error, OSError):
                pass  # `supervise` will find why

        if name not in self._dialing or not self._dialing[name].is_alive():
            self._dialing[name] = threading.Thread(target=dial, name="torchgang-dial", daemon=True)
            self._dialing[name].start()

    def _redial(self, gang: PodGang, name: str, connect: Callable[[], socket.socket]) -> socket.socket:
        """Ask the server first, as only its trouble excuses a pod's silence."""
        try:
            pod = gang.look_at(name)
        except Refused as error:
            raise self._during_outage(error) from None
        if pod is None or trouble.has_stopped(pod):
            self._outage = None
            raise ConnectionRefusedError
        try:
            plain = connect()
        except Refused as error:
            if error.status in (401, 403, 429):
                raise self._during_outage(error) from None
            self._outage = None
            raise (ConnectionRefusedError() if "not found" in str(error) else OSError()) from None
        self._outage = None
        return plain

    def _during_outage(self, error: Refused) -> OSError:
        with self.changed:
            since, told = self._outage or (time.monotonic(), None)
            lasted = time.monotonic() - since
            is_news = lasted > _WORTH_TELLING and error.status != told
            self._outage = since, error.status if is_news else told
        if is_news:
            with contextlib.suppress(OSError, ValueError):
                say(f"the job goes on, and is {error.as_reason}")
        return Outage() if lasted < self._settings.patience else OSError()
