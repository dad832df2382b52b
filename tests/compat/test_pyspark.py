"""`torchgang.compat.pyspark` in local mode, with no session."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import rank, sum_of_ranks

from torchgang.compat.pyspark import DeepspeedTorchDistributor, TorchDistributor


def test_the_documented_function_example():
    def train(learning_rate, *, width):
        import torch

        assert not torch.distributed.is_initialized()
        torch.distributed.init_process_group(backend="gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, 1))
        total = sum_of_ranks()
        torch.distributed.destroy_process_group()
        return model, learning_rate, rank(), total

    distributor = TorchDistributor(num_processes=2, local_mode=True, use_gpu=False)
    model, *rest = distributor.run(train, 1e-3, width=3)
    assert (model.in_features, rest, distributor.spark) == (3, [1e-3, 0, 3], None)


def test_a_script_speaks_on_stdout_and_its_failure_raises(write, capsys):
    write("train.py", "import sys\nprint(sys.argv[1:], file=sys.stderr)\nsys.exit(int(sys.argv[1]))")
    distributor = TorchDistributor(use_gpu=False)
    assert distributor.run("train.py", 0, None) is None
    assert capsys.readouterr().out == "['0', 'None']\n"
    with pytest.raises(RuntimeError, match="exited with code 3"):
        distributor.run("train.py", 3)
    with pytest.raises(ValueError, match="no keyword arguments"):
        distributor.run("train.py", lr=1)


def test_the_count_is_cut_to_the_gpus(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    distributor = TorchDistributor(3)
    assert distributor.input_params == {
        "num_processes": 2,
        "local_mode": True,
        "use_gpu": True,
        "num_tasks": 2,
    }
    assert [record.name for record in caplog.records] == ["TorchDistributor"]
    assert distributor.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) == "5,7"


def test_wrong_requests(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ValueError, match="positive"):
        TorchDistributor(0, use_gpu=False)
    with pytest.raises(RuntimeError, match="no GPU on the driver"):
        TorchDistributor(1)
    with pytest.raises(RuntimeError, match="needs an active SparkSession"):
        TorchDistributor(1, local_mode=False, use_gpu=False)


def test_deepspeeds_arguments(write, capsys):
    def read_config():
        return os.environ["WORLD_SIZE"], sys.argv[1:3], json.loads(Path(sys.argv[3]).read_text())

    distributor = DeepspeedTorchDistributor(numGpus=1, nnodes=2, useGpu=False, deepspeedConfig={"a": 1})
    assert distributor.run(read_config) == ("2", ["--deepspeed", "--deepspeed_config"], {"a": 1})
    write("train.py", "import sys; print(sys.argv[1:])")
    DeepspeedTorchDistributor(useGpu=False).run("train.py", "x")
    DeepspeedTorchDistributor(useGpu=False, deepspeedConfig="c.json").run("train.py")
    assert (
        capsys.readouterr().out == "['x', '--deepspeed']\n['--deepspeed', '--deepspeed_config', 'c.json']\n"
    )
