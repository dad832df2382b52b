"""Classic Spark: a standalone cluster, with the driver on the caller's host."""

import contextlib
import functools
import io
import os
import re
import signal
import socket
import time
from pathlib import Path
from typing import ClassVar

import lab
import lab_gpus
import psutil
import pytest
from support import ALL_REDUCE, alive, wait_until
from work import TrainsOnShards, training, until_disturbed, where

import torchgang as tg
from torchgang.engines import Spark
from torchgang.testing import EngineContract

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="class")
def spark(request):
    session = lab.spark_session(getattr(request.cls, "executors", 2), **getattr(request.cls, "settings", {}))
    yield session
    session.stop()


def sleeper():
    return lambda: (print(os.getpid(), socket.gethostname()), time.sleep(600))


def active_jobs(spark):
    return list(spark.sparkContext.statusTracker().getActiveJobsIds())


class Interrupting(io.StringIO):
    """Ctrl-C comes as the first output is shown."""

    def write(self, text):
        if not self.tell():
            super().write(text)
            signal.raise_signal(signal.SIGINT)


@pytest.mark.usefixtures("spark")
class TestStandalone(EngineContract, TrainsOnShards):
    settings: ClassVar = {"spark.driver.maxResultSize": "1m"}

    @pytest.fixture
    def make_engine(self):
        conf = {**lab.spark_settings(), "spark.driver.host": lab.CALLER}
        return functools.partial(Spark, master=lab.spark_master(), conf=conf)

    def test_each_task_is_a_node_and_the_slots_are_given_back(self, spark):
        results = tg.Gang(2, on="spark").submit(where()).results()
        assert sorted(result[:2] for result in results) == [("n1", 2), ("n2", 2)]
        assert not [name for name in results[0][2] if "SECRET" in name]
        wait_until(lambda: not active_jobs(spark), timeout=10)

    def test_too_few_slots_names_the_ways_out_and_they_work(self):
        with pytest.raises(tg.PlacementError) as raised:
            tg.Gang(4, on="spark").run(print)
        assert "4 workers need 4 Spark task slots at once, but the cluster has 2" in str(raised.value)
        assert "include_driver=True" in str(raised.value) and "fractional cpus_per_worker" in str(
            raised.value
        )
        results = tg.Gang(4, on="spark", cpus_per_worker=0.5).submit(where()).results()
        assert [(total, env["LOCAL_RANK"]) for _, total, env in results] == [(4, "0"), (4, "1")] * 2

    def test_results_are_not_limited_by_max_result_size(self):
        data = os.urandom(40_000_000)
        assert tg.Gang(1, on="spark").run(lambda data: data[::-1], data) == data[::-1]

    def test_a_block_holds_the_slots_and_another_job_says_that_it_waits(self, spark):
        with tg.Gang(2, on="spark") as gang:
            gang.options(workers=1).run(int)
            assert gang.run(where())[1] == 2  # the pool grows
            waiting = tg.Gang(2, on="spark").submit(int)
            wait_until(lambda: waiting.status().reason == "waiting for Spark to start 2 tasks at once")
            assert len(active_jobs(spark)) == 3
            waiting.cancel()
            wait_until(lambda: len(active_jobs(spark)) == 2)
            with pytest.raises(tg.PlacementError, match=r"did not start within 1 s"):
                tg.Gang(1, on=Spark(start_timeout=1)).run(int)
        assert spark.range(5).count() == 5

    def test_an_interrupt_frees_the_slots(self, spark):
        job = tg.Gang(2, on="spark").submit(sleeper())
        wait_until(lambda: job.logs().count("\n") == 2)
        with pytest.raises(KeyboardInterrupt), contextlib.redirect_stdout(Interrupting()):
            job.wait()
        assert job.status().state == "cancelled"
        wait_until(lambda: not active_jobs(spark), timeout=10)

    def test_a_stage_that_is_cancelled_in_spark_ends_the_job_and_its_workers(self, spark):
        job = tg.Gang(2, on="spark").submit(sleeper())
        wait_until(lambda: job.logs().count("\n") == 2)
        workers = [psutil.Process(int(job.logs(rank).split()[0])) for rank in range(2)]
        spark.sparkContext.cancelAllJobs()
        with pytest.raises(tg.JobFailed) as raised:
            job.result()
        assert raised.value.kind == "node_lost"
        wait_until(lambda: not any(map(alive, workers)), timeout=10)

    def test_an_agent_that_cannot_start_says_why(self, nodes):
        with pytest.raises(tg.PlacementError, match=r"n\d: /no/python cannot be run .*`python` option"):
            tg.Gang(2, on=Spark(python="/no/python")).run(int)
        rule = "ipproto tcp dport 29700-29710 prohibit"
        with (
            nodes[1].changed(f"rule add {rule}", f"rule del {rule}"),
            pytest.raises(tg.PlacementError) as raised,
        ):
            tg.Gang(2, on=Spark(ports=(29700, 29710))).run(int)
        assert re.search(
            r"n2: it cannot reach the controller on port 297\d\d\. Tried 10.77.0.1 \(", str(raised.value)
        )

    def test_a_captured_session_is_named(self, spark):
        with pytest.raises(tg.UsageError, match=r"`spark.*\(a variable that <lambda> captures\)"):
            tg.Gang(2).run(lambda: spark.range(3).count())

    def test_the_command_line(self, write, cli):
        write("train.py", ALL_REDUCE)
        settings = {**lab.spark_settings(), "spark.driver.host": lab.CALLER}
        options = [f"-oconf.{name}={value}" for name, value in settings.items()]
        done = cli("--on=spark", "-o", f"master={lab.spark_master()}", *options, "--nnodes=2", "train.py")
        assert sorted(re.findall(r"rank \d of.*", done.stdout)) == [f"rank {n} of 2: 3" for n in range(2)]

    @pytest.mark.parametrize("workers", [2, (1, 2)])
    def test_after_a_lost_executor_the_job_is_placed_again_and_resumes(self, workers, nodes):
        job = tg.Gang(workers, on="spark", max_disruptions=1, backend="gloo").submit(until_disturbed(2))
        next(parent for parent in training(nodes)[0].parents() if parent.name() == "java").kill()
        assert job.results() == [("saved", 2)] * 2

    def test_a_lost_executor_is_a_lost_node(self):
        job = tg.Gang(2, on="spark").submit(sleeper())
        wait_until(lambda: job.logs().count("\n") == 2)
        workers = [psutil.Process(int(job.logs(rank).split()[0])) for rank in range(2)]
        next(parent for parent in workers[1].parents() if parent.name() == "java").kill()
        with pytest.raises(tg.JobFailed) as raised:
            job.result()
        assert (raised.value.kind, raised.value.host) == ("node_lost", job.logs(1).split()[1])
        wait_until(lambda: not any(map(alive, workers)), timeout=10)


