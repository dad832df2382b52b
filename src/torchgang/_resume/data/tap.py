"""Getting between a DataLoader's iterator and its sampler, for one pass. The loader itself is not changed."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torchgang._data.patches.wrapping import wrap


class Tap(Protocol):
    def create(self, iterator: Any, create: Callable[[], None]) -> None:
        """Around the making of a new iterator, before it has children."""

    def attach(self, iterator: Any) -> None:
        """Before the pass's first index. A loader with persistent children uses its iterator again."""

    def next_index(self, iterator: Any) -> Any: ...

    def next_data(self, iterator: Any) -> Any: ...


_expected: dict[int, Tap] = {}


@contextlib.contextmanager
def tapping(loader: Any, tap: Tap) -> Iterator[None]:
    """For a pass that the loader begins meanwhile."""
    _install()
    _expected[id(loader)] = tap
    try:
        yield
    finally:
        del _expected[id(loader)]


@functools.cache
def _install() -> None:
    base = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    wrap(base, "__init__", _create)
    wrap(base, "_reset", _reset)


def _create(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    create = functools.partial(original, iterator, loader, *args, **kwargs)
    if tap := _expected.get(id(loader)):
        tap.create(iterator, create)
        if not loader.num_workers:  # or a reset follows
            _attach(iterator, tap)
    else:
        create()


def _reset(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    original(iterator, loader, *args, **kwargs)
    if tap := _expected.get(id(loader)):
        iterator._in_order = True  # or the batches so far would not be the first ones
        _attach(iterator, tap)
    elif vars(iterator).pop("_next_index", None):
        del iterator._next_data
        iterator._in_order = getattr(loader, "in_order", True)


def _attach(iterator: Any, tap: Tap) -> None:
    # Its children end when it is dropped, and take seconds to if it is part of a cycle.
    alive, weak = weakref.ref(iterator), weakref.proxy(tap)
    iterator._next_index = lambda: weak.next_index(alive())
    iterator._next_data = lambda: weak.next_data(alive())
    tap.attach(iterator)
