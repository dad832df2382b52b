"""Databricks, as far as real Spark, MLflow, FUSE and Jupyter can be set up to behave like it."""

import json
import os
import re
import shutil
import socket
import time
from pathlib import Path

import lab
import lab_databricks as databricks
import lab_mlflow
import pytest
from lab_databricks import execute
from support import alive, wait_until
from work import training, until_disturbed

import torchgang as tg
from torchgang.compat.horovod import HorovodRunner
from torchgang.compat.pyspark import TorchDistributor
from torchgang.engines import Spark

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def mounted(nodes):
    with databricks.volume(lab.ROOT / "bucket", lab.ROOT / "volume", nodes) as path:
        yield path


@pytest.fixture
def volume(mounted, tmp_path):
    (mounted / tmp_path.name).mkdir()
    return mounted / tmp_path.name


def cold_gang(workers, **options):
    """Its workers import torch only if they use it, which saves seconds."""
    return tg.Gang(workers, warm=False, **options)


def host():
    return lambda: socket.gethostname()


def reason_of(job):
    return wait_until(lambda: job.status().reason)


def test_a_profiles_token_reaches_the_workers_although_mlflow_is_not_imported(write, python):
    profiles = write("profiles", "[lab]\nhost = https://lab.invalid\ntoken = made-up\n")
    script = write(
        "caller.py",
        """
        import os, torchgang as tg
        print(tg.Gang(warm=False).run(lambda: os.environ["DATABRICKS_TOKEN"]))
        """,
    )
    env = {"MLFLOW_TRACKING_URI": "databricks://lab", "DATABRICKS_CONFIG_FILE": str(profiles)}
    assert python(script, env=env).stdout == "made-up\n"


class TestVolume:
    def test_it_cannot_append_or_write_at_random(self, volume):
        with (volume / "file").open("wb", buffering=0) as file:
            file.write(b"whole")
            with pytest.raises(OSError, match="not supported"):
                os.pwrite(file.fileno(), b"W", 0)
        with pytest.raises(OSError, match="not supported"):
            (volume / "file").open("ab")
        assert (volume / "file").read_text() == "whole"

    def test_checkpoints_are_kept_pruned_and_resumed(self, volume):
        def count():
            start = tg.load_checkpoint() or 0
            return start, [tg.save_checkpoint(start + step) for step in (1, 2, 3)]

        gang = tg.Gang(1, checkpoint_dir=volume / "saved", keep_checkpoints=2)
        assert [gang.run(count), gang.run(count)] == [(0, [True] * 3), (3, [True] * 3)]
        assert sorted(os.listdir(volume / "saved")) == ["torchgang-000005", "torchgang-000006"]

    def test_tensorboard_gets_every_report(self, volume, capsys):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        def train():
            for step in range(1200):
                tg.report(loss=step)

        tg.Gang(1, log_to=f"tensorboard:{volume}").run(train)
        (folder,) = volume.iterdir()
        found = EventAccumulator(str(folder)).Reload()
        assert [each.value for each in found.Scalars("loss")] == list(range(1200))
        assert found.Tensors("outcome")[0].tensor_proto.string_val == [b"succeeded"]
        assert "cannot be written" not in capsys.readouterr().err

    def test_records_go_to_a_disk_and_the_user_is_told(self, volume, monkeypatch):
        monkeypatch.setenv("TORCHGANG_HOME", str(volume / "home"))
        monkeypatch.setattr("torchgang._records.spare_home._folder", None)
        with pytest.warns(RuntimeWarning, match="cannot be appended to.*Set TORCHGANG_HOME"):
            job = tg.Gang(1).submit(lambda: (print("first", flush=True), print("second"), bytes(3 << 20))[2])
            study = tg.Gang(1).tune(lambda x: x, {"x": [1, 2]}, minimize=True, sampler="grid", parallel=1)
        assert (len(job.result()), job.logs(), study.best_value) == (3 << 20, "first\nsecond\n", 1)
        with pytest.raises(tg.UsageError, match=r"detached job .*cannot be appended to"):
            tg.Gang(1, detach=True).submit(int)
        assert not os.listdir(volume)

    @pytest.mark.parametrize("form", ["{}/search", "{}/search.db", "sqlite:///{}/search.db"])
    def test_a_search_is_refused_but_its_copy_can_be_read(self, form, volume, tmp_path, python):
        def search(folder):
            gang, options = tg.Gang(1, checkpoint_dir=volume / "saved"), {"minimize": True, "sampler": "grid"}
            return gang.tune(
                lambda x: tg.save_checkpoint(x) * x, {"x": [7]}, storage=form.format(folder), **options
            )

        refusal = "cannot be appended to.* Give a folder on a disk"
        with pytest.raises(tg.UsageError, match=refusal):
            search(volume)
        assert not os.listdir(volume)
        assert search(tmp_path).best_value == 7
        shutil.copytree(tmp_path, lab.ROOT / "bucket" / volume.name, dirs_exist_ok=True)
        python("-m", "torchgang", "report", form.format(volume), "-o", volume / "page.html")
        assert "<html" in (volume / "page.html").read_text()
        with pytest.raises(tg.UsageError, match=refusal):
            search(volume)

    def test_other_logs_that_would_be_lost_are_refused(self, volume, write, cli):
        from torchgang.compat import ray_tune

        done = cli(f"--log-dir={volume}", "--tee=3", write("train.py", "print(1)"), code=2)
        assert "cannot be appended to" in done.stderr
        with pytest.raises(tg.UsageError, match=r"local_dir=.*cannot be appended to"):
            ray_tune.run(lambda config: None, local_dir=str(volume))


