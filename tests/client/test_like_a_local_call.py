"""A function gives through a gang what it gives when the script calls it."""

import ast
import itertools
import os
import re
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from notebooks import Kernel
from programs import PROGRAMS, write_program
from support import rank, sleep_forever, sum_of_ranks, wait_for_files

import torchgang as tg
from torchgang.compat.horovod import HorovodRunner


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_same_result_directly_warm_and_cold(name, write, python):
    done = python(write_program(name, write))
    assert "equal:" in done.stdout and "torchgang:" not in done.stderr


@pytest.mark.slow
def test_ranks_differ_unless_the_script_has_seeded(write, python):
    script = """
        import random, sys, numpy, torch, torchgang as tg
        def seed_all(seed):
            numpy.random.seed(seed)
            random.seed(seed)
            torch.manual_seed(seed)
        if sys.argv[1:]:
            seed_all(1)
        job = tg.Gang(2).submit(lambda: (random.random(), numpy.random.rand(), torch.rand(1).item()))
        print([first == second for first, second in zip(*job.results())])
    """
    assert python(write("main.py", script)).stdout == "[False, False, False]\n"


def test_a_replaced_launcher_passes_on_no_seed():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        assert tg.Gang().run(torch.initial_seed) == 7
        assert HorovodRunner(np=-1).run(lambda: torch.initial_seed()) != 7


@pytest.mark.slow
def test_what_the_function_does_not_need_stays_behind(write, python):
    write("plots.py", "import torch\ntorch.save(1, 'split.pt')\ndef draw():\n    pass")
    script = """
        import sys, pandas, plots, torch, torchgang as tg
        def report():
            return plots.draw(), globals()
        def train():
            list(torch.nn.Linear(1, 1).eval().modules())
            return "pandas" in sys.modules, "plots" in sys.modules
        print(tg.Gang().run(train))
    """
    assert python(write("main.py", script)).stdout == "(False, False)\n"


def test_what_cannot_follow_is_named(write, monkeypatch, tmp_path):
    write("own_settings.py", "LOG = None\ndef has_log():\n    return LOG is not None")
    monkeypatch.syspath_prepend(tmp_path)
    import own_settings

    own_settings.LOG = threading.Lock()
    with pytest.raises(tg.UsageError, match=r"`own_settings.LOG`, a _thread.lock, cannot be pickled"):
        tg.Gang().run(own_settings.has_log)


def test_an_edit_shows_also_in_the_modules_that_import_the_edited_one(write, monkeypatch, tmp_path):
    write("own_rate.py", "LR = 1")
    write("own_model.py", "from own_rate import LR\nSTEP = LR * 2\ndef seen():\n    return LR, STEP")
    monkeypatch.syspath_prepend(tmp_path)
    import own_model

    assert tg.Gang().run(own_model.seen) == (1, 2)
    write("own_rate.py", "LR = 50")
    assert tg.Gang().run(own_model.seen) == (50, 100)


