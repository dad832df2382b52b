"""The I/O around the controller: one thread, with a link to each agent."""

from __future__ import annotations

import functools
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchgang._control.controller import Controller
from torchgang._control.plans import (
    CancelRequested,
    Done,
    Effect,
    Event,
    Heard,
    JobPlan,
    News,
    NodeDown,
    NodePending,
    NodeUp,
    Outcome,
    Place,
    Report,
    Resources,
    Send,
    StacksRequested,
    Submitted,
    Tick,
)
from torchgang._os.processes import allow_descriptors
from torchgang._os.reactor import Callback, Reactor, Timer
from torchgang._os.sync import SafeEvent
from torchgang._protocol.link import Connection, Link
from torchgang._protocol.messages import AttemptMessage, Dismissed, Failure, Hello, Message, Stop
from torchgang._protocol.startup import BEATS, LINK_TIMEOUT
from torchgang._runtime.placement import JobInputs, NodeRequest, Observer, Placer, Release
from torchgang._runtime.transfers import Transfers
from torchgang._spec.options import State
from torchgang._version import __version__

_DESCRIPTORS_A_NODE = 8
_KILL_TIME = 0.5  # for a supervisor to end its workers, once its agent is gone


@dataclass(frozen=True)
class Timeouts:
    """Seconds that remote agents get to start, and to stay silent."""

    start: float
    link: float


@dataclass
class _AgentLink:
    node: str
    incarnation: int
    alone: bool
    release: Release = lambda lost: ""
    link: Link | None = None
    greeted: bool = False
    watched: bool = False
    host: str = ""
    pending_because: str = ""


