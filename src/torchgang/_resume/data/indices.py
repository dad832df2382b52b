"""A sampler's indices in one pass, drawn so that they can be drawn again."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from torchgang._resume.data.generators import Generators, States, changed
from torchgang._resume.data.place import ended_early
from torchgang._worker.context import tell_user


class Indices:
    """A sampler of the user's own may draw random numbers as it goes, between those that the loop draws.

    The generators' states before its latest draws are kept, which is enough for one that picks each batch
    at random, or shuffles a pool at a time.
    """

    def __init__(self, watched: Generators | None, ahead: int, skip: int, state: Any) -> None:
        self._watched, self._most, self._skip = watched, ahead + 2, skip
        self._drawn = 0
        known, digest, draws = state or (0, None, {})
        self._known: int = known  # how many have been drawn, by this process or an earlier one
        self._digest: int | None = digest  # of the last of those
        self._draws: dict[int, States] = dict(draws)

    def state(self) -> Any:
        return (self._known, self._digest, dict(self._draws)) if self._watched else None

    def skip(self, draw: Callable[[], Any]) -> None:
        try:
            while self._drawn < self._skip:
                self._next(draw)
        except StopIteration:
            raise ended_early(self._drawn, self._skip) from None

    def next(self, draw: Callable[[], Any]) -> Any:
        self.skip(draw)
        return self._next(draw)

    def _next(self, draw: Callable[[], Any]) -> Any:
        if not self._watched:
            index = draw()
        elif self._drawn < self._known:
            index = self._again(draw, self._watched)
        else:
            before = self._watched.all()
            index = draw()
            if self._drawn and (used := changed(before, self._watched.all())):
                self._draws[self._drawn] = used
                if len(self._draws) > self._most:
                    del self._draws[min(self._draws)]
            self._known, self._digest = self._drawn + 1, _digest(index)
        self._drawn += 1
        return index

    def _again(self, draw: Callable[[], Any], watched: Generators) -> Any:
        if self._drawn in self._draws:
            watched.restore(self._draws[self._drawn])
        index = draw()
        if self._drawn == self._known - 1 and _digest(index) != self._digest:
            tell_user(
                "the sampler gives another order than before the restart, so this epoch may miss some rows "
                "and repeat others. Make its order depend only on a seed and the epoch"
            )
        return index


def _digest(index: Any) -> int | None:
    with contextlib.suppress(TypeError):
        rows = index if isinstance(index, list | tuple) else [index]
        return sum(place * operator.index(row) for place, row in enumerate(rows, 1))
    return None
