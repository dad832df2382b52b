"""A pool's links to its agents, and its calls to the engine, which are made outside the loop."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchgang._control.interface import Input, LinkClosed, NodeDown, NodePending, NodeUp, Place
from torchgang._control.plans import Resources
from torchgang._os.reactor import Callback, Reactor, Timer
from torchgang._protocol.link import Connection, Link
from torchgang._protocol.messages import AttemptMessage, Dismissed, Failure, Hello, Message
from torchgang._protocol.startup import BEATS, LINK_TIMEOUT
from torchgang._runtime.placement import NodeRequest, Placer, Release, Timeouts
from torchgang._spec.errors import log_error, logged
from torchgang._version import __version__

_KILL_TIME = 0.5  # for a supervisor to end its workers, once its agent is gone
_EXPLAINING_TIME = 10.0  # for an engine to say why a link has closed
_MOST_THREADS = 32  # that ask it


@dataclass(eq=False)
class AgentLink:
    node: str
    incarnation: int
    release: Release = lambda lost: ""  # set in the engine's thread
    link: Link | None = None
    host: str | None = None  # known once it has said hello
    watched: bool = False
    gone: bool = False
    pending_because: str = ""


class Agents:
    """Its methods are for the reactor's thread. Without `timeouts` the agents are on this machine."""

    def __init__(
        self,
        reactor: Reactor,
        place: Placer,
        timeouts: Timeouts | None,
        handle: Callable[[Input], object],
        on_message: Callable[[AgentLink, AttemptMessage, bytes], object],
        on_drain: Callable[[Link], object],
    ) -> None:
        self.by_node: dict[str, AgentLink] = {}
        self._reactor, self._place, self._timeouts = reactor, place, timeouts
        self._handle, self._on_message, self._on_drain = handle, on_message, on_drain
        self._engine = reactor.executor("engine", _log)
        self._explainers = [reactor.executor("engine", _log) for _ in range(_MOST_THREADS)]
        self._turns = itertools.cycle(self._explainers)
        self._unplaced: list[tuple[AgentLink, NodeRequest]] = []
        self._explaining = 0
        self._on_closed: Callback | None = None

    def add(self, order: Place, resources: Resources, feed: object) -> None:
        if (old := self.by_node.pop(order.node, None)) is not None:
            self._drop(old, "the agent was replaced")  # undismissed, as a listener there may be needed again
        agent = self.by_node[order.node] = AgentLink(order.node, order.incarnation)

        def in_loop(action: Callable[[AgentLink, Any], None]) -> Callable[[Any], None]:
            return lambda value: self._reactor.post(functools.partial(action, agent, value))

        answers = in_loop(self._connect), in_loop(self._pend), in_loop(self._give_up)
        request = NodeRequest(order.node, *answers, order.alone, resources, feed, order.avoid)
        self._unplaced.append((agent, request))
        if len(self._unplaced) == 1:
            self._reactor.post(self._place_all)

    def watch(self, agent: AgentLink) -> None:
        """Until a stop depends on it, a local agent may be as slow as a machine that swaps."""
        if agent.link and not agent.watched:
            agent.watched = True
            agent.link.beat((self._timeouts.link if self._timeouts else LINK_TIMEOUT) / BEATS, BEATS)

    def release(self, agents: Sequence[AgentLink]) -> None:
        for agent in agents:
            if agent.link:
                agent.link.send(Dismissed())
                agent.link.close()
        for agent in agents:
            self._drop(agent, "the agent was released")

    def close(self, close_engine: Callback, then: Callback) -> None:
        """`then` is called when the engine has freed all."""

        def free() -> None:
            self._engine.run(close_engine)
            self._engine.after_all(finish)

        def finish() -> None:
            for executor in (self._engine, *self._explainers):
                executor.close()
            then()

        self._on_closed = free
        self.release(list(self.by_node.values()))
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self._on_closed and not self._explaining:
            close, self._on_closed = self._on_closed, None
            close()

    def _place_all(self) -> None:
        wanted, self._unplaced = [pair for pair in self._unplaced if not pair[0].gone], []
        agents, requests = [agent for agent, _ in wanted], [request for _, request in wanted]

        def start_timer() -> Timer | None:
            if not self._timeouts:
                return None
            limit = self._timeouts.start
            return self._reactor.later(limit, functools.partial(self._stop_waiting, agents, limit))

        def restart_timer() -> None:
            """The time behind the engine's earlier calls does not count, unless they never return."""
            if timer:
                timer.cancel()
                start_timer()

        def place() -> None:
            self._reactor.post(restart_timer)
            try:
                for agent, release in zip(agents, self._place(requests), strict=True):
                    agent.release = release
            except Exception as error:
                log_error("place agents")
                for request in requests:
                    request.give_up(f"the agent could not be started: {error}")

        if wanted:
            timer = start_timer()
            self._engine.run(place)

    def _connect(self, agent: AgentLink, connection: Connection) -> None:
        if agent.gone or agent.link:
            connection.close()
            return
        hear, lose = functools.partial(self._hear, agent), functools.partial(self._lose, agent)
        link: Link = Link(self._reactor, connection, hear, lose, lambda: self._on_drain(link))
        agent.link = link

    def _pend(self, agent: AgentLink, reason: str) -> None:
        agent.pending_because = reason
        self._handle(NodePending(agent.node, agent.incarnation, reason))

    def _give_up(self, agent: AgentLink, reason: str) -> None:
        if agent.host is None:  # after that, only its link tells whether it lives
            self._drop(agent, reason)

    def _stop_waiting(self, agents: list[AgentLink], limit: float) -> None:
        for agent in agents:
            why = f" It was {agent.pending_because}." if agent.pending_because else ""
            late = f"{agent.node} did not start within {limit:g} s.{why}"
            self._give_up(agent, f"{late} The engine's `start_timeout` option allows more")

    def _hear(self, agent: AgentLink, message: Message, body: bytes) -> None:
        if isinstance(message, AttemptMessage):
            self._on_message(agent, message, body)
        elif isinstance(message, Hello) and message.version != __version__:
            versions = f"torchgang {message.version}, but this program has loaded {__version__}"
            self._drop(agent, f"the agent on {message.host} runs {versions}. Restart the program")
        elif isinstance(message, Hello):
            agent.host = message.host
            if self._timeouts:
                self.watch(agent)
            self._handle(NodeUp(agent.node, agent.incarnation, message.host, message.machine))

    def _lose(self, agent: AgentLink) -> None:
        """The agent has closed its link, or has been silent for too long."""
        if agent.link and agent.link.timed_out and self._timeouts:
            seconds = self._timeouts.link
            its_own_wait = seconds * (1 + 2 / BEATS)
            self._drop(agent, f"nothing was heard from it for {seconds:g} s", _KILL_TIME + its_own_wait)
            return

        def explained(ending: str | Failure) -> None:
            if timer.callback:
                timer.cancel()
                self._explaining -= 1
                self._forget(agent, ending if isinstance(ending, Failure) else Failure("node_lost", ending))
                self._close_if_idle()

        def expire() -> None:
            explained("its link closed")

        def ask() -> None:
            next(self._turns).run(functools.partial(_release, agent, True), explained)

        agent.gone, self._explaining = True, self._explaining + 1
        timer = self._reactor.later(_EXPLAINING_TIME, expire)
        self._engine.after_all(ask)  # its `Release` is known once the calls before have returned
        self._handle(LinkClosed(agent.node, agent.incarnation))

    def _drop(self, agent: AgentLink, reason: str, afterlife: float = _KILL_TIME) -> None:
        if not agent.gone:
            agent.gone = True
            if agent.link:
                agent.link.close()
            self._engine.run(functools.partial(_release, agent, False))
            self._forget(agent, Failure("node_lost", reason), afterlife)

    def _forget(self, agent: AgentLink, loss: Failure, afterlife: float = _KILL_TIME) -> None:
        if self.by_node.get(agent.node) is not agent:
            return  # the controller has replaced it
        del self.by_node[agent.node]
        self._handle(NodeDown(agent.node, agent.incarnation, loss.summary, afterlife, loss.kind))


def _release(agent: AgentLink, lost: bool) -> str | Failure:
    with logged("release an agent"):
        return agent.release(lost)
    return "its link closed"


def _log(error: Exception) -> None:
    with logged("call the engine"):
        raise error
