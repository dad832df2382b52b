"""What `data` names, how it is read, and how a node keeps it."""

import hashlib
import io
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import wait_until

import torchgang as tg
from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._client import config
from torchgang._client.code import data, snapshot
from torchgang._node.agent import cache
from torchgang._protocol.manifests import unpack
from torchgang._protocol.messages import Program
from torchgang._runtime import head
from torchgang._runtime.placement import JobInputs
from torchgang._spec.options import JobOptions


def take(**options):
    taken = snapshot.take([Program("function", "f", os.getcwd(), [os.getcwd()])], JobOptions(**options))
    taken.contents.close()
    return taken


def listed(taken):
    return {os.path.relpath(path): file.digest for path, file in unpack(taken.data.listing).files.items()}


def digest(body):
    return hashlib.sha256(body).hexdigest()


def test_data_is_no_part_of_the_code_and_has_none_of_its_limits(write, monkeypatch, capsys):
    monkeypatch.setenv("TORCHGANG_MAX_CODE", "1000")
    monkeypatch.setattr(snapshot.ownpath, "own_modules", list)  # the tests themselves
    for name in ("train.py", "data/ignored.bin", "data/.env", "data/.git/HEAD", "blobs/1", "own/sample"):
        write(name, "x")
    write(".gitignore", "*.bin\nblobs")
    write("data/year=2024/large", "x" * 2000)
    os.symlink("../blobs/1", "data/link")
    os.symlink("nothing", "data/broken")
    os.symlink("..", "data/year=2024/circle")
    with pytest.raises(tg.UsageError, match=r"data=\[...\] \(--data\)"):
        take()
    taken = take(data=["data", "data/year=2024", "own=/mnt/own"])
    assert set(map(os.path.relpath, taken.code.files)) == {"train.py", ".gitignore"}
    assert {name for name in listed(taken) if "circle" not in name} == {
        "data/ignored.bin",
        "data/link",
        "data/year=2024/large",
    }
    assert os.path.abspath("data/.env") in taken.withheld
    assert "lead nowhere (2), such as data/broken" in capsys.readouterr().err
    assert taken.data.plan.mapped == {os.path.abspath("own"): "/mnt/own"}


def test_only_what_has_changed_is_read_again(write, monkeypatch):
    paths, reads = [write("data/a", "one"), write("data/b", "two")], []
    original = data.pieces
    monkeypatch.setattr(data, "pieces", lambda file: reads.append(Path(file.name).name) or original(file))
    wait_until(lambda: time.time() - paths[1].stat().st_ctime > 0.1)
    assert listed(take(data="data")) == listed(take(data="data"))
    assert reads == ["a", "b"]
    before = paths[0].stat()
    paths[0].write_text("uno")  # as `cp -p` does: the same size and date
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert listed(take(data="data"))["data/a"] == digest(b"uno")
    assert reads == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"data": "typo"}, "'typo', which does not exist"),
        ({"data": "."}, "Name the data in it"),
        ({"data": {"data": "relative"}}, "in full"),
        ({"data": 3}, "give a path"),
        ({"data": "data", "code": False}, "code=False"),
        ({"data": "data", "outputs": "data/out"}, "nothing in the data 'data' comes back"),
        ({"data": {"data": "/mnt", "data/a": None}}, "maps a folder above it"),
        ({"data": {"data": "/mnt"}, "code": "data/a"}, "cannot travel"),
        ({"data": "data"}, "more than 1 files"),
    ],
)
def test_bad_data_is_refused(write, monkeypatch, options, said):
    monkeypatch.setattr(data, "MOST_FILES", 1)
    write("data/a", "")
    write("data/b", "")
    with pytest.raises(tg.UsageError, match=said):
        take(**options)


def test_paths_in_a_config_file_start_at_its_folder(write, tmp_path, monkeypatch):
    write(
        "pyproject.toml", '[tool.torchgang]\ndata = {owt = "/mnt/owt"}\nprofiles.p.data = ["a", "b=/mnt/b"]'
    )
    monkeypatch.chdir(write("sub/x", "").parent)
    assert config.load().job_options({}).data == {f"{tmp_path}/owt": "/mnt/owt"}
    assert config.load("p").job_options({}).data == {f"{tmp_path}/a": None, f"{tmp_path}/b": "/mnt/b"}


def test_on_this_machine_a_mapped_path_is_linked_unless_the_working_folder_has_its_own(write, capsys):
    theirs, cwd = str(write("elsewhere/whole", "").parent), os.getcwd()
    write("sample/part", "")
    data.use_here(JobOptions(data={"data": theirs, "sample": theirs}), cwd)
    assert (os.listdir("data"), os.listdir("sample")) == (["whole"], ["part"])
    assert "reads sample there" in capsys.readouterr().err
    data.use_here(JobOptions(data={"data": theirs}), cwd)
    with pytest.raises(tg.UsageError, match=f"data is a link to {theirs}. Remove"):
        data.use_here(JobOptions(data={"data": f"{cwd}/sample"}), cwd)
    with pytest.raises(tg.UsageError, match="has neither"):
        tg.Gang(data={"other": f"{cwd}/nothing"}).run(int)


def test_a_cache_takes_only_the_right_content_and_notices_damage():
    kept, name = cache.Cache("kept"), digest(b"ab")
    with pytest.raises(cache.WrongContent):
        kept.add(name, [b"a"])
    assert os.listdir("kept") == []
    kept.add(name, [b"a", b"b"])
    assert kept.missing({name: 2}) == [] and not os.stat(kept.path(name)).st_mode & 0o222
    os.chmod(kept.path(name), 0o644)
    Path(kept.path(name)).write_bytes(b"xy")
    assert kept.missing({name: 2}) == [name]


def test_a_cache_makes_room_with_what_was_used_longest_ago(monkeypatch):
    kept, hours = cache.Cache("kept"), {b"link": 900, b"week": 200, b"days": 50, b"some": 5, b"just": 0}
    for body, age in hours.items():
        kept.add(digest(body), [body])
        os.utime(kept.path(digest(body)), (time.time() - age * 3600, 0))
    os.link(kept.path(digest(b"link")), "in-a-job")
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    for room, left in ((0, b"link days some just"), (4, b"link some just"), (100, b"link just")):
        kept.tidy(room)
        assert set(os.listdir("kept")) == set(map(digest, left.split()))


class Partial(head.Site):
    def sees(self, path):
        return path.endswith("seen")


def test_a_head_gets_copies_of_the_files_that_it_may_not_see(write):
    paths = {name: str(write(name, name * 2)) for name in ("seen", "far", "further")}
    with open(write("code", "code"), "rb") as code, open(write("call", "call"), "rb") as call:
        inputs = JobInputs(Checkpoints(Policy("", {}, 1, False)), [call], code, {"code": (0, 4)}, paths=paths)
        package = b"".join(
            head.write_package(head.JobPackage(SimpleNamespace(packages=None), Partial()), inputs)
        )
    os.unlink("far")
    arrived = head.read_package(io.BytesIO(package))[1]
    assert b"seenseen" not in package and os.pread(arrived.payloads[0].fileno(), 9, 0) == b"call"
    found = [b"".join(arrived.content(name)) for name in ("code", *paths)]
    assert found == [b"code", b"seenseen", b"farfar", b"furtherfurther"]
    arrived.close()
