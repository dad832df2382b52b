import contextlib
import dataclasses
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from support import rank, sleep_forever, wait_for_files

import torchgang as tg
from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._client.targets import fingerprint
from torchgang._protocol.messages import Program

FIXTURES = Path(__file__).parents[1] / "fixtures"


def count(steps, lr=0.1, die_at=None):
    """Returns the step that it started from, and the state at the end."""
    import torch.distributed as dist

    state = tg.load_checkpoint() or {"step": 0, "total": torch.zeros(2)}
    first = state["step"]
    for step in range(first, first + steps):
        dist.barrier()
        if step == die_at and tg.context().attempt == 0 and rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        state = {"step": step + 1, "total": state["total"] + 1}
        assert tg.save_checkpoint(state)
    return first, state["total"].tolist()


def gang(**options):
    return tg.Gang(**{"workers": 2, "backend": "gloo", "checkpoint_dir": "saved", **options})


def names():
    return sorted(os.listdir("saved"))


def test_a_restart_resumes_on_every_node_with_no_folder_given(capsys):
    job = gang(checkpoint_dir=None, workers_per_node=1, max_restarts=1).submit(count, 3, die_at=2)
    assert job.results() == [(2, [5, 5])] * 2
    assert f"{job.id}/checkpoints/torchgang-000002\n" in capsys.readouterr().err.partition("resuming from")[2]
    assert gang(checkpoint_dir=None).run(count, 1) == (0, [1, 1])


def test_our_own_state_comes_back_with_a_checkpoint_and_reports_go_on_from_it():
    def train():
        from torchgang._worker import carried

        early, late = [], []
        carried.register("early", lambda: {"=": rank()}, early.append)
        first = tg.load_checkpoint() or 0
        carried.register("late", rank, late.append)
        for epoch in range(first, first + 2):
            tg.report(epoch=epoch)
            tg.save_checkpoint(epoch + 1, per_rank=True)
        return early, late

    assert gang().run(train) == ([], [])
    job = gang().submit(train)
    assert job.results() == [([{"=": rank}], [rank]) for rank in range(2)]
    assert [(row["step"], row["epoch"]) for row in job.metrics()] == [(2, 2), (3, 3)]
    assert torch.load("saved/torchgang-000004/rank-1.pt") == 4


def test_a_new_job_resumes_the_last_few_are_kept_and_torch_opens_them(write, capsys):
    write("saved/checkpoint-500/of-another-library", "")
    assert gang().run(count, 5) == (0, [5, 5])
    write("saved/torchgang-000004/notes.txt", "the user's")
    assert gang(workers=3, keep_checkpoints=2).run(count, steps=5) == (5, [10, 10])
    assert "resuming from" in capsys.readouterr().err
    assert names() == ["checkpoint-500", "torchgang-000004", "torchgang-000009", "torchgang-000010"]
    assert os.listdir("saved/torchgang-000004") == ["notes.txt"]
    assert torch.load("saved/torchgang-000010/rank-0.pt")["step"] == 10


def test_another_jobs_checkpoints_are_refused_unless_asked_for():
    gang().run(count, 1, lr=0.1)
    with pytest.raises(tg.UsageError, match=r"which differed in `lr`\. Give another folder, or force_resume"):
        gang().run(count, 1, lr=0.2)
    with pytest.raises(tg.UsageError, match=r"its target \(count\)"):
        gang().run(rank)
    assert gang(force_resume=True).run(count, 1, lr=0.2) == (1, [2, 2])


def test_a_folder_in_use_or_of_no_use_is_refused(write):
    job = gang(workers=1).submit(sleep_forever)
    with pytest.raises(tg.UsageError, match="a job that still runs is using it"):
        gang().run(count, 1)
    job.cancel()
    assert gang().run(count, 1)[0] == 0
    with pytest.raises(tg.UsageError, match=r"checkpoint_dir=.*file"):
        gang(checkpoint_dir=write("file", "")).run(count, 1)
    with pytest.raises(tg.UsageError, match=r"checkpoint_dir='nosuch://me@host/x': .*nosuch") as raised:
        gang(checkpoint_dir="nosuch://me:secret@host/x").run(count, 1)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda folder: (folder / "rank-0.pt").write_bytes(b"0" * 999), "rank-0.pt is damaged or missing"),
        (lambda folder: (folder / "rank-0.pt").unlink(), "rank-0.pt is damaged or missing"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": 1'), "its manifest is damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "its writing was cut short"),
    ],
)
def test_a_damaged_newest_one_costs_only_itself(damage, said, capsys):
    gang(keep_checkpoints=2).run(count, 2)
    damage(Path("saved/torchgang-000002"))
    assert gang(keep_checkpoints=2).run(count, 2) == (1, [3, 3])
    assert capsys.readouterr().err.count(f"torchgang-000002: {said}") == 1
    assert names() == ["torchgang-000003", "torchgang-000004"]


def test_a_kill_in_the_middle_of_a_save_costs_only_that_one():
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    def train():
        if tg.context().attempt:
            return tg.load_checkpoint()
        tg.save_checkpoint(f"whole {rank()}", per_rank=True)
        return tg.save_checkpoint(Fatal() if rank() else "half", per_rank=True)

    assert gang(max_restarts=1).submit(train).results() == ["whole 0", "whole 1"]
    assert names() == ["torchgang-000001"]
    with pytest.raises(tg.JobFailed, match="saved by each of 2 ranks, and there are now 1"):
        gang(workers=1, force_resume=True).run(tg.load_checkpoint)