@pytest.fixture(scope="class")
def shared():
    cluster = databricks.Cluster(**{"spark.scheduler.mode": "FAIR"})
    yield cluster
    cluster.spark.stop()


@pytest.fixture
def cluster(shared):
    shared.resize(2)
    context = shared.spark.sparkContext
    yield shared
    context.cancelAllJobs()  # a test that fails must not keep the slots
    shared.tag(clusterScalingType=None, clusterMaxWorkers=None, clusterWorkers=None)


@pytest.fixture
def autoscaling(cluster):
    cluster.tag(clusterScalingType="autoscaling", clusterMaxWorkers=2)
    cluster.resize(1)
    return cluster


class TestCluster:
    def test_the_stage_has_the_callers_pool_and_group_and_is_cancelled_alone(self, cluster):
        context = cluster.spark.sparkContext
        context.setLocalProperty("spark.scheduler.pool", "training")
        context.setJobGroup("cell", "a notebook's cell")
        try:
            first, second = (
                cold_gang(1, on="spark").submit(lambda: (print("up"), time.sleep(600))) for _ in "12"
            )
        finally:
            context._jsc.sc().getLocalProperties().clear()
        wait_until(lambda: first.logs() and second.logs())
        assert context._jsc.sc().getPoolForName("training").get().runningTasks() == 2
        assert len(context.statusTracker().getJobIdsForGroup("cell")) == 2

        context.setJobGroup("cell", "a notebook's cell")
        waiting = cold_gang(1, on="spark").submit(int)
        context._jsc.sc().getLocalProperties().clear()
        wait_until(lambda: len(context.statusTracker().getActiveJobsIds()) == 3)
        waiting.cancel()
        wait_until(lambda: len(context.statusTracker().getActiveJobsIds()) == 2)
        assert (first.status().state, second.status().state) == ("running", "running")

        context.cancelJobGroup("cell")
        assert (first.wait().state, second.wait().state) == ("failed", "failed")

    def test_outputs_come_back_to_a_volume(self, cluster, volume, monkeypatch):
        monkeypatch.chdir(volume)
        cold_gang(1, on="spark", outputs="model.pt").run(lambda: Path("model.pt").write_text("weights"))
        assert [(path.name, path.read_text()) for path in volume.iterdir()] == [("model.pt", "weights")]

    def test_a_session_that_withholds_its_context_names_the_access_mode(self, cluster, monkeypatch):
        def withheld(session):
            raise RuntimeError("Method sc() is not whitelisted")

        monkeypatch.setattr(type(cluster.spark), "sparkContext", property(withheld))
        with pytest.raises(tg.PlacementError, match=r"not whitelisted.*dedicated access mode"):
            cold_gang(1, on=Spark(cluster.spark)).run(int)

    def test_serverless_runs_a_job_or_names_the_access_mode(self, cluster, monkeypatch):
        with databricks.serverless() as (port, refused), databricks.connect_session(port) as session:
            with pytest.raises(Exception, match="CONFIG_NOT_AVAILABLE"):
                session.conf.get("spark.task.cpus", None)
            monkeypatch.setattr("pyspark.sql.SparkSession.active", lambda: session)
            assert sorted(cold_gang(2, on="spark").submit(host()).results()) == ["n1", "n2"]
            assert HorovodRunner(np=1).run(host()) in ("n1", "n2")
            distributor = TorchDistributor(1, local_mode=False, use_gpu=False)
            assert (distributor.is_remote, distributor.num_tasks) == (True, 1)

            advice = "dedicated access mode, or on='local'"
            with pytest.raises(tg.PlacementError, match=f"no GPU.*{advice}"):
                cold_gang(1, on="spark", gpus_per_worker=1).run(int)
            with pytest.raises(tg.PlacementError, match=f"no GPU.*{advice}"):
                TorchDistributor(1, local_mode=False)
            with pytest.raises(tg.UsageError, match=f"include_driver.*{advice}"):
                cold_gang(1, on=Spark(include_driver=True)).run(int)
            refused.append("is_barrier: true")
            with pytest.raises(tg.PlacementError, match=f"not supported.*{advice}"):
                cold_gang(1, on="spark").run(int)

    def test_over_connect_the_callers_tag_reaches_the_job(self, cluster, nodes):
        with databricks.connect_session() as session:
            session.addTag("cell")
            job = cold_gang(1, on=Spark(session)).submit(
                lambda: (Path("/tmp/tagged").touch(), time.sleep(600))
            )
            wait_until(lambda: any((node.tmp / "tagged").exists() for node in nodes))
            assert session.interruptTag("cell")
            assert job.wait().state == "failed"

    def test_autoscaling_grows_for_a_job_and_has_a_limit(self, autoscaling):
        with pytest.raises(tg.PlacementError, match=r"need 3 .* but autoscaling to 2 workers allows 2"):
            cold_gang(3, on="spark").run(int)
        job = cold_gang(2, on="spark").submit(host())
        assert reason_of(job).endswith("has 1 slot so far, and autoscaling to 2 workers may add executors")
        autoscaling.grow_on_demand()
        assert len(job.results()) == 2

    def test_with_autoscaling_a_lost_worker_is_replaced_alone(self, cluster, nodes, volume):
        cluster.tag(clusterScalingType="autoscaling", clusterMaxWorkers=2)
        gang = cold_gang(2, on="spark", max_disruptions=1, backend="gloo", checkpoint_dir=volume)
        with gang:
            # Within a pool the older stage comes first, so its retried task gets the new executor.
            cluster.spark.sparkContext.setLocalProperty("spark.scheduler.pool", "training")
            job = gang.submit(until_disturbed(2))
            cluster.spark.sparkContext.setLocalProperty("spark.scheduler.pool", None)
            lost, survivor = training(nodes)
            tracker = cluster.spark.sparkContext.statusTracker()
            (first_stage,) = tracker.getActiveStageIds()
            agent = [parent for parent in survivor.parents() if "remote-agent" in parent.cmdline()][-1]
            next(parent for parent in lost.parents() if parent.name() == "java").kill()
            assert (job.results(), job.status().attempt) == ([("saved", 2)] * 2, 1)
            # Spark retries the lost task too, and would abort the stage if that kept failing.
            wait_until(lambda: tracker.getStageInfo(first_stage).numCompletedTasks or not alive(agent))
            assert alive(agent)

    def test_over_connect_autoscaling_grows_too(self, autoscaling, volume, monkeypatch):
        def save():
            return tg.save_checkpoint("kept"), os.environ["MLFLOW_TRACKING_TOKEN"]

        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "expires while it waits")
        with databricks.connect_session() as session:
            with pytest.raises(tg.PlacementError, match=r"within 1 s.*`start_timeout`"):
                cold_gang(2, on=Spark(session, start_timeout=1)).run(int)
            job = cold_gang(2, on=Spark(session), checkpoint_dir=volume).submit(save)
            assert reason_of(job).endswith("autoscaling to 2 workers may add executors")
            monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "fresh")
            autoscaling.grow_on_demand()
            assert job.result() == (True, "fresh")
        assert os.listdir(volume) == ["torchgang-000001"]

    def test_workers_that_are_late_are_waited_for(self, cluster):
        cluster.resize(0)
        waiting = cold_gang(2, on="spark").submit(int)
        assert reason_of(waiting).endswith("has 0 slots so far, and spark.cores.max asks for more executors")
        waiting.cancel()

        cluster.tag(clusterScalingType="fixed_size", clusterWorkers=1)
        job = cold_gang(2, on=Spark(include_driver=True)).submit(host())
        assert reason_of(job).endswith("has 0 slots so far, and its size of 1 worker asks for more executors")
        cluster.resize(1)
        driver, worker = job.results()
        assert driver == socket.gethostname() and worker in ("n1", "n2")

    def test_added_files_stay_but_added_modules_travel(self, cluster, tmp_path_factory):
        folder = tmp_path_factory.mktemp("added")
        with (folder / "weights.bin").open("wb") as file:
            file.truncate(101_000_000)
        (folder / "added_helper.py").write_text("ANSWER = 42")
        cluster.spark.sparkContext.addFile(str(folder / "weights.bin"))
        cluster.spark.sparkContext.addPyFile(str(folder / "added_helper.py"))
        assert cold_gang(1, on="spark").run(lambda: __import__("added_helper").ANSWER) == 42


