"""What needs kernels or NCCL, and so a real card. With several cards, the NCCL jobs use them all."""

import datetime
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import rank, sleep_forever, wait_for_files
from torch.nn.parallel import DistributedDataParallel

import torchgang as tg

pytestmark = pytest.mark.card
ROOT = Path(__file__).parents[2]
CARDS = torch.cuda.device_count()
RANKS = max(2, CARDS)


def _pose_as_a_host():
    os.environ["NCCL_HOSTID"] = f"host-{rank()}"


class _OwnHost:
    """NCCL lets ranks share a card if it takes them for different machines, and joins them by sockets."""

    def __reduce__(self):
        return (_pose_as_a_host, ()) if CARDS == 1 else (tuple, ())


def on_nccl(function, backend="auto", **options):
    def work(_):
        assert backend is None or dist.get_backend() == "nccl"
        return function()

    return tg.Gang(RANKS, backend=backend, **options).submit(work, _OwnHost())


def failure_of(job):
    with pytest.raises(tg.JobFailed) as failed:
        job.result()
    print(failed.value)
    return failed.value


def train(steps=6, die_at=None):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
    optimizer, first = torch.optim.Adam(model.parameters(), lr=0.1), 0
    if saved := tg.load_checkpoint(map_location="cpu"):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"] + 1
    for step in range(first, steps):
        if (step, rank(), tg.context().attempt) == (die_at, 1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(torch.full([8, 4], float(step + rank()), device="cuda")).square().mean().backward()
        optimizer.step()
        tg.save_checkpoint({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
    return dist.get_backend(), first, model


def test_nccl_carries_cuda_and_cpu_tensors():
    def work():
        on_gpu, on_cpu, names = torch.ones(1, device="cuda"), torch.ones(1), [None] * RANKS
        dist.all_reduce(on_gpu)
        dist.all_reduce(on_cpu)
        dist.all_gather_object(names, rank())
        dist.barrier()
        dist.all_reduce(on_gpu, group=dist.new_group())
        dist.destroy_process_group()
        return on_gpu.item(), on_cpu.item(), names

    assert on_nccl(work).results() == [(RANKS**2, RANKS, list(range(RANKS)))] * RANKS


def test_steps_goes_on_from_a_snapshot_under_nccl():
    def work(die_at):
        torch.manual_seed(0)
        model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)).cuda())
        optimizer, first = torch.optim.Adam(model.parameters()), None
        for step in tg.steps(range(40), model, optimizer):
            first = step if first is None else first
            if (step, rank(), tg.context().attempt) == (die_at, 0, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            model(torch.randn(8, 4, device="cuda")).square().mean().backward()
            optimizer.step()
            time.sleep(0.05)  # time that pays for snapshots
        return first, model.module[1].weight.tolist()

    first, weights = on_nccl(lambda: work(38), max_restarts=1).result()
    assert first > 0 and weights == on_nccl(lambda: work(None)).result()[1]


def test_every_card_trains_with_nccl():
    backend, _, model = tg.Gang(CARDS, gpus_per_worker=1, backend="nccl").run(train)
    assert backend == "nccl" and model(torch.ones(4, device="cuda")).isfinite()


def test_two_ranks_share_a_card():
    (backend, _, first), (_, _, second) = (
        tg.Gang(2, gpus_per_worker=0.5, backend="auto").submit(train).results()
    )
    assert backend == "gloo" and first.weight.is_cuda and torch.equal(first.weight, second.weight)


def test_nccl_on_a_shared_card_fails_with_the_cure():
    def work():
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))

    assert "NCCL needs a GPU for each rank" in str(failure_of(tg.Gang(2, gpus_per_worker=0.5).submit(work)))


def test_a_restart_ends_with_the_weights_of_an_undisturbed_run():
    _, _, expected = on_nccl(train).result()
    job = on_nccl(lambda: train(die_at=3), max_restarts=1)
    _, first, model = job.result()
    assert job.status().attempt == 1 and first in (2, 3) and torch.allclose(model.weight, expected.weight)


def test_fsdp_saves_each_ranks_part():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    def work():
        model = fully_shard(torch.nn.Linear(8, 8 * RANKS))
        model(torch.ones(8, device="cuda")).sum().backward()
        assert tg.save_checkpoint(model.state_dict(), per_rank=True)
        for place in (None, "cpu"):
            other = fully_shard(torch.nn.Linear(8, 8 * RANKS))
            other.load_state_dict(tg.load_checkpoint(map_location=place))
            assert torch.equal(other.weight.to_local(), model.state_dict()["weight"].to_local())
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))

    assert on_nccl(work).result()["weight"].shape == (8 * RANKS, 8)


