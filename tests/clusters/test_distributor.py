"""`torchgang.compat.pyspark` with a session. tests/compat/test_pyspark.py has what needs none."""

import json
import os
import sys

import lab
import pytest
from support import wait_until

from torchgang.compat import pyspark as compat
from torchgang.compat.pyspark import DeepspeedTorchDistributor, TorchDistributor

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def spark():
    session = lab.spark_session()
    yield session
    session.stop()


@pytest.fixture
def settings(spark):
    """Those that only the constructor reads. The cluster itself stays as it is."""
    conf, changed = spark.sparkContext._conf, []
    yield lambda name, value: (changed.append(name), conf.set(name, value))
    for name in changed:
        conf._jconf.remove(name)


def lightning_example():
    def train(nodes):
        import torch
        from pytorch_lightning import LightningModule, Trainer

        class Model(LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = Trainer(accelerator="cpu", devices=1, num_nodes=nodes, strategy="ddp", max_epochs=1)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))
        return trainer

    return train


@pytest.mark.parametrize(
    "arguments", [(2, True, False), (3, False, False), (0, True, False), (1, True, True), (1, False, True)]
)
def test_the_constructor_agrees_with_pysparks(arguments):
    from pyspark.ml.torch.distributor import TorchDistributor as Original

    def seen(kind):
        try:
            made = kind(*arguments)
        except (ValueError, RuntimeError) as error:
            words = [word for word in ("positive", "unset", "driver") if word in str(error)]
            return isinstance(error, ValueError), words
        names = ["input_params", "num_tasks", "spark", "ssl_conf", "is_remote", "is_spark_local_master"]
        return [made.logger.name, *(getattr(made, name) for name in names)]

    assert seen(TorchDistributor) == seen(Original)
    assert not issubclass(TorchDistributor, Original)


def test_a_fraction_of_a_gpu_is_a_value_error(settings):
    settings("spark.task.resource.gpu.amount", "0.5")
    with pytest.raises(ValueError, match="whole GPU"):
        TorchDistributor(2, local_mode=False)


@pytest.mark.parametrize("kind", [TorchDistributor, DeepspeedTorchDistributor])
def test_an_encrypted_cluster_is_refused_unless_told(kind, settings, caplog):
    settings("spark.ssl.enabled", "TRUE")
    distributor = TorchDistributor(1, False, False) if kind is TorchDistributor else kind(1, 1, False, False)
    with pytest.raises(RuntimeError, match=f"encryption.*{distributor.ssl_conf}"):
        distributor.run(int)
    settings(distributor.ssl_conf, "True")
    distributor._check_encryption()
    assert "in the clear" in caplog.text


def test_local_mode_says_once_that_executors_idle(spark, caplog, monkeypatch):
    monkeypatch.setattr(compat, "_said_that_executors_idle", False)
    wait_until(lambda: spark.sparkContext._jsc.sc().getExecutorIds().size())
    assert [TorchDistributor(2, use_gpu=False).run(int, "7") for _ in range(2)] == [7, 7]
    assert caplog.text.count("executors sit idle") == 1


def test_a_script_runs_on_the_executors_and_its_failure_raises(write, capsys):
    script = write(
        "elsewhere/train.py",
        """
        import os, sys
        names = ["NODE_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES"]
        print(sys.argv[1:], [os.environ[name] for name in names], file=sys.stderr)
        assert os.environ["PYSPARK_TORCH_DISTRIBUTOR_RDZV_ID"]
        assert "fail" not in sys.argv, "as asked"
        """,
    )
    distributor = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False)
    assert distributor.run(str(script), "--learning-rate=1e-3", 5) is None
    assert "['--learning-rate=1e-3', '5'] ['1', '1', '']" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="AssertionError: as asked"):
        distributor.run(str(script), "fail")


def test_deepspeeds_config_and_the_tracking_token_reach_the_executors(monkeypatch):
    def train():
        with open(sys.argv[-1]) as config:
            return sys.argv[1:3], json.load(config), os.environ["DATABRICKS_TOKEN"]

    monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
    monkeypatch.setenv("TORCHGANG_MAX_CODE", "1MB")
    with open("large.bin", "wb") as file:  # it must not stand in the way, as there is no `code` option
        file.truncate(2_000_000)
    distributor = DeepspeedTorchDistributor(1, 2, localMode=False, useGpu=False, deepspeedConfig={"zero": 1})
    assert distributor.run(train) == (["--deepspeed", "--deepspeed_config"], {"zero": 1}, "made-up")


def test_the_lightning_example_works_on_the_executors():
    trainer = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False).run(lightning_example(), 2)
    assert trainer.global_step == 4  # eight samples, shared by two ranks


def test_the_lightning_example_says_what_to_change_in_local_mode():
    with pytest.raises(RuntimeError, match=r"Lightning needs Trainer\(devices=2, num_nodes=1\)"):
        TorchDistributor(num_processes=2, local_mode=True, use_gpu=False).run(lightning_example(), 2)
