"""The loop around the controller. Its thread waits for no engine, disk or storage, and never dies."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

from torchgang._control.controller import Controller, internal_failure
from torchgang._control.interface import (
    Aborted,
    Attended,
    CancelRequested,
    Effect,
    Heard,
    Input,
    Place,
    Replacements,
    Send,
    StacksRequested,
    Submitted,
    Tick,
)
from torchgang._control.plans import JobPlan, Resources
from torchgang._os.processes import allow_descriptors
from torchgang._os.reactor import Callback, Reactor, Timer
from torchgang._os.sync import SafeEvent
from torchgang._protocol.events import Done, failed
from torchgang._protocol.link import Link
from torchgang._protocol.messages import DEBUGGER, AttemptMessage, Chunk, Stop
from torchgang._runtime.agents import AgentLink, Agents
from torchgang._runtime.placement import JobInputs, JobOwner, Placer, Timeouts
from torchgang._runtime.transfers import Transfers
from torchgang._spec.errors import log_error, logged

_DESCRIPTORS_A_NODE = 8


class ControlLoop:
    """A `Pool` whose controller runs in this process."""

    def __init__(
        self,
        place: Placer,
        timeouts: Timeouts | None = None,
        close: Callback = lambda: None,
        reactor: Reactor | None = None,
        replacements: Replacements | None = None,
    ) -> None:
        """`close` frees what the agents have shared. The pool has ended when it returns."""
        self._reactor = reactor or Reactor()
        self._controller = Controller(replacements)
        self._agents = Agents(self._reactor, place, timeouts, self._handle, self._hear, self._resume)
        self._remote, self._close = timeouts is not None, close
        self._jobs: dict[str, Transfers] = {}
        self._finishing = 0  # jobs whose owners have yet to take their last event
        self._resources: dict[str, Resources] = {}
        self._feeds: dict[str, Any] = {}
        self._tick: Timer | None = None
        self._tick_due: float | None = None
        self._idle: Timer | None = None
        self._idle_time = 0.0
        self._holds = 0
        self._retiring = self._closing = False
        self._ended = SafeEvent()
        self._reactor.start(self._run)

    def submit(self, plan: JobPlan, inputs: JobInputs, owner: JobOwner, idle_time: float) -> None:
        def accept() -> None:
            abort = functools.partial(self._abort, plan.id)
            time_left = functools.partial(self._time_left, plan.id)
            self._jobs[plan.id] = Transfers(plan, inputs, owner, self._reactor, abort, time_left)
            self._idle_time = idle_time
            self._resources.update((node.name, node.resources) for node in plan.nodes)
            self._feeds.update(inputs.feeds)
            self._make_room()
            self._handle(Submitted(plan, is_fed=bool(inputs.feeds)))

        with contextlib.suppress(OSError, ValueError):  # the agents that get none then say so
            allow_descriptors(_DESCRIPTORS_A_NODE * len(plan.nodes))
        self._reactor.post(accept)

    def cancel(self, job: str, signal: str) -> None:
        def apply() -> None:
            if job in self._jobs:
                self._jobs[job].hurry(at_once=signal == "SIGKILL")
            self._handle(CancelRequested(job, signal))

        self._reactor.post(apply)

    def look(self, job: str) -> None:
        self._reactor.post(lambda: self._handle(StacksRequested(job)))

    def write(self, to: Chunk, data: bytes) -> None:
        def apply() -> None:
            if to.job in self._jobs:
                self._jobs[to.job].write(to, data)
            if to.stream == DEBUGGER:
                self._handle(Attended(to.job))

        self._reactor.post(apply)

    def hold(self, change: int) -> None:
        def apply() -> None:
            self._holds += change
            self._set_timers()

        self._reactor.post(apply)

    def retire(self) -> threading.Event:
        def apply() -> None:
            self._retiring = True
            self._set_timers()

        self._reactor.post(apply)
        return self._ended

    def abandon(self) -> None:
        for agent in list(self._agents.by_node.values()):
            if agent.link:
                agent.link.abandon()

    def _run(self) -> None:
        while not self._ended.is_set():
            try:
                self._reactor.run()
            except Exception as error:
                # It is not known whose trouble this is, and no caller must be left waiting.
                log_error("run the control loop")
                for job in list(self._jobs):
                    with logged("end a job"):
                        self._abort(job, error)
                        if not self._controller.has(job) and not self._jobs[job].over:
                            self._carry_out(Done(job, failed(internal_failure(error))))
                with logged("release the agents"):
                    self._release_all()
        self._reactor.close()

    def _abort(self, job: str, error: Exception) -> None:
        self._handle(Aborted(job, internal_failure(error)))

    def _time_left(self, job: str) -> float:
        return self._controller.time_left(job, self._reactor.now())

    def _handle(self, event: Input) -> None:
        for effect in self._controller.handle(event, self._reactor.now()):
            self._carry_out(effect)
        self._set_timers()

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Place):
            resources = self._resources.get(effect.node, Resources())  # a spare host is in no plan
            self._agents.add(effect, resources, self._feeds.get(effect.node))
        elif isinstance(effect, Send):
            agent = self._agents.by_node[effect.node]
            assert agent.link is not None
            self._jobs[effect.message.job].send(effect.message, agent.link)
            if isinstance(effect.message, Stop):
                self._agents.watch(agent)
        elif isinstance(effect, Done):
            self._jobs[effect.job].finish(effect, functools.partial(self._forget_job, effect), self._finished)
        else:
            self._jobs[effect.job].publish(effect)

    def _hear(self, agent: AgentLink, message: AttemptMessage, body: bytes) -> None:
        job = self._jobs.get(message.job)
        if job and agent.link and job.receive(message, body, agent.link, agent.host or ""):
            self._handle(Heard(agent.node, agent.incarnation, message))

    def _resume(self, link: Link) -> None:
        for job in self._jobs.values():
            job.resume(link)

    def _set_timers(self) -> None:
        if (due := self._controller.deadline()) != self._tick_due:
            if self._tick:
                self._tick.cancel()
            self._tick = (
                None if due is None else self._reactor.later(due - self._reactor.now(), self._on_tick)
            )
            self._tick_due = due
        if self._idle:
            self._idle.cancel()
        self._idle = None if self._jobs or self._closing else self._reactor.later(0, self._rest)

    def _on_tick(self) -> None:
        self._tick_due = None
        self._handle(Tick())

    def _rest(self) -> None:
        agents = list(self._agents.by_node.values())
        if self._retiring and not self._finishing:
            self._closing = True
            self._agents.close(self._close, self._end)
        elif self._remote and (waiting := [each for each in agents if each.host is None and not each.gone]):
            self._agents.release(waiting)  # no one wants the machines that they would get
        elif agents and not self._holds:
            self._idle = self._reactor.later(self._idle_time, self._release_all)

    def _end(self) -> None:
        self._reactor.stop()
        self._ended.set()

    def _release_all(self) -> None:
        self._agents.release(list(self._agents.by_node.values()))

    def _forget_job(self, done: Done) -> None:
        del self._jobs[done.job]
        self._finishing += 1
        self._make_room()
        unplaced = any(report.failure.kind == "placement" for report in done.outcome.reports)
        if self._remote and unplaced and not self._jobs:
            self._release_all()  # the user may put a node right, and only a new agent would see that
        self._set_timers()

    def _finished(self) -> None:
        self._finishing -= 1
        self._set_timers()

    def _make_room(self) -> None:
        """A node gets its feed as it is placed, so idle nodes with another, or none, are in the way."""
        if not self._feeds:
            return
        agents = self._agents.by_node
        wanted = {node.name for job in self._jobs.values() for node in job.plan.nodes}
        if wanted - {name for name, agent in agents.items() if agent.host is not None}:
            self._agents.release([agent for name, agent in agents.items() if name not in wanted])
            self._feeds = {name: feed for name, feed in self._feeds.items() if name in wanted}
