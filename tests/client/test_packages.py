"""`packages`: reading it, getting wheels for a node, and jobs on this machine. All with the real uv."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import package_index
import psutil
import pytest
from package_index import TOKEN, WHEELS, downloads
from support import alive, wait_until

import torchgang as tg
from torchgang._client import config
from torchgang._client.code import packages
from torchgang._node.agent.supplies import environment
from torchgang._os import uv
from torchgang._runtime.placement import JobInputs
from torchgang._runtime.wheels import Wheels
from torchgang._spec.options import JobOptions
from torchgang._spec.requirements import without_tokens

ARM = {"system": "linux", "machine": "aarch64", "glibc": "2.35", "python": "3.13.1"}
ON_THE_NODE = {"torch": ["2.5.1+cu121"], "numpy": ["1.0"], "triton": ["0.5"]}

_UV_BUILD = '\n[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"'


@pytest.fixture
def index(monkeypatch, tmp_path_factory):
    with package_index.serving(monkeypatch) as index:
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path_factory.mktemp("uv")))
        yield index


def read(*entries):
    return packages.read(JobOptions(packages=entries), os.getcwd(), remote=True)


def fetch(*entries, want="packages"):
    """What an ARM node with another Python gets: the files by name, or the problem."""
    found = read(*entries)
    inputs = JobInputs(None, paths=found.paths)
    answer = json.loads(
        json.dumps(Wheels(found.packages, inputs)({**ARM, "want": want, "installed": ON_THE_NODE}))
    )
    files = {name: b"".join(inputs.content(digest)) for name, (digest, _) in answer["files"].items()}
    inputs.close()
    assert not any("torchgang-wheels-" in path and os.path.exists(path) for path in inputs.paths.values())
    return answer.get("problem") or files


def versions(files):
    assert isinstance(files, dict), files
    return dict(name.split("-")[:2] for name in files)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_requirements_file_is_read_as_people_save_it(index, write, monkeypatch, encoding):
    monkeypatch.setenv("SECRET", TOKEN)
    text = (
        "# für uns\r\nalpha==1.0 \\\r\n  --hash=sha256:00  # why\r\n\r\n-r sub/more.txt\r\n"
        "--prefer-binary\r\n--extra-index-url=https://example.invalid/${SECRET}/simple\r\n-e .[train]\r\n"
    )
    Path("requirements.txt").write_bytes(text.encode(encoding))
    write("sub/more.txt", "beta @ https://example.invalid/b.zip#egg=b\n-c pins.txt\n-r ../requirements.txt")
    write("sub/pins.txt", "torch<3")
    write(
        "pyproject.toml",
        '[project]\nname="own"\noptional-dependencies={train=["own[a]"], a=["gamma"], b=["x"]}',
    )
    found = read("requirements.txt", "tqdm").packages
    assert found.names == ["alpha", "beta", "tqdm", "gamma"]
    lines = [line.split() for line in found.files["requirements.txt"].splitlines()]
    assert lines[:2] == [
        ["alpha==1.0", "--hash=sha256:00"],
        ["beta", "@", "https://example.invalid/b.zip#egg=b"],
    ]
    assert found.files["constraints.txt"] == found.files["torch.txt"] == "torch<3"
    assert found.variables == {
        uv.DEFAULT_INDEX: index.url,
        uv.EXTRA_INDEXES: f"https://example.invalid/{TOKEN}/simple",
    }
    assert TOKEN in found.secrets and TOKEN not in repr(found)


def test_what_pip_freeze_writes_is_understood(index, write):
    Path(own := "tqdm-0.1-py3-none-any.whl").write_bytes(WHEELS[own])
    write("libs/inner/pyproject.toml", '[project]\nname = "inner"\ndependencies = ["native"]')
    write("repository/pyproject.toml", '[project]\nname = "cloned"\nversion = "3"')
    write("repository/src/cloned/__init__.py", "")
    write("repository/pyproject.toml", Path("repository/pyproject.toml").read_text() + _UV_BUILD)
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(commit, shell=True, check=True, cwd="repository")
    frozen = f"""
        beta @ file:///home/conda/feedstock_root/build_artifacts/beta_1707225380409/work
        numpy @ file:///croot/numpy_and_numpy_base_1708638617955/work/dist/numpy-1.0-cp311.whl#sha256=00
        tqdm @ {Path(own).absolute().as_uri()}#sha256=00
        -e git+{Path("repository").absolute().as_uri()}#egg=cloned
        libs/inner
        nvidia-cublas-cu12==12.4.5.8
        nvidia_nccl_cu12==2.21.5
        torch==2.5.1
    """
    write("requirements.txt", frozen)
    assert versions(fetch("requirements.txt")) == {
        "beta": "1.0",
        "tqdm": "0.1",
        "cloned": "3",
        "native": "1.0",
    }
    assert "nvidia-nccl-cu12" in fetch("nvidia-nccl-cu12==2.21.5")


def test_pytorchs_index_hides_no_version_of_another(index):
    def strategy(*entries):
        return read(*entries).packages.variables.get("UV_INDEX_STRATEGY")

    pytorch, private = (f"--extra-index-url https://example.invalid/{it}" for it in ("whl/cu121", "simple"))
    assert strategy(pytorch) == strategy(private, "--index-strategy unsafe-best-match") == "unsafe-best-match"
    assert strategy() is strategy(private) is strategy(pytorch, private) is None


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("typo.txt", "typo.txt, which cannot be read"),
        ("./typo.whl", "typo.whl, which does not exist"),
        ("pyproject.toml[typo]", "no extra 'typo'. It has: a"),
        ("poetry.toml", r"no \[project\] table"),
        ("poetry.lock", "only uv.lock"),
        ("-i https://${UNSET}@example.invalid", r"\$\{UNSET\}, and there is no such variable"),
        ("", "empty"),
        ({"alpha": 1}, "takes a list of texts"),
    ],
)
def test_bad_packages_are_refused(write, entry, said):
    write("pyproject.toml", '[project]\nname = "own"\noptional-dependencies = {a = []}')
    write("poetry.toml", "[tool.poetry]")
    write("poetry.lock", "")
    with pytest.raises(tg.UsageError, match=said):
        read(entry)


@pytest.mark.parametrize(
    "url",
    [
        "me:TOKEN@host/simple",
        "TOKEN@host",
        "me:a/TOKEN@host",
        "host/TOKEN/simple",
        "host?key=TOKEN",
        "host/r@TOKEN",
    ],
)
def test_of_a_url_only_the_host_is_shown(url):
    assert without_tokens(f"at `git+https://{url}` or") == "at `git+https://host/...` or"


def test_the_nodes_own_scripts_run_on_the_environments_python(write):
    write("node/lib/old-1.dist-info/RECORD", "../bin/tool,,\n../bin/binary,,\n")
    write("node/bin/tool", "#!/usr/bin/python3")
    write("node/bin/binary", "#!/bin/sh\necho itself").chmod(0o755)
    write("new/bin/python", "#!/bin/sh\necho new python").chmod(0o755)
    environment._adopt_scripts(os.path.abspath("new"), [os.path.abspath("node/lib")])
    said = [subprocess.check_output([f"new/bin/{name}"], text=True) for name in ("tool", "binary")]
    assert said == ["new python\n", "itself\n"]


def test_an_environment_from_which_a_cleaner_has_taken_a_file_is_not_used(write):
    module, folder = write(f"{uv.site_packages('built')}/module.py", ""), os.path.abspath("built")
    write("built/bin/python", "")
    facts = json.dumps({"folder": folder, "contents": [], "files": 2, "counted": 0})
    assert environment._kept(write("marker", facts)) == folder
    module.unlink()
    assert environment._kept(write("marker", facts)) is None


def test_in_a_config_file_only_files_start_at_its_folder(write, tmp_path, monkeypatch):
    write("pyproject.toml", '[tool.torchgang]\npackages = ["uv.lock[a]", "ruamel.yaml", "a>=1.0"]')
    monkeypatch.chdir(write("sub/x", "").parent)
    assert config.load().job_options({}).packages == (f"{tmp_path}/uv.lock[a]", "ruamel.yaml", "a>=1.0")


def test_wheels_are_for_the_nodes_platform_and_leave_out_what_it_has(index):
    files = fetch("alpha", "native")
    assert sorted(files) == [
        "alpha-1.0-py3-none-any.whl",
        "beta-1.0-py3-none-any.whl",
        "native-1.0-cp313-cp313-manylinux_2_28_aarch64.whl",
    ]
    assert downloads(index) == {"alpha", "beta", "native"}
    beta = zipfile.ZipFile(io.BytesIO(files["beta-1.0-py3-none-any.whl"]))
    assert beta.read("beta-1.0.data/scripts/beta-tool").startswith(b"#!python\n")
    assert fetch("alpha", "native") == files
    assert fetch("alpha", want="release") == {"uv": b"for ARM"}


def test_torch_is_the_nodes_own_unless_another_is_asked_for(index):
    assert versions(fetch("alpha", "torch==2.5.1", "numpy>1")) == {
        "alpha": "1.0",
        "beta": "1.0",
        "numpy": "9.0",
    }
    assert "torch==2.5.1+cu121" in fetch("alpha==2.0")
    assert "torch" not in downloads(index)
    assert versions(fetch("alpha", "torch>50")) == {"alpha": "2.0", "torch": "99.0", "triton": "1.0"}


def test_a_project_and_its_lock_give_their_dependencies_and_leave_torch_alone(index, write, monkeypatch):
    Path("tqdm-0.1-py3-none-any.whl").write_bytes(WHEELS["tqdm-0.1-py3-none-any.whl"])
    write("libs/inner/pyproject.toml", '[project]\nname = "inner"\nversion = "1"\ndependencies = ["beta"]')
    write(
        "pyproject.toml",
        f"""
        [project]
        name = "own"
        version = "1"
        requires-python = ">=3.10"
        dependencies = ["torch>=2", "inner", "tqdm"]
        optional-dependencies = {{more = ["numpy>1"]}}
        [dependency-groups]
        dev = ["alpha"]
        [tool.uv.workspace]
        members = ["libs/*"]
        [tool.uv.sources]
        inner = {{workspace = true}}
        torch = {{index = "private"}}
        tqdm = {{path = "tqdm-0.1-py3-none-any.whl"}}
        [[tool.uv.index]]
        name = "private"
        url = "{index.url.replace(f"me:{TOKEN}@", "")}"
        default = true
        """,
    )
    monkeypatch.setenv("UV_INDEX_PRIVATE_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_PRIVATE_PASSWORD", TOKEN)
    subprocess.run([uv.find(os.environ), "lock", "--python", sys.executable], check=True)
    assert 'name = "torch"\nversion = "99.0"' in Path("uv.lock").read_text()
    for name in ("pyproject.toml", "uv.lock"):
        assert versions(fetch(name)) == {"beta": "1.0", "tqdm": "0.1"}
        assert versions(fetch(f"{name}[more]")) == {"beta": "1.0", "tqdm": "0.1", "numpy": "9.0"}
    assert versions(fetch("uv.lock", "torch==99.0"))["torch"] == "99.0"


_PROGRAM = """
    import json, os, subprocess, sys
    import torchgang as tg

    def said(*command):
        return subprocess.check_output(command, text=True).strip()

    def work():
        was_warm = "torch" in sys.modules
        import alpha, torch, tqdm
        child = said(sys.executable, "-c", "import beta, tqdm, numpy; print(tqdm.__version__)")
        commands = said("alpha-version"), said("beta-tool"), said("coverage", "run", "-p", "script.py")
        return [was_warm, alpha.__version__, tqdm.__version__, child, *commands, torch.__file__, sys.prefix]

    gang = tg.Gang(2, packages=["alpha", "tqdm<1"], backend="gloo")
    print(json.dumps([gang.run(work), gang.run(work)]))
    print(tg.Gang(1).run(lambda: __import__("tqdm").__version__))
