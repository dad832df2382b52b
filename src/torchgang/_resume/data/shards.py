"""The place in a shard's batches."""

from collections.abc import Iterator
from typing import Any

from torchgang._data.shard import Passes
from torchgang._resume.data.place import Old, Place, misfit


class ShardBatches(Place):
    """Its `rest` is the list of the stages that the pass has been through."""

    data: Passes
    draws = False

    def __init__(self, data: Passes) -> None:
        super().__init__(data)
        self._layout: Any = None
        self._unread: tuple[Any, Any] = None, None

    def fit(self) -> dict[str, Any]:
        rows = self.data.shard
        return {"number of rows": rows.total, "batch size": self.data.size, "length": self.data.plan.steps}

    def length(self, rest: Any) -> int | None:
        return int((self.unread(rest) or self.data.plan).steps)

    def open(self, taken: int, own: Any, rest: Any) -> tuple[Iterator[Any], int]:
        self.note_layout()
        return self.data.go_on(taken, self.unread(rest)) if taken or rest else iter(self.data), 0

    def own(self, taken: int) -> Any:
        return self._layout

    def note_layout(self) -> None:
        """All that fixes the order of the coming pass."""
        data, opened = self.data, self.data.shard._open()
        seed = None if data.seed is None else [data.seed, data.shard._epochs.upcoming, 0, opened.rank]
        self._layout = opened.deal and {
            "gang": {"deal": tuple(opened.deal), "size": data.size, "drop_last": data.drop_last},
            "rank": opened.rank,
            "part": (opened.part.size, seed),
        }

    def rest(self, old: list[Old], taken: int) -> Any:
        if not self.data.shard._open().deal or not all(each.own for each in old):
            return None
        gang, parts = old[0].own["gang"], {each.own["rank"]: each.own["part"] for each in old}
        rows, ranks, _ = gang["deal"]
        if rows != self.data.shard.total:
            raise misfit(f"its number of rows was {rows}, and is {self.data.shard.total}")
        if len(parts) != ranks:
            return None
        stage = gang | {"parts": [parts[rank] for rank in range(ranks)], "taken": taken}
        return [*(old[0].rest or ()), stage]

    def unread(self, rest: Any) -> Any:
        if rest and rest is not self._unread[0]:
            from torchgang._data.unread import unread

            data, opened = self.data, self.data.shard._open()
            assert opened.deal
            self._unread = rest, unread(rest, opened.deal, opened.rank, data.size, data.drop_last)
        return self._unread[1] if rest else None
