"""Nodes that a scheduler is asked for together. Each runs a listener, which the controller dials."""

from __future__ import annotations

import abc
import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Sequence

from torchgang._os.processes import allow_descriptors
from torchgang._protocol import tls
from torchgang._protocol.messages import Failure
from torchgang._protocol.redial import ListenerLink, dialer
from torchgang._protocol.startup import LINK_TIMEOUT
from torchgang._spec.errors import Error, PlacementError, log_error, logged
from torchgang._spec.settings import setting
from torchgang.engines import NodeRequest, Release
from torchgang.engines._shared.grouping import gangs, node_number

_GIVEN_BACK = "the other nodes of its gang were given back"
_SETTLING = 0.3  # for the controller to ask again for all the nodes that it has just lost
_DESCRIPTORS_A_NODE = 16


class Allocation(abc.ABC):
    """A lost agent is replaced in place if it can be. If not, all nodes are asked for anew, as a gang."""

    def __init__(self, requests: Sequence[NodeRequest], identity: str) -> None:
        self.members = list(requests)  # a listener's number is its place here
        self.cancellation = ""  # set if a person has ended it, as it must not then come back
        self.identity = identity
        self.changed = threading.Condition()
        self.unwanted = False
        self.waiting = {request.node: request for request in requests}
        self._latest = dict(self.waiting)  # each node's newest request
        self.reached: set[str] = set()  # at any time since the latest submission
        self.hosts: dict[str, str] = {}  # of the nodes in `reached`
        self._streams: dict[str, ListenerLink] = {}  # the latest of each. It may have last words to bring
        self._link_timeout = setting("TORCHGANG_LINK_TIMEOUT", LINK_TIMEOUT)
        self._links: dict[str, socket.socket] = {}
        self._tls = tls.context(identity, server=False)
        self._thread = threading.Thread(target=self._run, name="torchgang-allocation", daemon=True)
        self._predecessors: Sequence[Allocation] = ()

    @abc.abstractmethod
    def supervise(self) -> str:
        """Submit `members`, and `admit` those that wait, until `unwanted`, or until they are of no use.

        Returns why that is, or raises `Error`.
        """

    @abc.abstractmethod
    def free(self) -> None:
        """Give back what `supervise` has got, if anything."""

    @abc.abstractmethod
    def ending(self, number: int) -> str | Failure:
        """Say why a link has closed. It may wait a moment, and is called from several threads."""

    def start(self, predecessors: Sequence[Allocation]) -> None:
        with contextlib.suppress(OSError, ValueError):
            allow_descriptors(_DESCRIPTORS_A_NODE * len(self.members))
        self._predecessors = predecessors
        self._thread.start()

    def take_back(self, request: NodeRequest) -> bool:
        """Give a lost node its place again, if this allocation can."""
        with self.changed:
            if self.unwanted or (number := self._number(request)) is None:
                return False
            self._cut(request.node)  # the lost agent's release may be late
            self.members[number] = self.waiting[request.node] = self._latest[request.node] = request
            self.changed.notify_all()
            return True

    def release(self, request: NodeRequest, lost: bool) -> str | Failure:
        ending: str | Failure = "its link closed"
        if lost:
            with logged("find out why a link has closed"):
                ending = self.ending(self._number(request) or 0)
        with self.changed:
            if self._latest[request.node] is not request:
                return ending
            self.waiting.pop(request.node, None)
            was_linked = self._cut(request.node)
            # A gang that is only half placed is given back whole.
            self.unwanted |= not was_linked or not (self._links or self.waiting)
            self.changed.notify_all()
        return ending

    def close(self) -> None:
        with self.changed:
            self.unwanted = True
            self.changed.notify_all()

    def join(self) -> None:
        self._thread.join()

    @property
    def over(self) -> bool:
        return not self._thread.is_alive()

    def awaited(self) -> dict[int, NodeRequest]:
        with self.changed:
            nodes = enumerate(member.node for member in self.members)
            return {number: self.waiting[node] for number, node in nodes if node in self.waiting}

    def check_hosts(self) -> None:
        """Raise `PlacementError` if a node is wanted back from a bad host. All are then asked for anew."""
        with self.changed:
            for node, request in self.waiting.items():
                if self.hosts.get(node) in request.avoid:
                    raise PlacementError(f"{self.hosts[node]} is left out")

    def pause(self, seconds: float) -> None:
        with self.changed:
            self.check_hosts()
            if not self.unwanted:
                self.changed.wait(seconds)

    def admit(
        self,
        number: int,
        request: NodeRequest,
        plain: socket.socket,
        host: str = "",
        redial: Callable[[], socket.socket] | None = None,
    ) -> None:
        """Secure a connection, and answer the request. Raise OSError if it leads to anyone else.

        `host` is the listener's, by default as it says itself. `redial` is as for `ListenerLink`, and by
        default dials the same address.
        """
        with plain:
            self.check_hosts()
            redial = redial or dialer(*plain.getpeername()[:2])
            stream = ListenerLink(plain, self._tls, number, self._link_timeout, redial)
        with self.changed:
            if request.node in self._links:  # this dial has hung, and a later one has got through
                stream.close()
                stream.connection.close()
                return
            if earlier := self._streams.get(request.node):
                earlier.close()
            self._streams[request.node] = stream
            if self.waiting.get(request.node) is not request:
                stream.connection.close()
                return
            self._links[request.node] = stream.connection.dup()  # to cut the link from this side
            self.hosts[request.node] = host or stream.host
            self.reached.add(self.waiting.pop(request.node).node)
        request.fill(stream.connection)

    def _number(self, request: NodeRequest) -> int | None:
        return next((at for at, member in enumerate(self.members) if member.node == request.node), None)

    def _cut(self, node: str) -> bool:
        if link := self._links.pop(node, None):
            link.close()
        return link is not None

    def _run(self) -> None:
        problem = ""
        try:
            problem = self._earlier_cancellation()
            while not problem and not self.unwanted:
                problem = self._submit_once()
        finally:
            with self.changed:
                self.unwanted, requests = True, list(self.waiting.values())
            for request in requests:
                request.give_up(problem or _GIVEN_BACK)

    def _earlier_cancellation(self) -> str:
        earlier, self._predecessors = self._predecessors, ()
        for allocation in earlier:
            allocation.join()
        return next((allocation.cancellation for allocation in earlier if allocation.cancellation), "")

    def _submit_once(self) -> str:
        """Submit, supervise and free. Return the problem, unless another submission is worth a try."""
        self.reached, self.hosts = set(), {}
        try:
            problem = self.supervise()
        except (Error, OSError) as error:
            problem = str(error).rstrip(".")
        except Exception as error:  # whatever has gone wrong, the nodes are given back
            log_error("supervise an allocation")
            problem = f"its nodes could not be supervised: {type(error).__name__}: {error}"
        has_worked = len(self.reached) == len(self.members)
        try:
            with self.changed:
                # Workers may be saving. A node is asked for again only when they have ended.
                self.changed.wait_for(lambda: self.unwanted or self.waiting or not has_worked)
                if has_worked:
                    for link in self._links.values():
                        with contextlib.suppress(OSError):
                            link.shutdown(socket.SHUT_RDWR)
            if not has_worked:
                for request in self.awaited().values():
                    request.give_up(problem or _GIVEN_BACK)
        finally:
            with logged("free an allocation"):
                self.free()
            with self.changed:
                while self._streams:
                    self._streams.popitem()[1].close()
        if self.cancellation or not has_worked:
            return self.cancellation or problem or "its nodes were given back"
        with self.changed:
            self.changed.wait_for(lambda: self.unwanted or not self._links)
            self.changed.wait_for(lambda: self.unwanted, _SETTLING)
            self.members = list(self.awaited().values())
            self.unwanted |= not self.members
        return ""


class Allocations:
    """A pool's allocations. Its methods are for one thread."""

    def __init__(self, make: Callable[[Sequence[NodeRequest]], Allocation]) -> None:
        self._make = make
        self._by_node: dict[str, Allocation] = {}
        self._all: list[Allocation] = []

    def place(self, requests: Sequence[NodeRequest]) -> list[Release]:
        known = self._by_node
        new = [each for each in requests if not (each.node in known and known[each.node].take_back(each))]
        new.sort(key=lambda request: node_number(request.node))
        self._all = [allocation for allocation in self._all if not allocation.over]
        for gang in gangs(new, elastic_apart=True):  # the nodes of an elastic job come and go one by one
            allocation = self._make(gang)
            earlier = (self._by_node.get(request.node) for request in gang if request.alone)
            allocation.start([each for each in earlier if each and each.unwanted])
            self._all.append(allocation)
            self._by_node.update((request.node, allocation) for request in gang)
        return [functools.partial(self._by_node[request.node].release, request) for request in requests]

    def close(self) -> None:
        for allocation in self._all:
            allocation.close()
        for allocation in self._all:
            allocation.join()
