import errno
import json
import os
from pathlib import Path

import pytest

import torchgang as tg
from torchgang._cli.main import main
from torchgang._records import retention
from torchgang._records.record import Record

FACTS = json.loads((Path(__file__).parents[1] / "fixtures/records-v1/succeeded/job.json").read_text())
LIMITS = retention.Limits(jobs=200, log_bytes=1 << 30)


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path))
    return tmp_path / "jobs"


@pytest.fixture
def opened(monkeypatch):
    folders, open_record = [], Record.open
    monkeypatch.setattr(Record, "open", lambda folder: folders.append(folder) or open_record(folder))
    return folders


def store(jobs, number, *files, data=b"x" * 100, **facts):
    folder = jobs / f"job-{number:05}"
    for name in ("logs/notices.log", *files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    (folder / "job.json").write_text(json.dumps({**FACTS, "created": number, "ended": number + 1, **facts}))
    return folder


def test_old_records_are_not_opened_again(jobs, opened, capsys):
    folders = [store(jobs, number, "results/rank-0.value") for number in range(1200)]
    for _ in range(6):
        opened.clear()
        retention.tidy(jobs, LIMITS)
        assert len(opened) <= 500
    assert [(folder / "logs").exists() for folder in folders] == [False] * 1000 + [True] * 200
    assert all((folder / "results/rank-0.value").exists() for folder in folders)
    opened.clear()
    retention.tidy(jobs, LIMITS)
    assert tg.attach("last").id == "job-01199" and tg.attach("00007").id == "job-00007"
    assert main(["list", "--json"]) == 0 and len(opened) < 50
    listed = [job["id"] for job in json.loads(capsys.readouterr().out)]
    assert listed == [folder.name for folder in folders[:-21:-1]]


@pytest.mark.parametrize(
    "index", ["", "[1]", "{}", '[["job-00003", null, 1, "", 0]]', '[["gone", 99, 99, "", 0]]']
)
def test_the_index_is_only_a_cache(jobs, index):
    folders = [store(jobs, number) for number in range(5)]
    jobs.with_name("index.json").write_text(index)
    retention.tidy(jobs, retention.Limits(jobs=2, log_bytes=1000))
    assert sorted(jobs.iterdir()) == folders[3:] and tg.attach("last").id == "job-00004"


def test_logs_that_were_measured_earlier_still_count(jobs):
    folders = [store(jobs, number, search="one", trial=number) for number in range(30)]
    retention.tidy(jobs, retention.Limits(jobs=1, log_bytes=3000))
    folders += [store(jobs, number, search="one", trial=number) for number in range(30, 35)]
    retention.tidy(jobs, retention.Limits(jobs=1, log_bytes=3000))
    assert [(folder / "logs").exists() for folder in folders] == [False] * 5 + [True] * 30


def test_logs_that_the_user_has_deleted_no_longer_count(jobs):
    limits = retention.Limits(jobs=200, log_bytes=1000)
    old, large = store(jobs, 0), store(jobs, 1, data=b"x" * 900)
    retention.tidy(jobs, limits)
    (large / "logs/notices.log").unlink()
    store(jobs, 2)
    retention.tidy(jobs, limits)
    assert (old / "logs/notices.log").exists()


USERS = [
    "logs/replaced/a/model.pt",
    "logs/metrics.jsonl",
    "results/rank-0.value",
    "outputs/a/b",
    "checkpoints/a",
]


@pytest.mark.parametrize("limits", [retention.Limits(1, 1 << 30), retention.Limits(200, 1)])
@pytest.mark.parametrize("name", USERS)
def test_a_users_file_is_never_tidied(jobs, name, limits):
    old, _ = store(jobs, 0, name), store(jobs, 1)
    for _ in range(2):
        retention.tidy(jobs, limits)
        assert (old / name).exists() and not (old / "logs/notices.log").exists()


@pytest.mark.parametrize("name", USERS)
def test_nor_when_its_folder_cannot_be_read_for_a_moment(jobs, monkeypatch, name):
    old, _ = store(jobs, 0, name), store(jobs, 1)

    def failing(function):
        def call(path, *args, **options):
            if str(path) == str(old / name.partition("/")[0]):
                raise OSError(errno.ESTALE, "Stale file handle")
            return function(path, *args, **options)

        return call

    with monkeypatch.context() as patch:
        for function in ("stat", "lstat", "listdir", "scandir"):
            patch.setattr(os, function, failing(getattr(os, function)))
        retention.tidy(jobs, retention.Limits(1, 1))
    assert (old / name).exists()


def test_a_result_that_was_cut_off_keeps_no_record_alive(jobs):
    old = store(
        jobs, 0, "results/rank-0.value", data=b"torchgang value 1\n" + bytes(99), state="running", ended=None
    )
    store(jobs, 1)
    retention.tidy(jobs, retention.Limits(1, 1000))
    assert not old.exists()
