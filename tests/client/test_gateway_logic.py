"""What a gateway and its caller do, without SSH or processes."""

import contextlib
import hashlib
import os
import socket
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import torchgang as tg
from torchgang._client.gateway.arrivals import counterpart
from torchgang._client.gateway.backlog import Backlog
from torchgang._client.gateway.files import FileRelay
from torchgang._protocol import messages as m
from torchgang._records import login_place
from torchgang._records.outputs.index import MAIN, FileEntry
from torchgang.engines._login.calls import Calls, Disconnected
from torchgang.engines._login.sending import CallersFolders
from torchgang.engines._login.session import Login

MIB = 1 << 20


@pytest.fixture
def connect():
    ends = []

    def connect(handler):
        ours, theirs = socket.socketpair()
        ends.extend([Calls(ours), Calls(theirs, handler)])
        return ends[0]

    yield connect
    for end in ends:
        end.close("the test is over")


def test_a_stream_that_no_one_reads_holds_up_only_itself(connect):
    made = []

    def handler(name, args, bulk):
        return (
            (made.append(number) or bytes(MIB) for number in range(100))
            if name == "flood"
            else len(bulk.read())
        )

    calls = connect(handler)
    next(flood := calls.stream("flood"))
    assert calls.ask("count", bulk=[bytes(3 * MIB), b"", b"x"] * 5) == 15 * MIB + 5
    assert len(made) < 12 and sum(map(len, flood)) == 99 * MIB and not calls.in_use


def test_errors_keep_their_kind_and_a_lost_gateway_ends_every_call(connect):
    def handler(name, args, bulk):
        if name == "leave":
            calls.close("it has gone")
        raise args[0]

    def unreadable():
        yield b"some"
        raise FileNotFoundError("data.bin")

    calls = connect(lambda name, args, bulk: bulk.read() if name == "read" else handler(name, args, bulk))
    with pytest.raises(tg.UsageError, match="as it was"):
        calls.ask("fail", tg.UsageError("as it was"), bulk=[bytes(MIB)] * 30)
    with pytest.raises(tg.PlacementError, match="KeyError"):
        calls.ask("fail", KeyError())
    with pytest.raises(tg.PlacementError, match=r"data\.bin"):
        calls.ask("read", bulk=unreadable())
    for name in ("leave", "fail"):
        with pytest.raises(Disconnected, match="it has gone"):
            calls.ask(name, KeyError())


@pytest.mark.parametrize("has_room", [True, False])
def test_a_backlog_keeps_all_in_order_while_the_caller_is_away(tmp_path, has_room):
    backlog, pieces = Backlog(tmp_path), [os.urandom(MIB) for _ in range(20)]
    if not has_room:
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), backlog._disk.fileno())
    backlog.set_connected(False)
    writer = threading.Thread(
        target=lambda: [backlog.add(it, it is pieces[-1]) for it in pieces], daemon=True
    )
    writer.start()
    writer.join(20 if has_room else 0)
    assert writer.is_alive() != has_room
    assert b"".join(backlog.read()) == b"".join(pieces)


class Written:
    """The files of a job on the login node."""

    def __init__(self, folder, outputs=None):
        self.folder, self.versions = folder, {}
        plan = SimpleNamespace(id="job", options=SimpleNamespace(outputs=outputs))
        self.relay = FileRelay(plan, lambda: contextlib.nullcontext(self.versions), folder / "sending")

    def write(self, name, data):
        (self.folder / "draft").write_bytes(data)
        state = m.FileState(name, m.FILE, hashlib.sha256(data).hexdigest(), len(data))
        self.versions[MAIN, name] = (
            FileEntry(state, (0, 0), 0, 0),
            (self.folder / "draft").replace(self.folder / name),
        )

    def offer(self, stored=True):
        return [file for offer, _ in self.relay.offer(stored) for file in offer.files]


def test_only_the_newest_version_is_offered_and_it_stays_whole_while_the_job_goes_on(tmp_path):
    job = Written(tmp_path)
    for data in (b"first", b"second"):
        job.write("model", data)
    (offered,) = job.offer()
    job.write("model", b"second, and more")
    assert [body for _, body in job.relay.contents([0])] == [b"second", b""]
    assert [file.base for file in job.offer()] == [offered.digest]
    job.write("newer", b"third")
    del job.versions[MAIN, "model"]
    job.relay.note_change(is_last=True)
    assert [(file.name, file.kind) for file in job.offer()] == [("newer", m.FILE), ("model", m.GONE)]
    assert job.offer() == job.relay.left_behind() == []


def test_what_the_caller_has_not_stored_stays_on_the_cluster(tmp_path):
    job = Written(tmp_path, outputs=["model"])
    job.write("model", b"weights")
    job.write("cache", b"for a restart")
    job.relay.note_change(is_last=True)
    assert [file.name for file in job.offer()] == ["model"] and job.offer(stored=False) == []
    assert job.relay.left_behind() == [tmp_path / "model", tmp_path / "cache"]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("/Users/me/project/saved", "/home/me/project/saved"),
        ("/Users/me/.local/state/torchgang/jobs/1/checkpoints", "/records/jobs/1/checkpoints"),
        ("/Volumes/work/saved", "/records/folders/Volumes/work/saved"),
        ("/scratch/me/saved", "/scratch/me/saved"),
        ("/Users/meg/saved", "/Users/meg/saved"),
        ("s3://bucket/saved", "s3://bucket/saved"),
    ],
)
def test_a_checkpoint_dir_has_its_counterpart_on_the_cluster(given, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("TORCHGANG_HOME", "/records")
    callers = CallersFolders("/Users/me/.local/state/torchgang", "/Users/me", "/Volumes/work")
    assert counterpart(given, callers) == meant
    assert counterpart("/scratch/me", replace(callers, working="/")) == "/scratch/me"


@pytest.mark.parametrize("login", ["-oProxyCommand=id", "me@cluster; id", "ssh://me@cluster", "", 22])
def test_a_login_that_is_no_host_is_refused(login):
    with pytest.raises(tg.UsageError, match="login"):
        tg.engines.Slurm(login=login)


def test_a_stored_login_still_opens():
    place = login_place.read(Path(__file__).parents[1] / "fixtures/login-v1")
    assert Login.from_json(place["login"]) == Login(
        "me@cluster", None, "/usr/bin/python3", ("export PATH=/bin",)
    )
    assert login_place.show_checkpoints(place) == "me@cluster:/home/me/saved"
