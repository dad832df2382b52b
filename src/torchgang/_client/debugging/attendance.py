"""A debugger's exchange with a job's switchboard. While it lasts, the job waits."""

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

from torchgang._protocol.debugging import Order, Reply
from torchgang._protocol.messages import Pause
from torchgang._records.record import Record
from torchgang._spec.errors import Error

_QUICKEST, _SLOWEST = 0.005, 0.5  # between two requests
_MOST_UNANSWERED = 6
_LAST_WAIT = 15.0


class Debuggable(Protocol):
    record: Record
    owns_job: bool

    @property
    def ended(self) -> bool: ...

    def stop(self) -> None: ...

    def debug(self, request: dict[str, Any]) -> dict[str, Any] | None: ...


class Attendance:
    """It asks in a thread of its own, as the user's blocks on input, and may be interrupted anywhere."""

    def __init__(self, job: Debuggable) -> None:
        self.pauses: dict[str, Pause] = {}  # by rank, as of the last `receive`
        self.on_none_left: Callable[[], object] | None = None  # is called in that thread
        self._job, self._name, self._numbers = job, os.urandom(4).hex(), itertools.count()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[dict[str, Any] | Exception] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="torchgang-debugger", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join(_LAST_WAIT)

    def send(self, to: str, do: str, text: str | None = None) -> str:
        """Return the tag of the replies."""
        order = Order(to=to, do=do, tag=self._new_tag())
        self._orders.put(order if text is None else order | Order(text=text))
        return order["tag"]

    def receive(self, timeout: float | None) -> list[Reply]:
        """Wait for news, and take all that there is."""
        replies: list[Reply] = []
        with contextlib.suppress(queue.Empty):
            while not isinstance(answer := self._answers.get(timeout=timeout), Exception):
                pauses = sorted(
                    (Pause(**each) for each in answer.get("pauses", ())), key=lambda each: each.rank
                )
                self.pauses, timeout = {pause.id: pause for pause in pauses}, 0
                replies += answer.get("replies", ())
            raise answer
        return replies

    def _new_tag(self) -> str:
        return f"{self._name}-{next(self._numbers)}"

    def _run(self) -> None:
        last: dict[str, Any] = {"pauses": None}
        orders: list[Order | None] = []
        delay = _QUICKEST
        try:
            while True:
                answer = self._ask([order for order in orders if order], last.get("seen"))
                is_news = answer.get("replies") or answer.get("pauses", []) != last.get("pauses", [])
                if is_news:
                    self._answers.put(answer)
                if not answer.get("pauses") and (callback := self.on_none_left):
                    callback()
                if None in orders:
                    return
                delay = _QUICKEST if is_news or orders else min(_SLOWEST, delay * 1.3)
                last, orders = answer, []
                with contextlib.suppress(queue.Empty):
                    while True:
                        orders.append(self._orders.get(timeout=0 if orders else delay))
        except Exception as error:
            self._answers.put(error)

    def _ask(self, orders: list[Order], seen: int | None) -> dict[str, Any]:
        request = {"do": "debug", "id": self._new_tag(), "orders": orders, "seen": seen}
        for _ in range(_MOST_UNANSWERED):
            if (answer := self._job.debug(request)) is not None or self._job.ended:
                return answer or {}
        name = self._job.record.id
        raise Error(
            f"Job {name} does not answer. Its ranks stay where they are: try `torchgang debug {name}`."
        )
