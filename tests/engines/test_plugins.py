"""Engines that other packages register."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/custom_engine"
BROKEN = {
    "crashes": ("crashing:Engine", "cannot be loaded: RuntimeError: no licence"),
    "exits": ("exiting:Engine", "cannot be loaded: SystemExit: bye"),
    "absent": ("nowhere:Engine", "cannot be loaded: ModuleNotFoundError"),
    "function": ("os:getcwd", "is not a subclass of torchgang.engines.Engine"),
    "half-made": ("torchgang.engines:RemoteEngine", "does not define plan"),
}


def register(write, package, **engines):
    write(f"site/{package}-1.dist-info/METADATA", f"Name: {package}\nVersion: 1\n")
    lines = "".join(f"{name} = {value}\n" for name, value in engines.items())
    write(f"site/{package}-1.dist-info/entry_points.txt", f"[torchgang.engines]\n{lines}")


@pytest.fixture
def site(write, tmp_path, monkeypatch):
    """The example, beside broken plug-ins and one that claims a name of ours."""
    register(write, "good", custom="torchgang_custom:CommandEngine")
    register(write, "bad", local="crashing:Engine", **{name: value for name, (value, _) in BROKEN.items()})
    write("site/crashing.py", "raise RuntimeError('no licence')")
    write("site/exiting.py", "raise SystemExit('bye')")
    write("train.py", "import os; print('on', os.environ['MACHINE'])")
    shutil.copy(EXAMPLE / "torchgang_custom.py", tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "home"))


def recorded_engines():
    return [json.loads(path.read_text())["engine"] for path in Path("home").glob("*/*/job.json")]


def test_a_plugin_takes_flags_and_a_config_table_and_is_recorded(site, write, cli):
    write("pyproject.toml", "[tool.torchgang.custom]\nslots = 1\n[tool.torchgang.crashes]\nsize = 1\n")
    said = cli("--on", "Custom", "-o", "machines=a", "-o", "machines=b", "train.py").stdout
    assert "on a" in said and "on b" in said
    assert recorded_engines() == ["custom"]
    assert "has 1 slots" in cli("--on=custom", "--nproc-per-node=2", "train.py", code=1).stderr
    assert "has 2 slots" in cli("--on=custom", "-oslots=2", "--nproc-per-node=3", "train.py", code=1).stderr
    assert "-o slots: invalid literal" in cli("--on=custom", "-oslots=x", "train.py", code=2).stderr
    assert "Did you mean 'custom'?" in cli("--on=custm", "train.py", code=2).stderr


def test_a_plugin_that_is_made_in_code_detaches_under_its_name(site, python):
    program = """if True:
        import torchgang as tg, torchgang_custom
        job = tg.Gang(on=torchgang_custom.CommandEngine(["far"]), detach=True).submit("train.py")
        tg.attach(job.id).result()
        print(tg.attach(job.id).logs())
    """
    assert "on far" in python("-c", program).stdout
    assert recorded_engines() == ["custom"]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_is_named(site, cli, name):
    said = cli("--on", name, "train.py", code=2).stderr
    assert f"({BROKEN[name][0]}, of the package bad) {BROKEN[name][1]}" in said and "Traceback" not in said


def test_a_name_that_two_packages_claim_is_refused(site, write, cli):
    register(write, "rival", custom="rival:Engine")
    said = cli("--on=custom", "train.py", code=2).stderr
    assert "package good" in said and "package rival" in said


def test_our_own_engines_look_for_no_plugin(site, write, python):
    write("pyproject.toml", "[tool.torchgang.slurm]\npartition = 'a'\n")
    program = """if True:
        import torchgang as tg
        from torchgang.engines import _registry
        tg.Gang(on="local", warm=False).run(print)
        assert not _registry._plugins.cache_info().misses
    """
    python("-c", program)


def test_a_command_that_cannot_run_is_a_plain_error(site, cli):
    assert "no-such" in cli("--on=custom", "-oenter=no-such {machine}", "train.py", code=1).stderr
    said = cli("--on=custom", "-oenter=sh -c 'echo {machine} is down >&2; exit 3'", "train.py", code=1).stderr
    assert "localhost is down" in said


def test_the_example_imports_nothing_private():
    lines = [line for path in EXAMPLE.glob("*.py") for line in path.read_text().splitlines()]
    assert [line for line in lines if "torchgang._" in line or "engines._" in line] == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_installed_example_passes_the_contract(tmp_path, write, monkeypatch, cli):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source], check=True
    )
    os.remove(source / "torchgang_custom.py")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    assert (
        "on localhost"
        in cli("--on=custom", write("a.py", "import os; print('on', os.environ['MACHINE'])")).stdout
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", source], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
