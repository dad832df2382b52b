"""Finding out whether this node reaches the job's storage itself.

An equal path proves nothing. The controller makes a folder with a random name, which the node must see.
"""

import contextlib
import os
import queue
import threading
from typing import NamedTuple

from torchgang._checkpoint.storage import Storage, is_url, storage_at
from torchgang._checkpoint.store import TOKEN
from torchgang._node.supervisor.checkpoints.thread_link import ThreadLink
from torchgang._protocol.messages import Locate, Located
from torchgang._spec.errors import logged

_LONGEST_TRY = 10.0  # a mount may hang, and a cloud's library looks long for credentials


class DirectStorage(NamedTuple):
    storage: Storage
    staging: str  # empty: the node can only read


class DirectRoute:
    def __init__(self, link: ThreadLink) -> None:
        self._link, self._lock = link, threading.Lock()
        self._located: Located | None = None
        self._tried: tuple[DirectStorage | None] | None = None

    def place(self, rank: int, per_rank: bool) -> DirectStorage | None:
        """It blocks. A URL is worth its library's import only for the parts of many ranks."""
        with self._lock:
            if self._located is None or not self._located.staging:  # the storage may have recovered
                self._located = self._link.ask(Locate, rank)
            located = self._located
            assert located is not None
            if not located.staging or (is_url(located.location) and not per_rank):
                return None
            if self._tried is None:
                self._tried, answer = (None,), queue.SimpleQueue[DirectStorage | None]()
                self._link.start(lambda: answer.put(_try(located)))
                with contextlib.suppress(queue.Empty):
                    self._tried = (answer.get(timeout=_LONGEST_TRY),)
            return self._tried[0]


def _try(located: Located) -> DirectStorage | None:
    place = None
    with logged("reach the checkpoint storage"):
        storage, token = storage_at(located.location), f"{located.staging}/{TOKEN}"
        storage.stream(token).close()
        place = DirectStorage(storage, "")
        storage.create(probe := f"{located.staging}/probe-{os.urandom(8).hex()}").close()
        # The caller may be unable to read or remove what another user has written.
        paths = filter(None, map(storage.path, (token, probe)))
        if len({os.stat(path).st_uid for path in paths}) <= 1:
            place = DirectStorage(storage, located.staging)
    return place
