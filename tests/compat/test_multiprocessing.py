import multiprocessing
import os
import pickle
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support import free_port, sum_of_ranks, wait_for_files

import torchgang as tg
import torchgang.compat.multiprocessing as mp


def test_the_tutorials_setup_with_a_queue_for_results():
    def train(rank, world_size, port, results):
        assert "RANK" not in os.environ
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        dist.init_process_group("gloo", rank=rank, world_size=world_size)
        results.put((rank, sum_of_ranks()))

    results = mp.Queue()
    assert mp.spawn(train, args=(2, free_port(), results), nprocs=2) is None
    assert sorted(results.get(timeout=30) for _ in range(2)) == [(0, 3), (1, 3)]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_tensors_values_and_pipes_are_shared(method):
    def work(rank, tensor, counter, pipe):
        tensor[rank] = rank + 1
        with counter.get_lock():
            counter.value += 1
            pipe.send(rank)

    tensor, counter, (ours, theirs) = torch.zeros(3).share_memory_(), mp.Value("i", 0), mp.Pipe()
    mp.start_processes(work, (tensor, counter, theirs), nprocs=3, start_method=method)
    assert (tensor.tolist(), counter.value, {ours.recv() for _ in range(3)}) == ([1, 2, 3], 3, {0, 1, 2})


def test_without_joining():
    def work(rank, lock):
        with lock:
            Path(f"pid-{rank}").write_text(str(os.getpid()))
        wait_for_files("go")

    context = mp.spawn(work, (mp.Lock(),), nprocs=2, join=False)
    pids = context.pids()
    assert context.join(timeout=0.01) is False
    Path("go").touch()
    assert context.join() is True
    assert pids == [int(Path(f"pid-{rank}").read_text()) for rank in range(2)]


def test_failures_are_torchs_errors_and_ours():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="ZeroDivisionError") as raised:
        mp.spawn(lambda rank: 1 / (rank - 1), nprocs=2)
    assert isinstance(raised.value, tg.JobFailed) and isinstance(raised.value.__cause__, ZeroDivisionError)
    assert raised.value.error_index == raised.value.rank == 1 and raised.value.error_pid > 0
    with pytest.raises(mp.ProcessExitedException) as exited:
        mp.spawn(lambda rank: os.kill(os.getpid(), signal.SIGKILL))
    assert (exited.value.exit_code, exited.value.signal_name) == (-9, "SIGKILL")


def test_a_lock_that_only_a_fork_could_share_is_refused():
    with pytest.raises(tg.UsageError, match=r"`lock`.*spawn"):
        mp.spawn(lambda rank, lock: None, (multiprocessing.get_context("fork").Lock(),))


def test_a_scripts_top_level_runs_in_the_children_as_with_torch(write, python):
    write(
        "script.py",
        """
        import decimal, threading
        import torchgang.compat.multiprocessing as mp
        decimal.getcontext().prec = 3
        lock = threading.Lock()

        def work(rank):
            with lock:
                print(decimal.Decimal(1) / 3)

        if __name__ == "__main__":
            mp.spawn(work, join=False)
        """,
    )
    assert python("script.py").stdout == "0.333\n"


def test_errors_have_torchs_lines_and_keep_their_class_through_pickle():
    def leave(rank, code):
        if not code:
            raise MemoryError("on purpose")
        os.kill(os.getpid(), -code) if code < 0 else sys.exit(code)

    raised = r"^\n\n-- Process 0 terminated with the following error:\n(?s:.*)"
    for args, kind, text in [
        ((3,), mp.ProcessExitedException, r"^process 0 terminated with exit code 3\n"),
        ((-15,), mp.ProcessExitedException, r"^process 0 terminated with signal SIGTERM\n"),
        ((0,), mp.ProcessRaisedException, raised + r"in leave(?s:.*)\nMemoryError: on purpose$"),
        ((), mp.ProcessRaisedException, raised + r"TypeError: .* missing 1 required positional argument"),
    ]:
        with pytest.raises(kind, match=text) as caught:
            mp.start_processes(leave, args, start_method=None)
        error, copy = caught.value, pickle.loads(pickle.dumps(caught.value))
        assert type(copy) is type(error) and str(copy) == str(error)
        for name in ("error_index", "error_pid", "exit_code", "signal_name", "job_id"):
            assert getattr(copy, name) == getattr(error, name)


@pytest.mark.parametrize("grace_period", [None, 30])
def test_survivors_run_until_join_and_through_its_grace_period(grace_period, caplog):
    def work(rank):
        if rank == 0:
            sys.exit(3)
        wait_for_files("go")
        Path("saved").touch()

    context = mp.spawn(work, nprocs=2, join=False)
    failed, survivor = context.processes
    failed.join()
    assert (failed.exitcode, survivor.exitcode, survivor.is_alive()) == (3, None, True)
    if grace_period:
        Path("go").touch()
    with pytest.raises(mp.ProcessExitedException, match="process 0 terminated with exit code 3"):
        context.join(grace_period=grace_period)
    assert (Path("saved").exists(), survivor.exitcode) == ((True, 0) if grace_period else (False, -15))
    assert (f"Terminating process {survivor.pid} via" in caplog.text) == (not grace_period)


def test_a_process_can_be_ended_and_one_that_ignores_sigterm_is_killed():
    def work(rank):
        signal.signal(signal.SIGTERM, lambda *_: None)
        Path(f"ready-{rank}").touch()
        wait_for_files("never")

    context = mp.spawn(work, nprocs=2, join=False)
    wait_for_files("ready-0", "ready-1")
    context.processes[1].kill()
    with pytest.raises(mp.ProcessExitedException, match="process 1 terminated with signal SIGKILL"):
        context.join(grace_period=0.05)
    assert not any(map(psutil.pid_exists, context.pids()))
