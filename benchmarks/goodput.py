"""The share of a job's time that is useful training, while ranks are killed: `goodput.py [SECTION...]`.

A small GPT trains on two ranks. torchgang runs it with tg.steps. torchrun runs it with a checkpoint as often
as is best for that rate of faults, by Young's formula.
"""

import collections
import contextlib
import itertools
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

WORDS, WIDTH, LENGTH, BATCH = 512, 256, 128, 8
FAULTS = {15: 6, 60: 3}  # how many, by the seconds between them

Step = collections.namedtuple("Step", "pid number began ended")


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.layers(self.words(text) + self.places, mask, is_causal=True))


def with_checkpoints(model, optimizer, path, between_faults):
    """What a careful user writes without tg.steps."""
    first, due = 0, torch.tensor(0)
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    for step in itertools.count(first):
        began = time.monotonic()
        yield step
        if step >= due:
            per_step, began = time.monotonic() - began, time.monotonic()
            if torch.distributed.get_rank() == 0:
                state = {"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, path.with_suffix(".new"))
                path.with_suffix(".new").rename(path)
            pause = math.sqrt(2 * (time.monotonic() - began) * between_faults)
            torch.distributed.broadcast(due.fill_(step + math.ceil(pause / per_step)), 0)


def train(folder, how, between_faults=0):
    torch.distributed.init_process_group("gloo")
    model = GPT()
    if how == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (*model.layers.layers, model):
            fully_shard(part)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    if how == "checkpoints":
        steps = with_checkpoints(model, optimizer, Path(folder, "last.pt"), float(between_faults))
    else:
        import torchgang as tg

        steps = tg.steps(range(10**9), model, optimizer)
    with open(f"{folder}/{os.environ['RANK']}", "a", buffering=1) as log:
        for step in steps:
            began, text = time.monotonic(), torch.randint(WORDS, (BATCH, LENGTH + 1))
            nn.functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
            print(os.getpid(), step, began, time.monotonic(), file=log)


def steps_of(folder, rank):
    with contextlib.suppress(FileNotFoundError):
        return [
            Step(*map(float, line.split())) for line in Path(folder, str(rank)).read_text().split("\n")[:-1]
        ]
    return []


def useful_share(steps):
    """Each step counts once. The first two of a process warm it up, and count as ordinary ones."""
    usual, seconds = statistics.median(step.ended - step.began for step in steps), {}
    for _, own in itertools.groupby(steps, lambda step: step.pid):
        for count, step in enumerate(own):
            took = step.ended - step.began
            seconds[step.number] = min(took, usual) if count < 2 else took
    kept = sum(took for number, took in seconds.items() if number <= steps[-1].number)
    return kept / (steps[-1].ended - steps[0].began)


def share_between_steps(steps):
    return 1 - sum(step.ended - step.began for step in steps) / (steps[-1].ended - steps[0].began)


def run(command, how, seconds, between_faults=0, workers=2):
    """Returns each rank's steps. The clock starts with the first."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--nproc-per-node={workers}", "--max-restarts=100"]
        line = [sys.executable, "-m", *command, *options, __file__, "train", folder, how, str(between_faults)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(line, env={**env, "TORCHGANG_HOME": f"{folder}/home"}, **quiet) as launcher:
            while not steps_of(folder, 0):
                assert launcher.poll() is None, f"{line} has ended"
                time.sleep(0.05)
            start = time.monotonic()
            for fault in range(seconds // between_faults if between_faults else 0):
                time.sleep(max(0, start + (fault + 0.25) * between_faults - time.monotonic()))
                os.kill(int(steps_of(folder, fault % workers)[-1].pid), signal.SIGKILL)
            time.sleep(max(0, start + seconds - time.monotonic()))
            ranks = [steps_of(folder, rank) for rank in range(workers)]
            launcher.terminate()
    assert ranks[0][-1].ended > start + seconds - 5, "it has not recovered"
    return ranks


WARM, COLD, TORCHRUN = ["torchgang", "run", "--warm"], ["torchgang", "run"], ["torch.distributed.run"]


def faults():
    print("| A rank is killed | torchgang, warm | torchrun with checkpoints | Ratio |\n|---|---|---|---|")
    for between, count in FAULTS.items():
        ours = min(map(useful_share, run(WARM, "ddp", between * count, between)))
        theirs = min(map(useful_share, run(TORCHRUN, "checkpoints", between * count, between)))
        print(f"| Every {between} s | {ours:.1%} | {theirs:.1%} | {ours / theirs:.2f} |", flush=True)


def cold():
    print(f"Without --warm, every 15 s: {min(map(useful_share, run(COLD, 'ddp', 60, 15))):.1%}", flush=True)


def snapshots():
    print("| Without faults | Time outside the loop's body |\n|---|---|")
    for name, how, workers in (("DDP on gloo", "ddp", 2), ("FSDP", "fsdp", 2), ("One worker", "ddp", 1)):
        print(
            f"| {name} | {max(map(share_between_steps, run(WARM, how, 30, workers=workers))):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(*sys.argv[2:])
    else:
        for section in (faults, cold, snapshots):
            if section.__name__ in sys.argv or len(sys.argv) == 1:
                section()
                print()
