"""The place in a DataLoader, which Accelerate may have prepared."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torchgang._data.patches.loaders import holds_shard
from torchgang._data.shard import LoaderRows, Passes
from torchgang._resume.data import orders, own_state
from torchgang._resume.data.attributes import Attributes
from torchgang._resume.data.generators import Generators
from torchgang._resume.data.indices import Indices
from torchgang._resume.data.layers import fields, is_a, iterates_as, length, notes
from torchgang._resume.data.loader_pass import LoaderPass
from torchgang._resume.data.place import Old, Place, Stateful, misfit
from torchgang._resume.data.shards import ShardBatches
from torchgang._resume.data.tap import tapping

_TORCH = "torch.utils.data"


def inner_loader(data: Any) -> Any:
    loader = fields(data).get("base_dataloader", data)
    return loader if is_a(loader, _TORCH, "DataLoader") else None


class Loader(Place):
    """It is replayed, unless its dataset is indexed, is a shard or has a state."""

    def __init__(self, data: Any, generators: Generators, attributes: Attributes) -> None:
        super().__init__(data)
        self._generators, self._attributes = generators, attributes
        self._loader = loader = inner_loader(data)
        self._is_indexed = not is_a(loader.dataset, _TORCH, "IterableDataset")
        self._is_torch = iterates_as(loader, _TORCH, "DataLoader")
        self._is_prepared = iterates_as(data, "accelerate.data_loader", "DataLoaderShard")
        is_known = self._is_torch and (data is loader or (self._is_prepared and not data.skip_batches))
        self._stateful = Stateful(data) if data is loader and own_state.has_state(loader) else None
        self._shard = ShardBatches(loader.dataset) if is_known and _has_shards_batches(loader) else None
        self._keeps_state = is_known and not self._is_indexed and own_state.has_whole_state(loader.dataset)
        self._skips = is_known and (self._is_indexed or self._keeps_state or self._shard is not None)
        self._split = orders.split(loader) if self._skips and self._is_indexed else None
        self.looks_ahead = not loader.num_workers and not self._stateful and not (is_known and data is loader)
        self._pass: LoaderPass | None = None
        self._is_reused = False
        self._stop = 0

    def fit(self) -> dict[str, Any]:
        loader = self._loader
        if self._shard:
            return self._shard.fit()
        found = {"batch size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)}
        if not self._is_indexed or self._stateful:
            found["num_workers"] = loader.num_workers
        if self._is_indexed:
            found["number of rows"] = length(loader.dataset)
            found["sampler"] = type(loader.sampler).__name__
            if orders.is_standard(loader._index_sampler):
                found["length"] = length(self.data)
        return found

    def length(self, rest: Any) -> int | None:
        if self._shard:
            return self._shard.length(rest)
        if rest and self._split:
            return self._split.steps(rest)
        return length(self.data) if self._is_indexed else None

    def open(self, taken: int, own: Any, rest: Any) -> tuple[Iterator[Any], int]:
        # The first blank starts the sampler, and the last has the batch after it read ahead.
        blanks = 2 if self.looks_ahead else 1
        skipped = taken if self._skips and taken >= blanks else 0
        self._pass = this = self._new_pass(own, skipped, taken)
        if skipped:
            this.blanks, this.passed = blanks, skipped - blanks
        if self._shard:
            self._shard.note_layout()
            this.shard_place = (skipped, self._shard.unread(rest)) if skipped or rest else None
            this.greets |= bool(this.shard_place and this.workers)
        elif self._split and rest:
            this.in_place, this.order, self._stop = self._split.batches(rest), rest["order"], rest["stop"]
        elif self._split:
            this.find_order, self._stop = self._split.order, orders.end(self._split, len(self.data))
        with self.starting():
            batches = (
                self._stateful.open(taken, own and own["state"], None)[0]
                if self._stateful
                else iter(self.data)
            )
        this.settle()
        return batches, 0 if self._stateful else blanks if skipped else taken

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        assert self._pass
        told = vars(self._shard.data) if self._shard else {}
        told["passed_over"] = self._pass.passed
        try:
            with tapping(self._loader, self._pass):
                yield
        finally:
            del told["passed_over"]

    def finish(self, batches: Iterator[Any]) -> None:
        with self.starting():
            if self._stateful:
                self._stateful.finish(batches)
            else:
                super().finish(batches)

    def handed_out(self) -> None:
        assert self._pass
        self._pass.handed_out()

    def own(self, taken: int) -> Any:
        this = self._pass
        assert this
        return {
            "workers": this.workers,
            "seed": this.seed,
            "is_reused": self._is_reused,
            "reports": dict(this.reports),
            "turn": this.turn,
            "indices": this.indices.state(),
            "order": self._split and (this.order, self._stop, self._split.step, self._split.ranks),
            "shard": self._shard.own(taken) if self._shard and not self._is_prepared else None,
            "state": self._stateful.own(taken) if self._stateful else None,
        }

    def is_unsplit(self) -> bool:
        loader = self._loader
        is_plain = self._skips and self._is_indexed and not holds_shard(loader.dataset)
        return is_plain and orders.is_unsplit(loader._index_sampler)

    def rest(self, old: list[Old], taken: int) -> Any:
        if not all(isinstance(each.own, dict) and "workers" in each.own for each in old):
            return None
        if self._shard and not self._is_prepared:
            return self._shard.rest([each._replace(own=each.own["shard"]) for each in old], taken)
        first = old[0]
        if not self._split or any(each.own["order"] != first.own["order"] for each in old):
            return None
        if not first.own["order"] or holds_shard(self._loader.dataset):
            return None
        order, stop, step, ranks = first.own["order"]
        rows, now = first.fit["number of rows"], length(self._loader.dataset)
        if rows != now:
            if ranks == self._split.ranks == 1:  # the program splits the rows itself
                return None
            raise misfit(f"its number of rows was {rows}, and is {now}")
        start = (first.rest["start"] if first.rest else 0) + taken * step
        return {"order": order, "start": min(start, stop), "stop": stop}

    def _new_pass(self, own: Any, skipped: int, taken: int) -> LoaderPass:
        loader, workers = self._loader, self._loader.num_workers
        is_watched = self._is_indexed and not self._stateful and not orders.is_standard(loader._index_sampler)
        indices = Indices(
            self._generators if is_watched else None,
            ahead=workers * (loader.prefetch_factor or 0),
            skip=skipped if self._is_indexed else 0,
            state=own and own["indices"],
        )
        is_persistent = bool(workers and loader.persistent_workers)
        if own:
            loader._iterator = None  # children that have read something cannot take that back
        is_new = not is_persistent or loader._iterator is None
        this = LoaderPass(indices, workers, is_new, {}, turn=skipped % (workers or 1))
        self._is_reused = own["is_reused"] if own else not is_new
        if own:
            this.seed = own["seed"]
            if self._is_reused:
                this.creating = functools.partial(_without_trace, self._generators, self._attributes)
            if own["workers"] == workers:
                # A first batch that is read again needs its child as it was before.
                this.reports = dict(own["reports"]) if skipped == taken or not self._skips else {}
                this.turn = own["turn"] if skipped and self._keeps_state else this.turn
        elif not is_new:
            # Until the children have spoken, what they said in the last pass is the best there is.
            this.seed = loader._iterator._base_seed
            if self._is_indexed or self._stateful:
                this.reports = dict(notes(loader._iterator).get("reports", {}))
        if self._stateful:
            this.asks = this.hands_over = self._is_indexed or own_state.has_state(loader.dataset)
        else:
            this.asks, this.keeps_state = self._skips, self._keeps_state
            this.greets = bool(workers and (own or skipped or is_persistent)) and not own_state.has_state(
                loader
            )
        return this


@contextlib.contextmanager
def _without_trace(generators: Generators, attributes: Attributes) -> Iterator[None]:
    """For a pass that had its iterator from an earlier one, and so drew no seed for it."""
    states = generators.all()
    with attributes.undone():
        yield
    generators.restore(states)


def _has_shards_batches(loader: Any) -> bool:
    dataset = loader.dataset
    return isinstance(dataset, Passes) and (isinstance(dataset, LoaderRows) or loader.batch_size is None)