"""


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """Environments lie below the temporary folder of the agent, so these tests start callers of their own."""
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("tmp")))
    return folder / f"torchgang-{os.getuid()}"


@pytest.mark.slow
def test_warm_workers_scripts_and_their_children_see_the_packages(index, scratch, write, python, cli):
    import torch
    import tqdm

    write("script.py", "import alpha; print(alpha.__version__)")
    done = python(write("caller.py", _PROGRAM))
    results, without = done.stdout.splitlines()
    first, second = json.loads(results)
    assert first == second and first[:-1] == [True, "1.0", "0.1", "0.1", "1.0", "tool", "1.0", torch.__file__]
    assert without == tqdm.__version__
    assert done.stderr.count("installing packages: alpha, tqdm") == 1
    assert downloads(index) == {"alpha", "beta", "tqdm"}

    index.asked.clear()
    flags = ["--packages", "alpha", "--packages", "tqdm<1"]
    assert cli(*flags, "script.py").stdout.strip() == "1.0" and not index.asked
    subprocess.run([uv.find(os.environ), "pip", "uninstall", "--python", first[-1], "alpha"], check=True)
    assert cli(*flags, "script.py").stdout.strip() == "1.0"


@pytest.mark.slow
def test_a_package_that_needs_torch_to_be_built_gets_the_nodes(index, scratch, write, cli):
    import torch

    write("script.py", "import flash; print(flash.torch)")
    assert cli("--packages", "flash", "script.py").stdout.strip() == torch.__file__


@pytest.mark.slow
def test_a_build_may_be_cancelled_killed_or_raced(index, scratch, write, start):
    def begin():
        return start("-m", "torchgang", "run", "--packages", "beta", "script.py")

    def installer(caller):
        index.asked.clear()
        wait_until(lambda: index.asked)
        return next(child for child in caller.children(recursive=True) if child.name() == "uv")

    def environments():
        return list(scratch.glob("packages-*/pyvenv.cfg"))

    write("script.py", "import beta, sys; print(sys.prefix)")
    index.is_open.clear()
    waiting = installer(cancelled := begin())
    assert TOKEN not in " ".join(waiting.cmdline())
    cancelled.terminate()
    cancelled.communicate()
    wait_until(lambda: not alive(waiting))
    assert not environments()

    waiting = installer(killed := begin())
    for process in (killed, psutil.Process(waiting.ppid()), waiting):
        process.kill()
    assert len(environments()) == 1

    installer(first := begin())
    second = begin()
    assert b"waiting for packages that are being installed" in second.stderr.readline()
    index.is_open.set()
    (built,) = {caller.communicate()[0].decode().strip() for caller in (first, second)}
    assert environments() == [Path(built, "pyvenv.cfg")]


@pytest.mark.slow
def test_a_failed_install_gives_the_reason_and_no_token(index, scratch, write, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "home"))
    write("script.py", "")
    flags = ["--max-restarts", "3", "--packages", f"--extra-index-url {index.url}"]
    conflict = cli(*flags, "--packages", "gamma", "script.py", code=1).stderr
    assert f"on {os.uname().nodename}: its packages could not be installed" in conflict
    assert "beta>=2" in conflict and "restart" not in conflict
    absent = cli(
        *flags, "--packages", f"x @ {index.url}/{TOKEN}/x-1-py3-none-any.whl", "script.py", code=1
    ).stderr
    assert "leave out the +cu1" in cli("--packages", "torch==2.0+cu1", "script.py", code=1).stderr
    shown = cli(*flags, "--dry-run", "script.py")
    files = [path for top in (tmp_path / "home", scratch) for path in top.rglob("*") if path.is_file()]
    assert "404" in absent and TOKEN not in conflict + absent + shown.stdout + shown.stderr
    assert files and not [path for path in files if TOKEN.encode() in path.read_bytes()]


@pytest.mark.slow
def test_the_trials_of_a_search_have_packages_and_data(index, scratch, write, python):
    write("elsewhere/number", "7")
    program = """
        import os, torchgang as tg

        def trial(x):
            import beta
            return {"y": x * float(beta.__version__) * int(open("data/number").read())}

        gang = tg.Gang(packages="beta", data={"data": os.path.abspath("elsewhere")}, warm=False)
        gang.tune(trial, {"x": [1]}, trials=2, minimize="y")
    """
    assert "Best: trial 0, y=7" in python(write("caller.py", program)).stderr
