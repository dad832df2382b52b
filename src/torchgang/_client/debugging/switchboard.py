"""Where debuggers meet a job's pauses, in the process that runs the job.

A debugger may be another process, which can only ask. So it sends its orders with each request, and gets
the replies since its last one. Several may do so at once, and each knows its own by their tags.
"""

import json
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from torchgang._protocol import messages as m
from torchgang._protocol.debugging import LONGEST_TEXT, Reply
from torchgang._protocol.events import Done, PauseBegan, PauseEnded

_MOST_REPLIES = 4096


class Switchboard:
    def __init__(self, write: Callable[[int, int, str, bytes], object]) -> None:
        self._write, self._lock = write, threading.Lock()
        self._pauses: dict[str, m.Pause] = {}
        self._attempt = self._count = 0
        self._replies: deque[Reply] = deque(maxlen=_MOST_REPLIES)
        self._answered: deque[str] = deque(maxlen=100)  # a request whose answer was lost comes again

    @property
    def has_pauses(self) -> bool:
        return bool(self._pauses)

    def hear(self, event: m.Message, body: bytes) -> None:
        with self._lock:
            match event:
                case PauseBegan():
                    self._attempt, self._pauses[event.pause.id] = event.attempt, event.pause
                case PauseEnded():
                    del self._pauses[event.id]
                case Done():
                    self._pauses.clear()
                case m.Chunk(stream=m.DEBUGGER):
                    self._add(json.loads(body))
                case m.Chunk(stream=m.STDOUT | m.STDERR):
                    if any(pause.rank == event.rank for pause in self._pauses.values()):
                        self._add(
                            Reply(output=event.rank, text=body[-LONGEST_TEXT:].decode(errors="replace"))
                        )

    def exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            orders = [] if request["id"] in self._answered else request["orders"]
            self._answered.append(request["id"])
            # Any order tells the controller that someone is there, so one is always sent.
            for order in orders or [{"to": name, "do": ""} for name in list(self._pauses)[:1]]:
                if pause := self._pauses.get(order["to"]):
                    data = json.dumps(order if order["do"] else {}).encode()
                    self._write(self._attempt, pause.rank, m.DEBUGGER, data)
            new = 0 if request["seen"] is None else self._count - request["seen"]
            replies = list(self._replies)[-new:] if new > 0 else []
            return {"pauses": list(map(vars, self._pauses.values())), "replies": replies, "seen": self._count}

    def _add(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._count += 1
