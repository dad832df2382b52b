"""CUDA values as arguments, results and checkpoints. They need no kernel, so they run in simulation too."""

import json
import os

import pytest
import torch
from support import rank
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import torchgang as tg


def trained_state():
    model = torch.nn.Sequential(torch.nn.Embedding(6, 4), torch.nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    on_cpu = torch.optim.Adam(model.parameters())
    model(torch.arange(6)).sum().backward()
    on_cpu.step()
    optimizer = torch.optim.Adam(model.cuda().parameters())
    optimizer.load_state_dict(on_cpu.state_dict())
    base = torch.arange(12.0).cuda()
    return {
        "model": model,
        "optimizer": optimizer,
        "base": base,
        "view": base[4:8],
        "half": torch.ones(3, dtype=torch.bfloat16).cuda(),
        "empty": torch.empty(0).cuda(),
        "on_cpu": torch.ones(2),
    }


def devices_of(state):
    """Fails unless the state is whole, and shares what it shared."""
    model, optimizer = state["model"], state["optimizer"]
    assert model[1].weight is model[0].weight is optimizer.param_groups[0]["params"][0]
    assert state["view"].data_ptr() == state["base"].data_ptr() + 16
    assert state["view"].tolist() == [4, 5, 6, 7] and state["half"].tolist() == [1, 1, 1]
    moment = optimizer.state[model[0].weight]["exp_avg"]
    assert moment.cpu().any()
    (device,) = {str(each.device) for each in (model[0].weight, moment, state["base"], state["empty"])}
    return device, str(state["on_cpu"].device)


def own(number):
    return f"cuda:{number % torch.cuda.device_count()}"


def test_an_argument_goes_to_each_workers_own_gpu_and_comes_back():
    state = trained_state()
    job = tg.Gang(2).submit(lambda state: (devices_of(state), state), state)
    for number, (there, back) in enumerate(job.results()):
        assert there == devices_of(back) == (own(number), "cpu")
        assert torch.equal(back["model"][0].weight.cpu(), state["model"][0].weight.cpu())
    assert devices_of(job.results(map_location="cpu")[1][1]) == ("cpu", "cpu")
    assert devices_of(job.result(map_location=torch.device("cuda", 0))[1]) == ("cuda:0", "cuda:0")


def test_the_gangs_map_location_holds_for_an_attached_job_and_a_trial():
    gang = tg.Gang(map_location="cpu")
    job = gang.submit(trained_state)
    assert devices_of(job.result()) == devices_of(tg.attach(job.id).result()) == ("cpu", "cpu")
    pytest.importorskip("optuna")

    def trial(size):
        tg.report(loss=size)
        return torch.ones(size).cuda()

    (only,) = gang.tune(trial, {"size": [2]}, minimize="loss", sampler="grid", show="nothing").trials
    assert (only.result().device.type, only.result(map_location="cuda").device.type) == ("cpu", "cuda")


def test_a_worker_without_a_gpu_takes_a_cuda_argument():
    assert tg.Gang(gpus_per_worker=0).run(devices_of, trained_state()) == ("cpu", "cpu")


def test_a_caller_without_a_gpu_takes_a_result(python):
    job = tg.Gang().submit(lambda: torch.nn.Linear(2, 2).cuda())
    assert job.result().weight.is_cuda
    code = f"import torchgang as tg; print(tg.attach({job.id!r}).result().weight.device)"
    assert python("-c", code, env={"CUDA_VISIBLE_DEVICES": ""}).stdout == "cpu\n"


def test_a_result_that_the_callers_gpu_cannot_take_is_kept():
    job = tg.Gang().submit(lambda: torch.ones(2).cuda())
    with pytest.raises(tg.JobFailed, match=r"result\(map_location='cpu'\) needs no GPU"):
        job.result(map_location="cuda:99")
    assert job.result(map_location="cpu").tolist() == [1, 1]


def test_a_checkpoint_goes_to_each_workers_own_gpu_after_a_restart():
    def train():
        if tg.context().attempt == 0:
            assert tg.save_checkpoint(trained_state())
            if rank() == 0:
                os._exit(1)
            return None
        on_cpu = devices_of(tg.load_checkpoint(map_location="cpu"))
        return on_cpu, torch.cuda.is_initialized(), devices_of(tg.load_checkpoint())

    results = tg.Gang(2, max_restarts=1).submit(train).results()
    assert results == [(("cpu", "cpu"), False, (own(number), "cpu")) for number in range(2)]


def test_each_ranks_part_of_a_dtensor_comes_back_on_its_gpu():
    def train():
        mesh = init_device_mesh("cuda", (2,))
        part = torch.full([2], float(rank())).to(tg.context().device)
        assert tg.save_checkpoint(DTensor.from_local(part, mesh, [Shard(0)]), per_rank=True)
        back = tg.load_checkpoint()
        return str(back.device), str(back.to_local().device), back.to_local().tolist()

    results = tg.Gang(2, backend="auto").submit(train).results()
    assert results == [(own(number), own(number), [number] * 2) for number in range(2)]


def test_a_state_is_filled_on_its_gpu():
    def train():
        mesh, device = init_device_mesh("cuda", (2,)), tg.context().device

        def spread(value):
            return DTensor.from_local(torch.full([2], value).to(device), mesh, [Shard(0)])

        saved = {"part": spread(rank() + 1.0), "new": torch.ones(1).to(device), "host": torch.ones(1)}
        assert tg.save_checkpoint({**saved, "whole": saved["part"]}, per_rank=True)
        state = tg.load_checkpoint(
            into={"part": spread(0.0), "whole": torch.zeros(4).to(device), "new": None}
        )
        devices = str(state["new"].device), str(state["host"].device)
        return state["part"].to_local().tolist(), state["whole"].tolist(), *devices

    job = tg.Gang(2, backend="auto").submit(train)
    assert job.results() == [([number + 1] * 2, [1, 1, 2, 2], own(number), "cpu") for number in range(2)]
    assert job.checkpoint()["part"].device.type == "cpu"


MEASURES = """
    import resource, torch, torchgang as tg

    def peaks():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, torch.cuda.max_memory_allocated()

    def big():
        state, piece = torch.empty(500 << 20, dtype=torch.uint8, device="cuda"), torch.arange(1 << 20).byte()
        for part in state.split(1 << 20):
            part.copy_(piece)
        return state

    def growth(action):
        before = peaks()
        value = action()
        return value, [(after - was) >> 20 for was, after in zip(before, peaks())]

    def work(state):
        received = torch.cuda.max_memory_allocated() >> 20
        layers = [part.clone() for part in state.split(50 << 20)]  # torch.save stages one at a time
        return received, growth(lambda: tg.save_checkpoint(layers))[1], state

    state = big()
    job, sending = growth(lambda: tg.Gang().submit(work, state))
    (received, saving, back), taking = growth(job.result)
    assert back[-300:].tolist() == state[-300:].tolist()
    print([sending, received, saving, taking])
"""


def test_a_500_mb_state_takes_at_most_one_copy_on_the_host_and_none_on_the_gpu(python, write):
    sending, received, saving, taking = json.loads(python(write("measure.py", MEASURES)).stdout)
    print(f"MiB more on (host, GPU): sending {sending}, saving {saving}, taking the result {taking}")
    assert sending[0] < 100 and sending[1] == 0
    assert received == 500
    assert saving[0] < 600 and saving[1] == 0
    assert taking[0] < 600 and taking[1] <= 500  # simulated GPUs have their memory on the host