class ControlLoop:
    """A `Pool` whose controller runs in this process."""

    def __init__(
        self, place: Placer, patience: Timeouts | None = None, close: Callback = lambda: None
    ) -> None:
        """`close` frees what the agents have shared. The pool has ended when it returns."""
        self._place, self._patience, self._close = place, patience, close
        self._requests: dict[str, Resources] = {}
        self._feeds: dict[str, Any] = {}
        self._nodes_of: dict[str, set[str]] = {}
        self._reactor = Reactor()
        self._controller = Controller()
        self._agents: dict[str, _AgentLink] = {}
        self._unplaced: list[_AgentLink] = []
        self._jobs: dict[str, Transfers] = {}
        self._tick: Timer | None = None
        self._idle: Timer | None = None
        self._idle_time = 0.0
        self._holds = 0
        self._retiring = False
        self._ended = SafeEvent()
        threading.Thread(target=self._run, name="torchgang", daemon=True).start()

    def submit(self, plan: JobPlan, inputs: JobInputs, observer: Observer, idle_time: float) -> None:
        def accept() -> None:
            self._jobs[plan.id] = Transfers(observer, inputs, self._reactor, plan)
            self._idle_time = idle_time
            allow_descriptors(_DESCRIPTORS_A_NODE * len(plan.nodes))
            self._requests.update((node.name, node.resources) for node in plan.nodes)
            self._feeds.update(inputs.feeds)
            self._nodes_of[plan.id] = {node.name for node in plan.nodes}
            self._make_room()
            self._handle(Submitted(plan))

        self._reactor.post(accept)

    def cancel(self, job: str, signal: str) -> None:
        self._reactor.post(lambda: self._handle(CancelRequested(job, signal)))

    def look(self, job: str) -> None:
        self._reactor.post(lambda: self._handle(StacksRequested(job)))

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
        for agent in self._agents.values():
            if agent.link:
                agent.link.abandon()

    def _run(self) -> None:
        while True:
            try:
                self._reactor.run()
                break
            except Exception:
                # A fault of our own must end the jobs, not leave their callers waiting.
                failure = Failure(
                    "node_lost", "torchgang's controller failed", traceback=traceback.format_exc()
                )
                self._controller = Controller()
                self._release(list(self._agents.values()))
                for job in [job for job, courier in self._jobs.items() if not courier.ending]:
                    self._carry_out(Done(job, Outcome(State.FAILED, 0, (Report(failure),))))
                self._set_timers()
        self._reactor.close()
        try:
            self._close()
        finally:
            self._ended.set()

    def _handle(self, event: Event) -> None:
        for effect in self._controller.handle(event, time.monotonic()):
            self._carry_out(effect)
        self._set_timers()

    def _set_timers(self) -> None:
        for timer in (self._tick, self._idle):
            if timer:
                timer.cancel()
        if (deadline := self._controller.deadline()) is not None:
            self._tick = self._reactor.later(deadline - time.monotonic(), lambda: self._handle(Tick()))
        if not self._jobs:
            self._idle = self._reactor.later(0, self._rest)

    def _rest(self) -> None:
        agents = list(self._agents.values())
        if self._retiring:
            self._release(agents)
            self._reactor.stop()
        elif self._patience and (waiting := [agent for agent in agents if not agent.greeted]):
            self._release(waiting)  # no one wants the machines that they would get
        elif agents and not self._holds:
            self._idle = self._reactor.later(self._idle_time, lambda: self._release(agents))

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Place):
            self._agents[effect.node] = _AgentLink(effect.node, effect.incarnation, effect.alone)
            self._unplaced.append(self._agents[effect.node])
            self._reactor.post(self._place_agents)
        elif isinstance(effect, Send):
            agent = self._agents[effect.node]
            assert agent.link is not None
            self._jobs[effect.message.job].send(effect.message, agent.link)
            if isinstance(effect.message, Stop) and not self._patience and not agent.watched:
                # Until a stop depends on it, a local agent may be as slow as a machine that swaps.
                agent.watched = True
                agent.link.beat(LINK_TIMEOUT / BEATS, BEATS)
        else:
            self._jobs[effect.job].report(effect, functools.partial(self._forget_job, effect))

    def _forget_job(self, last: News) -> None:
        del self._jobs[last.job], self._nodes_of[last.job]
        self._reactor.post(self._make_room)
        self._set_timers()
        reports = last.outcome.reports if isinstance(last, Done) else ()
        if self._patience and any(report.failure.kind == "placement" for report in reports):
            self._reactor.post(self._forget_nodes)

    def _make_room(self) -> None:
        """A node gets its feed as it is placed, so idle nodes with another, or none, are in the way."""
        wanted = set[str]().union(*self._nodes_of.values())
        if self._feeds and wanted - {name for name, agent in self._agents.items() if agent.greeted}:
            self._release([agent for name, agent in self._agents.items() if name not in wanted])
            self._feeds = {name: feed for name, feed in self._feeds.items() if name in wanted}

    def _forget_nodes(self) -> None:
        """The user may put a node right, and only a new agent would see that."""
        if not self._jobs:
            self._release(list(self._agents.values()))

    def _place_agents(self) -> None:
        agents, self._unplaced = list(filter(self._is_current, self._unplaced)), []
        if not agents:
            return

        def call(action: Callable[[_AgentLink, Any], None], agent: _AgentLink) -> Callable[[Any], None]:
            return lambda value: self._reactor.post(functools.partial(action, agent, value))

        seats = [
            NodeRequest(
                agent.node,
                call(self._connect, agent),
                call(self._pend, agent),
                call(self._give_up, agent),
                agent.alone,
                self._requests[agent.node],
                self._feeds.get(agent.node),
            )
            for agent in agents
        ]
        try:
            for agent, release in zip(agents, self._place(seats), strict=True):
                agent.release = release
        except OSError as error:
            for seat in seats:
                seat.give_up(f"the agent could not be started: {error}")
        if self._patience:
            self._reactor.later(self._patience.start, functools.partial(self._stop_waiting, agents))

    def _is_current(self, agent: _AgentLink) -> bool:
        return self._agents.get(agent.node) is agent

    def _connect(self, agent: _AgentLink, connection: Connection) -> None:
        if self._is_current(agent) and agent.link is None:
            on_message = functools.partial(self._on_message, agent)
            agent.link = Link(self._reactor, connection, on_message, lambda: self._drop(agent))
        else:
            connection.close()

    def _pend(self, agent: _AgentLink, reason: str) -> None:
        agent.pending_because = reason
        self._handle(NodePending(agent.node, agent.incarnation, reason))

    def _give_up(self, agent: _AgentLink, reason: str) -> None:
        if not agent.greeted:  # after that, only its link tells whether it lives
            self._drop(agent, reason)

    def _stop_waiting(self, agents: list[_AgentLink]) -> None:
        assert self._patience is not None
        for agent in agents:
            why = f" It was {agent.pending_because}." if agent.pending_because else ""
            late = f"{agent.node} did not start within {self._patience.start:g} s.{why}"
            self._give_up(agent, f"{late} The engine's `start_timeout` option allows more")

    def _on_message(self, agent: _AgentLink, message: Message, body: bytes) -> None:
        assert agent.link is not None
        if isinstance(message, Hello):
            self._on_hello(agent, agent.link, message)
        elif isinstance(message, AttemptMessage):
            courier = self._jobs.get(message.job)
            if courier and not courier.ending and courier.take(message, body, agent.link, agent.host):
                self._handle(Heard(agent.node, agent.incarnation, message))

    def _on_hello(self, agent: _AgentLink, link: Link, hello: Hello) -> None:
        if hello.version != __version__:
            versions = f"torchgang {hello.version}, but this program has loaded {__version__}"
            self._drop(agent, f"the agent on {hello.host} runs {versions}. Restart the program")
            return
        agent.greeted, agent.host = True, hello.host
        if self._patience:
            link.beat(self._patience.link / BEATS, BEATS)
        self._handle(NodeUp(agent.node, agent.incarnation, hello.host, hello.machine))

    def _drop(self, agent: _AgentLink, reason: str | None = None) -> None:
        if not self._is_current(agent):
            return
        del self._agents[agent.node]
        afterlife = _KILL_TIME
        if agent.link:
            agent.link.close()
            if agent.link.timed_out and self._patience:
                reason = f"nothing was heard from it for {self._patience.link:g} s"
                afterlife += self._patience.link * (1 + 2 / BEATS)  # until its own patience has run out
        ending = agent.release(reason is None)
        loss = ending if isinstance(ending, Failure) else Failure("node_lost", ending)
        self._handle(NodeDown(agent.node, agent.incarnation, reason or loss.summary, afterlife, loss.kind))

    def _release(self, agents: list[_AgentLink]) -> None:
        for agent in agents:  # all are told before any is waited for
            if agent.link:
                agent.link.send(Dismissed())
                agent.link.close()
        for agent in agents:
            self._drop(agent, "the agent was released")