def test_a_rank_that_returns_with_work_queued_leaves_no_peer_waiting():
    def work():
        total = torch.ones(1 << 20, device="cuda")
        dist.all_reduce(total)
        if rank() == 0:
            wait_for_files("returned")
            time.sleep(2)  # longer than a finished rank lingers
        dist.all_reduce(total)
        Path("returned").touch()
        return total[0].item() if rank() == 0 else None

    assert on_nccl(work, hang_timeout=20).result() == RANKS**2


def test_a_late_cuda_error_names_its_rank():
    def work():
        table, index = torch.ones(4, device="cuda"), torch.tensor([9 * rank()]).cuda()
        table[index * 0], torch.cuda.synchronize()  # loads the kernels
        torch.cuda._sleep(1 << 28)
        table[index]

    error = failure_of(tg.Gang(2).submit(work))
    assert error.rank == 1 and "has failed: CUDA error: device-side assert" in str(error)


def test_a_cuda_error_beside_nccl_is_blamed_on_its_rank():
    def work():
        table = torch.ones(4, device="cuda")
        dist.all_reduce(table)
        picked = table[torch.tensor([9 if rank() == 1 else 0]).cuda()]
        dist.all_reduce(picked)
        return picked.item()

    error = failure_of(on_nccl(work))
    assert error.rank == 1 and "device-side assert" in str(error)


def _leave_out_rank_1():
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    if rank() == 1:
        sleep_forever()
    dist.all_reduce(total)
    total.item()


def test_a_hang_names_its_rank_and_spinning_ranks_get_no_grace_period():
    def work():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        _leave_out_rank_1()

    error = failure_of(on_nccl(work, hang_timeout=8, grace_period=3600))
    assert (error.kind, error.rank) == ("hang", 1)
    assert re.search(r"waited 8 s in all_reduce #2; rank 1 has not arrived", str(error))


def test_a_rank_that_is_late_for_the_first_collective_is_named():
    def work():
        model = torch.nn.Linear(1, 1).cuda()
        if rank() == 1:
            sleep_forever()
        DistributedDataParallel(model)

    error = failure_of(on_nccl(work, hang_timeout=8))
    assert (error.kind, error.rank) == ("hang", 1) and "in DistributedDataParallel()" in str(error)


def test_when_nccls_watchdog_comes_first_the_absent_rank_is_named():
    def work():
        torch.cuda.set_device(tg.context().device)
        dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=10))
        _leave_out_rank_1()

    error = failure_of(on_nccl(work, backend=None, env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 500}))
    assert (error.kind, error.rank) == ("hang", 1)
    assert "Watchdog caught collective operation timeout" in str(error)


def test_a_card_that_fills_up_is_out_of_memory():
    def work():
        torch.cuda.set_per_process_memory_fraction(0.05)  # others may use the card too
        held = []
        while True:
            held.append(torch.ones(1 << 26, device="cuda"))

    error = failure_of(tg.Gang().submit(work))
    assert error.kind == "out_of_memory" and re.search(r"[\d.]+ [GM]iB on its GPU", str(error))


def test_the_doctor_trains_on_the_gpu(python):
    said = python("-m", "torchgang", "doctor", "--nproc-per-node", CARDS).stdout
    assert "over nccl" in said and "a step and a checkpoint on cuda:0" in said


def test_the_readme_trains_on_the_gpu(python, write):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    said = python(write("readme.py", f"{example}print(model.weight.device)")).stdout
    assert said.startswith("Linear(in_features=4") and said.endswith("cuda:0\n")


@pytest.mark.parametrize(
    ("name", "needs", "expected"),
    [
        ("digits", "sklearn", r"(?s)cuda:0.*second run, lr=0.02: test accuracy 9\d"),
        ("tune_digits", "optuna", r"best accuracy 9\d"),
        ("shards", "pandas", r"learned \[2.0, -3.0, 0.5]"),
        ("parameter_server", "torch", r"learned \[2.0, -3.0, 0.5]"),
        ("horovod_runner", "torch", r"slopes \[3.0, 3.0]"),
        ("fsdp", "torch", r"learned \[2.0, 2.0, 2.0, 2.0]"),
        ("lightning_trainer", "pytorch_lightning", r"slopes \[3.0"),
    ],
)
def test_the_examples_run_unchanged(python, name, needs, expected):
    pytest.importorskip(needs)
    assert re.search(expected, python(ROOT / f"examples/{name}.py").stdout)
