import os
import sys
from pathlib import Path

import pytest
import yaml

import torchgang as tg
from torchgang._cli.main import main
from torchgang._cli.tune import TUNE
from torchgang._command import engine, options
from torchgang._command.run_flags import RUN

PROJECT = """
    [tool.torchgang]
    workers = 2
    env = { A = "project" }

    [tool.torchgang.slurm]
    partition = "small"

    [tool.torchgang.profiles.big]
    on = "slurm"
    workers = 8
    workers-per-node = 4
    slurm = { time = "2:00:00", sbatch = { exclusive = true } }
"""
USER = """
    workers = 3
    max_restarts = 1
    env = { A = "user", B = "user" }

    [slurm]
    account = "mine"
    partition = "any"
"""


@pytest.fixture
def files(write, monkeypatch):
    monkeypatch.delenv("TORCHGANG_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", os.path.abspath("settings"))
    write("settings/torchgang/config.toml", USER)
    project = write("pyproject.toml", PROJECT)
    monkeypatch.chdir(write("below/train.py", "").parent)
    return project


def test_arguments_beat_the_project_which_beats_the_user(files):
    def look():
        return [os.environ[name] for name in ("WORLD_SIZE", "TORCHELASTIC_MAX_RESTARTS", "A", "B", "C")]

    assert tg.Gang(env={"C": "given"}, warm=False).run(look) == ["2", "1", "project", "user", "given"]
    assert tg.Gang(1).dry_run() == "local-0: 1 worker\n"


def test_a_profile_reaches_the_engine_from_python_and_from_the_command_line(files, capsys, monkeypatch):
    wanted = ["--nodes=2", "--partition=small", "--account=mine", "--time=2:00:00", "--exclusive"]
    assert all(f"#SBATCH {line}\n" in tg.Gang(profile="big").dry_run() for line in wanted)
    monkeypatch.setenv("TORCHGANG_PROFILE", "big")
    assert main(["run", "--dry-run", "-o", "partition=other", "train.py"]) == 0
    script = capsys.readouterr().out
    assert all(f"#SBATCH {line.replace('small', 'other')}\n" in script for line in wanted)


@pytest.mark.parametrize(
    ("config", "flags", "sizes"),
    [
        ("", [], (16, "1")),
        ("workers_per_node = 8", [], (2, "8")),
        ("workers_per_node = 8", ["--nproc-per-node=4"], (2, "4")),
    ],
)
def test_the_command_line_groups_workers_as_a_gang_does(write, capsys, config, flags, sizes):
    write(
        "pyproject.toml",
        f"[tool.torchgang]\non='kubernetes'\nkubernetes.image='i'\nworkers=16\ngpus_per_worker=1\n{config}",
    )
    assert main(["run", "--dry-run", *flags, str(write("a.py", ""))]) == 0
    job = next(yaml.safe_load_all(capsys.readouterr().out))["spec"]
    assert (
        job["completions"],
        *job["template"]["spec"]["containers"][0]["resources"]["limits"].values(),
    ) == sizes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_has_saved(files, encoding):
    files.write_bytes(files.read_text().replace("\n", "\r\n").encode(encoding))
    assert tg.Gang().dry_run() == "local-0: 2 workers\n"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("wokers = 2", "tool.torchgang.wokers is not an option. Did you mean 'workers'"),
        ("slurm.partiton = 'a'", "tool.torchgang.slurm.partiton is not an option. Did you mean 'partition'"),
        ("profiles.big.detatch = true", "profiles.big.detatch is not an option. Did you mean 'detach'"),
        ("on = 'slrum'", "Did you mean 'slurm'"),
        ("workers = 0", "tool.torchgang.workers=0"),
        ("workers = ", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_is_named_with_its_file(write, text, error):
    write("pyproject.toml", f"[tool.torchgang]\n{text}\n")
    with pytest.raises(tg.UsageError, match=f"pyproject.toml.*{error}"):
        tg.Gang()


def test_an_unknown_profile(files):
    with pytest.raises(tg.UsageError, match="Did you mean 'big'"):
        tg.Gang(profile="bigg")


def test_letter_case_does_not_matter_in_names(files):
    gang = tg.Gang(on="SLURM", backend="Gloo", log_to="MLflow:A")
    assert (gang._engine.partition, gang._options.backend) == ("small", "gloo")
    assert gang._options.log_to == ("mlflow:A",)
    assert engine.build("Slurm", ["Partition=Big"]).partition == "Big"


def test_a_dry_run_shows_any_text_in_an_ascii_locale(write, cli):
    write("a.py", "")
    Path("c.toml").write_bytes('slurm = { account = "café" }'.encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TORCHGANG_CONFIG": "c.toml"}
    shown = cli("--dry-run", "--on=slurm", "-o", "partition=größe", "a.py", env={**env, "PATH": ""}).stdout
    assert "café" in shown and "größe" in shown


def test_tune_and_run_make_the_same_gang_of_the_same_flags(write):
    words = [
        "--shutdown-timeout=1",
        "--on=ssh",
        "-o",
        "hosts=n1,n2",
        "--nproc-per-node=1",
        str(write("a.py", "")),
    ]
    for command in (RUN, TUNE):
        parsed = command.parse(words, {})
        settings = options.configure(parsed)
        options.choose_engine(parsed, settings)
        assert options.job_options(parsed, settings, 1).workers == 2


def test_a_plug_in_has_a_table_and_a_broken_one_troubles_no_other_engine(write, cli):
    write("a.py", "")
    write(
        "site/mine.py",
        """
        import dataclasses
        from torchgang.engines import Local
        @dataclasses.dataclass(frozen=True)
        class Mine(Local):
            partition: str = "default"
            def describe(self, *args):
                return self.partition
        """,
    )
    write("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    write("site/mine-1.dist-info/entry_points.txt", "[torchgang.engines]\nmine = mine:Mine\nbad = absent:Bad")
    write("pyproject.toml", "[tool.torchgang]\nmine.partition = 'own'\nbad.size = 1")
    env = {"PYTHONPATH": os.pathsep.join([os.path.abspath("site"), *sys.path])}
    assert cli("--dry-run", "--on=mine", "a.py", env=env).stdout == "own"
    assert "cannot be loaded" in cli("--dry-run", "--on=bad", "a.py", env=env, code=2).stderr