def test_each_call_has_the_callers_umask_and_limits():
    def seen():
        return os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    tg.Gang().run(int)
    umask, limits = os.umask(0o077), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, limits[1]))
    try:
        assert tg.Gang().run(seen) == (0o077, 777)
    finally:
        os.umask(umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_training_that_is_thrown_away_is_pointed_out(capfd):
    def fit(model, give_back):
        with torch.no_grad():
            model.weight.add_(1)
        return model if give_back else {"loss": 0.1}

    for give_back in (True, False):
        tg.Gang(2).run(fit, torch.nn.Linear(1, 1), give_back)
        assert capfd.readouterr().err.count("fit has trained a copy") == (not give_back)


def test_of_a_result_that_cannot_travel_the_rest_is_kept():
    with pytest.raises(tg.JobFailed, match=r"(?s)`result\['lock'\]`.*`__cause__.result`") as failed:
        tg.Gang().run(lambda: {"weights": torch.ones(2), "lock": threading.Lock(), "rows": (n for n in "ab")})
    kept = failed.value.__cause__.result
    assert kept["weights"].tolist() == [1, 1] and "lock object" in kept["lock"]


def test_groups_can_follow_each_other_with_a_rank_that_is_late():
    def folds():
        totals = []
        for fold in range(4):
            if rank() == fold % 2:
                time.sleep(0.2)
            totals.append(sum_of_ranks())
            torch.distributed.destroy_process_group()
        return totals

    assert tg.Gang(2, backend="auto", gpus_per_worker=0).run(folds) == [3] * 4


def test_an_exception_that_a_framework_turns_into_an_exit_is_the_headline():
    def like_hydra():
        try:
            raise KeyError("lr")
        except Exception:
            sys.exit(1)

    with pytest.raises(tg.JobFailed, match=r"^rank 0 .*exited with code 1 after it raised KeyError: 'lr'"):
        tg.Gang().run(like_hydra)


def test_ctrl_c_unwinds_a_worker():
    def build():
        try:
            Path("lock").touch()
            sleep_forever()
        finally:
            Path("lock").unlink()

    def interrupt():
        wait_for_files("lock")
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        tg.Gang().run(build)
    assert not Path("lock").exists()


SCRIPTS = {
    "hydra": """
        import logging, os, hydra, torch.distributed as dist
        @hydra.main(version_base=None)
        def main(config):
            dist.init_process_group("gloo")
            logging.getLogger(__name__).info(f"<{config.lr} {dist.get_rank()} {os.umask(0):o}>")
            dist.barrier()
            dist.destroy_process_group()
        main()
    """,
    "seeds and a loader that spawns": """
        import os, random, sys, torch
        torch.manual_seed(7), random.seed(7)
        torch.set_default_dtype(torch.float64)
        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 1
            def __getitem__(self, index):
                return torch.rand(1)
        if __name__ == "__main__":
            rows = list(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn"))
            seen = os.environ["RANK"], rows, random.random(), sys.argv, torch.get_num_threads()
            print(f"<{seen}>\\n", end="")
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_says_what_it_says_under_torchrun(name, write, python):
    write("train.py", SCRIPTS[name])
    launchers = (
        ["torch.distributed.run", "--standalone"],
        ["torchgang", "run"],
        ["torchgang", "run", "--warm"],
    )
    said = [python("-m", *words, "--nproc-per-node=2", "train.py", "+lr=0.5").stdout for words in launchers]
    theirs, *ours = (sorted(re.findall(r"<.*>", text)) for text in said)
    assert len(theirs) == 2 and ours == [theirs] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch's settings and seeds", "dataclasses and their like", "decorators"])
def test_a_program_gives_the_same_result_cell_by_cell(name, write, tmp_path):
    lines = write_program(name, write).read_text().splitlines(keepends=True)
    ends = [0, *(node.end_lineno for node in ast.parse("".join(lines)).body)]
    kernel = Kernel(tmp_path)
    try:
        kernel.run("import torch; torch.set_printoptions(no_such_option=1)")
        said = "".join(kernel.run("".join(lines[start:end])) for start, end in itertools.pairwise(ends))
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)
    assert "equal:" in said and "torchgang:" not in said, said


def test_a_long_chain_of_modules_is_traced_to_its_end(write, python):
    """Each module's `WHO` comes from the one before, and the first one's from the process."""
    write("m0.py", "import os\nWHO = os.getpid()")
    for number in range(1, 400):
        write(f"m{number}.py", f"import m{number - 1}\nWHO = int(m{number - 1}.WHO)")
    script = """
        import os, torchgang as tg
        def is_own():
            for number in range(400):
                __import__(f"m{number}")
            import m399
            return m399.WHO == os.getpid()
        is_own()
        print(tg.Gang(1).run(is_own))
    """
    assert python(write("main.py", script)).stdout.strip() == "True"
