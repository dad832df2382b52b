"""One job's trouble stays its own, with real processes."""

import errno
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import fsspec
import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import alive, rank, sleep_forever, wait_for_files, wait_until

import torchgang as tg
from torchgang._client import launcher
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._control.plans import LaunchOptions
from torchgang._os.processes import command
from torchgang._protocol import messages as m
from torchgang._protocol.events import Began, Done
from torchgang._protocol.frames import MAX_BODY, Decoder, frame
from torchgang._records import lookup, requests
from torchgang._records.recorder import Recorder
from torchgang._spec.options import JobOptions


def speak_and_wait(word):
    wait_for_files("go")
    print(word)
    return word


def test_a_disk_that_fails_or_stalls_reaches_only_its_own_job(monkeypatch):
    write, stalled, resume = Recorder.__call__, threading.Event(), threading.Event()

    def unreliable(recorder, event, body):
        if body.startswith(b"failing"):
            raise OSError(errno.ESTALE, "Stale file handle")
        if body.startswith(b"stalling"):
            stalled.set()
            resume.wait()
        write(recorder, event, body)

    monkeypatch.setattr(Recorder, "__call__", unreliable)
    gang = tg.Gang()
    failing, stalling, sound = (
        gang.submit(speak_and_wait, word) for word in ("failing", "stalling", "sound")
    )
    try:
        Path("go").touch()
        with pytest.raises(tg.JobFailed, match="Stale file handle") as raised:
            failing.result()
        assert raised.value.kind == "internal" and stalled.wait(60)
        assert sound.result() == "sound" and gang.run(rank) == 0
        assert stalling.status().state == "running"
    finally:
        resume.set()
    assert stalling.result() == "stalling"


def test_a_subscriber_hears_the_whole_stream_as_frames_and_cannot_harm_the_job():
    frames = []
    subscribers = [lambda event, body: 1 / 0, lambda event, body: frames.append(frame(event, body))]
    target = resolve.function(lambda: print("hello", end="") or 7, (), {})
    request = JobRequest(tg.engines.Local(), JobOptions(), target, LaunchOptions(1), subscribers=subscribers)
    job = launcher.start(request)
    assert job.take_result() == 7
    heard = wait_until(lambda: b'"Done"' in frames[-1] and list(Decoder().feed(b"".join(frames))))
    assert heard[0][0] == Began(job.id, 0, 1) and heard[-1][0] == Done(job.id, job.outcome)
    assert b"hello" in [body for _, body in heard]


@pytest.fixture
def silent_storage(tmp_path):
    """It stops answering at a file whose name has a word of the set."""
    silent_at, resume = set(), threading.Event()

    class Silent(MemoryFileSystem):
        protocol = "silent"

        def _open(self, path, *args, **options):
            if any(word in path for word in silent_at):
                (tmp_path / "stuck").touch()
                resume.wait()
            return super()._open(path, *args, **options)

    fsspec.register_implementation("silent", Silent, clobber=True)
    yield silent_at
    resume.set()


def test_storage_that_stops_answering_is_named_and_the_job_ends(silent_storage, capsys):
    silent_storage.add("rank-0")
    job = tg.Gang(checkpoint_dir="silent://a", grace_period=0).submit(tg.save_checkpoint, 1)
    wait_for_files("stuck")
    job.cancel()
    assert job.wait().state == "cancelled"
    assert "gave up on the checkpoint storage at silent://a" in capsys.readouterr().err


def test_storage_that_never_answers_cannot_outlast_the_timeout(silent_storage, capsys):
    silent_storage.add("lock")
    with pytest.raises(tg.UsageError, match="'silent://b' has not answered within"):
        tg.Gang(checkpoint_dir="silent://b", timeout=0.2).run(int)
    assert "waiting for checkpoint_dir='silent://b'" in capsys.readouterr().err


def test_an_agent_takes_no_more_than_its_supervisor_does():
    ours, theirs = socket.socketpair()
    agent = subprocess.Popen(command("agent", theirs.fileno()), pass_fds=[theirs.fileno()])
    decoder = Decoder()

    def until(kind):
        while True:
            for message, _ in decoder.feed(ours.recv(decoder.missing)):
                if isinstance(message, kind):
                    return message
                acknowledged.append(getattr(message, "size", 0))

    with agent, ours, theirs:
        acknowledged, program = [], m.Program("script", "x.py", "/")
        ours.sendall(frame(m.Prepare("j", 0, program, {}, False, 1, m.Terminal())))
        supervisor = psutil.Process(until(m.Ready).supervisor_pid)
        supervisor.suspend()
        try:
            ours.sendall(frame(m.Chunk("j", 0, m.PAYLOAD), bytes(MAX_BODY)) * 20)
            ours.sendall(frame(m.Prepare("other", 0, program, {}, False, 1, m.Terminal())))
            until(m.Ready)  # so the agent has read all
            assert sum(acknowledged) < m.WINDOW
        finally:
            supervisor.resume()
        while sum(acknowledged) < 20 * MAX_BODY:
            acknowledged.append(until(m.WindowUpdate).size)


@pytest.mark.parametrize("place", ["borrow", "serve"])
def test_an_interrupt_during_a_launch_releases_the_checkpoints(monkeypatch, place):
    def interrupt(*args):
        raise KeyboardInterrupt

    gang, began = tg.Gang(checkpoint_dir="kept"), time.time()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launcher if place == "borrow" else requests, place, interrupt)
        gang.run(sleep_forever)
    assert gang.run(rank) == 0
    assert all(record.ended for record in lookup.newest_first()[0] if record.facts["created"] > began)


FORKING = """
    import os, sys, time, torchgang as tg
    job = tg.Gang(checkpoint_dir="kept").submit("sleeper.py")
    if os.fork() == 0:
        try:
            job.wait()
        except tg.UsageError as error:
            print(job.id, os.getpid(), error, flush=True)
    time.sleep(600)
"""


def test_a_forked_child_is_refused_its_parents_job_and_holds_none_of_its_locks(write, start):
    write("sleeper.py", "import time; time.sleep(600)")
    caller = start(write("caller.py", FORKING))
    job_id, pid, refusal = caller.stdout.readline().decode().split(" ", 2)
    child = psutil.Process(int(pid))
    try:
        assert f"Use tg.attach({job_id!r}) here" in refusal
        os.kill(caller.pid, signal.SIGKILL)
        wait_until(lambda: tg.attach(job_id).status().state == "failed")
        assert tg.Gang(checkpoint_dir="kept").run(rank) == 0 and alive(child)
    finally:
        child.kill()
