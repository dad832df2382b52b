"""Starting and stopping workers that use CUDA. These run on real cards and in simulation."""

import os

import pytest
import torch
import torch.distributed as dist
from support import lineage

import torchgang as tg
import torchgang.compat.multiprocessing as mp
from torchgang._os.devices import cuda_has_started


def copy_through_the_gpu():
    return torch.ones(2).cuda().tolist()


def test_warm_workers_start_after_the_caller_has_used_cuda():
    copy_through_the_gpu()
    first, second = (tg.Gang().run(lambda: (copy_through_the_gpu(), lineage()[1])) for _ in range(2))
    assert first == second and first[0] == [1, 1]
    results = mp.SimpleQueue()
    mp.start_processes(lambda rank: results.put(copy_through_the_gpu()), start_method="fork")
    assert results.get() == [1, 1]


def test_steps_brings_cuda_tensors_back_to_each_ranks_own_gpu():
    def work():
        model, values = torch.nn.Linear(2, 2).cuda(), {}
        for step in tg.steps(range(2), model, values):
            model.bias.data.copy_(torch.tensor([step, 7.0]))
            values["step"] = torch.tensor([step]).cuda()
        dist.barrier()
        return model.bias.tolist(), values["step"].tolist(), str(values["step"].device), "step" in locals()

    workers = min(2, torch.cuda.device_count())
    gang = tg.Gang(workers, gpus_per_worker=1, backend="nccl", checkpoint_dir="saved")
    for has_trained in (True, False):
        assert gang.submit(work).results() == [
            ([1, 7], [1], f"cuda:{n}", has_trained) for n in range(workers)
        ]


def test_gloo_does_not_start_cuda():
    def work():
        dist.barrier()
        return torch.cuda.is_initialized()

    assert tg.Gang(2, backend="gloo").submit(work).results() == [False, False]
    assert tg.Gang().run(lambda: (cuda_has_started(), copy_through_the_gpu() and cuda_has_started())) == (
        False,
        True,
    )


@pytest.mark.parametrize("use", ["is_available", "init"])
def test_a_preload_that_starts_cuda_is_left_out(write, tmp_path, capfd, use):
    write("eager/eager.py", f"import torch; torch.cuda.{use}()")
    path = os.pathsep.join([str(tmp_path / "eager"), os.environ.get("PYTHONPATH", "")])
    gang = tg.Gang(env={"TORCHGANG_PRELOAD": "eager,colorsys", "PYTHONPATH": path})

    def work():
        import sys

        return copy_through_the_gpu(), "eager" in sys.modules, "colorsys" in sys.modules

    assert gang.run(work) == gang.run(work) == ([1, 1], False, True)
    assert capfd.readouterr().err.count("importing eager starts CUDA") == 1


def test_variables_that_come_too_late_are_pointed_out():
    def work():
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64"
        copy_through_the_gpu()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return torch.cuda.device_count()

    job = tg.Gang().submit(work)
    assert job.result() == 1
    assert job.logs().count("CUDA_VISIBLE_DEVICES is read when CUDA starts") == 1
    assert "PYTORCH_CUDA_ALLOC_CONF is read when torch is imported" in job.logs()


def test_more_than_the_gpu_holds_is_out_of_memory():
    with pytest.raises(tg.JobFailed, match="on its GPU") as failed:
        tg.Gang().run(lambda: torch.empty(1 << 42, dtype=torch.uint8, device="cuda"))
    assert failed.value.kind == "out_of_memory"
    assert isinstance(failed.value.__cause__, torch.cuda.OutOfMemoryError)


def test_more_workers_than_gpus_are_refused_before_any_starts():
    workers = torch.cuda.device_count() + 1
    with pytest.raises(tg.PlacementError, match=f"need {workers} GPUs, but .* {workers - 1}"):
        tg.Gang(workers, gpus_per_worker=1).run(print)
    with pytest.raises(tg.PlacementError, match=f"NCCL needs a GPU for each of its {workers} workers"):
        tg.Gang(workers, backend="nccl").run(print)


def test_nccls_groups_outwait_hang_timeout_and_carry_objects():
    def work():
        groups, names = (dist.group.WORLD, dist.new_group()), [None]
        dist.all_gather_object(names, dist.get_backend())
        dist.barrier()
        limits = [group._get_backend(torch.device("cuda")).options._timeout for group in groups]
        dist.destroy_process_group()
        return names, [limit.total_seconds() for limit in limits]

    assert tg.Gang(backend="nccl", hang_timeout=3600).run(work) == (["nccl"], [5400, 5400])
