"""How the threads that move checkpoints talk to the controller and the workers, through the loop."""

import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torchgang._node.supervisor.uplink import Uplink
from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol.messages import CheckpointMessage, Chunk, Message


class ThreadLink:
    """Only `hear` is for the loop's own thread."""

    def __init__(
        self, reactor: Reactor, uplink: Uplink, key: tuple[str, int], tell: Callable[[int, Message], object]
    ) -> None:
        self.key, self.post = key, reactor.post
        self.moves = 0  # shows that slow storage, or a slow link, is still at work
        self.writers: set[int] = set()  # the threads that are at the storage
        self._uplink, self._tell = uplink, tell
        self._ids = itertools.count(-1, -1)  # the workers' are positive
        self._asked: dict[int, queue.SimpleQueue[CheckpointMessage]] = {}

    def start(self, work: Callback) -> None:
        """An error that no one has foreseen ends the supervisor, or a worker would wait for ever."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.post(functools.partial(_raise, error))

        threading.Thread(target=run, name="torchgang-checkpoints", daemon=True).start()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self.writers.add(threading.get_ident())
        try:
            yield
        finally:
            self.writers.discard(threading.get_ident())

    def tell(self, reply: CheckpointMessage) -> None:
        self.post(lambda: self._tell(reply.rank, reply))

    def send(self, message: Message) -> None:
        self.post(lambda: self._uplink.send(message))

    def stream(self, chunk: Chunk, body: bytes) -> None:
        """Returns once it is on its way."""
        sent = queue.SimpleQueue[None]()

        def send() -> None:
            self._uplink.send(chunk, body)
            sent.put(None)

        self.post(lambda: self._uplink.when_roomy(send))
        sent.get()

    def ask(self, kind: Callable[..., CheckpointMessage], rank: int, *fields: object) -> Any:
        """Wait for the controller's reply."""
        replies = self._asked[number := next(self._ids)] = queue.SimpleQueue()
        self.send(kind(*self.key, rank, number, *fields))
        return replies.get()

    def hear(self, reply: CheckpointMessage) -> None:
        if reply.id in self._asked:
            self._asked.pop(reply.id).put(reply)
        else:
            self._tell(reply.rank, reply)


def _raise(error: BaseException) -> None:
    raise error
