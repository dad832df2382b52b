"""Data of many kinds, and a loop over it that can be stopped and resumed, all in one process."""

import pickle
import random

import numpy
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

from torchgang._resume.data.reader import Reader, set_epoch
from torchgang._resume.random_state import random_state, set_random_state


def noise():
    return torch.rand(()).item() + random.random() + numpy.random.rand()


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


class Noisy(Dataset):
    def __init__(self, rows):
        self.rows, self.loaded = rows, []

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        if index >= self.rows:
            raise IndexError(index)
        self.loaded.append(index)
        return index + noise() / 4


class OwnGenerators(Noisy):
    def __init__(self, rows):
        super().__init__(rows)
        self.transforms, self.late, self.epoch = [random.Random(1), numpy.random.RandomState(2)], None, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        self.late = self.late or numpy.random.default_rng(3)
        return index + sum(each.random() for each in [*self.transforms, self.late]) + self.epoch


def seed_child(number):
    numpy.random.seed(torch.initial_seed() % 1000)
    get_worker_info().dataset.transforms[0] = random.Random(torch.initial_seed())


def own_share(rows):
    info = get_worker_info()
    return rows[info.id :: info.num_workers] if info else rows


class Stream(IterableDataset):
    """It shuffles itself in place, and counts its passes."""

    def __init__(self, rows):
        self.rows, self.passes = list(range(rows)), 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.rows)
        return (row + noise() / 4 + 1000 * self.passes for row in own_share(self.rows))


class StatefulStream(IterableDataset):
    """It forgets its place at its end."""

    def __init__(self, rows):
        self.rows, self.place, self.loaded = rows, {"at": 0}, ()

    def __iter__(self):
        for row in own_share(range(self.rows))[self.place["at"] :]:
            self.place["at"] += 1
            self.loaded += (row,)
            yield row + noise() / 4
        self.place["at"] = 0

    def state_dict(self):
        return dict(self.place)

    def load_state_dict(self, state):
        self.place = dict(state)


class InPlace(Sampler):
    def __init__(self, rows):
        self.batches = [list(range(at, min(rows, at + 3))) for at in range(0, rows, 3)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class Lazy(Sampler):
    """It shuffles a pool at a time, with the generator that the loop uses too."""

    def __init__(self, rows, pool):
        self.rows, self.pool = rows, pool

    def __iter__(self):
        for pool in torch.randperm(self.rows).split(self.pool):
            yield from pool[torch.randperm(len(pool))].tolist()


class Picking(Sampler):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return random.randrange(1) + 6

    def __iter__(self):
        return (numpy.random.randint(self.rows, size=3).tolist() for _ in range(6))


def plain(value):
    if isinstance(value, dict):
        return plain(value["id"])
    return value.tolist() if hasattr(value, "tolist") else value


def stored(reader):
    return pickle.loads(pickle.dumps(reader.state()))


def undisturbed(make, epochs, sets_epoch):
    seed_all(0)
    data, seen = make(), []
    for epoch in range(epochs):
        if sets_epoch:
            set_epoch(data, epoch)
        seen += [(epoch, plain(batch), noise()) for batch in data]
    return seen


def disturbed(make, epochs, sets_epoch, stops, rounds=False):
    """Starts anew after each of those numbers of batches. One that is there twice is resumed twice.

    With `rounds`, each epoch has a reader of its own, and it also starts anew after each epoch's end.
    """
    seen, stops, saved, ends = [], sorted(stops), None, set(range(epochs) if rounds else ())

    def attempt():
        nonlocal saved
        seed_all(0)
        reader = Reader(data := make(), 0, 1)
        for epoch in range(saved[0] if saved else 0, epochs):
            if sets_epoch:
                set_epoch(data, epoch)
            reader = Reader(data, 0, 1) if rounds else reader
            if saved:
                batches = reader.resume(saved[1])
                set_random_state(saved[2])
                saved = None
            else:
                batches = reader.begin()
            while True:
                if stops and stops[0] == len(seen):
                    stops.pop(0)
                    saved = epoch, stored(reader), random_state()
                    return False
                if (batch := next(batches, None)) is None:
                    break
                seen.append((epoch, plain(batch), noise()))
            if epoch in ends:
                ends.remove(epoch)
                saved = epoch, stored(reader), random_state()
                return False
        return True

    while not attempt():
        pass
    return seen
