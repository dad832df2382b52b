"""`data` and `packages` on hosts that see none of the caller's files."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import lab
import package_index
import pytest
from support import wait_until

import torchgang as tg

pytestmark = pytest.mark.cluster


def gang(hosts=("n1", "n2"), scratch=None, **options):
    on = tg.engines.SSH(hosts, config=lab.ssh_config(), python=lab.PYTHON, scratch=scratch)
    return tg.Gang(len(hosts), on=on, **options)


def kept(node):
    return {path.name: path.stat().st_ino for path in (node.tmp / "torchgang-0/data").iterdir()}


def digest(data):
    return hashlib.sha256(data).hexdigest()


def test_data_is_sent_once_outlives_a_job_that_damages_it_and_never_comes_back(nodes, write, capsys):
    def read():
        paths = (path for path in Path("data").rglob("*") if path.is_file())
        return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}

    def damage():
        with open("data/small/1", "r+b") as file:  # root may
            file.write(b"X")
        os.unlink("data/small/2")
        Path("data/cache").write_text("derived")
        os.replace("data/small/4", "data/small/5")
        Path("result").write_text("mine")

    write(".gitignore", "data")
    for number in range(5100):
        write(f"data/small/{number}", str(number))
    write("data/empty", "")
    Path("data/large").write_bytes(os.urandom(1 << 20) * 110)
    expected, jobs = read(), gang(data=["data"])

    racing = [jobs.submit(read), gang(("n2", "n1"), data="data").submit(read)]
    assert [job.results() for job in racing] == [[expected] * 2] * 2
    assert "sending data to the nodes: 110 MiB" in capsys.readouterr().err
    before = kept(nodes[0])

    (job := jobs.submit(damage)).result()
    assert [path.name for path in job.outputs()] == ["result"]
    assert "data/cache, data/small/1, data/small/5 did not come back" in capsys.readouterr().err
    (left,) = (nodes[0].tmp / "torchgang-0").glob(f"job-{job.id}.*{os.getcwd()}/data/small")
    wait_until(lambda: sorted(os.listdir(left)) == ["1", "5"])

    write("data/small/3", "edited")
    assert jobs.submit(read).results() == [{**expected, "data/small/3": digest(b"edited")}] * 2
    new = {name for name, inode in kept(nodes[0]).items() if before.get(name) != inode}
    assert len(new) == 3 and new > {digest(b"1"), digest(b"edited")}  # and the list


def test_mapped_data_is_the_nodes_own_and_a_node_that_lacks_it_is_named(nodes, write, cli):
    write("data/sample", "only here")
    write("read.py", "import os; print(os.listdir('data'))")
    (nodes[0].tmp / "owt").mkdir()
    (nodes[0].tmp / "owt/whole").touch()
    ssh = ["--on", "ssh", "-o", "hosts=n1", "-o", f"config={lab.ssh_config()}"]
    assert "['whole']" in cli(*ssh, "--data", "data=/tmp/owt", "read.py").stdout
    with pytest.raises(
        tg.PlacementError, match="on n2: `data` maps 'data' to /tmp/owt, which does not exist"
    ):
        gang(data={"data": "/tmp/owt"}, max_restarts=3).run("read.py")
    assert os.listdir(nodes[0].tmp / "owt") == ["whole"]


def test_data_for_which_a_node_has_no_room_is_refused(nodes):
    mount = "mkdir /tmp/small && mount -t tmpfs -o size=20m tmpfs /tmp/small"
    subprocess.run([*nodes[0].prefix, "sh", "-c", mount], check=True)
    Path("large").write_bytes(bytes(30 << 20))
    with pytest.raises(tg.PlacementError, match=r"on n1: `data` needs 30 MiB more in /tmp/small.*`scratch`"):
        gang(("n1",), "/tmp/small", data="large").run(int)


def test_a_detached_job_has_its_data(nodes, write):
    write("data/a", "for a head")
    assert gang(("n1",), data="data", detach=True).submit(lambda: Path("data/a").read_text()).result() == (
        "for a head"
    )


def using_packages():
    def work():
        import alpha
        import torch

        tool = subprocess.check_output(["beta-tool"], text=True).strip()
        return alpha.__version__, tool, torch.__file__.startswith(sys.prefix)

    return work


def test_nodes_with_no_uv_install_from_the_index_and_name_themselves_if_they_cannot(
    nodes, monkeypatch, capsys
):
    with package_index.serving(monkeypatch, lab.CALLER) as index:
        with pytest.raises(tg.JobFailed, match=r"packages=\['psutil'\]"):
            gang(warm=False).run(lambda: __import__("psutil"))
        assert gang(packages=["alpha"]).submit(using_packages()).results() == [("1.0", "tool", False)] * 2
        assert package_index.downloads(index) == {"alpha", "beta"}
        assert "the caller does" not in capsys.readouterr().err
        with pytest.raises(tg.PlacementError, match=r"(?s)on n\d: its packages could not.*own torch is"):
            gang(packages=["alpha==2.0"], max_restarts=3).run(int)


@pytest.mark.parametrize("detach", [False, True])
def test_nodes_with_no_route_to_the_index_get_the_wheels_from_the_caller(
    nodes, monkeypatch, tmp_path, detach
):
    with package_index.serving(monkeypatch) as index:  # on the caller's loopback
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / ".git"))
        job = gang(packages=["alpha"], detach=detach, warm=False).submit(using_packages())
        assert job.results() == [("1.0", "tool", False)] * 2
        assert package_index.downloads(index) == {"alpha", "beta"}
        if not detach:
            with pytest.raises(tg.PlacementError, match=r"(?s)So the caller has tried.*beta>=2") as caught:
                gang(packages=["gamma"]).run(int)
            assert package_index.TOKEN not in str(caught.value)


def test_the_trials_of_a_search_and_the_roles_of_an_app_have_packages_and_data(nodes, write):
    def trial(x=1):
        import beta

        return {"y": x * float(beta.__version__) * int(Path("data/number").read_text())}

    write("data/number", "7")
    Path(wheel := "beta-1.0-py3-none-any.whl").write_bytes(package_index.WHEELS[wheel])
    options = {"packages": [wheel, "--no-index"], "data": "data", "warm": False}
    study = gang(("n1",), **options).tune(trial, {"x": [2, 3]}, minimize="y", sampler="grid")
    assert [each.result()["y"] for each in study.trials] in ([14, 21], [21, 14])
    on = tg.engines.SSH(("n1", "n2"), config=lab.ssh_config(), python=lab.PYTHON)
    app = tg.App("two", [tg.Role("a", trial), tg.Role("b", trial)])
    assert tg.submit(app, on=on, **options).results() == [{"y": 7}] * 2
