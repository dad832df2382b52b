"""Records that torchgang 0.1.0 wrote.

`restarted` is a real job. The queued ones come from its `Record.create` and `set_place`, with the keys
that its engines give.
"""

import json
import shutil
from pathlib import Path

import pytest

import torchgang as tg
from torchgang._cli.main import main

SAMPLES = Path(__file__).parents[1] / "fixtures/records-0.1.0"


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "state"))
    return shutil.copytree(SAMPLES, tmp_path / "state/jobs")


def report(name):
    assert main(["report", name, "-o", "page.html"]) == 0
    return Path("page.html").read_text()


def change(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_a_restarted_job_is_served_whole(capsys):
    job = tg.attach("restarted")
    assert job.status() == tg.Status(tg.State.SUCCEEDED, 1) and job.results() == [0, 10]
    assert job.logs(1) == "attempt 1 rank 1\n" and "the first attempt fails" in job.logs(1, attempt=0)
    assert job.metrics() == [{"step": step, "loss": 1 / (step % 3 + 1)} for step in range(6)]
    page = report("restarted")
    assert "attempt 0 on vm: failed after 3.6 s" in page and "attempt 1 on vm: finished" in page
    assert "<h2>Metrics</h2>" in page and "154" in page
    assert main(["status", "restarted"]) == main(["logs", "restarted"]) == 0
    out, err = capsys.readouterr()
    assert "state:   succeeded" in out and "restart 1 of 1" in err and "damaged" not in err


def test_a_job_in_slurms_queue_is_found_and_cancelled(monkeypatch):
    calls = []

    def call(*command, **options):
        calls.append(command)
        return {"scontrol": "ClusterName = lab\n", "squeue": "PENDING|Priority|N/A|1:00\n"}.get(
            command[0], ""
        )

    monkeypatch.setattr("torchgang.engines._slurm.commands.call", call)
    monkeypatch.setenv("SLURM_CONF", "/nowhere/slurm.conf")  # the cluster's name is remembered by this
    job = tg.attach("queued-on-slurm")
    assert job.status().state == "pending" and "job 4711 (Priority)" in job.status().reason
    assert job.logs() == "" and job.metrics() == [] and "pending" in report("queued-on-slurm")
    job.cancel()
    assert calls[-1] == ("scancel", "4711") and tg.attach(job.id).status().state == "cancelled"


def test_a_job_on_kubernetes_is_looked_for_where_it_was_sent(jobs):
    pytest.importorskip("kubernetes")
    with pytest.raises(tg.Error, match=r"No cluster can be found in /nowhere/\.kube/config"):
        tg.attach("queued-on-kubernetes").status()
    assert "pending" in report("queued-on-kubernetes")


@pytest.mark.parametrize("damage", ["{", "[]", '{"engine": 3}', '{"engine": "local"}'])
def test_a_damaged_place_is_named_and_its_job_is_not_given_up(jobs, damage):
    (jobs / "queued-on-slurm/place.json").write_text(damage)
    with pytest.raises(tg.Error, match=r"place\.json .*is damaged"):
        tg.attach("queued-on-slurm").status()
    assert json.loads((jobs / "queued-on-slurm/job.json").read_text())["ended"] is None


@pytest.mark.parametrize("line", [b"\0\0\xff", b"[]", b'{"step": 1}', b'{"step":0,"values":{},"rank":"x"}'])
def test_damaged_lines_are_named_and_the_others_are_used(jobs, capsys, line):
    for name, number in (("metrics", 0), ("timeline", 1)):
        lines = (path := jobs / f"restarted/logs/{name}.jsonl").read_bytes().splitlines()
        lines[number] = line
        path.write_bytes(b"\n".join([*lines, b'{"still being writ']))
    assert [each["step"] for each in tg.attach("restarted").metrics()] == [1, 2, 3, 4, 5]
    page = report("restarted")
    assert "attempt 0 on an unknown host: failed" in page and "attempt 1 on vm: finished" in page
    err = capsys.readouterr().err
    assert (
        err.count("metrics.jsonl is damaged in 1 of") == err.count("timeline.jsonl is damaged in 1 of") == 1
    )


@pytest.mark.parametrize(
    ("failure", "text", "rank"),
    [
        (None, r"`failure` in .*job\.json is damaged", None),
        ("x", r"`failure` in .*job\.json is damaged", None),
        ({"text": 3, "rank": 1}, r"`failure` in .*job\.json is damaged", 1),
        ({"text": "it broke", "rank": "x", "summary": 5}, "it broke", None),
    ],
)
def test_what_is_whole_of_a_damaged_failure_is_used(jobs, capsys, failure, text, rank):
    change(jobs / "restarted/job.json", state="failed", failure=failure)
    job = tg.attach("restarted")
    with pytest.raises(tg.JobFailed, match=text) as raised:
        job.result()
    assert raised.value.rank == rank and "attempt 0: rank 1 of 2" in str(raised.value)
    assert job.logs(0) == "attempt 1 rank 0\n" and "Root cause" in report("restarted")
    assert failure is None or "`failure` in" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["failure", "history", "sizes", "returned", "unsaved", "outputs", "study"])
def test_a_damaged_detail_does_not_withhold_a_result(jobs, capsys, key):
    change(jobs / "restarted/job.json", **{key: [[None]]})
    job = tg.attach("restarted")
    assert job.results() == [0, 10] and job.outputs() == [] and "succeeded" in report("restarted")
    assert f"`{key}` in" in capsys.readouterr().err


def test_keys_of_a_later_release_are_kept(jobs):
    path = jobs / "restarted/job.json"
    change(path, state="running", ended=None, host=None, later={"a": [1]})
    assert tg.attach("restarted").status().state == "failed"
    assert json.loads(path.read_text())["later"] == {"a": [1]}


@pytest.mark.parametrize("size", [0, 5, 20, -1])
def test_a_result_that_is_cut_short_is_named_and_the_others_are_used(jobs, size):
    path = jobs / "restarted/results/rank-1.value"
    path.write_bytes(path.read_bytes()[:size])
    assert tg.attach("restarted").result() == 0
    with pytest.raises(tg.JobFailed, match=f"rank 1 is cut short after {path.stat().st_size} bytes"):
        tg.attach("restarted").results()


def test_only_the_result_that_a_killed_caller_had_half_of_is_removed(jobs):
    change(jobs / "restarted/job.json", state="running", ended=None, host=None, returned=[])
    whole, half = sorted((jobs / "restarted/results").iterdir())
    half.write_bytes(half.read_bytes()[:20] + bytes(1000))
    assert tg.attach("restarted").status().state == "failed"
    assert whole.exists() and not half.exists()
