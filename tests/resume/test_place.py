"""Going on at a place in the data, in a gang of the same size."""

import itertools
import pickle
import pickletools
import random

import numpy
import pytest
import torch
import tqdm
from place_support import (
    InPlace,
    Lazy,
    Noisy,
    OwnGenerators,
    Picking,
    StatefulStream,
    Stream,
    disturbed,
    noise,
    plain,
    seed_all,
    seed_child,
    stored,
    undisturbed,
)
from shard_support import as_rank, numbered, small_windows
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

import torchgang as tg
from torchgang._data.part import TablePart
from torchgang._resume.data.reader import Reader, set_epoch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def own():
    return torch.Generator().manual_seed(5)


def shard(rows=50):
    return as_rank(numbered(rows), 1, 3)


def jitter(rows):
    return [row["id"].item() + noise() for row in rows]


def prepared(loader, **options):
    loading = pytest.importorskip("accelerate.data_loader")
    return loading.prepare_data_loader(loader, **{"num_processes": 2, "process_index": 1} | options)


def stateful(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


def streamed(shuffle=False):
    stream = pytest.importorskip("datasets").Dataset.from_dict({"id": range(17)}).to_iterable_dataset(4)
    return stream.shuffle(seed=1, buffer_size=5) if shuffle else stream


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


LOADERS = {
    "shuffled": lambda **more: DataLoader(Noisy(17), 3, shuffle=True, **more),
    "generator": lambda **more: DataLoader(Noisy(17), 3, True, generator=own(), drop_last=True, **more),
    "distributed": lambda **more: DataLoader(d := Noisy(33), 3, sampler=DistributedSampler(d, 2, 1), **more),
    "weighted": lambda **more: DataLoader(Noisy(9), 3, sampler=WeightedRandomSampler(range(9), 16), **more),
    "replacement": lambda **more: DataLoader(
        d := Noisy(9), 20, sampler=RandomSampler(d, True, 99, own()), **more
    ),
    "in place": lambda **more: DataLoader(Noisy(17), batch_sampler=InPlace(17), **more),
    "pools": lambda **more: DataLoader(Noisy(29), 2, sampler=Lazy(29, 7), **more),
    "picking": lambda **more: DataLoader(Noisy(17), batch_sampler=Picking(17), **more),
    "unbatched": lambda **more: DataLoader(Noisy(5), None, shuffle=True, **more),
    "own generators": lambda **more: DataLoader(OwnGenerators(17), 3, worker_init_fn=seed_child, **more),
    "stream": lambda **more: DataLoader(Stream(17), 3, **more),
    "stateful stream": lambda **more: DataLoader(StatefulStream(13), 3, **more),
    "subclass": lambda **more: Doubling(Noisy(17), 3, shuffle=True, **more),
    "shard": lambda **more: DataLoader(shard(), 3, shuffle=True, collate_fn=jitter, **more),
    "shard's batches": lambda **more: DataLoader(shard().batches(3, shuffle=True), None, **more),
    "bar": lambda **more: tqdm.tqdm(DataLoader(Noisy(17), 3, shuffle=True, **more)),
    "accelerate": lambda **more: prepared(DataLoader(Noisy(31), 3, shuffle=True, **more)),
    "accelerate alone": lambda **more: prepared(DataLoader(Noisy(17), 3, True, **more), num_processes=1),
    "accelerate seeded": lambda **more: prepared(
        DataLoader(Noisy(31), 3, True, **more), use_seedable_sampler=True
    ),
    "accelerate stream": lambda **more: prepared(DataLoader(StatefulStream(13), 3, **more), num_processes=1),
    "accelerate shard": lambda **more: prepared(DataLoader(shard(), 3, True, collate_fn=jitter, **more)),
    "torchdata": lambda **more: stateful(Noisy(17), 3, shuffle=True, **more),
    "torchdata stream": lambda **more: stateful(StatefulStream(12), 3, **more),
    "datasets": lambda **more: DataLoader(streamed(), 3, **more),
    "datasets shuffled": lambda **more: DataLoader(streamed(shuffle=True), 3, **more),
}
OTHERS = {
    "list": lambda: [1, 2, 3, 4],
    "range": lambda: range(3, 20, 4),
    "tensor": lambda: torch.arange(12).view(4, 3),
    "dataset": lambda: Noisy(5),
    "bare stream": lambda: Stream(5),
    "bare stateful stream": lambda: StatefulStream(5),
    "bare datasets": streamed,
    "batches": lambda: shard(400).batches(16, shuffle=True),
    "batches in order": lambda: shard(400).batches(16, drop_last=True),
    "rows": lambda: shard(210),
}


def check(make, seed, stops):
    chance = random.Random(seed)
    sets_epoch, rounds = chance.random() < 0.5, chance.random() < 0.5 or stops == 3
    with small_windows():
        expected = undisturbed(make, 3, sets_epoch)
        count = len(expected)
        chosen = range(count + 1) if stops is None else chance.choices(range(count + 1), k=stops)
        assert disturbed(make, 3, sets_epoch, [*chosen, *chosen[:1]], rounds) == expected, (
            sets_epoch,
            rounds,
            chosen,
        )


@pytest.mark.parametrize("name", LOADERS | OTHERS)
def test_a_resumed_run_equals_a_plain_loop(name):
    for seed, stops in enumerate([0, 3, None]):
        check((LOADERS | OTHERS)[name], seed, stops)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_a_resumed_run_equals_a_plain_loop_with_children(name, persistent):
    check(lambda: LOADERS[name](num_workers=2, persistent_workers=persistent), f"{name} {persistent}", 4)


@pytest.mark.slow
def test_persistent_children_may_have_served_a_plain_loop():
    def make():
        next(iter(loader := LOADERS["shuffled"](num_workers=2, persistent_workers=True)))
        return loader

    assert disturbed(make, 2, False, [0, 1, 7]) == undisturbed(make, 2, False)


@pytest.mark.slow
def test_children_that_are_spawned_report_too():
    def make():
        return LOADERS["shuffled"](num_workers=1, multiprocessing_context="spawn")

    assert disturbed(make, 1, False, [3]) == undisturbed(lambda: LOADERS["shuffled"](num_workers=1), 1, False)


def generated():
    generator = numpy.random.default_rng(0)
    for _ in range(2):
        yield from DataLoader(Noisy(7), 3, sampler=generator.permutation(7).tolist(), collate_fn=len)
        yield generator.random()


def test_a_generator_is_read_again():
    assert disturbed(generated, 1, False, range(9)) == undisturbed(generated, 1, False)


def after(data, count):
    batches = (reader := Reader(data, 0, 1)).begin()
    for _ in range(count):
        next(batches)
    return stored(reader)


def test_a_count_goes_on():
    reader = Reader(itertools.count(), 0, 1)
    assert (next(reader.resume(after(itertools.count(), 70))), reader.left) == (70, None)


@pytest.mark.parametrize("name", ["shuffled", "distributed", "in place", "stateful stream", "bar"])
def test_skipped_rows_are_not_loaded(name):
    state, data = after(LOADERS[name](), 4), LOADERS[name]()
    batches = Reader(data, 0, 1).resume(state)
    dataset = getattr(data, "iterable", data).dataset
    assert not dataset.loaded
    assert sum(map(len, batches)) == len(dataset.loaded) > 0


def test_skipped_windows_of_a_shard_are_not_loaded(monkeypatch):
    with small_windows():
        state = after(shard(3000).batches(10, shuffle=True), 95)
        read, pieces = [], TablePart._pieces
        monkeypatch.setattr(TablePart, "_pieces", lambda *args: read.append(args) or pieces(*args))
        assert len(list(Reader(shard(3000).batches(10, shuffle=True), 0, 1).resume(state))) == 5
    assert len(read) <= 2


@pytest.mark.parametrize("name", ["shuffled", "generator", "pools", "own generators", "shard", "accelerate"])
def test_a_state_is_small_and_has_no_classes(name):
    state = after(LOADERS[name](), 3)
    for pickled in (pickle.dumps(state), state["start"]):
        assert len(pickled) < 48_000
        assert not [code for code, _, _ in pickletools.genops(pickled) if "GLOBAL" in code.name]


def test_the_loader_is_left_as_it_was():
    loader = LOADERS["shuffled"]()
    before = dict(vars(loader))
    next(Reader(loader, 0, 1).resume(after(LOADERS["shuffled"](), 2)))
    assert (vars(loader), len(list(loader))) == (before, 6)


def test_what_is_left_is_counted_and_shown():
    reader = Reader(bar := tqdm.tqdm(range(9)), 0, 1)
    batches = reader.resume(after(range(9), 4))
    assert (reader.left, next(batches), reader.left, bar.iterable) == (5, 4, 4, range(9))
    assert (list(batches), reader.left, bar.n) == ([5, 6, 7, 8], 0, 9)


def test_set_epoch_reaches_every_layer():
    sampler = DistributedSampler(dataset := OwnGenerators(9), 2, 0)
    batches = torch.utils.data.BatchSampler(sampler, 2, False)
    set_epoch(tqdm.tqdm(DataLoader(dataset, batch_sampler=batches)), 4)
    assert (sampler.epoch, dataset.epoch) == (4, 4)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            lambda: DataLoader(Noisy(9), 2),
            lambda: DataLoader(Noisy(10), 2),
            "number of rows was 9, and is 10",
        ),
        (lambda: DataLoader(Noisy(9), 2), lambda: DataLoader(Noisy(9), 3), "batch size was 2, and is 3"),
        (lambda: DataLoader(Noisy(9), 2), lambda: range(5), "kind was"),
        (lambda: shard().batches(2), lambda: shard().batches(3), "batch size was 2"),
        (lambda: range(9), lambda: range(8), "length was 9"),
        (lambda: iter(range(9)), lambda: iter(range(2)), "ends after 2 batches, and the job had used 3"),
        (
            lambda: DataLoader(Noisy(9), sampler=Lazy(9, 2)),
            lambda: DataLoader(Noisy(9), sampler=Lazy(2, 2)),
            "ends after 2 batches",
        ),
    ],
)
def test_other_data_is_refused(old, new, said):
    with pytest.raises(tg.UsageError, match=said):
        Reader(new(), 0, 1).resume(after(old(), 3))


@pytest.mark.parametrize("make", [generated, lambda: enumerate("ab"), lambda: iter(DataLoader(range(3)))])
def test_an_iterator_has_no_second_epoch(make):
    reader = Reader(make(), 0, 1)
    assert list(reader.begin())
    with pytest.raises(tg.UsageError, match="only once"):
        next(reader.begin())


def test_a_sampler_that_cannot_repeat_itself_is_named(capsys):
    def make(seed):
        return DataLoader(range(99), 9, sampler=random.Random(seed).sample(range(99), 99))

    Reader(make(1), 0, 1).resume(after(make(2), 3))
    assert "another order" in capsys.readouterr().err


def test_random_numbers_between_the_start_and_the_first_batch_do_no_harm():
    seed_all(0)
    batches = (reader := Reader(DataLoader(range(20), 3, shuffle=True), 0, 1)).begin()
    seed_all(1)
    next(batches)
    again = Reader(DataLoader(range(20), 3, shuffle=True), 0, 1).resume(stored(reader))
    assert list(map(plain, again)) == list(map(plain, batches))
