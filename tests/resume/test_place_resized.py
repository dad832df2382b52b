"""Going on at a place in the data, in a gang of another size."""

import collections
import itertools
import random

import pytest
import torch
from place_support import InPlace, plain, seed_all, stored
from shard_support import as_rank, flat, numbered, small_windows
from torch.utils.data import DataLoader, DistributedSampler

import torchgang as tg
from torchgang._resume.data.reader import Reader, set_epoch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def run(make, ranks, states, count=None, epoch=1, seeds=None):
    """Each rank's next batches, and the states after them."""
    seen, after = [], []
    for rank in range(ranks):
        seed_all(seeds[rank] if seeds else 0)
        reader = Reader(data := make(rank, ranks), rank, ranks)
        if epoch is not None:
            set_epoch(data, epoch)
        if not states:
            batches = reader.begin()
        else:
            batches = reader.resume(states[rank]) if len(states) == ranks else reader.resume_resized(states)
        left = reader.left
        seen.append(list(map(plain, itertools.islice(batches, left if count is None else count))))
        after.append(stored(reader))
        assert left is None or count is not None or (len(seen[-1]), next(batches, None)) == (left, None)
    assert len(set(map(len, seen))) == 1
    return seen, after


def distributed(rows, size, rank, ranks, **more):
    return DataLoader(range(rows), size, sampler=DistributedSampler(range(rows), ranks, rank), **more)


def only_if_needed(rows, size, rank, ranks):
    return distributed(rows, size, rank, ranks) if ranks > 1 else DataLoader(range(rows), size, shuffle=True)


def prepared(rows, size, rank, ranks, **options):
    loader = DataLoader(range(rows), size * (ranks if options.get("split_batches") else 1), shuffle=True)
    return pytest.importorskip("accelerate.data_loader").prepare_data_loader(
        loader, None, ranks, rank, **options
    )


def sharded(rows, size, rank, ranks, **more):
    return DataLoader(as_rank(numbered(rows), rank, ranks), size, shuffle=True, **more)


SPLIT = {
    "distributed": distributed,
    "constant total": lambda rows, size, rank, ranks: distributed(rows, 12 // ranks, rank, ranks),
    "only if needed": only_if_needed,
    "accelerate": prepared,
    "accelerate seeded": lambda *given: prepared(*given, use_seedable_sampler=True),
    "accelerate split": lambda *given: prepared(*given, split_batches=True),
    "batches": lambda rows, size, *place: as_rank(numbered(rows), *place).batches(size, shuffle=True),
    "batches in order": lambda rows, size, *place: as_rank(numbered(rows), *place).batches(size),
    "shard": sharded,
}


def check(kind, seed):
    chance = random.Random(seed)
    rows, size = chance.randrange(40, 300), chance.randrange(1, 7)

    def make(rank, ranks):
        return kind(rows, size, rank, ranks)

    states, counts = None, collections.Counter()
    with small_windows(400):
        for _ in range(4):
            ranks = chance.randrange(1, 5)
            rest, _ = run(make, ranks, states)
            count = chance.choice([0, len(rest[0]), *chance.choices(range(len(rest[0]) + 1), k=6)])
            seen, states = run(make, ranks, states, count)
            assert seen == [batches[:count] for batches in rest]
            assert run(make, ranks, states)[0] == [batches[count:] for batches in rest]
            counts.update(flat(flat(seen)))
        counts.update(flat(flat(run(make, chance.randrange(1, 5), states)[0])))
    assert sorted(counts) == list(range(rows))
    assert counts.total() - rows <= 4 * 12 + (rows // 4 if size == 1 else 0)


@pytest.mark.parametrize("name", SPLIT)
def test_every_row_is_read_and_few_twice(name):
    for seed in range(4):
        check(SPLIT[name], f"{name} {seed}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [distributed, sharded])
def test_every_row_is_read_with_children(kind):
    check(lambda *given: kind(*given, num_workers=2), 1)


@pytest.mark.parametrize("kind", [distributed, sharded])
def test_batches_stay_full_with_drop_last(kind):
    def make(rank, ranks):
        return kind(100, 4, rank, ranks, drop_last=True)

    whole, _ = run(make, 2, None)
    first, states = run(make, 2, None, 5)
    rest, _ = run(make, 3, states)
    assert set(map(len, flat(rest))) == {4}
    assert set(flat(flat(first + rest))) >= set(flat(flat(whole)))


@pytest.mark.parametrize("name", ["accelerate", "accelerate seeded", "batches", "shard"])
@pytest.mark.parametrize("count", [2, 5])
def test_the_next_epoch_has_a_new_order(name, count):
    def make(rank, ranks):
        return SPLIT[name](40, 4, rank, ranks)

    first, _ = run(make, 3, None, epoch=None)
    _, states = run(make, 2, None, count, epoch=None)
    seed_all(0)
    reader = Reader(make(2, 3), 2, 3)
    assert bool(list(reader.resume_resized(states))) == (count < 5)
    assert first[2] != (second := list(map(plain, reader.begin())))
    assert len(second) == len(first[2])


@pytest.mark.parametrize("make", [lambda: range(9), itertools.count, lambda: DataLoader(range(18), 2, True)])
def test_data_that_is_not_split_goes_on(make, capsys):
    (whole,), _ = run(lambda *_: make(), 1, None, 9)
    _, states = run(lambda *_: make(), 2, None, 4)
    assert run(lambda *_: make(), 3, states, 5)[0] == [whole[4:]] * 3
    assert not capsys.readouterr().err


def test_a_new_rank_keeps_its_own_seed():
    def make(rank, ranks):
        return DataLoader(range(40), 4, True, generator=torch.Generator().manual_seed(rank))

    whole, _ = run(make, 3, None)
    assert run(make, 3, run(make, 1, None, 4)[1])[0] == [batches[4:] for batches in whole]


@pytest.mark.parametrize(
    "make",
    [
        lambda rank, ranks: iter(range(rank, 12, ranks)),
        lambda rank, ranks: range(rank, 12, ranks),
        lambda rank, ranks: DataLoader(range(rank, 12, ranks)),
        lambda rank, ranks: DataLoader(range(12), batch_sampler=InPlace(12)),
    ],
)
def test_a_pass_whose_rest_is_unknown_starts_again(make, capsys):
    assert run(make, 3, run(make, 2, None, 2)[1])[0] == run(make, 3, None)[0]
    assert "from 2 to 3 workers" in capsys.readouterr().err


def test_a_stream_that_has_ended_does_not_start_again():
    list((reader := Reader(iter("ab"), 0, 1)).begin())
    assert not list(Reader(iter("a"), 0, 2).resume_resized([stored(reader)]))


def test_a_pass_that_was_over_does_not_start_again():
    def make(rank, ranks):
        return range(rank, 12, ranks)

    _, states = run(make, 2, None)
    for ranks in (3, 3, 4):
        seen, states = run(make, ranks, states)
        assert not flat(seen)


@pytest.mark.parametrize("kind", [distributed, sharded])
def test_other_rows_are_refused(kind):
    _, states = run(lambda *place: kind(40, 2, *place), 2, None, 3)
    with pytest.raises(tg.UsageError, match="number of rows was 40, and is 41"):
        run(lambda *place: kind(41, 2, *place), 3, states)
