"""A simulated Mac that calls nodes which are Linux."""

import os
from pathlib import Path

CALLER = """
    import os
    del os.environ["SIMULATED_MAC"]  # a scheduler would pass it on to the nodes
    import pyarrow, torchgang as tg

    def train(rows):
        assert hasattr(os, "memfd_create")
        tg.save_checkpoint(total := rows[:]["x"].sum().item(), per_rank=True)
        with open("made.txt", "w") as file:
            file.write("on a node")
        return total

    assert not hasattr(os, "memfd_create")
    gang = tg.Gang(2, workers_per_node=1, on=tg.engines.ENGINE, outputs=["made.txt"])
    job = gang.submit(train, tg.shard(pyarrow.table({"x": [1, 2, 3, 4]})))
    assert sum(job.results()) == 10 and job.checkpoint() == job.results()
    assert open("made.txt").read() == "on a node"
"""


def check(python, write, engine):
    """`engine` is the text that makes it."""
    path = [str(Path(__file__).with_name("simulation")), *filter(None, [os.environ.get("PYTHONPATH")])]
    caller = write("caller.py", CALLER.replace("ENGINE", engine))
    python(caller, env={"SIMULATED_MAC": "1", "PYTHONPATH": os.pathsep.join(path)})