def test_a_state_that_cannot_be_pickled_raises_and_spoils_nothing():
    def train():
        with pytest.raises(TypeError, match="lock"):
            tg.save_checkpoint([torch.ones(1 << 20), threading.Lock()])
        tg.save_checkpoint(big := torch.rand(3_000_000))
        return tg.load_checkpoint().equal(big) and tg.load_checkpoint().equal(big)

    assert gang(workers=1).run(train)


def test_a_part_that_fails_is_not_made_up_for_by_the_next():
    class Stateless:
        state_dict = load_state_dict = lambda _: len(1)

    def train():
        stored = []
        for step, unfit in enumerate([threading.Lock(), Stateless(), None]):
            with contextlib.suppress(TypeError):
                state = unfit if unfit and rank() else step
                stored.append(tg.save_checkpoint(state, per_rank=True))
        return stored, tg.load_checkpoint()

    assert gang().submit(train).results() == [([False, False, True], 2), ([True], 2)]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:a/b@c@bucket/run?token=x", "s3://key@bucket/run"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ("hdfs://host:9000/me@lab", "hdfs://host:9000/me@lab"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    checkpoints = Checkpoints(Policy(url, {}, 1, False))
    assert (checkpoints.where, checkpoints.reason(OSError(url[1:]))) == (shown, shown[1:])


def test_a_notebooks_global_setting_is_an_argument_too():
    cells = {"__name__": "__main__", "tg": tg, "LR": 0.1}
    exec("def train(): tg.save_checkpoint(LR)", cells)
    gang().run(cells["train"])
    cells["LR"] = 0.5
    with pytest.raises(tg.UsageError, match="differed in the global `LR`"):
        gang().run(cells["train"])


def test_a_handler_can_save_as_the_job_is_cancelled():
    def train():
        signal.signal(signal.SIGTERM, lambda *_: exit(not tg.save_checkpoint("last words")))
        Path("ready").touch()
        sleep_forever()

    job = gang(workers=1).submit(train)
    wait_for_files("ready")
    job.cancel()
    assert torch.load("saved/torchgang-000001/rank-0.pt") == "last words"


def test_without_torchgang_the_calls_are_harmless():
    with pytest.warns(UserWarning, match="stores nothing"):
        assert (tg.save_checkpoint({}), tg.load_checkpoint(), tg.should_stop()) == (False, None, False)


def test_a_script_resumes_from_the_command_line(write, cli):
    write(
        "train.py",
        "import torchgang as tg\nprint(n := (tg.load_checkpoint() or 0) + 1)\ntg.save_checkpoint(n)",
    )
    assert [cli("--checkpoint-dir=saved", "train.py", "--lr=1").stdout for _ in range(2)] == ["1\n", "2\n"]
    assert "differed in its arguments" in cli("--checkpoint-dir=saved", "train.py", "--lr=2", code=2).stderr


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_sample_still_opens_and_a_newer_format_is_refused(version):
    shutil.copytree(FIXTURES / f"checkpoints-v{version}", "saved")
    assert gang().run(count, 2, lr=0.5) == (2, [4, 4])
    manifest = Path("saved/torchgang-000004/manifest.json")
    manifest.write_text(json.dumps({"format": 4}))
    with pytest.raises(tg.UsageError, match=r"has format 4\. Upgrade torchgang"):
        Checkpoints(Policy(os.path.abspath("saved"), {}, 3, True)).claim()


@dataclasses.dataclass(slots=True)
class Slotted:
    lr: int


def test_arguments_are_told_apart_by_value():
    def digest(value):
        return fingerprint.of_call(Program("function", "f", "/"), {"f": count, "x": value})["`x`"]

    def values():
        return [
            *(1, 1.0, "1", None, [1, 2], [2, 1], {"a": 1, "b": {2, "c"}}, {"a": 2}, Path("a"), torch.float16),
            *(torch.arange(9), torch.arange(9) + 1, torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)),
            *(Slotted(lr) for lr in (1, 2)),
            *({"files": list(range(50_000)), "lr": lr} for lr in (1, 2)),
            *(torch.nn.TransformerEncoderLayer(8, 2, 8, dropout) for dropout in (0.1, 0.2)),
            *(lambda: 1, lambda: 2),
            *map(lambda lr: lambda: lr, (1, 2)),
        ]

    assert list(map(digest, values())) == list(map(digest, values()))
    assert len(set(map(digest, values()))) == len(values())
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})


def test_a_transposed_argument_is_sampled_as_its_copy_is_and_never_copied():
    import numpy
    import torch

    from torchgang._client.targets.samples import _samples

    for array in (torch.arange(6000).view(10, 20, 30).permute(2, 0, 1), numpy.arange(777).reshape(7, -1).T):
        flat = array.reshape(-1)
        assert _samples(array).tolist() == flat[:: len(flat) // 64].tolist()
    assert _samples(torch.arange(2.0).expand(1 << 40, 2)).shape == (64,)
