"""The real controller with simulated agents of 8 ranks: `scale.py [SECTION ...]`."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path
from statistics import median

from table import print_table, row

import torchgang as tg

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import swarm

ROUNDS = 3


def run(nodes: int, play: str) -> dict[str, float]:
    """In a process of its own, whose memory is then the controller's."""
    Path("train.py").touch()
    Path("events").write_text("")
    engine = swarm.Swarm(events=os.path.abspath("events"))
    gang = tg.Gang(
        8 * nodes, workers_per_node=8, gpus_per_worker=1, on=engine, max_restarts=int(play == "restart")
    )
    own = {"Submitted": time.time()}
    job = gang.submit("train.py", play)
    if play == "flood":
        while "Start 0" not in swarm.times("events"):
            time.sleep(0.05)
        time.sleep(3)
        own["Cancelled"] = time.time()
        job.cancel()
    with open(os.devnull, "w") as void, contextlib.redirect_stdout(void), contextlib.redirect_stderr(void):
        job.wait()
    return {**own, **swarm.times("events"), "MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}


def rounds(nodes: int, play: str) -> list[dict[str, float]]:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return list(pool.map(run, [nodes] * ROUNDS, [play] * ROUNDS))


def compare(measure: str, play: str, **figures) -> None:
    small, large = (rounds(nodes, play) for nodes in (100, 1000))
    for unit, figure in figures.items():
        few, many = (median(map(figure, runs)) for runs in (small, large))
        unit, _, name = unit.partition("_")
        text = " ".join([measure, *name.split("_")]).strip().capitalize()
        row(text, f"{many:.2f} {unit}", f"100 agents {few:.2f} {unit}", f"{many / few:.1f}")


def restart() -> None:
    compare(
        "",
        "restart",
        s_from_submit_until_all_have_started=lambda at: at["Start 0"] - at["Submitted"],
        s_from_a_failure_until_all_have_started_again=lambda at: at["Start 1"] - at["Failed 0"],
        MB_peak_memory_of_the_caller=lambda at: at["MB"],
    )


def flood() -> None:
    lead = "while all ranks flood the log, from"
    compare(lead, "flood", s_a_cancel_to_the_last_stop_order=lambda at: at["Stop 0"] - at["Cancelled"])
    compare(
        lead, "flood-and-fail", s_a_failure_to_the_last_stop_order=lambda at: at["Stop 0"] - at["Failed 0"]
    )


if __name__ == "__main__":
    print_table(restart, flood)
