"""The tests that every engine passes."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import pytest

from torchgang._client.app import App, Role, submit
from torchgang._client.gang import Gang
from torchgang._client.job import Job, attach
from torchgang._spec.errors import JobCancelled, JobFailed, PlacementError
from torchgang._spec.settings import home
from torchgang._spec.status import State
from torchgang.engines import Engine
from torchgang.testing import _drills

_TIMEOUT = 90.0
_UNSEEN_START = 30.0  # for the workers of an engine without live logs to show up on this machine
_CALLER = """
import pickle, sys
import torchgang as tg
sys.path += pickle.load(sys.stdin.buffer)
make_engine, options, drill, args = pickle.load(sys.stdin.buffer)
job = tg.Gang(2, workers_per_node=1, on=make_engine(), **options).submit(drill, *args)
if options.get("detach"):
    print(job.id)
else:
    job.result()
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
        with gang:  # what a pool writes for its nodes is gone afterwards
            job = gang.options(env={"DRILL_TOKEN": token}).submit(_drills.speak)
            job.result()
            assert not _holding(token)
        shown = capsys.readouterr()
        for rank in range(2):
            out, err = f"out of {rank}, told {token[::-1]}\n", f"err of {rank}\n"
            assert out in job.logs(rank) and err in job.logs(rank)
            assert out in shown.out and err in shown.err
        assert not _holding(token)

    def test_a_script_finds_its_files_and_its_output_comes_back(self, gang: Gang) -> None:
        Path("train.py").write_text(_SCRIPT)
        Path("helper.py").write_text("VALUE = 7\n")
        Path("setting.txt").write_text("fast")
        args = ["two words", "$HOME", "'\"\n"]
        gang.options(outputs="made.txt").run("train.py", *args)
        assert Path("made.txt").read_text() == f"7 fast {args}"

    def test_cancel_leaves_nothing(self, gang: Gang, engine: Engine) -> None:
        mark = os.urandom(8).hex()
        with gang:  # it keeps the nodes, whose own end would hide what a job has left on them
            job = gang.submit(_drills.linger, mark)
            if engine.capabilities.live_logs:
                _wait_until(lambda: len(_workers(job.logs())) == 2, job)
            else:
                _wait_until(lambda: len(_drills.lingering(mark, ())) == 2, job, _UNSEEN_START, or_fail=False)
            check = _leftover_check(gang, mark, job.logs() if engine.capabilities.live_logs else "")
            job.cancel()
            with pytest.raises(JobCancelled):
                job.result()
            check()

    def test_the_callers_death_leaves_nothing(
        self, gang: Gang, engine: Engine, make_engine: Callable[[], Engine]
    ) -> None:
        _needs(engine, "ends_with_caller", "live_logs")
        mark, said = os.urandom(8).hex(), ""
        with _caller(make_engine, {}, _drills.linger, mark) as caller:
            assert caller.stdout is not None
            try:
                while len(_workers(said)) < 2:
                    line = caller.stdout.readline().decode()
                    assert line, "the caller has ended early"
                    said += line
                check = _leftover_check(gang, mark, said)
            finally:
                caller.kill()
        check()

    def test_too_little_capacity_is_refused(self, gang: Gang, too_large: dict[str, Any]) -> None:
        with pytest.raises(PlacementError, match=r"\d+.*\d+"):
            gang.options(**too_large).run(_drills.ancestry)

    def test_a_second_run_in_a_block_is_warm(self, gang: Gang, engine: Engine) -> None:
        _needs(engine, "holds_pool")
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
        _needs(engine, "detaches")
        token = os.urandom(8).hex()
        options = {"backend": "gloo", "detach": True, "env": {"DRILL_TOKEN": token}}
        with _caller(make_engine, options, _drills.speak_and_reduce) as caller:
            assert caller.stdout is not None
            job_id = caller.stdout.read().decode().strip()
        assert caller.returncode == 0
        for _ in ("while it runs", "after it has ended"):
            job = attach(job_id)
            assert [(rank, total.item()) for rank, total in job.results(_TIMEOUT)] == [(0, 1), (1, 1)]
            assert f"out of 1, told {token[::-1]}\n" in job.logs(1)
        assert not _holding(token)

    def test_a_detached_job_shows_its_stacks_and_can_be_cancelled(self, gang: Gang, engine: Engine) -> None:
        _needs(engine, "detaches")
        token = os.urandom(8).hex()
        job = attach(
            gang.options(detach=True, env={"DRILL_TOKEN": token}).submit(_drills.linger, "detached").id
        )
        try:
            _wait_until(lambda: len(_workers(job.logs())) == 2, job)
            # A head in the cluster has to read its job from somewhere, but no one else may.
            assert [path for path in _holding(token) if not _is_private(path)] == []
            assert "in linger" in job.stacks()
        finally:
            job.cancel()
        with pytest.raises(JobCancelled):
            attach(job.id).result()
        assert not _holding(token)

    def test_the_roles_of_an_app_find_each_other(self, gang: Gang, engine: Engine) -> None:
        _needs(engine, "runs_apps")
        server = Role("server", _drills.stay, daemon=True, env={"DRILL_ROLE": "it's\n$HOME"})
        job = submit(App("drill", [server, Role("client", _drills.ask_server)]), on=engine, backend="rpc")
        assert job.results(role="client") == [("server-0", "it's\n$HOME")]


