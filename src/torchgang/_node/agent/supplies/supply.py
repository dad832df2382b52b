"""A thread that gets an attempt's supplies, and what it needs of the agent's loop."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import queue
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchgang._node.agent.cache import Cache, WrongContent
from torchgang._os import locks, process_tree
from torchgang._os.reactor import Reactor
from torchgang._protocol import messages as m
from torchgang._protocol.link import Link
from torchgang._protocol.window import Receipts

_BATCH = 5000  # digests that are asked for at once
_REPORT_EVERY = 31.0
_numbers = itertools.count()


class Unavailable(Exception):
    """The job cannot have its supplies here. It takes a reason, and may take details."""


class _Cancelled(Exception):
    pass


class Supply:
    def __init__(self, order: m.Prepare, reactor: Reactor, link: Link) -> None:
        self.order, self._key = order, (order.job, order.attempt)
        self.received = 0  # bytes
        self.child: int | None = None  # the process that it waits for
        self._reactor, self._link = reactor, link
        self._inbox: queue.SimpleQueue[tuple[object, bytes]] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._receipts = Receipts()
        self._number = -1  # of the request that is open
        self._showing: tuple[str, Callable[[], str]] | None = None

    # For the loop

    def start(
        self, work: Callable[[Supply], m.Prepare], then: Callable[[m.Prepare | m.Failure | None], object]
    ) -> None:
        """`then` gets the order as a supervisor needs it, or a failure, or None after `cancel`."""

        def run() -> None:
            result: m.Prepare | m.Failure | None = None
            try:
                result = work(self)
            except _Cancelled:
                pass
            except Unavailable as error:
                result = m.Failure("placement", error.args[0], note="".join(error.args[1:]))
            except OSError as error:
                result = m.Failure("placement", f"its scratch folder cannot be used: {error}")
            except Exception as error:
                result = m.Failure("placement", repr(error), traceback=traceback.format_exc())
            self._showing = None
            self._reactor.post(lambda: then(None if self._cancelled.is_set() else result))

        threading.Thread(target=run, name="torchgang-supplies", daemon=True).start()

    def hear(self, message: m.AttemptMessage, body: bytes) -> None:
        if isinstance(message, m.Stop):
            self.cancel()
        elif self._is_awaited(message):
            self._inbox.put((message, body))

    def note_exits(self, codes: Mapping[int, int]) -> None:
        """The agent reaps all its children, so the thread cannot wait for one itself."""
        if self.child is not None and self.child in codes:
            self._inbox.put((codes[self.child], b""))
            self.child = None

    def cancel(self) -> None:
        self._cancelled.set()
        process_tree.send([self.child] if self.child else [], signal.SIGKILL)
        self._inbox.put((None, b""))

    def _is_awaited(self, message: m.AttemptMessage) -> bool:
        """After a false start, answers to the attempt's earlier requests may still arrive."""
        if isinstance(message, m.Chunk):
            return (message.stream, message.rank) == (m.CONTENTS, self._number)
        return isinstance(message, m.WheelsFound) and message.number == self._number

    def _report(self, showing: tuple[str, Callable[[], str]]) -> None:
        if showing is self._showing:
            self._link.send(m.Supplying(*self._key, showing[0], showing[1]()))
            self._reactor.later(_REPORT_EVERY, lambda: self._report(showing))

    # For the thread. Each of these ends it if the attempt has been stopped.

    def check(self) -> None:
        if self._cancelled.is_set():
            raise _Cancelled

    def show(self, step: str, text: Callable[[], str]) -> None:
        """Tell the user, now and from time to time."""
        self._showing = step, text
        self._reactor.post(functools.partial(self._report, self._showing))

    @contextlib.contextmanager
    def turn(self, scratch: str, name: str, waiting: str) -> Iterator[bool]:
        """Wait for any other job that does the same. It gives False where the file system has no locks."""
        fd = os.open(path := f"{scratch}/turn-{name}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.utime(path)
            for tries in itertools.count():
                with contextlib.suppress(BlockingIOError):
                    is_alone = locks.lock(fd, wait=False)
                    break
                if tries == 40:
                    self.show(waiting, lambda: waiting)
                self._cancelled.wait(0.05)  # a blocking lock could not be cancelled
                self.check()
            yield is_alone
        finally:
            locks.unlock(fd)

    def fetch(self, cache: Cache, digests: list[str], name_of: Callable[[str], str]) -> None:
        """Have the controller send these contents."""
        for start in range(0, len(digests), _BATCH):
            batch, self._number = digests[start : start + _BATCH], next(_numbers)
            self._send(m.Fetch(*self._key, self._number, batch))
            for digest in batch:
                try:
                    cache.add(digest, iter(self._piece, b""))
                except WrongContent:
                    raise Unavailable(
                        f"{name_of(digest)} has changed, or gone, since the job was submitted. Run it again"
                    ) from None

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the answer of the controller's `fetch_wheels`."""
        self._number = next(_numbers)
        self._send(m.WheelsWanted(*self._key, self._number, request))
        found = self._next()[0]
        assert isinstance(found, m.WheelsFound)
        return found.answer

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> tuple[int, str]:
        """Return a program's exit code, and all its output."""

        def spawn() -> None:
            try:
                if not self._cancelled.is_set():
                    self.child = os.posix_spawn(
                        command[0], [*command], env, file_actions=streams, setsigmask=()
                    )
            except OSError as error:
                self._inbox.put((127, f"{command[0]}: {error.strerror}".encode(errors="replace")))

        with tempfile.TemporaryFile() as output, open(os.devnull) as nothing:
            files = enumerate((nothing, output, output))
            streams = [(os.POSIX_SPAWN_DUP2, file.fileno(), number) for number, file in files]
            self._reactor.post(spawn)
            code, problem = self._next()
            assert isinstance(code, int)
            output.seek(0)
            return code, (problem or output.read()).decode(errors="replace")

    def _piece(self) -> bytes:
        message, body = self._next()
        assert isinstance(message, m.Chunk)
        self.received += len(body)
        if update := self._receipts.add(message, body, m.DATA):
            self._send(update)
        return body

    def _next(self) -> tuple[object, bytes]:
        self.check()
        found = self._inbox.get()
        self.check()
        return found

    def _send(self, message: m.Message) -> None:
        self._reactor.post(lambda: self._link.send(message))
