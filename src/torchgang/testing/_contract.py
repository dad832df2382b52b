from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import pytest

from torchgang._client.app import App, Role, submit
from torchgang._client.gang import Gang
from torchgang._client.job import attach
from torchgang._spec.errors import JobCancelled, JobFailed, PlacementError
from torchgang._spec.settings import home
from torchgang._spec.status import State
from torchgang.engines import Engine
from torchgang.testing import _drills

_TIMEOUT = 90.0
_CALLER = """
import pickle, sys
import torchgang as tg
from torchgang.testing import _drills
sys.path += pickle.load(sys.stdin.buffer)
engine = pickle.load(sys.stdin.buffer)()
tg.Gang(workers=2, workers_per_node=1, on=engine).run(_drills.linger, sys.stdin.buffer.read().decode())
"""
_DETACHER = """
import pickle, sys
import torchgang as tg
from torchgang.testing import _drills
sys.path += pickle.load(sys.stdin.buffer)
engine, token = pickle.load(sys.stdin.buffer)(), sys.stdin.buffer.read().decode()
gang = tg.Gang(2, workers_per_node=1, on=engine, backend="gloo", detach=True, env={"DRILL_TOKEN": token})
print(gang.submit(_drills.speak_and_reduce).id)
"""
_SCRIPT = """
import os, sys
import helper
if os.environ["RANK"] == "0":
    with open("setting.txt") as setting, open("made.txt", "w") as made:
        made.write(f"{helper.VALUE} {setting.read()} {sys.argv[1:]}")
"""