@pytest.fixture(scope="class")
def token_file(mounted):
    (path := lab.ROOT / "token").write_text("made-up-1")
    return path


@pytest.fixture(scope="class")
def kernel(mounted, token_file, tmp_path_factory):
    with (
        lab_mlflow.server(tmp_path_factory.mktemp("mlflow")),
        databricks.workspace_api(token_file) as url,
        databricks.notebook(tmp_path_factory.mktemp("nb"), mounted, url, token_file) as kernel,
    ):
        # A user's folder holds all their projects.
        (kernel.folder / "workspace/other").mkdir()
        with (kernel.folder / "workspace/other/data.bin").open("wb") as file:
            file.truncate(101_000_000)
        yield kernel


class TestNotebook:
    def test_each_attempt_gets_a_fresh_token_and_the_notebooks_experiment(self, kernel, token_file):
        (kernel.folder / "workspace/helper.py").write_text("NAME = 'attempt'")
        shown = execute(
            kernel,
            f"""
            import os, pathlib, sys, torchgang as tg

            def work():
                if not tg.context().attempt:
                    assert os.environ["DATABRICKS_TOKEN"] == "made-up-1"
                    pathlib.Path({str(token_file)!r}).write_text("made-up-2")
                    raise ConnectionError("the token has expired")
                import helper, mlflow
                with mlflow.start_run() as run:
                    mlflow.log_metric(helper.NAME, tg.context().attempt)
                return run.info.run_id

            assert "mlflow" not in sys.modules
            run_id = tg.Gang(1, on="spark", max_restarts=1, warm=False).run(work)
            import mlflow
            run = mlflow.get_run(run_id)
            print("found", run.data.metrics, mlflow.get_experiment(run.info.experiment_id).name)
            own = tg.Gang(warm=False, env={{"MLFLOW_EXPERIMENT_NAME": "/Shared/own"}})
            assert not own.run(lambda: os.environ.get("MLFLOW_EXPERIMENT_ID"))
            """,
        )
        assert "found {'attempt': 1.0} /Users/me/notebook" in shown
        records = Path(os.environ["TORCHGANG_HOME"]).rglob("*.[jl]*")
        assert not [path for path in records if b"made-up-2" in path.read_bytes()]

    def test_lightning_on_one_node_and_then_on_several(self, kernel, mounted):
        shown = execute(kernel, *databricks.cells_of("databricks_lightning.ipynb"))
        assert sorted(re.findall(r"rank (\d) of 2 is on node (\d)", shown)) == [
            ("0", "0"),
            ("0", "0"),
            ("1", "0"),
            ("1", "1"),
        ]
        runs = re.findall(r"(?m)^(one node|several nodes) FINISHED (\{.*\}) (\{.*\})", shown)
        assert [name for name, _, _ in runs] == ["several nodes", "one node"], shown
        for _, params, metrics in runs:
            params, metrics = (json.loads(text.replace("'", '"')) for text in (params, metrics))
            assert params == {"lr": "0.03", "epochs": "5"}
            assert metrics["accuracy"] > 0.9 and metrics["loss"] < 0.3 and metrics["step-loss"] < 0.3
        assert list(mounted.glob("*/torchgang-000005/manifest.json"))

    def test_a_driver_and_one_worker_both_train(self, kernel):
        one_worker = (
            "jvm = spark.sparkContext._jsc.sc(); assert jvm.killExecutor(jvm.getExecutorIds().head())"
        )
        execute(kernel, one_worker)
        wait_until(lambda: execute(kernel, "print(jvm.getExecutorIds().size())").endswith("1\n"))
        execute(kernel, "%reset_selective -f ^(?!dbutils|pathlib|types)")
        shown = execute(kernel, *databricks.cells_of("databricks_driver_and_worker.ipynb"))
        assert f"rank 0 trains on {socket.gethostname()}," in shown and re.search(
            r"rank 1 trains on n\d", shown
        )
        assert float(re.search(r"accuracy ([\d.]+)%", shown)[1]) > 90
