"""Spark Connect: the server and its executors are on other hosts, and cannot dial the caller."""

import os
import socket
import time
from pathlib import Path

import lab
import psutil
import pytest
from frames import ShardsFrames
from support import alive, wait_until
from work import TrainsOnShards, training, until_disturbed

import torchgang as tg
from torchgang.compat.pyspark import TorchDistributor
from torchgang.engines import Spark
from torchgang.testing import EngineContract

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def spark():
    from pyspark.sql import SparkSession

    before = dict(os.environ)
    route = f"prohibit {lab.CALLER}/32"
    first, second = lab.nodes()
    with (
        lab.connect_server() as url,
        first.changed(f"route add {route}", f"route del {route}"),
        second.changed(f"route add {route}", f"route del {route}"),
    ):
        session = SparkSession.builder.remote(url).create()
        yield session
        session.stop()
    SparkSession.builder._options.clear()
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


class TestContract(EngineContract, TrainsOnShards):
    @pytest.fixture
    def make_engine(self, spark):
        return lambda: Spark(spark)


class TestConnect(ShardsFrames):
    def test_a_pipeline_fits_saves_and_predicts(self, spark, monkeypatch, capsys):
        super().test_a_pipeline_fits_saves_and_predicts(spark, monkeypatch, capsys)


def test_too_few_slots_are_counted():
    with pytest.raises(tg.PlacementError, match="need 5 Spark task slots at once, but the cluster has 2"):
        tg.Gang(5, on="spark").run(int)


def test_the_driver_cannot_be_a_node():
    with pytest.raises(tg.UsageError, match="Spark Connect runs no code on the driver"):
        tg.Gang(2, on=Spark(include_driver=True)).run(int)


def test_an_agent_that_cannot_start_says_why():
    with pytest.raises(tg.PlacementError, match="no interface ib0"):
        tg.Gang(2, on=Spark(interface="ib0")).run(int)


def test_cancel_stops_running_workers_and_frees_the_slots(spark, nodes):
    job = tg.Gang(2, on="spark").submit(
        lambda: (Path("/tmp/pid").write_text(f"{os.getpid()}."), time.sleep(600))
    )
    marks = [node.tmp / "pid" for node in nodes]
    wait_until(lambda: all(mark.exists() and mark.read_text() for mark in marks))
    workers = [psutil.Process(int(mark.read_text()[:-1])) for mark in marks]
    job.cancel()
    wait_until(lambda: not any(map(alive, workers)), timeout=10)
    assert spark.range(5).count() == 5


def test_the_newest_checkpoint_comes_back_with_no_folder_given(nodes):
    def trial(x):
        tg.save_checkpoint("named", name="best", wait=False)
        return all(tg.save_checkpoint(state) for state in ("first", "x" * (3 << 20))) + x

    study = tg.Gang(2, on="spark").tune(trial, {"x": [1]}, minimize=True, sampler="grid", parallel=1)
    assert study.best_checkpoint == "x" * (3 << 20) and study.best_trial.checkpoint("best") == "named"
    assert not [path for node in nodes for path in node.tmp.glob(f"*checkpoints-{study.best_trial.job_id}")]


@pytest.mark.parametrize("folder", [lab.ROOT / "saved-over-connect", None])
def test_after_a_lost_executor_the_stage_runs_again_and_resumes(nodes, folder):
    gang = tg.Gang(2, on="spark", checkpoint_dir=folder, max_disruptions=2, backend="gloo")
    job = gang.submit(until_disturbed(2))
    next(parent for parent in training(nodes)[0].parents() if parent.name() == "java").kill()
    assert (job.results(), job.status().attempt) == ([("saved", 2)] * 2, 1)


def test_the_distributor_works():
    distributor = TorchDistributor(2, local_mode=False, use_gpu=False)
    assert distributor.is_remote
    assert distributor.run(lambda: (socket.gethostname()[0], os.environ["WORLD_SIZE"])) == ("n", "2")