@pytest.mark.usefixtures("spark")
class TestGpus:
    settings: ClassVar = {"spark.executor.resource.gpu.amount": 2, "spark.task.resource.gpu.amount": 2}

    def test_they_come_from_the_tasks_resources(self):
        results = tg.Gang(4, on="spark", gpus_per_worker=1).submit(where()).results()
        for host, _, env in results:
            assert sorted(env["CUDA_VISIBLE_DEVICES"].split(",")) == [f"{host}-a", f"{host}-b"]
        assert [env["TORCHGANG_DEVICE"] for _, _, env in results] == ["cuda:0", "cuda:1"] * 2

    def test_each_worker_has_one_of_them(self):
        found = lab_gpus.placed(tg.engines.Spark(python=lab_gpus.python(2)), 4, gpus_per_worker=1)
        assert found == ([("n1", 0), ("n1", 1), ("n2", 0), ("n2", 1)], "nccl")

    def test_more_than_a_task_has_names_the_setting(self):
        with pytest.raises(tg.PlacementError, match=r"needs 4, but spark.task.resource.gpu.amount is 2"):
            tg.Gang(1, on="spark", gpus_per_worker=4).run(int)

    def test_the_distributor_gives_each_task_as_many_processes_as_gpus(self):
        from torchgang.compat.pyspark import TorchDistributor

        distributor = TorchDistributor(4, local_mode=False)
        _, total, env = distributor.run(where())
        assert (distributor.num_tasks, total, env["LOCAL_WORLD_SIZE"]) == (2, 4, "2")
        with pytest.raises(RuntimeError, match="multiple"):
            TorchDistributor(3, local_mode=False)


