"""A worker's requests about checkpoints, their replies, and what the watcher may know of them."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

from torchgang._os.sync import SafeEvent
from torchgang._protocol.messages import CheckpointMessage, Message
from torchgang._spec.errors import Error
from torchgang._worker.channel import BlockingLink, current

# For the watcher. A save that goes on in the background does not show.
busy = False
_waits: list[bool] = []  # whether each is for other ranks
count = 0

relay: BlockingLink | None = None  # in a worker that torch's elastic agent has started

_turn = threading.RLock()
_ids = itertools.count(1)
_open: dict[int, Reply] = {}
_ended = False


class Reply:
    """The answer to the request that is sent with its `id`."""

    def __init__(self, follower: Reply | None = None) -> None:
        """`follower` is no longer waited for once this one has come."""
        global count
        count = self.id = next(_ids)
        self.arrived = SafeEvent()
        self.message: CheckpointMessage | None = None
        self.follower = follower
        _open[self.id] = self
        if _ended:
            self.arrived.set()

    def wait(self) -> CheckpointMessage | None:
        """None if the job has ended."""
        self.arrived.wait()
        return self.message


def link() -> BlockingLink | None:
    """None where no one keeps checkpoints."""
    return current() or (relay if relay and relay.mine else None)


def handle(message: Message | None) -> None:
    global _ended
    if message is None:
        _ended = True
        for each in list(_open.values()):
            each.arrived.set()
    elif isinstance(message, CheckpointMessage) and (reply := _open.pop(message.id, None)):
        reply.message = message
        reply.arrived.set()
        if reply.follower and _open.pop(reply.follower.id, None):
            reply.follower.arrived.set()


@contextlib.contextmanager
def one_at_a_time(channel: BlockingLink) -> Iterator[None]:
    global busy
    with _turn:
        if busy or channel.interrupted:
            raise Error(
                "A signal handler has cut into a checkpoint's transfer. Use tg.should_stop() instead."
            )
        busy = True
        try:
            yield
        finally:
            busy = False


def if_idle(work: Callable[[], object]) -> None:
    """For the listening thread."""
    if _turn.acquire(blocking=False):
        try:
            work()
        finally:
            _turn.release()


@contextlib.contextmanager
def waiting(for_peers: bool) -> Iterator[None]:
    """Around a wait for a save, which any thread or signal handler may make."""
    _waits.append(for_peers)
    try:
        yield
    finally:
        _waits.remove(for_peers)


def is_waiting_for_peers() -> bool:
    return True in _waits


def is_transferring() -> bool:
    return (busy or bool(_waits)) and not is_waiting_for_peers()
