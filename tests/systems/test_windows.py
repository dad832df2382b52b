"""On a simulated Windows, training code runs as it does outside a gang, and launching names WSL."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

WINDOWS = {"PYTHONPATH": f"{Path(__file__).with_name('simulation')}:{Path(__file__).parents[2] / 'src'}"}

TRAINING = """
    import io, pickle, warnings
    import multiprocessing.context
    import pyarrow, pyarrow.compute, pyarrow.dataset, pyarrow.parquet, pytest, torch

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    table = pyarrow.table({"x": [1.0, 2.0, 3.0, 4.0]})
    pyarrow.parquet.write_table(table, "rows.parquet")

    import simulated_systems
    simulated_systems.become_windows()
    import torchgang as tg
    from torchgang import *

    assert (context().rank, context().world_size, context().device) == (0, 1, "cpu")
    assert report(loss=1.0) is None and should_stop() is False and load_checkpoint() is None
    with pytest.warns(match="stores nothing"):
        assert save_checkpoint({}) is False
    assert uniform(0, 1) and module("train") and State and Status
    loader = torch.utils.data.DataLoader(range(4), batch_size=2)
    assert [batch.tolist() for batch in steps(loader, model, optimizer, epochs=2)] == [[0, 1], [2, 3]] * 2
    for rows in map(shard, (table, table.to_reader(), "rows.parquet")):
        assert [batch["x"].tolist() for batch in steps(rows.batches(2))] == [[1, 2], [3, 4]]
    multiprocessing.context.set_spawning_popen(object())  # as when a loader starts a child
    assert pickle.loads(pickle.dumps(rows))[:]["x"].tolist() == [1, 2, 3, 4]

    def typed(gang: Gang, job: Job[int] | None): ...

    for launch in (lambda: Gang(workers=2), lambda: engines.Slurm(), lambda: attach("last"), App):
        with pytest.raises(UsageError, match="On Windows, run this in WSL"):
            launch()
    for name in ("engines", "compat.multiprocessing"):
        with pytest.raises(UsageError, match="WSL"):
            __import__(f"torchgang.{name}")
"""


def test_training_code_runs_and_a_gang_names_wsl(write, python):
    python(write("train.py", TRAINING), env=WINDOWS)


def test_the_command_names_wsl(python):
    command = "import simulated_systems as s; s.become_windows(); import torchgang.__main__"
    assert "usage: torchgang" in python("-c", command, "--help", env=WINDOWS).stdout
    refusal = python("-c", command, "run", "train.py", env=WINDOWS, code=2).stderr
    assert "run this in WSL" in refusal and "Traceback" not in refusal