@pytest.mark.usefixtures("spark")
class TestDynamicAllocation:
    settings: ClassVar = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.dynamicAllocation.maxExecutors": 2,
    }

    def test_the_job_gets_its_executors(self):
        assert tg.Gang(2, on="spark").run(where())[1] == 2

    def test_more_than_it_allows_names_the_setting(self):
        with pytest.raises(
            tg.PlacementError, match=r"need 3 .*spark.dynamicAllocation.maxExecutors allows 2"
        ):
            tg.Gang(3, on="spark").run(int)


@pytest.mark.usefixtures("spark")
class TestOneSingleCoreWorker:
    executors = 1

    def test_spark_says_two_slots_but_there_is_one(self, spark):
        assert spark.sparkContext.defaultParallelism == 2
        with pytest.raises(tg.PlacementError, match="need 2 Spark task slots at once, but the cluster has 1"):
            tg.Gang(2, on="spark").run(int)

    def test_digits_train_on_driver_and_worker_as_they_do_locally(self, write, python):
        example = Path(__file__).parents[2] / "examples/digits.py"
        write("digits.py", example.read_text())
        write(
            "on_spark.py",
            f"""
            import digits, torchgang as tg
            conf = { ({**lab.spark_settings(executors=1), "spark.driver.host": lab.CALLER})!r}
            digits.main(tg.engines.Spark(master={lab.spark_master()!r}, conf=conf, include_driver=True))
            """,
        )
        here, there = python("digits.py").stdout, python("on_spark.py").stdout
        assert re.search(r"rank 0 trains on localhost", there) and re.search(r"rank 1 trains on n\d", there)
        accuracies = re.findall(r"test accuracy ([\d.]+)%", there)
        assert len(accuracies) == 2 and accuracies == re.findall(r"test accuracy ([\d.]+)%", here)


def test_a_local_master_packs_or_refuses():
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    try:
        with pytest.raises(tg.PlacementError, match="need 4 Spark task slots at once, but the cluster has 2"):
            tg.Gang(4, on="spark").run(int)
        _, total, env = tg.Gang(4, on="spark", workers_per_node=2).run(where())
        assert (total, env["MASTER_ADDR"]) == (4, "127.0.0.1")
    finally:
        spark.stop()


def test_ctrl_c_acts_at_once_while_spark_starts(write, start):
    """The signal comes as the JVM is forked, where Python may drop the interrupt."""
    command = start("-m", "torchgang", "run", "--on=spark", "-omaster=local[1]", write("train.py", ""))
    wait_until(lambda: command.children(), timeout=60)
    launchers = command.children(recursive=True)
    command.send_signal(signal.SIGINT)
    code = command.wait(5)
    said = command.communicate(timeout=60)[1].decode()
    assert code == 128 + signal.SIGINT and "stopped by SIGINT" in said, said
    assert not psutil.wait_procs(launchers, timeout=60)[1]


@pytest.mark.parametrize("waits_for", ["its JVM", "the master"])
def test_ctrl_c_acts_at_once_while_the_command_starts_spark(waits_for, write, start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        master = f"-omaster=spark://127.0.0.1:{silent.getsockname()[1]}"
        words = ["run", "--on=spark", master, "-oconf.spark.ui.enabled=false", write("a.py", "")]
        command = start("-m", "torchgang", *words, env={"TORCHGANG_HOME": str(tmp_path / "home")})
        wait_until(command.children)
        with silent.accept()[0] if waits_for == "the master" else contextlib.nullcontext():
            time.sleep(0.5)
            started = command.children(recursive=True)
            command.send_signal(signal.SIGINT)
            assert command.wait(5) == 128 + signal.SIGINT
            wait_until(lambda: not any(map(alive, started)), timeout=10)
    assert b"torchgang: stopped by SIGINT" in command.communicate()[1]
    assert not list(tmp_path.glob("home/jobs/*"))
