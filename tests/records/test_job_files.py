"""A job's own files, between real nodes' folders and the caller's, over links in this process."""

import errno
import io
import itertools
import os
import re
import shutil
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from world import plan

from torchgang._client.code import earlier
from torchgang._node.agent.files import changes, whole
from torchgang._node.agent.files.arrival import Arrival
from torchgang._node.agent.files.changes import Changes
from torchgang._node.agent.workspace import Workspace
from torchgang._protocol import messages as m
from torchgang._protocol.manifests import FileTree
from torchgang._protocol.offers import file_frames, offer_frames, weight
from torchgang._records.outputs import intake
from torchgang._records.outputs.collector import Outputs
from torchgang._records.record import Record

_dates = itertools.count(10**18, 10**9)


def put(path, text):
    """With a date that is long past, and new."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode() if isinstance(text, str) else text)
    os.utime(path, ns=(next(_dates),) * 2)


def tree(folder):
    found = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path.read_text() for path in found}


class Node:
    def __init__(self, job, number):
        self.job, self.number, self.rounds, self.crossed = job, number, itertools.count(), 0
        scratch = str(job.scratch.mktemp("node"))
        self.workspace = Workspace(scratch, "j", FileTree({}, [], {}), os.getcwd())
        self.changes, self.cwd = Changes(self.workspace), Path(self.workspace.root + os.getcwd())
        self.workspace.named = job.plan.options.outputs or ()
        self.changes.most_bytes = job.plan.most_shared_bytes

    def write(self, files):
        for name, text in files.items():
            put(self.cwd / name, text)
        return self

    def send(self, batch=None, meanwhile=lambda: None):
        batch, outputs = batch or self.changes.while_running(), self.job.outputs
        key = "j", self.job.attempt, self.number, next(self.rounds)
        for frame in offer_frames(m.Offer(*key, [change.state for change in batch.changes])):
            outputs.hear(*frame)
        meanwhile()
        if (offsets := outputs.wanted(self.number)) is not None:
            for message, body in self.changes.contents(batch, m.Wanted(*key, offsets)):
                outputs.hear(message, body)
                self.crossed += len(body)
        self.changes.settle(batch, stored := outputs.has_stored(self.number))
        return stored

    def flush(self, sudden=True, last=False, succeeded=False):
        patterns = list(self.job.plan.options.outputs or "/") if last else ["/"]
        order = m.Collect("j", self.job.attempt, self.number, patterns, None, last, succeeded)
        self.stored = self.send(self.changes.after_attempt(order, sudden)[0])

    def receive(self, listing):
        arrival = Arrival(self.workspace, [file for file, _ in listing], not getattr(self, "stored", True))
        for index, offset in enumerate(arrival.wanted()):
            file, path = listing[index]
            about = m.Sent("j", 0, 0, 0)
            for piece, body in file_frames(about, index, path, offset, file.size) if offset >= 0 else ():
                arrival.receive(piece, body)
                self.crossed += len(body)
        assert arrival.finish() is None
        self.workspace.fill()


class Job:
    def __init__(self, scratch, outputs, room):
        self.scratch, self.attempt, self.said = scratch, 0, []
        self.plan = plan(remote=True, outputs=outputs)
        role = replace(self.plan.roles[0], program=m.Program("script", "train.py", os.getcwd()))
        self.plan = replace(self.plan, roles=(role,), most_shared_bytes=room * weight(0))
        self.record = Record.create(role.program, self.plan.options, "ssh")
        self.folder = self.record.outputs(0)
        self.start_head()
        self.nodes = [Node(self, 0), Node(self, 1)]
        self.begin()

    def start_head(self):
        resumed = replace(self.plan, first_attempt=self.attempt)
        self.outputs = Outputs(resumed, self.record, earlier.find, self.said.append)

    def begin(self):
        listing = self.outputs.listing([0, 1])
        self.record.facts["sizes"][str(self.attempt)] = 2
        for node in self.nodes:
            node.crossed = 0
            node.receive(listing[node.number])

    def restart(self, lost=(), new_head=False):
        for node in self.nodes:
            if node.number not in lost:
                node.flush()
        self.nodes = [Node(self, node.number) if node.number in lost else node for node in self.nodes]
        self.record.add_to_history(self.attempt, "node_lost" if lost else "signal", "")
        self.attempt += 1
        if new_head:
            self.start_head()
        self.begin()
        return [tree(node.cwd) for node in self.nodes]

    def end(self, succeeded=True):
        for node in self.nodes:
            node.flush(not succeeded, True, succeeded)
            self.outputs.hear(m.Collected("j", self.attempt, node.number), b"")
        return " ".join(self.said + self.outputs.conclude(succeeded))


@pytest.fixture
def make(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(changes, "open_for_writing", lambda root: dict(WRITING))
    WRITING.clear()
    return lambda outputs=None, room=1000: Job(tmp_path_factory, outputs, room)


WRITING = {}


def test_every_node_gets_what_any_wrote_and_only_what_it_lacks_crosses(make):
    job = make()
    job.nodes[0].write({"out/ckpt.pt": "weights", "same": "dataset", "train.log": "1\n"}).send()
    job.nodes[1].write({"out/rng": "seed", "same": "dataset", "../up": "x"})
    expected = {"out/ckpt.pt": "weights", "same": "dataset", "train.log": "1\n", "out/rng": "seed"}
    assert job.restart() == [expected] * 2
    assert [node.crossed for node in job.nodes] == [len("seedx"), len("weights1\n")]
    assert tree(job.folder) == {**expected, "__up__/up": "x"}
    first, inodes = job.nodes[0], set()
    first.crossed = 0
    (first.cwd / "out/ckpt.pt").rename(first.cwd / "out/old.pt")
    for text in ("1\n2\n", "1\n2\n3\n"):
        first.write({"train.log": text}).send()
        inodes.add((job.folder / "train.log").stat().st_ino)
    assert first.crossed == 4 and len(inodes) == 1 and not (job.folder / "out/ckpt.pt").exists()
    found = job.restart(lost=[0], new_head=True)
    assert found[0] == found[1] and found[1]["out/old.pt"] == "weights" and "out/ckpt.pt" not in found[1]
    assert job.nodes[1].crossed == 4


def test_nodes_that_write_different_files_of_one_name_each_keep_their_own(make):
    job = make()
    job.nodes[1].write({"shard": "1", "run.log": "head"}).send()
    job.nodes[0].write({"shard": "0", "run.log": "head"}).send()
    job.nodes[1].write({"run.log": "head 1"})
    own = [{"shard": "0", "run.log": "head"}, {"shard": "1", "run.log": "head 1"}]
    assert job.restart() == own and "different files as shard," in job.said[0]
    job.nodes[1].write(later := {"shard": "later"}).send()
    assert job.restart(lost=[0, 1], new_head=True) == [own[0], own[1] | later]
    (job.nodes[0].cwd / "shard").unlink()
    (job.nodes[1].cwd / "run.log").unlink()
    assert job.restart() == [{"run.log": "head"}, {"run.log": "head"} | later]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_nodes_that_have_written_the_same_go_on_from_one_version(make, order):
    job = make()
    for number in order:
        job.nodes[number].write({"ckpt": "step 1"}).send()
    job.nodes[0].write({"ckpt": "step 2"}).send()
    job.nodes[1].write({"ckpt": "step 3"}).send()
    assert job.restart() == [{"ckpt": "step 2"}] * 2
    assert tree(job.record.folder / "outputs-node-1-attempt-0") == {"ckpt": "step 3"}


def test_a_nodes_own_version_ends_when_the_job_goes_on_at_another_size(make):
    job = make()
    for node in job.nodes:
        node.write({"ckpt": f"old {node.number}"})
    job.restart()
    job.record.facts["sizes"]["1"] = 1
    job.nodes[0].write({"ckpt": "newer"})
    assert job.restart() == [{"ckpt": "newer"}] * 2


def test_what_exceeds_the_limit_stays_whole_on_its_node_unless_it_is_named(make):
    job, cache = make("*.pt", room=4), {f"cache/{number}": "x" for number in range(5)}
    named = {f"cache/{number}.pt": "named" for number in range(5)}
    node = job.nodes[0].write({"cache/0": "x", "state": "s"})
    node.send()
    job.nodes[1].write({"cache/other": "y"}).send()
    node.write(cache | named).send()
    assert "keeps cache to itself" in job.said[0] and not (job.folder / "cache/1").exists()
    shared = {"state": "s"} | named
    assert job.restart(new_head=True) == [shared | cache, shared | {"cache/other": "y"}]
    assert job.restart(lost=[1]) == [shared | cache, shared]
    job.end()
    node.workspace.clear(["*.pt"])
    assert tree(node.cwd) == cache | {"state": "s"}


def test_very_many_loose_files_stay_too(make):
    job = make(room=4)
    files = {"".join(letters): "" for letters in itertools.permutations("abcde")}
    job.nodes[1].write(files)
    assert job.restart() == [{}, files] and "keeps its new files to itself" in job.said[0]


def test_earlier_outputs_that_exceed_the_limit_stay_and_the_user_is_told(make):
    for name in ("runs/1", "runs/2", "runs/3", "model.pt"):
        put(name, "earlier")
    job = make(["runs", "model.pt"], room=2)
    assert tree(job.nodes[0].cwd) == {"model.pt": "earlier"} and "outputs='runs', as they" in job.said[0]


def test_nothing_is_written_through_a_link_that_the_job_has_made(make, tmp_path):
    job = make()
    put(tmp_path / "mount/table", "the site's")
    job.nodes[0].write({"data/table": "another"})
    (job.nodes[1].cwd / "data").symlink_to(tmp_path / "mount")
    job.restart()
    assert tree(tmp_path / "mount") == {"table": "the site's"}


def test_a_file_that_is_open_or_cut_short_replaces_no_whole_one(make):
    job = make()
    node = job.nodes[0].write({"ckpt/model.bin": "whole 1", "ckpt/optimizer.bin": "whole 1"})
    node.send()
    node.write({"ckpt/model.bin": "whole 2", "ckpt/optimizer.bin": "who", "ckpt/events.tfevents": "e"})
    for name in ("optimizer.bin", "events.tfevents"):
        WRITING[str(node.cwd / "ckpt" / name)] = os.O_WRONLY
    for _ in range(5):
        node.send()
    expected = {"ckpt/model.bin": "whole 1", "ckpt/optimizer.bin": "whole 1", "ckpt/events.tfevents": "e"}
    assert tree(job.folder) == expected
    assert job.restart() == [expected] * 2
    WRITING.clear()
    node.changes.forget_writers()
    node.write({"ckpt/model.bin": "w"})  # between two looks
    assert "came back to" in job.end(succeeded=False) and tree(job.folder) == expected
    assert tree(job.record.folder / "outputs-unfinished") == {"ckpt/model.bin": "w"}


def test_a_file_that_changes_on_its_way_arrives_whole_or_not_at_all(make):
    job = make()
    node = job.nodes[0].write({"ckpt.pt": "first", "gone.pt": "kept"})
    node.send(meanwhile=lambda: (node.write({"ckpt.pt": "other"}), (node.cwd / "gone.pt").unlink()))
    assert tree(job.folder) == {"gone.pt": "kept"}
    node.send(meanwhile=lambda: node.write({"ckpt.pt": "third"}))
    assert tree(job.folder) == {"ckpt.pt": "other"}


def checkpoint(step, *names):
    return {f"out/checkpoint-{step}/{name}": f"{name} {step}" for name in names}


@pytest.mark.parametrize("lost", [0, 1])
def test_a_checkpoint_that_lacks_a_nodes_part_is_not_handed_on_and_the_one_before_stays(make, lost):
    job, parts = make(), (("model", "rng_0"), ("rng_1",))
    for node in job.nodes:
        node.write(checkpoint(9, *parts[node.number])).send()
    survivor = job.nodes[1 - lost]
    for step in (10, 11):
        shutil.rmtree(survivor.cwd / f"out/checkpoint-{step - 1}")
        survivor.write(checkpoint(step, *parts[survivor.number])).send()
    assert job.restart(lost=[lost]) == [checkpoint(9, "model", "rng_0", "rng_1")] * 2
    assert os.listdir(survivor.cwd / "out") == os.listdir(job.folder / "out") == ["checkpoint-9"]
    assert "out/checkpoint-11 was left unfinished" in job.said[-1]


@pytest.mark.parametrize("returned", [True, False])
def test_a_first_checkpoint_without_its_last_file_counts_only_if_all_ranks_have_returned(make, returned):
    job = make()
    job.nodes[0].write(saved := checkpoint(1, "model", "training_args.bin"))
    for event in (m.Finished("j", 0, 0), m.Finished("j", 0, 1), m.Collected("j", 0, 0, last=False)):
        if returned:
            job.outputs.hear(event, b"")
    assert job.restart() == [saved if returned else {}] * 2


def test_folders_of_ranks_and_runs_are_not_taken_for_checkpoints(make):
    job, files = (
        make(),
        {"ckpt_0/a": "", "ckpt_0/b": "", "net_epoch1/a": "", "net_epoch1/b": "", "net_epoch2/a": ""},
    )
    job.nodes[0].write(files)
    job.nodes[1].write({"ckpt_1/a": ""})
    assert job.restart() == [files | {"ckpt_1/a": ""}] * 2


def test_checkpoints_are_rotated_and_a_first_one_without_rank_0_is_not_handed_on(make):
    job = make()
    job.nodes[1].write(checkpoint(1, "rng_1")).send()
    assert job.restart(lost=[0]) == [{}, {}]
    node = job.nodes[0].write(checkpoint(1, "model", "best") | {"out/checkpoint-1/config": "same"})
    job.nodes[1].write(checkpoint(1, "rng_1")).send()
    for step in (2, 3):
        node.send()
        shutil.rmtree(node.cwd / f"out/checkpoint-{step - 1}")
        node.write(checkpoint(step, "model") | {f"out/checkpoint-{step}/config": "same"})
        job.nodes[1].write(checkpoint(step, "rng_1")).send()
    (node.cwd / "out/latest").symlink_to("checkpoint-3")
    assert job.restart() == [checkpoint(3, "model", "rng_1") | {"out/checkpoint-3/config": "same"}] * 2
    assert os.readlink(job.nodes[1].cwd / "out/latest") == "checkpoint-3"


@pytest.mark.parametrize("succeeded", [True, False])
def test_named_outputs_are_the_users_own_folder_and_nothing_of_theirs_is_lost(make, succeeded):
    for name in ("ckpt.pt", "notes", "old"):
        put(f"out/{name}", "earlier")
    job = make("out")
    node = job.nodes[1]
    assert tree(node.cwd / "out") == tree("out")
    put("out/notes", "edited meanwhile")
    (node.cwd / "out/old").unlink()
    node.write({"out/ckpt.pt": "newer one", "out/notes": "the job's", "unnamed": "u"}).send()
    assert tree("out") == {"ckpt.pt": "newer one", "notes": "the job's", "old": "earlier"}
    assert job.restart()[0] == {"out/ckpt.pt": "newer one", "out/notes": "the job's", "unnamed": "u"}
    assert "never saw the earlier out/notes" in job.end(succeeded)
    kept = {"out/notes": "edited meanwhile"} | ({} if succeeded else {"out/ckpt.pt": "earlier"})
    assert tree(job.record.replaced) == kept and not tree(job.folder)
    assert job.record.facts["files"] == [os.path.abspath("out")]
    node.workspace.clear(["out"])
    assert tree(node.cwd) == {"unnamed": "u"}


def test_a_full_disk_is_named_and_the_node_keeps_what_it_could_not_take(make, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = make()
    node = job.nodes[0].write({"ckpt.pt": "first"})
    node.send()
    with monkeypatch.context() as patch:
        patch.setattr(intake, "write_at", refuse)
        assert not node.write({"ckpt.pt": "second"}).send() and "No space left" in job.said[0]
        assert job.restart() == [{"ckpt.pt": "second"}, {"ckpt.pt": "first"}]
        assert node.workspace.staying(["/"]) == ["ckpt.pt"]
    assert node.send() and tree(job.folder) == {"ckpt.pt": "second"}


def test_no_path_or_link_from_a_node_leads_outside(make, tmp_path):
    job = make("out")
    links = {"out/up": "..", "out/root": str(tmp_path), "out": "src", "out/down": "sub"}
    files = [m.FileState(name, m.LINK, target) for name, target in links.items()]
    names = [f"{tmp_path}/evil", "out/../../evil", "out/../evil", "../evil", "out/down/evil", "out/\0", ".."]
    files += [m.FileState(name, digest=name) for name in names]
    for message in (m.Offer("j", 0, 0, 0, files), m.Sent("j", 0, 0, 0)):
        job.outputs.hear(message, b"")
    assert job.outputs.has_stored(0) and os.listdir("out") == ["down"] and os.listdir() == ["out"]
    assert not (tmp_path.parent / "evil").exists()


def test_a_large_tree_takes_several_frames(make):
    job = make()
    job.nodes[0].write({f"data/{number}": "" for number in range(600)})
    assert len(job.restart()[1]) == 600


def test_formats_tell_whether_a_file_is_whole():
    import torch

    torch.save({"a": torch.ones(99), "b": torch.nn.Linear(2, 2)}, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(interrupted := io.BytesIO(), "w") as target:
        for name in source.namelist():
            if not name.endswith("data/2"):
                target.writestr(name, source.read(name))
    header = b'{"a": {"data_offsets": [0, 4]}}'
    tensors = len(header).to_bytes(8, "little") + header + b"1234"
    for name, data, expected in [
        ("a.pt", saved.getvalue(), True),
        ("a.pt", saved.getvalue()[:-30], False),
        ("a.pt", interrupted.getvalue(), False),
        ("a.pt", b"", False),
        ("a.safetensors", tensors, True),
        ("a.safetensors", tensors[:-1], False),
        ("a.json", b'{"a": [1', False),
        ("a.pkl", b"\x80\x04K\x01", False),
        ("DONE", b"", None),
    ]:
        put(name, data)
        assert whole.is_whole(name) is expected, (name, data[-9:])


def test_a_folder_that_is_being_written_waits_but_not_for_ever(make, monkeypatch):
    job = make()
    node = job.nodes[0].write({"out/a": "1"})
    monkeypatch.setattr(time, "time", lambda: (node.cwd / "out/a").stat().st_mtime + 0.1)
    assert [len(node.changes.while_running().changes) for _ in range(4)] == [0, 0, 0, 1]


@pytest.mark.parametrize("ending", ["exception", "preempted", "node_lost"])
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_node_that_was_replaced_in_good_order_has_left_nothing_behind(make, ending, is_cut_off):
    job = make()
    job.nodes[is_cut_off].write({"a": "1"}).send()
    for host in ("wrote", "other"):
        job.outputs.hear(m.MissingFiles("j", 0, host, f"/{host}", []), b"")
    job.outputs.hear(m.Collected("j", 0, 0, "/wrote", last=False), b"")
    job.record.add_to_history(0, ending, "")
    for host in ("spare", "gone"):
        job.outputs.hear(m.MissingFiles("j", 1, host, f"/{host}", []), b"")
    job.outputs.hear(m.Collected("j", 1, 0, "/spare"), b"")
    named = re.findall(r"could not be fetched\. .*? on (\w+)", " ".join(job.outputs.conclude(True)))
    assert named == ["other"] * (ending == "node_lost" or is_cut_off) + ["gone"]
