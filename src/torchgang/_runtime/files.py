"""The controller's end of the exchanges of a job's files. The job's owner keeps them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchgang._os.reactor import Callback, Executor
from torchgang._protocol import messages as m
from torchgang._protocol.link import Link
from torchgang._protocol.offers import content_frames, offer_frames
from torchgang._protocol.window import Receipts, Sender
from torchgang._runtime.placement import JobOwner


@dataclass
class _Delivery:
    offer: m.Offer
    paths: list[str]
    sender: Sender


class FileTraffic:
    """Its methods are for the reactor's thread."""

    def __init__(
        self,
        owner: JobOwner,
        disk: Executor,
        reader: Executor,
        publish: Callable[[m.Message, bytes, Callback | None], None],
    ) -> None:
        self._owner, self._disk, self._reader, self._publish = owner, disk, reader, publish
        self._receipts: dict[Link, Receipts] = {}
        self._preparing: dict[Link, tuple[m.Prepare, int]] = {}  # with the node's number
        self._unannounced: set[Link] = set()
        self._numbers: set[int] = set()
        self._deliveries: dict[Link, _Delivery] = {}
        self._rounds = itertools.count()

    def expect(self, order: m.Prepare, link: Link) -> None:
        if order.sharing and order.sharing.incoming:
            if order.sharing.node in self._numbers:  # after a false start
                self.end_attempt()
            self._preparing[link] = order, order.sharing.node
            self._unannounced.add(link)
            self._numbers.add(order.sharing.node)

    def announced(self, link: Link) -> None:
        """A new agent first sends what a lost one has left in the folder, so the list waits for all."""
        self._unannounced.discard(link)
        if link in self._preparing and not self._unannounced:
            listings = functools.partial(self._owner.shared_files, sorted(self._numbers))
            self._disk.run(listings, functools.partial(self._offer, self._preparing))

    def end_attempt(self) -> None:
        for delivery in self._deliveries.values():
            delivery.sender.close()
        self._preparing, self._unannounced, self._numbers, self._deliveries = {}, set(), set(), {}

    def resume(self, link: Link, acknowledged: int = 0) -> None:
        if link in self._deliveries:
            self._deliveries[link].sender.resume(acknowledged)

    def hear(self, message: m.AttemptMessage, body: bytes, link: Link) -> None:
        match message:
            case m.WindowUpdate():
                self.resume(link, message.size)
            case m.Wanted():
                if (delivery := self._deliveries.get(link)) and delivery.offer.round == message.round:
                    delivery.sender.stream(
                        content_frames(delivery.offer, delivery.paths, message.offsets or ())
                    )
            case m.Offer():
                self._receipts[link] = Receipts()
                self._publish(message, b"", None)
                if not message.more:
                    self._answer(message, link, self._owner.wanted_files, m.Wanted)
            case m.Output():
                update = self._receipts[link].add(message, body, m.FILES)
                self._publish(message, body, functools.partial(link.send, update) if update else None)
            case m.Sent():
                del self._receipts[link]
                self._publish(message, b"", None)
                self._answer(message, link, self._owner.has_stored_files, m.Stored)

    def _answer(
        self, to: m.FileMessage, link: Link, ask: Callable[[int], object], reply: Callable[..., m.Message]
    ) -> None:
        self._disk.run(
            functools.partial(ask, to.node),
            lambda answer: link.send(reply(to.job, to.attempt, to.node, to.round, answer)),
        )

    def _offer(
        self,
        preparing: dict[Link, tuple[m.Prepare, int]],
        listings: Mapping[int, Sequence[tuple[m.FileState, str]]],
    ) -> None:
        if preparing is not self._preparing:
            return
        for link, (order, node) in preparing.items():
            files, paths = [file for file, _ in listings[node]], [path for _, path in listings[node]]
            offer = m.Offer(order.job, order.attempt, node, next(self._rounds), files)
            self._deliveries[link] = _Delivery(offer, paths, Sender(link, self._reader, shares_link=True))
            self._deliveries[link].sender.stream(offer_frames(offer))
