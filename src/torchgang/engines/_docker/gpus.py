"""Which GPUs the containers of this process hold. Docker itself hands any GPU to any number of them."""

import threading
from collections.abc import Callable, Iterable, Sequence

_changed = threading.Condition()
_held: set[str] = set()


class PoolGpus:
    """A pool's own. Its jobs are planned as if it had all, so it puts free ones in the place of those."""

    def __init__(self) -> None:
        self._taken: dict[str, str] = {}  # by the planned id
        self._closed = False

    def take(
        self, planned: Iterable[str], choices: Sequence[str], on_wait: Callable[[], object]
    ) -> dict[str, str] | None:
        """Wait until all can be taken at once. Return None if the pool has ended first."""
        wanted = list(dict.fromkeys(planned))
        with _changed:
            while not self._closed:
                lacking = [gpu for gpu in wanted if gpu not in self._taken]
                free = [gpu for gpu in dict.fromkeys([*lacking, *choices]) if gpu not in _held]
                if len(free) >= len(lacking):
                    self._taken.update(zip(lacking, free, strict=False))
                    _held.update(self._taken.values())
                    return dict(self._taken)
                on_wait()
                _changed.wait()
        return None

    def release(self) -> None:
        with _changed:
            self._closed = True
            _held.difference_update(self._taken.values())
            _changed.notify_all()
