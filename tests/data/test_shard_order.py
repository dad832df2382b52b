"""Which rank gets a row, and when."""

import collections

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from shard_support import all_ranks, flat, ids, numbered, small_windows
from torch.utils.data import DataLoader

import torchgang as tg
from torchgang._data import epochs
from torchgang._serialize.tables import Deal
from torchgang._worker import carried

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@given(st.integers(0, 300), st.integers(1, 9), st.integers(1, 12), st.integers(0, 300))
def test_a_deal_gives_each_row_to_one_rank(rows, ranks, run, cut):
    deal = Deal(rows, ranks, run)
    hands = [deal.numbers(rank, numpy.arange(count)).tolist() for rank, count in enumerate(deal.counts())]
    assert sorted(flat(hands)) == list(range(rows))
    for rank, hand in enumerate(hands):
        assert hand == sorted(hand)
        assert [hand[place] for place in deal.places(rank, range(cut, rows))] == [n for n in hand if n >= cut]


@settings(max_examples=40)
@given(st.integers(5, 150), st.integers(1, 5), st.integers(1, 12), st.booleans())
def test_an_epoch_has_every_row_once_in_equal_steps(rows, ranks, size, shuffle):
    with small_windows(300):
        shards = all_ranks(numbered(rows), ranks)
        direct = [shard.batches(size, shuffle=shuffle) for shard in shards]
        for loaders in (direct, [DataLoader(shard, size, shuffle) for shard in shards]):
            found = list(map(ids, loaders))
            assert {*map(len, found), *map(len, loaders)} == {len(direct[0])}
            seen = flat(flat(found))
            assert set(seen) == set(range(rows)) and len(seen) == rows + direct[0].repeated
            assert size == 1 or not direct[0].repeated
        assert sum(len(loader.dataset) for loader in loaders) == len(seen)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("period", [1, 2, 500, 1500])
def test_batches_are_a_fair_sample_however_the_labels_lie(tmp_path, ranks, period):
    table = pyarrow.table({"label": numpy.arange(1500 * ranks) // period % ranks})
    pyarrow.parquet.write_table(table, path := tmp_path / "t.parquet", row_group_size=500)
    with small_windows(2000):
        for shard in [*all_ranks(table, ranks), *all_ranks(path.as_uri(), ranks)]:
            for batch in shard.batches(150, shuffle=True):
                assert (batch["label"].bincount(minlength=ranks) / 150 - 1 / ranks).abs().max() < 0.2


LOADERS = {
    "batches": lambda shard: shard.batches(8, shuffle=True),
    "loader": lambda shard: DataLoader(shard, 8, shuffle=True),
    "children": lambda shard: DataLoader(shard, 8, shuffle=True, num_workers=2, persistent_workers=True),
}


@pytest.fixture
def new_process(monkeypatch):
    def new_process():
        for name, empty in {"_living": {}, "_loaded": {}, "_alike": collections.Counter()}.items():
            monkeypatch.setattr(epochs, name, empty)
        torch.seed()

    new_process()
    return new_process


@pytest.mark.parametrize("kind", LOADERS)
def test_a_checkpoint_knows_the_epoch_of_the_next_batch(kind, new_process):
    loader, orders, states = LOADERS[kind](tg.shard(numbered(24))), [], []
    for _ in range(3):
        orders.append([])
        for batch in loader:
            orders[-1].append(batch["id"].tolist())
            states.append(carried.collect())
    assert orders[0] != orders[1] != orders[2]
    for steps, loads_first in [(4, True), (6, False)]:
        new_process()
        shard = tg.shard(numbered(24))
        if not loads_first:
            len(shard)
        carried.hand_out(states[steps - 1])
        assert ids(LOADERS[kind](shard)) == orders[steps // 3]


def test_an_epoch_that_the_user_has_chosen_stays(new_process):
    batches = tg.shard(numbered(24)).batches(8, shuffle=True)
    orders, state = [ids(batches) for _ in range(3)], carried.collect()
    batches.set_epoch(1)
    carried.hand_out(state)
    assert ids(batches) == orders[1]


def test_a_job_that_resumes_in_epoch_5_has_that_epochs_order():
    def train(data):
        loader, orders = DataLoader(data, 4, shuffle=True), []
        first = tg.load_checkpoint() or 0
        torch.distributed.barrier()  # or a late rank would load what this run has saved
        for epoch in range(first, 7):
            orders.append([batch["id"].tolist() for batch in loader])
            if epoch == 4:
                tg.save_checkpoint(5)
        return orders

    gang = tg.Gang(2, backend="gloo", checkpoint_dir="saved")
    whole, resumed = (gang.submit(train, tg.shard(numbered(20))).results() for _ in range(2))
    assert resumed == [orders[5:] for orders in whole] and whole[1][5] != whole[1][0]
