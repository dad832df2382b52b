"""What Databricks asks of paths, projects, cluster sizes and tokens. tests/clusters has the rest."""

import math
import os
from pathlib import Path

import pytest
from support import wait_for_files

import torchgang as tg
from torchgang._cli.main import main
from torchgang._client.code.ignores import is_shared
from torchgang._tracking import mlflow
from torchgang.engines._spark.growth import find_ceiling
from torchgang.engines._spark.layout import Slot

TAGS = "spark.databricks.clusterUsageTags."
AUTOSCALING = {f"{TAGS}clusterScalingType": "autoscaling", f"{TAGS}clusterMaxWorkers": "4"}
PATH_OPTIONS = {
    "checkpoint_dir": lambda path: tg.Gang(checkpoint_dir=path),
    "log_to": lambda path: tg.Gang(log_to=f"tensorboard:{path}"),
    "code": lambda path: tg.Gang(code=["src", path]),
    "outputs": lambda path: tg.Gang(outputs=path),
    "scratch": lambda path: tg.engines.Spark(scratch=path),
    "python": lambda path: tg.engines.Spark(python=path),
    "hostfile": lambda path: tg.engines.SSH(hostfile=path),
    "storage": lambda path: tg.Gang().tune(lambda x: x, {"x": [1]}, minimize="x", trials=1, storage=path),
    "script": lambda path: tg.Gang().run(path),
    "shard": tg.shard,
}


@pytest.mark.parametrize("option", PATH_OPTIONS)
@pytest.mark.parametrize("path", ["dbfs:/Volumes/c/s/v", "dbfs:///Volumes/c/s/v"])
def test_every_path_option_gives_pythons_name_for_a_volume(option, path):
    with pytest.raises(tg.UsageError, match=rf"{option}.* Write '/Volumes/c/s/v'"):
        PATH_OPTIONS[option](path)
    assert not os.listdir()


@pytest.mark.parametrize(
    "words",
    [["run", "--log-dir={}", "train.py"], ["report", "{}"], ["run", "--checkpoint-dir={}", "train.py"]],
)
def test_so_does_the_command_line(words, write, capsys):
    write("train.py", "")
    assert main([word.format("dbfs:/Volumes/c/s/v") for word in words]) == 2
    assert "Write '/Volumes/c/s/v'" in capsys.readouterr().err
    assert os.listdir() == ["train.py"]


def test_so_does_the_variable_for_records(monkeypatch):
    monkeypatch.setenv("TORCHGANG_HOME", "dbfs:/Volumes/c/s/v")
    with pytest.raises(tg.UsageError, match=r"TORCHGANG_HOME.* Write '/Volumes/c/s/v'"):
        tg.Gang().run(int)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("DBFS:/FileStore/x", "/dbfs/FileStore/x"),
        ("file:/Workspace/Shared/x", "/Workspace/Shared/x"),
        (Path("s3://me:made-up@bucket/x"), "s3://me@bucket/x"),
    ],
)
def test_other_spellings_that_would_become_a_folder_are_refused(given, meant):
    with pytest.raises(tg.UsageError, match=f"Write '{meant}'") as raised:
        tg.Gang(checkpoint_dir=given)
    assert "made-up" not in str(raised.value)


@pytest.mark.parametrize("place", ["/Volumes/c/s/v", "file:///x", "dbfs://x", "s3://b/x", "/a/dbfs:/b"])
def test_paths_and_urls_are_kept(place):
    assert tg.Gang(checkpoint_dir=place)._options.checkpoint_dir == place


def test_scratch_must_be_a_nodes_own():
    with pytest.raises(tg.UsageError, match="/local_disk0"):
        tg.engines.Spark(scratch="/Volumes/c/s/v")


@pytest.mark.parametrize(
    ("folder", "shared"),
    [
        ("/Workspace/Users/me@example.com", True),
        ("/Workspace/Users/me@example.com/project", False),
        ("/Workspace/Repos/me", True),
        ("/Workspace/Repos/me/project", False),
        ("/Workspace/Shared", True),
        ("/Workspace/Shared/project", False),
        ("/Volumes/c/s/v", True),
        ("/Volumes/c/s/v/project", False),
        ("/local_disk0/spark-1/userFiles-648cf6d6-0000-4f53-82bd-e658aba0c5de", True),
    ],
)
def test_folders_that_are_no_project(folder, shared, monkeypatch):
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "16.4")
    assert is_shared(folder) == shared


def test_a_project_on_a_macs_second_disk_is_one(monkeypatch):
    monkeypatch.delenv("DATABRICKS_RUNTIME_VERSION", raising=False)
    assert not is_shared("/Volumes/Disk/work/project")


@pytest.mark.parametrize(
    ("settings", "gpus", "seen", "ceiling"),
    [
        (AUTOSCALING, 0, 8, (32, True)),
        (AUTOSCALING, 0, None, (math.inf, True)),
        ({**AUTOSCALING, "spark.executor.resource.gpu.amount": "2"}, 1, None, (8, True)),
        ({f"{TAGS}clusterWorkers": "1", f"{TAGS}clusterTargetWorkers": "3"}, 0, 4, (12, False)),
        ({f"{TAGS}clusterWorkers": "0"}, 0, None, None),
        ({"spark.cores.max": "8"}, 0, 4, (8, False)),
        ({"spark.cores.max": "8"}, 1, 1, None),
        ({"spark.cores.max": "8", "spark.executor.cores": "4"}, 1, 1, (2, False)),
        ({"spark.executor.instances": "3"}, 0, None, (3, False)),
        ({"spark.dynamicAllocation.enabled": "true"}, 0, 4, (math.inf, True)),
        ({}, 0, 4, None),
    ],
)
def test_how_large_a_cluster_may_get(settings, gpus, seen, ceiling):
    found = find_ceiling(settings.get, Slot(1, gpus), seen)
    assert (found and (found.slots, found.on_demand)) == ceiling


@pytest.mark.parametrize(("env", "second"), [({}, "new"), ({"MLFLOW_TRACKING_TOKEN": "own"}, "own")])
def test_a_restart_gets_the_callers_present_token_unless_one_was_given(env, second, write, monkeypatch):
    script = write(
        "train.py",
        """
        import os, pathlib, time
        mark = pathlib.Path("token-" + os.environ["TORCHELASTIC_RESTART_COUNT"])
        mark.write_text(os.environ["MLFLOW_TRACKING_TOKEN"])
        while not os.path.exists("renewed"):
            time.sleep(0.01)
        raise SystemExit(not os.path.exists("token-1"))
        """,
    )
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "old")
    job = tg.Gang(max_restarts=1, env=env).submit(script)
    wait_for_files("token-0")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "new")
    Path("renewed").touch()
    job.result()
    assert Path("token-1").read_text() == second


@pytest.mark.parametrize(
    ("uri", "token", "moved"),
    [
        ("databricks", "DATABRICKS_TOKEN", "DATABRICKS_HOST"),
        ("https://one.invalid", "MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_URI"),
    ],
)
def test_another_servers_token_is_not_passed_on(uri, token, moved, monkeypatch):
    for name, value in {
        "MLFLOW_TRACKING_URI": uri,
        "DATABRICKS_HOST": "https://one.invalid",
        token: "old",
    }.items():
        monkeypatch.setenv(name, value)
    renew = mlflow.login_renewer(mlflow.callers_settings())
    monkeypatch.setenv(token, "new")
    assert renew()[token] == "new"
    monkeypatch.setenv(moved, "https://two.invalid")
    assert renew() == {}
