"""Nodes that a scheduler is asked for together. Each runs a porter, which the controller dials."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import socket
import threading
from collections.abc import Callable, Sequence

from torchgang._control.plans import Resources
from torchgang._protocol import tls
from torchgang._protocol.messages import Failure
from torchgang._runtime.placement import NodeRequest, Release
from torchgang._spec.errors import Error

_SETTLING = 0.3  # for the controller to ask again for all the nodes that it has just lost


def runs(requests: Sequence[Resources]) -> list[tuple[Resources, range]]:
    """Neighbours that ask for the same are one group."""
    groups = (
        (request, list(run)) for request, run in itertools.groupby(range(len(requests)), requests.__getitem__)
    )
    return [(request, range(run[0], run[-1] + 1)) for request, run in groups]


class Allocation(abc.ABC):
    """A lost agent is replaced in place if it can be. If not, all nodes are asked for anew, as a gang."""

    def __init__(self, seats: Sequence[NodeRequest], identity: str) -> None:
        self.members = list(seats)  # a porter's number is its place here
        self.veto = ""  # set if a person has ended the batch, which must not then come back
        self.identity = identity
        self.changed = threading.Condition()
        self.unwanted = False
        self.waiting = {seat.node: seat for seat in seats}
        self.reached: set[str] = set()  # at any time since the latest submission
        self._links: dict[str, socket.socket] = {}
        self._tls = tls.context(identity, server=False)
        self._thread = threading.Thread(target=self._run, name="torchgang-batch", daemon=True)
        self._predecessors: Sequence[Allocation] = ()

    @abc.abstractmethod
    def supervise(self) -> str:
        """Submit `members`, and `admit` those that wait, until `unwanted`, or until the batch is of no use.

        Returns why that is, or raises `Error`.
        """

    @abc.abstractmethod
    def free(self) -> None:
        """Give back what `supervise` has got, if anything."""

    @abc.abstractmethod
    def ending(self, number: int) -> str | Failure:
        """Why a link has closed. It may wait a moment."""

    def start(self, predecessors: Sequence[Allocation]) -> None:
        self._predecessors = predecessors
        self._thread.start()

    def take_back(self, seat: NodeRequest) -> bool:
        with self.changed:
            if self.unwanted or not any(member.node == seat.node for member in self.members):
                return False
            self.waiting[seat.node] = seat
            self.changed.notify_all()
            return True

    def release(self, seat: NodeRequest, lost: bool) -> str | Failure:
        number = next((number for number, member in enumerate(self.members) if member.node == seat.node), 0)
        ending = self.ending(number) if lost else ""
        with self.changed:
            self.waiting.pop(seat.node, None)
            if link := self._links.pop(seat.node, None):
                link.close()
            # A gang that is only half placed is given back whole.
            self.unwanted |= link is None or not (self._links or self.waiting)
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
            numbered = enumerate(self.members)
            return {number: self.waiting[seat.node] for number, seat in numbered if seat.node in self.waiting}

    def pause(self, seconds: float) -> None:
        with self.changed:
            if not self.unwanted:
                self.changed.wait(seconds)

    def admit(self, number: int, seat: NodeRequest, plain: socket.socket) -> None:
        """Raises OSError if the other end is not that porter."""
        with contextlib.ExitStack() as refused:
            handle = refused.enter_context(plain.dup())  # to cut the link from this side
            link = tls.secure(plain, self._tls, number)
            with self.changed:
                if self.waiting.get(seat.node) is not seat:
                    link.close()
                    return
                refused.pop_all()
                self._links[seat.node] = handle
                self.reached.add(self.waiting.pop(seat.node).node)
        seat.fill(link)

    def _run(self) -> None:
        problem = ""
        try:
            problem = self._earlier_veto()
            while not problem and not self.unwanted:
                problem = self._submit_once()
        finally:
            with self.changed:
                self.unwanted, seats = True, list(self.waiting.values())
            for seat in seats:
                seat.give_up(problem or "the other nodes of its gang were given back")

    def _earlier_veto(self) -> str:
        earlier, self._predecessors = self._predecessors, ()
        for batch in earlier:
            batch.join()
        return next((batch.veto for batch in earlier if batch.veto), "")

    def _submit_once(self) -> str:
        """Returns the problem, unless another submission is worth a try."""
        self.reached = set()
        try:
            problem = self.supervise()
        except (Error, OSError) as error:
            problem = str(error).rstrip(".")
        has_worked = len(self.reached) == len(self.members)
        try:
            with self.changed:
                # Workers may be saving. A node is asked for again only when they have ended.
                self.changed.wait_for(lambda: self.unwanted or self.waiting or not has_worked)
                for link in self._links.values() if has_worked else ():
                    with contextlib.suppress(OSError):
                        link.shutdown(socket.SHUT_RDWR)
            if not has_worked:
                for seat in self.awaited().values():
                    seat.give_up(problem or "the other nodes of its gang were given back")
        finally:
            self.free()
        if self.veto or not has_worked:
            return self.veto or problem or "its nodes were given back"
        with self.changed:
            self.changed.wait_for(lambda: self.unwanted or not self._links)
            self.changed.wait_for(lambda: self.unwanted, _SETTLING)
            self.members = [self.waiting[seat.node] for seat in self.members if seat.node in self.waiting]
            self.unwanted |= not self.members
        return ""


class Allocations:
    """A placer, for the controller's thread."""

    def __init__(self, make: Callable[[Sequence[NodeRequest]], Allocation]) -> None:
        self._make = make
        self._homes: dict[str, Allocation] = {}
        self._all: list[Allocation] = []

    def place(self, seats: Sequence[NodeRequest]) -> list[Release]:
        new = [
            seat
            for seat in seats
            if not (seat.node in self._homes and self._homes[seat.node].take_back(seat))
        ]
        new.sort(key=lambda seat: node_number(seat.node))
        # The nodes of an elastic job come and go one by one.
        gangs = [[seat] for seat in new if seat.resources.elastic] + [
            [seat for seat in new if not seat.resources.elastic]
        ]
        self._all = [batch for batch in self._all if not batch.over]
        for gang in filter(None, gangs):
            batch = self._make(gang)
            earlier = (self._homes.get(seat.node) for seat in gang if seat.alone)
            batch.start([home for home in earlier if home and home.unwanted])
            self._all.append(batch)
            self._homes.update((seat.node, batch) for seat in gang)
        return [functools.partial(self._homes[seat.node].release, seat) for seat in seats]

    def close(self) -> None:
        for batch in self._all:
            batch.close()
        for batch in self._all:
            batch.join()


def node_number(name: str) -> int:
    """Names are `node-N`, perhaps with a suffix."""
    return int(name.split("-")[1])
