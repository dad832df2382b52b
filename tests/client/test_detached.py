import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from support import alive, sleep_forever, wait_until

import torchgang as tg
from torchgang._cli.main import main

SAMPLES = Path(__file__).parents[1] / "fixtures/records-v1"
WAITS = """
    import os, sys, time
    print("before", os.environ["RANK"])
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("after", os.environ["RANK"])
    sys.exit(int(sys.argv[1]) * int(os.environ["RANK"]))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "state"))
    yield tmp_path / "state"
    for folder in tmp_path.glob("state/jobs/*"):
        with contextlib.suppress(tg.Error):
            tg.attach(folder.name).cancel()


@pytest.fixture
def say(capsys):
    def say(*words, code=0):
        capsys.readouterr()
        returned, shown = main(words), capsys.readouterr()
        assert returned == code, shown
        return shown.err if code == 2 else json.loads(shown.out) if words[-1] == "--json" else shown.out

    return say


@pytest.fixture
def detached(write, cli):
    def detach(code=0):
        job_id = cli("--detach", "--nproc-per-node=2", write("waits.py", WAITS).name, code).stdout.strip()
        wait_until(lambda: tg.attach(job_id).logs().count("before") == 2)
        return job_id

    return detach


def test_a_job_is_followed_from_its_start_to_its_end(detached, say, start):
    job_id = detached()
    assert say("status", "last", "--json")["state"] == "running"
    assert say("list").splitlines()[1].split()[:4] == [job_id, "running", "local", "2"]
    assert "waits.py" in say("stacks", job_id[-8:])
    assert say("logs", job_id, "--rank=1") == "before 1\n"
    reader = start("-m", "torchgang", "logs", "-f", "last")
    assert reader.stdout.readline() == b"[rank 0] before 0\n"
    Path("go").touch()
    assert len(reader.stdout.readlines()) == 3 and reader.wait() == 0
    lines = [json.loads(line) for line in say("logs", "--json", "--rank=0", job_id).splitlines()]
    assert [(line["rank"], line["text"]) for line in lines] == [(0, "before 0"), (0, "after 0")]
    assert say("cancel", job_id) == f"Job {job_id} had ended already: succeeded.\n"


def test_a_failure_is_kept(detached, say):
    job_id = detached(code=3)
    Path("go").touch()
    say("logs", "-f", job_id, code=1)
    assert "rank 1 of 2" in say("status", job_id)
    with pytest.raises(tg.JobFailed) as raised:
        tg.attach(job_id).result()
    assert (raised.value.rank, raised.value.exit_code) == (1, 3)


def test_an_interrupted_reader_leaves_the_job_running(detached, say, start):
    job_id = detached()
    reader = start("-m", "torchgang", "logs", "-f", job_id)
    reader.stdout.readline()
    reader.send_signal(signal.SIGINT)
    assert reader.wait() == 130 and tg.attach(job_id).status().state == "running"
    assert say("cancel", job_id, "--json")["state"] == "cancelled"


def test_a_head_that_is_killed_takes_its_workers_along_and_is_reported():
    def work():
        print(os.getpid())
        sleep_forever()

    job = tg.Gang(detach=True, warm=False).submit(work)
    worker = psutil.Process(int(wait_until(job.logs)))
    next(process for process in worker.parents() if "head" in process.cmdline()).kill()
    with pytest.raises(tg.JobFailed, match="has died"):
        job.result()
    wait_until(lambda: not alive(worker))


def test_a_job_that_is_not_detached_can_be_cancelled_from_elsewhere(python):
    job = tg.Gang(warm=False).submit(sleep_forever)
    python("-m", "torchgang", "cancel", job.id)
    assert job.status().state == "cancelled"


def test_stored_records_are_served(home, say):
    shutil.copytree(SAMPLES, home / "jobs")
    (home / "jobs/damaged").mkdir()
    (home / "jobs/damaged/job.json").write_text("{")
    assert len(say("list", "--json")) == len(os.listdir(SAMPLES))
    assert tg.attach("succeeded").results()[1]["rank"] == 1
    app = tg.attach("detached-app")
    assert app.results(role="client") == ["client-0", "client-1"]
    assert say("logs", "detached-app", "--role=client", "--rank=1") == "hello from client-1\n"
    assert say("log", "local_cwd://torchx/torchx/main/1") == "[rank 2] 2\n[rank 3] 3\n"


def test_wrong_requests(say):
    assert "There is no job 'last'" in say("status", "last", code=2)
    assert "torchgang logs --help" in say("logs", code=2)
    with pytest.raises(tg.UsageError, match="Use submit"):
        tg.Gang(detach=True).run(print)
    with pytest.raises(tg.UsageError, match="cannot be detached"):
        tg.Gang(on="spark", detach=True).submit(print)
