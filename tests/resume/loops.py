"""Training loops for the tests of tg.steps, and the faults that they meet."""

import contextlib
import os
import random
import signal
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchgang as tg

ROWS = 72


def rows():
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.arange(ROWS), torch.randn(ROWS, 8, generator=generator))


def network(width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 8))


def fault(faults, step, place):
    """`faults` has, for each attempt, the step, the place in the loop and the ranks to kill."""
    me = tg.context()
    if (
        me.attempt < len(faults)
        and faults[me.attempt][:2] == (step, place)
        and me.rank in faults[me.attempt][2]
    ):
        os.kill(os.getpid(), signal.SIGKILL)


def log(folder, *words):
    with Path(folder, f"rank-{tg.context().rank}").open("a") as file:
        print(*words, file=file)


def logged(folder, rank=0):
    return [list(map(int, line.split())) for line in Path(folder, f"rank-{rank}").read_text().splitlines()]


def train(folder, faults=(), accumulate=1, epochs=3, width=16, plain=False, hook=None):
    me = tg.context()
    os.makedirs(folder, exist_ok=True)
    raw = network(width)
    average = torch.optim.swa_utils.AveragedModel(raw)
    model = nn.parallel.DistributedDataParallel(raw, bucket_cap_mb=0.0005) if me.world_size > 1 else raw
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(me.rank)
    data = rows()
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, me.world_size, me.rank))
    own = {"loss": 0.0}

    def batches():
        if plain:
            for epoch in range(epochs):
                loader.sampler.set_epoch(epoch)
                yield from ((epoch, epoch * len(loader) + n, batch) for n, batch in enumerate(loader))
        else:
            steps = tg.steps(loader, model, optimizer, scheduler, average, own, epochs=epochs)
            yield from ((steps.epoch, steps.step, batch) for batch in steps)

    for epoch, step, (numbers, inputs) in batches():
        fault(faults, step, "top")
        log(folder, me.attempt, step, epoch, *numbers.tolist())
        is_step = (step + 1) % accumulate == 0
        with contextlib.nullcontext() if is_step or model is raw else model.no_sync():
            loss = (model(inputs * random.random()) - inputs * numpy.random.rand()).square().mean()
            loss.backward()
        fault(faults, step, "backward")
        if is_step:
            optimizer.step()
            fault(faults, step, "step")
            optimizer.zero_grad()
            scheduler.step()
            average.update_parameters(raw)
        own["loss"] += loss.item()
        if hook:
            hook(step)
    fault(faults, None, "end")
    return raw.state_dict(), average.state_dict(), optimizer.state_dict()["state"], own, torch.rand(2)


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
