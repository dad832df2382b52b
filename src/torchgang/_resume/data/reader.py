"""Reading a loop's data so that another process can go on at the same place.

A state has what the pass began with, and the number of batches since. To resume, the pass is begun in the
same way again, and its `Place` gets past those batches as cheaply as it can.
"""

import itertools
import pickle
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

from torchgang._data.shard import Batches, Shard
from torchgang._resume.data import own_state
from torchgang._resume.data.attributes import COUNTS, Attributes
from torchgang._resume.data.generators import Generators, States, changed
from torchgang._resume.data.layers import fields, is_a, layers, notes
from torchgang._resume.data.loaders import Loader, inner_loader
from torchgang._resume.data.place import Indexed, Old, Place, Rows, Stateful, ended_early, misfit
from torchgang._resume.data.shards import ShardBatches
from torchgang._spec.errors import UsageError
from torchgang._worker.context import tell_user

_FORMAT = 1
_NOTHING = "nothing"  # as the rest of a pass
_END = object()


def set_epoch(data: Any, epoch: int) -> None:
    for layer in layers(data):
        if callable(method := getattr(layer, "set_epoch", None)):
            method(epoch)


class Reader:
    def __init__(self, data: Any, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._bar = data if is_a(data, "tqdm", "tqdm") and data.iterable is not None else None
        self._data = data = data if self._bar is None else data.iterable
        self._generators = Generators() if type(data) in (list, tuple, range) else Generators(data)
        self._attributes = Attributes(data)
        self._place = _place(data, self._generators, self._attributes)
        self._generators.find()
        torch = sys.modules.get("torch")
        seeds = torch and torch.initial_seed(), self._generators.own()
        # Equal on ranks that the program seeds alike.
        self._origin = notes(data).setdefault("origin", zlib.crc32(repr(seeds).encode()))
        self._has_begun = self._has_ended = False
        self._start, self._rest, self._taken = b"", None, 0
        self._length: int | None = None
        self._opened: States = {}
        self._before_first: States = {}
        self._before_latest: States = {}

    @property
    def left(self) -> int | None:
        """Batches left in this pass, if that can be known."""
        return None if self._length is None or self._length < self._taken else self._length - self._taken

    def begin(self) -> Iterator[Any]:
        return self._begin(None, 0)

    def state(self) -> object:
        """The place after the batches so far. It is to be pickled at once."""
        return {
            "format": _FORMAT,
            "start": self._start,
            "taken": self._taken,
            "has_ended": self._has_ended,
            "generators": self._generators.own(),
            "before_first": self._before_first,
            "before_latest": self._before_latest,
            "own": None if self._rest == _NOTHING else self._place.own(self._taken),
        }

    def resume(self, state: Any) -> Iterator[Any]:
        """The rest of that pass. The global random state is left for the caller to set."""
        start = _start_of(state)
        self._attributes.restore(start["attributes"])
        self._generators.find()
        self._generators.restore(start["generators"])
        fit, _ = self._measure(None)
        for name, was in start["fit"].items():
            if fit.get(name) != was:
                raise misfit(f"its {name} was {was}, and is {fit.get(name)}")
        self._start, self._length, self._rest = state["start"], start["length"], start["rest"]
        self._before_first, self._before_latest = state["before_first"], state["before_latest"]
        batches = self._open(state["taken"], state["own"], has_ended=state["has_ended"])
        self._generators.restore(state["generators"])
        return batches

    def resume_resized(self, states: list[Any]) -> Iterator[Any]:
        """The rest of a pass that a gang of another size was in. All ranks come to the same decision."""
        starts = list(map(_start_of, states))
        taken = min(state["taken"] for state in states)
        heir = self._rank if self._rank < len(states) and states[self._rank]["taken"] == taken else None
        like = (
            next(at for at, state in enumerate(states) if state["taken"] == taken) if heir is None else heir
        )
        is_alike = heir is not None or starts[like]["origin"] == self._origin
        fit, _ = self._measure(None)
        goes_on = self._place.is_unsplit() and all(
            each["is_unsplit"] and each["fit"] == fit for each in starts
        )
        if goes_on and is_alike:
            return self.resume(states[like])
        is_over = all(start["length"] == taken for start in starts) or all(at["has_ended"] for at in states)
        self._attributes.restore(starts[like]["attributes"], only=COUNTS)
        found = states[like]["generators"] if is_over else starts[like]["generators"]
        self._generators.restore_own(
            {path: at for path, at in found.items() if is_alike or at[0] == "epochs"}
        )
        if is_over:
            if "iteration" in fields(self._data) and starts[like]["rest"] != _NOTHING:
                self._data.iteration += 1  # as Accelerate does at the end of a pass
            return self._begin(_NOTHING, 0)
        if goes_on:
            return self._begin(starts[like]["rest"], taken)
        if not taken and not starts[0]["rest"]:
            return self.begin()
        old = [Old(at["fit"], at["rest"], state["own"]) for at, state in zip(starts, states, strict=True)]
        rest = self._place.rest(old, taken) if all(each.fit["kind"] == fit["kind"] for each in old) else None
        if rest is None:
            tell_user(
                f"the job has gone from {len(states)} to {self._world_size} workers, and there is no telling "
                "which rows of this data were left, so this pass over it starts again"
            )
        return self._begin(rest, 0)

    def _begin(self, rest: Any, taken: int) -> Iterator[Any]:
        is_again = self._has_begun and isinstance(self._data, Iterator)
        if is_again and not _may_rewind(self._data):
            raise _used_up(self._data)
        self._generators.find()
        fit, self._length = self._measure(rest)
        start = {
            "attributes": self._attributes.changed(),
            "generators": self._generators.all() if self._place.draws else self._generators.own(),
            "fit": fit,
            "length": self._length,
            "rest": rest,
            "is_unsplit": self._place.is_unsplit(),
            "origin": self._origin,
        }
        self._start, self._rest = pickle.dumps(start), rest
        self._before_first, self._before_latest = {}, {}
        return self._open(taken, None, must_have_items=is_again)

    def _measure(self, rest: Any) -> tuple[dict[str, Any], int | None]:
        """Some samplers shuffle to find their length, which a plain loop never asks for."""
        before = self._generators.all()
        fit = {"kind": type(self._place).__name__, **self._place.fit()}
        length = 0 if rest == _NOTHING else self._place.length(rest)
        self._generators.restore(changed(before, self._generators.all()))
        return fit, length

    def _open(
        self, taken: int, own: Any, *, has_ended: bool = False, must_have_items: bool = False
    ) -> Iterator[Any]:
        self._has_begun, self._has_ended, self._taken = True, has_ended, taken
        if self._rest == _NOTHING:
            return iter(())
        batches, unwanted = self._place.open(taken, own, self._rest)
        self._opened = self._generators.all() if self._place.draws else {}
        if unwanted:
            self._throw_away(batches, unwanted)
        if has_ended:
            self._place.finish(batches)
            return iter(())
        counted = self._counted(batches, must_have_items)
        return counted if self._bar is None else _shown(self._bar, counted, taken)

    def _throw_away(self, batches: Iterator[Any], count: int) -> None:
        self._generators.restore(self._before_first)
        for number in range(count):
            if number == count - 1 and number:
                self._generators.restore(self._before_latest)
            if (self._first(batches) if not number else next(batches, _END)) is _END:
                raise ended_early(number, self._taken)
            self._place.handed_out()

    def _first(self, batches: Iterator[Any]) -> Any:
        with self._place.starting():
            batch = next(batches, _END)
        self._generators.find()  # some are made only now
        return batch

    def _counted(self, batches: Iterator[Any], must_have_items: bool) -> Iterator[Any]:
        place, generators = self._place, self._generators
        if not self._taken and place.draws:
            self._before_first = changed(generators.all(), self._opened)
        for is_first in itertools.chain([True], itertools.repeat(False)):
            before = changed(generators.all(), self._opened) if place.looks_ahead else {}
            if not is_first:
                batch = next(batches, _END)
            elif self._taken:
                with place.starting():
                    batch = next(batches, _END)
            else:
                batch = self._first(batches)
            if batch is _END:
                break
            self._taken, self._before_latest = self._taken + 1, before
            place.handed_out()
            yield batch
            del batch  # a plain loop does not hold it either
        self._has_ended = True
        if must_have_items and not self._taken:
            raise _used_up(self._data)


def _place(data: Any, generators: Generators, attributes: Attributes) -> Place:
    if inner_loader(data) is not None:
        return Loader(data, generators, attributes)
    if isinstance(data, Batches):
        return ShardBatches(data)
    if isinstance(data, Shard):
        return Rows(data)
    if own_state.has_whole_state(data):
        return Stateful(data)
    return Indexed(data) if Indexed.takes(data) else Place(data)


def _start_of(state: Any) -> Any:
    if state["format"] != _FORMAT:
        raise UsageError("This checkpoint is from a newer torchgang. Upgrade torchgang to resume from it.")
    return pickle.loads(state["start"])


def _shown(bar: Any, batches: Iterator[Any], taken: int) -> Iterator[Any]:
    """Through a tqdm bar, which gets its own iterable back as soon as it has taken this one."""

    def lent(own: Any) -> Iterator[Any]:
        bar.iterable = own
        yield from batches

    if taken and not bar.disable:
        bar.n = bar.last_print_n = bar.initial = taken
    bar.iterable = lent(bar.iterable)
    yield from bar


def _may_rewind(iterator: Any) -> bool:
    """Some loaders are their own iterators, and start over when they are asked for one."""
    start = type(iterator).__iter__
    return isinstance(start, types.FunctionType) and start is not Iterator.__iter__


def _used_up(data: Any) -> UsageError:
    return UsageError(
        f"This {type(data).__name__} can be read only once, so it has nothing for a second epoch. Give "
        "tg.steps something that can be iterated again, such as a DataLoader, or leave out `epochs`."
    )
