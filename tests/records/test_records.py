import os
import subprocess
from pathlib import Path

import pytest
import torch

import torchgang as tg
from torchgang._protocol.messages import Program
from torchgang._records import retention
from torchgang._records.record import Record
from torchgang._serialize import values
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import home

SAMPLES = Path(__file__).parents[1] / "fixtures/records-v1"


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "state"))
    return tmp_path / "state/jobs"


def load(path):
    with path.open("rb") as file:
        return values.load(file.fileno())


def test_a_job_is_recorded_as_the_sample_was(jobs):
    job = tg.Gang(workers=2).submit(lambda: print("hello"))
    job.wait()
    record, sample = Record.open(jobs / job.id), Record.open(SAMPLES / "succeeded")
    assert record.facts.keys() >= sample.facts.keys() and record.facts["state"] == "succeeded"
    assert {path.relative_to(record.folder) for path in record.folder.rglob("*")} >= {
        path.relative_to(sample.folder) for path in sample.folder.rglob("*")
    }
    assert record.folder.stat().st_mode & 0o077 == 0


def test_records_of_format_1_open():
    record = Record.open(SAMPLES / "succeeded")
    result = load(record.result(1))
    assert result["rank"] == 1 and torch.equal(result["weights"], torch.arange(4.0))
    assert record.log(0, 1).read_text() == "hello from 1\n"
    failed = Record.open(SAMPLES / "failed")
    assert (failed.facts["failure"]["kind"], failed.facts["failure"]["rank"]) == ("exception", 0)
    error = load(failed.exception(0, 0))
    assert isinstance(error, subprocess.CalledProcessError) and error.returncode == 3


def test_run_leaves_no_result_on_disk(jobs):
    assert tg.Gang(workers=2).run(lambda: "large") == "large"
    assert not list(jobs.glob("*/results/*"))


def test_the_state_folder(monkeypatch):
    monkeypatch.delenv("TORCHGANG_HOME")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home/someone")
    assert home() == Path("/home/someone/.local/state/torchgang")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert home() == Path("/state/torchgang")


def test_a_home_that_cannot_be_written_does_not_stop_the_job(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHGANG_HOME", os.devnull)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="TORCHGANG_HOME") as caught:
        assert tg.Gang(workers=2).run(lambda: 5) == 5
    assert caught[0].filename == __file__


def old_job(age, result=False, running=False):
    record = Record.create(Program("script", "x.py", "/"), JobOptions(), "local")
    for path in [record.log(0, 0), *([record.result(0)] if result else [])]:
        path.parent.mkdir(parents=True)
        path.write_bytes(b"x" * 100)
    record.update(created=1000 - age)
    if not running:
        record.unlock()
    return record


def test_old_logs_are_bounded_but_results_and_running_jobs_stay(jobs):
    records = [old_job(age) for age in range(5)]
    with_result, running, newer, damaged = (
        old_job(6, result=True),
        old_job(7, running=True),
        old_job(8),
        old_job(9),
    )
    newer.update(format=99)
    (damaged.folder / "job.json").write_text("[")
    retention.tidy(jobs, retention.Limits(jobs=4, log_bytes=250))
    assert [record.folder.exists() for record in records] == [True, True, True, True, False]
    assert [record.logs.exists() for record in records] == [True, True, False, False, False]
    assert with_result.result(0).exists() and not with_result.logs.exists()
    assert all(record.logs.exists() for record in (running, newer, damaged))
    with pytest.raises(tg.Error, match="Upgrade"):
        Record.open(newer.folder)


def test_reports_stay_and_a_search_pushes_out_neither_other_jobs_nor_its_best_trial(jobs):
    reported, plain, *trials = (old_job(age) for age in (9, 8, 5, 4, 3, 2, 1))
    reported.metrics.write_text('{"step": 0, "values": {"loss": 1}}\n')
    (reported.logs / "replaced").mkdir()
    reported.update(ended=991, sizes={"0": 1})
    for number, trial in enumerate(trials):
        trial.update(search="one", trial=number, best=number == 0)
    retention.tidy(jobs, retention.Limits(jobs=1, log_bytes=250))
    assert plain.log(0, 0).exists()
    assert [trial.log(0, 0).exists() for trial in trials] == [True, False, False, True, True]
    assert (
        tg.attach(reported.id).metrics() == [{"step": 0, "loss": 1}] and (reported.logs / "replaced").exists()
    )
    with pytest.raises(tg.Error, match="have been removed"):
        tg.attach(reported.id).logs()


def test_the_command_tidies(jobs, cli):
    for _ in range(4):
        cli("--no-python", "true", env={"TORCHGANG_KEEP_JOBS": "1"})
    assert 1 <= len(list(jobs.iterdir())) <= 2
