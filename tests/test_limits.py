import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import wait_for_files

import torchgang as tg
from torchgang._cli.main import main

SAMPLES = Path(__file__).parent / "fixtures/records-v1"


def test_a_call_and_a_result_that_are_too_large_name_the_limit(monkeypatch):
    monkeypatch.setenv("TORCHGANG_MAX_VALUE", "1MiB")
    for large in (bytes(2 << 20), torch.zeros(1 << 19)):
        with pytest.raises(tg.UsageError, match="at least 2 MiB, and TORCHGANG_MAX_VALUE allows 1 MiB"):
            tg.Gang(1).run(id, large)
    with pytest.raises(tg.JobFailed, match="TORCHGANG_MAX_VALUE allows 1 MiB"):
        tg.Gang(1).run(bytes, 2 << 20)


@pytest.mark.parametrize(
    ("options", "args", "part"),
    [({"env": {"LARGE": "x" * (13 << 20)}}, [], "`env`"), ({"workers": 8}, ["x" * (2 << 20)], "arguments")],
)
def test_a_job_that_fits_no_frame_is_refused_before_it_starts(write, options, args, part):
    with pytest.raises(tg.UsageError, match=f"the limit is 12 MiB. Most is .*{part}"):
        tg.Gang(**options).run(write("train.py", ""), *args)


def test_past_the_limit_of_its_record_a_job_goes_on_and_its_error_is_kept(monkeypatch, capsys):
    def work():
        for _ in range(3000):
            print("x" * 999)
        raise KeyError("the end")

    monkeypatch.setenv("TORCHGANG_MAX_LOGS", "1MiB")
    job = tg.Gang(1).submit(work)
    job.wait()
    out, err = capsys.readouterr()
    assert len(out) == 3_000_000 and err.count("takes no more than 1 MiB of output") == 1
    assert len(job.logs()) < 1_100_000 and job.logs().endswith("KeyError: 'the end'\n")


def test_a_job_outlives_its_record(capsys):
    job = tg.Gang(1).submit(lambda: (wait_for_files("go"), print("still here"), 7)[2])
    shutil.rmtree(Path(os.environ["TORCHGANG_HOME"], "jobs", job.id), ignore_errors=True)
    Path("go").touch()
    assert job.result() == 7 and "still here" in capsys.readouterr().out


WRONG = st.sampled_from([None, 3, -1, 1e400, "", "x", [], [1], {}, {"a": 1}, True])
FIELDS = sorted({*json.loads((SAMPLES / "failed/job.json").read_text()), "roles", "sizes", "history"})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(FIELDS), WRONG, min_size=1, max_size=2), st.none() | WRONG)
def test_no_damaged_record_breaks_the_list(tmp_path, monkeypatch, capsys, damage, place):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path))
    for name in ("succeeded", "failed"):
        shutil.copytree(SAMPLES / name, tmp_path / "jobs" / name, dirs_exist_ok=True)
    path = tmp_path / "jobs/failed/job.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **damage}))
    path.with_name("place.json").write_text(json.dumps(place))
    assert main(["list"]) == 0
    assert "\nsucceeded  succeeded" in capsys.readouterr().out
