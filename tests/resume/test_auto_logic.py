"""The decisions and the format of `auto_resume`. tests/clusters/test_auto_resume.py has real trainers."""

import io
import itertools
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torchgang as tg
from torchgang._resume.auto import archive, choice, hooks, program
from torchgang._resume.auto.archive import Label
from torchgang._resume.auto.choice import UsersCheckpoint
from torchgang._resume.auto.pace import Pace
from torchgang._resume.auto.patches import Patches
from torchgang._spec.options import JobOptions


def train(step_times, stall=0.0, background=0.0, wanted=()):
    """The times of the saves, and how often the ranks had to agree."""
    now, saves, agreed, is_wanted = 0.0, [], [], False
    pace = Pace(lambda proposal: agreed.append(now) or proposal, lambda: now)
    for step, seconds in enumerate(step_times):
        now += seconds
        is_wanted |= step in wanted
        if pace.is_due(is_wanted):
            saves.append(now)
            now, is_wanted = now + stall, False
            pace.saved(stall, lambda end=now + background: now >= end)  # noqa: B023 (the present time)
    return saves, len(agreed)


@pytest.mark.parametrize(("stall", "background", "gap"), [(0, 0, 3), (1, 0, 51), (0, 30, 60)])
def test_saves_keep_to_the_budget_and_few_steps_need_agreement(stall, background, gap):
    saves, agreed = train([0.01] * 50_000, stall, background)
    assert saves[0] == pytest.approx(3, abs=0.02) and agreed < 2000
    assert all(b - a == pytest.approx(gap, rel=0.1) for a, b in itertools.pairwise(saves))


def test_a_few_quick_steps_do_not_put_off_a_save_for_long():
    assert train([1e-6] * 3 + [1.0] * 100)[0][0] < 6


def test_a_wanted_save_waits_only_for_the_one_before():
    assert train([0.25] * 10, background=1, wanted={0, 1})[0] == [0.25, 1.25]


FIRST = Label("model", "fold 0", job="a", step=9, finished=True)
SECOND = Label("model", "fold 1", follows=FIRST.name, job="a", step=4)


def search(ours, number, follows, *stored):
    found = choice.search(ours, number, follows, lambda at: (stored[at], at) if at < len(stored) else None)
    return found[0], found[2] and found[2][0]


def test_trainings_are_known_by_their_order():
    assert search(FIRST, 0, "", FIRST, SECOND) == (0, FIRST)
    assert search(replace(SECOND, place="new"), 1, FIRST.name, FIRST, SECOND) == (1, SECOND)


def test_a_program_that_leaves_one_out_does_not_get_its_weights():
    assert search(SECOND, 0, "", FIRST, SECOND) == (1, SECOND)
    assert search(SECOND, 0, "", FIRST) == (1, None)
    assert search(replace(SECOND, place="fold 2"), 0, "", FIRST, SECOND) == (2, None)


def test_a_training_starts_afresh_if_the_one_before_has_gone_further():
    assert search(SECOND, 1, "b/0/20", FIRST, SECOND) == (1, None)


def test_another_model_is_refused():
    with pytest.raises(tg.Error, match="another class or shape"):
        search(replace(SECOND, model="other"), 1, FIRST.name, FIRST, SECOND)


def test_a_folder_counts_without_its_time_or_the_working_folder():
    def place(path):
        return choice.identify("", torch.nn.LazyLinear(1), [str(path)])

    assert place("out/2026-01-02_10-11-12") == place(Path.cwd() / "out/2027-03-04_05-06-07")
    assert place("fold-1") != place("fold-2")


@pytest.mark.parametrize(
    ("path", "step", "job", "is_ours"),
    [
        ("start.ckpt", 10, "new", True),  # it began there
        ("last.ckpt", 15, "new", True),  # it has written that
        ("other.ckpt", 10, "new", False),
        ("other.ckpt", 20, "same", True),
        ("other.ckpt", 21, "same", False),
        ("other.ckpt", None, "new", True),
    ],
)
def test_ours_or_the_users(path, step, job, is_ours):
    ours = Label("", "", job="same", step=20, origin=UsersCheckpoint("a/start.ckpt", 10).name, users_step=15)
    assert choice.prefers_ours(ours, UsersCheckpoint(path, step), job) == is_ours


def test_parts_make_one_folder_and_the_users_files_are_not_replaced(write):
    contents = {"best-0/a": "", "best-0/b": "b" * 512, f"checkpoint/{'long' * 40}/c": "c"}
    for number, (name, text) in enumerate(contents.items()):
        write(f"{number}/{name}", text)
        with open(f"part-{number}", "wb") as part:
            archive.pack(archive.files_in(Path(str(number)), ""), part)
    archive.unpack(["part-0", "part-1", "part-2"], Path("all"))
    assert {name: path.read_text() for name, path in archive.files_in(Path("all"), "").items()} == contents
    write("best/a", "theirs")
    archive.put_back(Path("all/best-0"), Path("best"))
    assert {path.name: path.read_text() for path in Path("best").iterdir()} == {"a": "theirs", "b": "b" * 512}


def test_a_name_outside_the_folder_and_a_newer_format_are_refused():
    with tarfile.open("part", "w") as part:
        part.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    with pytest.raises(tg.Error, match="no checkpoint of auto_resume's"):
        archive.unpack(["part"], Path("all"))
    with pytest.raises(tg.Error, match="Upgrade"):
        Label.parse(json.dumps({"format": archive.FORMAT + 1}))


def test_patches_leave_an_object_as_it_was():
    layer = torch.nn.Identity()
    before = dict(vars(layer))
    with Patches() as patches:
        patches.set(layer, "training", False)
        for _ in range(2):
            patches.wrap(layer, "forward", lambda forward, x: forward(x) + 1)
        assert layer(0) == 2
    assert vars(layer) == before


def test_a_job_without_a_trainer_is_told(monkeypatch, capsys):
    monkeypatch.setattr(hooks, "TRAINERS", ())
    monkeypatch.setattr(hooks.transfer, "link", object)
    monkeypatch.setattr(program, "folder", "")
    with hooks.installed("folder"):
        pass
    assert "auto_resume has saved nothing" in capsys.readouterr().err


def test_the_option_allows_disruptions():
    assert JobOptions(auto_resume=True).disruptions_allowed