class EngineContract:
    """Subclass it in a test module, and define the fixture `make_engine`.

    The engine must have room for two nodes of one worker each. A test of a capability that it does
    not declare is skipped.
    """

    @pytest.fixture
    def make_engine(self) -> Callable[[], Engine]:
        """A call that returns the engine. It is also pickled, and called in another process."""
        raise NotImplementedError("Define the fixture `make_engine`.")

    @pytest.fixture
    def too_large(self) -> dict[str, Any]:
        """Options that the engine can never meet."""
        return {"gpus_per_worker": 1024}

    @pytest.fixture
    def engine(self, make_engine: Callable[[], Engine]) -> Engine:
        return make_engine()

    @pytest.fixture
    def gang(self, engine: Engine, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Gang:
        monkeypatch.chdir(tmp_path)
        return Gang(workers=2, workers_per_node=1, on=engine)

    def test_every_ranks_result_comes_back(self, gang: Gang) -> None:
        results = gang.options(backend="gloo").submit(_drills.reduce_ranks, 10).results()
        assert [(rank, total.item()) for rank, total in results] == [(0, 21), (1, 21)]

    @pytest.mark.parametrize("kind", ["exception", "signal"])
    def test_the_root_cause_is_named(self, gang: Gang, kind: str) -> None:
        with pytest.raises(JobFailed) as raised:
            gang.options(backend="gloo").run(_drills.fail_in_a_collective, kind)
        assert (raised.value.rank, raised.value.kind) == (1, kind)
        assert raised.value.host
        if kind == "exception":
            assert isinstance(raised.value.__cause__, _drills.DrillError)
            assert 'raise DrillError("on purpose")' in str(raised.value)

    def test_a_failed_job_restarts(self, gang: Gang) -> None:
        assert gang.options(backend="gloo", max_restarts=1).submit(_drills.fail_once).results() == [1, 1]

    def test_logs_are_shown_and_kept_and_hold_no_secret(self, gang: Gang, capsys: Any) -> None:
        token = os.urandom(8).hex()
        job = gang.options(env={"DRILL_TOKEN": token}).submit(_drills.speak)
        job.result()
        shown = capsys.readouterr()
        for rank in range(2):
            out, err = f"out of {rank}, told {token[::-1]}\n", f"err of {rank}\n"
            assert out in job.logs(rank) and err in job.logs(rank)
            assert out in shown.out and err in shown.err
        assert not _holding(token, job.id)

    def test_a_script_finds_its_files_and_its_output_comes_back(self, gang: Gang) -> None:
        Path("train.py").write_text(_SCRIPT)
        Path("helper.py").write_text("VALUE = 7\n")
        Path("setting.txt").write_text("fast")
        args = ["two words", "$HOME", "'\"\n"]
        gang.options(outputs="made.txt").run("train.py", *args)
        assert Path("made.txt").read_text() == f"7 fast {args}"

    def test_cancel_leaves_nothing(self, gang: Gang, engine: Engine) -> None:
        mark, pids = os.urandom(8).hex(), list[str]()
        job = gang.submit(_drills.linger, mark)
        deadline = time.monotonic() + _TIMEOUT
        while engine.capabilities.live_logs and len(pids := _pids(job.logs())) < 2:
            assert job.status().state in (State.PENDING, State.RUNNING) and time.monotonic() < deadline
            time.sleep(0.05)
        job.cancel()
        with pytest.raises(JobCancelled):
            job.result()
        assert gang.options(warm=False).submit(_drills.survivors, mark, pids, 5.0).results() == [[], []]

    def test_the_callers_death_leaves_nothing(
        self, gang: Gang, engine: Engine, make_engine: Callable[[], Engine]
    ) -> None:
        if not (engine.capabilities.ends_with_caller and engine.capabilities.live_logs):
            pytest.skip("the engine does not declare it")
        mark, said = os.urandom(8).hex(), ""
        with subprocess.Popen(
            [sys.executable, "-c", _CALLER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as caller:
            assert caller.stdin is not None and caller.stdout is not None
            try:
                caller.stdin.write(
                    cloudpickle.dumps(sys.path) + cloudpickle.dumps(make_engine) + mark.encode()
                )
                caller.stdin.close()
                while len(pids := _pids(said)) < 2:
                    line = caller.stdout.readline().decode()
                    assert line, "the caller has ended early"
                    said += line
            finally:
                caller.kill()
        assert gang.options(warm=False).submit(_drills.survivors, mark, pids, 5.0).results() == [[], []]

    def test_too_little_capacity_is_refused(self, gang: Gang, too_large: dict[str, Any]) -> None:
        with pytest.raises(PlacementError, match=r"\d+.*\d+"):
            gang.options(**too_large).run(_drills.ancestry)

    def test_a_second_run_in_a_block_is_warm(self, gang: Gang, engine: Engine) -> None:
        if not engine.capabilities.holds_pool:
            pytest.skip("the engine does not declare it")
        with gang:
            first, second = (gang.submit(_drills.ancestry).results() for _ in range(2))
        for (worker, fork_server), (next_worker, next_fork_server) in zip(first, second, strict=True):
            assert worker != next_worker and fork_server == next_fork_server

    def test_a_search_runs_its_trials_and_prunes_one(self, gang: Gang, engine: Engine) -> None:
        optuna = pytest.importorskip("optuna")
        live = engine.capabilities.live_logs
        study = gang.options(backend="gloo").tune(
            _drills.score,
            {"loss": [1, 2, 9] if live else [1]},
            minimize="loss",
            sampler="grid",
            pruner=optuna.pruners.ThresholdPruner(upper=10) if live else None,
        )
        states = {trial.params["loss"]: trial.state for trial in study.trials}
        assert states == ({1: "succeeded", 2: "succeeded", 9: "pruned"} if live else {1: "succeeded"})
        assert (study.best_value, study.best_result) == (3, "done")

    def test_a_detached_job_outlives_its_caller(
        self, gang: Gang, engine: Engine, make_engine: Callable[[], Engine]
    ) -> None:
        if not engine.capabilities.detaches:
            pytest.skip("the engine does not declare it")
        token = os.urandom(8).hex()
        orders = cloudpickle.dumps(sys.path) + cloudpickle.dumps(make_engine) + token.encode()
        job_id = subprocess.check_output([sys.executable, "-c", _DETACHER], input=orders).decode().strip()
        for _ in ("while it runs", "after it has ended"):
            job = attach(job_id)
            assert [(rank, total.item()) for rank, total in job.results(_TIMEOUT)] == [(0, 1), (1, 1)]
            assert f"out of 1, told {token[::-1]}\n" in job.logs(1)
        assert not _holding(token, job_id)

    def test_a_detached_job_shows_its_stacks_and_can_be_cancelled(self, gang: Gang, engine: Engine) -> None:
        if not engine.capabilities.detaches:
            pytest.skip("the engine does not declare it")
        job = attach(gang.options(detach=True).submit(_drills.linger, "detached").id)
        try:
            deadline = time.monotonic() + _TIMEOUT
            while len(_pids(job.logs())) < 2:
                assert job.status().state in (State.PENDING, State.RUNNING) and time.monotonic() < deadline
                time.sleep(0.05)
            assert "in linger" in job.stacks()
        finally:
            job.cancel()
        with pytest.raises(JobCancelled):
            attach(job.id).result()

    def test_the_roles_of_an_app_find_each_other(self, gang: Gang, engine: Engine) -> None:
        if not engine.capabilities.runs_apps:
            pytest.skip("the engine does not declare it")
        server = Role("server", _drills.stay, daemon=True, env={"DRILL_ROLE": "it's\n$HOME"})
        job = submit(App("drill", [server, Role("client", _drills.ask_server)]), on=engine, backend="rpc")
        assert job.results(role="client") == [("server-0", "it's\n$HOME")]


def _holding(secret: str, job: str) -> list[Path]:
    paths = (path for folder in home().glob(f"*/{job}") for path in folder.rglob("*"))
    return [path for path in paths if path.is_file() and secret.encode() in path.read_bytes()]


def _pids(output: str) -> list[str]:
    """In rank order."""
    return [pid for _, pid in sorted(re.findall(r"rank (\d) lingers as (\d+@\d+)\.", output))]