def _needs(engine: Engine, *capabilities: str) -> None:
    for name in capabilities:
        if not getattr(engine.capabilities, name):
            pytest.skip(f"the engine does not declare {name}")


def _caller(make_engine: object, options: object, drill: object, *args: object) -> subprocess.Popen[bytes]:
    """Start a job from another process, which prints the job's output, or its id if it is detached."""
    with tempfile.TemporaryFile() as orders:
        orders.write(cloudpickle.dumps(sys.path) + cloudpickle.dumps((make_engine, options, drill, args)))
        orders.seek(0)
        return subprocess.Popen([sys.executable, "-c", _CALLER], stdin=orders, stdout=subprocess.PIPE)


def _wait_until(
    ready: Callable[[], bool], job: Job[Any], timeout: float = _TIMEOUT, or_fail: bool = True
) -> None:
    deadline = time.monotonic() + timeout
    while not ready() and time.monotonic() < deadline:
        assert job.status().state in (State.PENDING, State.RUNNING)
        time.sleep(0.05)
    assert ready() or not or_fail, "the workers have not started"


def _leftover_check(gang: Gang, mark: str, output: str) -> Callable[[], None]:
    """Find a place from which a lingering job can be seen. Return the check that it is gone from there.

    Finding nothing proves nothing in a fresh container, or on another machine.
    """
    workers, places = _workers(output), set(re.findall(r"lingers as \S+ in (\S+)\.", output))
    seen_from_here = len(_drills.lingering(mark, workers)) == 2 + len(workers)

    def check() -> None:
        if seen_from_here:
            assert _drills.survivors(mark, workers, 20.0)[1] == []
            return
        looks = gang.options(warm=False).submit(_drills.survivors, mark, workers, 5.0).results()
        assert [left for _, left in looks] == [[], []]
        if not places or places - {place for place, _ in looks}:
            pytest.skip("neither this machine nor a second job can see where the workers ran")

    return check


def _holding(secret: str) -> list[Path]:
    """List the recent files that hold a secret, in records and in spools."""
    found = []
    for folder, _, names in os.walk(home()):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                recent = path.is_file() and path.stat().st_mtime > time.time() - 3600
                if recent and secret.encode() in path.read_bytes():
                    found.append(path)
    return found


def _is_private(path: Path) -> bool:
    below_home = [each for each in (path, *path.parents) if home() in each.parents]
    return any(not each.stat().st_mode & 0o077 for each in below_home)


def _workers(output: str) -> list[str]:
    """Read which processes linger. Those of two containers may have the same name."""
    return re.findall(r"lingers as (\d+@\d+) in \S+\.", output)
