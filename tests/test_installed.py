"""The main jobs, from a package that was installed. tests/versions.sh runs these."""

import re
import subprocess
from pathlib import Path

import pytest
from support import ALL_REDUCE

import torchgang as tg

pytestmark = pytest.mark.installed
ROOT = Path(__file__).parent.parent


def test_it_is_the_installed_package_with_its_types():
    assert "site-packages" in tg.__file__ and Path(tg.__file__).with_name("py.typed").exists()


def test_the_readmes_first_job(write, python):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "Linear(in_features=4" in python(write("example.py", example)).stdout


def test_the_command_runs_a_script(write):
    script = write("train.py", ALL_REDUCE)
    said = subprocess.check_output(["torchgang", "run", "--nproc-per-node=2", script], text=True)
    assert sorted(re.findall(r"rank \d of.*", said)) == ["rank 0 of 2: 3", "rank 1 of 2: 3"]


def test_shards_loaders_checkpoints_and_a_hang():
    import pyarrow

    def work(data):
        import time

        import torch

        if saved := tg.load_checkpoint():
            return saved
        rows = [batch["id"].tolist() for batch in torch.utils.data.DataLoader(data, 2, num_workers=1)]
        tg.save_checkpoint(rows, per_rank=True)
        return time.sleep(600) if tg.context().rank else torch.distributed.barrier()

    gang = tg.Gang(2, backend="gloo", hang_timeout=1, max_restarts=1)
    assert gang.submit(work, tg.shard(pyarrow.table({"id": range(6)}))).results() == [
        [[0, 2], [4]],
        [[1, 3], [5]],
    ]


def test_steps_goes_on_after_a_killed_rank(capsys):
    def work(die_at):
        import os

        import torch

        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer, me = torch.optim.Adam(model.parameters()), tg.context()
        loader = torch.utils.data.DataLoader(torch.rand(8, 2) + me.rank, 2, shuffle=True, num_workers=1)
        for batch in (steps := tg.steps(loader, model, optimizer, epochs=2)):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            if (steps.step, me.rank, me.attempt) == (die_at, 0, 0):
                os._exit(1)
            optimizer.step()
        return model.module.weight.tolist()

    gang = tg.Gang(2, backend="gloo", max_restarts=1)
    job = gang.submit(work, 6)
    assert job.result() == gang.run(work, None)
    assert "going on at step 6" in capsys.readouterr().err
