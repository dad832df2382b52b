import collections
import errno
import os
import sys
import threading
from pathlib import Path

import pytest
from support import wait_for_files, wait_until

import torchgang as tg
from torchgang._records.feed import Feed, Piece
from torchgang._records.recorder import Recorder


@pytest.fixture
def failing(tmp_path, monkeypatch):
    """Makes this process's calls on its records fail whenever `when(function, path)` says so."""
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("torchgang._os.files._PAUSES", (0,) * 5)

    def install(number, when):
        def wrap(function):
            def call(path, *args, **options):
                if str(path).startswith(f"{tmp_path}/state/jobs/") and when(function.__name__, str(path)):
                    raise OSError(number, os.strerror(number))
                return function(path, *args, **options)

            return call

        for name in ("stat", "lstat", "open", "mkdir", "listdir", "scandir", "unlink", "replace"):
            monkeypatch.setattr(os, name, wrap(getattr(os, name)))

    return install


def train():
    print("attempt", tg.context().attempt)
    tg.report(loss=1.0)
    if tg.context().attempt == 0:
        raise ValueError("once")
    return 7


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("period", [7, 11])
def test_calls_that_fail_for_a_moment_cost_a_job_nothing(failing, number, period):
    calls = collections.Counter()

    def now_and_then(function, path):
        calls[thread := threading.get_ident()] += 1
        return calls[thread] % period == 0

    failing(number, now_and_then)
    job = tg.Gang(1, max_restarts=1).submit(train)
    assert job.result() == 7
    other = tg.attach(job.id)
    assert other.result() == 7 and other.logs() == "attempt 1\n" and len(other.metrics()) == 2


def test_a_job_whose_record_is_out_of_reach_to_its_end_still_returns(failing, capsys):
    job = tg.Gang(1, max_restarts=1).submit(lambda: (wait_for_files("go"), train())[1])
    failing(errno.ESTALE, lambda function, path: True)
    Path("go").touch()
    assert job.result() == 7
    out, err = capsys.readouterr()
    assert "attempt 1" in out and err.count("have gaps") == 1


def test_a_state_that_could_not_be_written_is_written_later(failing):
    broken = threading.Event()
    failing(errno.EIO, lambda function, path: function == "replace" and broken.is_set())
    job = tg.Gang(1, max_restarts=1).submit(lambda: (wait_for_files("go"), train(), wait_for_files("end")))
    broken.set()
    Path("go").touch()
    wait_until(lambda: job.status().attempt == 1)
    assert tg.attach(job.id).status().attempt == 0
    broken.clear()
    wait_until(lambda: tg.attach(job.id).status().attempt == 1)
    job.cancel()


def test_others_learn_the_size_of_a_later_attempt_while_it_runs():
    job = tg.Gang(1, max_restarts=1).submit(lambda: (train(), wait_for_files("end")))
    wait_until(lambda: "attempt 1" in job.logs())
    assert tg.attach(job.id)._record.facts["sizes"] == {"0": 1, "1": 1}
    job.cancel()


@pytest.mark.parametrize("most_on_disk", [1 << 40, 1 << 20])
def test_output_that_no_one_takes_leaves_the_memory_flat(most_on_disk):
    feed, blocks = Feed(most_on_disk), []
    for number in range(1_000_000):
        feed.put(Piece(0, number % 8, "metrics" if number % 5 == 0 else "stdout", b"%d\n" % number))
        if number in (500_000, 999_999):
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 5000
    batch = feed.take()
    assert len(batch) < 10_000 and [int(piece.data) for piece in batch] == [*range(len(batch))]


def test_output_that_has_waited_on_disk_comes_back_in_order(monkeypatch):
    monkeypatch.setattr("torchgang._records.feed._IN_MEMORY", 2000)
    feed, taken = Feed(), []
    pieces = [Piece(0, number % 8, "stdout", b"%d\n" % number) for number in range(30_000)]
    for number, piece in enumerate(pieces):
        feed.put(piece)
        if number % 7000 == 0:
            taken += feed.take()
    while feed:
        taken += feed.take()
    assert taken == pieces


def test_a_daemon_that_is_stopped_as_it_returns_leaves_no_half_of_a_result(monkeypatch):
    append = Recorder._append

    def cut_off(recorder, path, data):
        if path.name != "rank-0.value":
            append(recorder, path, data)
        elif not path.exists():
            append(recorder, path, data[:25])

    monkeypatch.setattr(Recorder, "_append", cut_off)
    server = tg.Role("server", lambda: bytes(1000), daemon=True)
    job = tg.submit(tg.App("app", [server, tg.Role("client", lambda: (wait_for_files("go"), 7)[1])]))
    wait_for_files(half := job._record.result(0))
    Path("go").touch()
    assert job.results() == [None, 7] and not half.exists()
