"""The parts of debugging that need no worker."""

import bdb
import contextlib
import io
import json
import os
import pdb
import socket
import sys

import pytest

import torchgang as tg
from torchgang._client.debugging.switchboard import Switchboard
from torchgang._os.peers import is_own_user
from torchgang._protocol import messages as m
from torchgang._protocol.events import PauseBegan
from torchgang._worker import failures
from torchgang._worker.debugging import debuggee, pdbs
from torchgang.engines import Capabilities, Local


def test_a_request_that_comes_again_gets_its_replies_but_runs_nothing_twice():
    written = []
    board = Switchboard(lambda attempt, rank, stream, data: written.append((attempt, rank, json.loads(data))))
    board.hear(PauseBegan("j", 2, m.Pause("p", 1, "a.py:1")), b"")
    order = {"to": "p", "do": "line", "text": "n"}
    request = {"id": "1", "orders": [order, {"to": "gone", "do": "show"}], "seen": 0}
    assert board.exchange(request)["replies"] == []
    board.hear(m.Chunk("j", 2, m.DEBUGGER, 1), b'{"text": "x"}')
    assert board.exchange(request)["replies"] == [{"text": "x"}]
    assert written == [(2, 1, order), (2, 1, {})]


@pytest.mark.parametrize("by_value", [False, True])
def test_pdb_shows_and_takes_the_callers_paths(by_value, tmp_path, monkeypatch):
    monkeypatch.setattr(debuggee, "root", str(tmp_path))
    (copy := tmp_path / "my code/train.py").parent.mkdir()
    copy.write_text("import sys\nframe = sys._getframe()\n")
    exec(compile(copy.read_text(), "/my code/train.py" if by_value else str(copy), "exec"), names := {})
    pdbs.connect(debugger := pdb.Pdb(readrc=False))
    debugger.reset()
    debugger.setup(names["frame"], None)
    debugger.print_stack_entry(debugger.stack[-1])
    debugger.onecmd("break /my code/train.py:2")
    assert debugger.break_anywhere(names["frame"])
    for line in ("clear /my code/train.py:2", f"p {str(copy)!r}", "help clear"):
        debugger.onecmd(line)
    assert not debugger.breaks
    shown = debugger.stdout._unsent
    assert shown.startswith("> /my code/train.py(2)") and shown.count(" at /my code/train.py:2") == 2
    assert f"\n'{copy}'\n" in shown and "cl(ear)" in shown


def test_output_is_not_lost_in_a_debugger_that_was_left_as_stdout(monkeypatch):
    pdbs.connect(debugger := pdb.Pdb(readrc=False))
    monkeypatch.setattr(sys, "__stdout__", real := io.StringIO())
    with contextlib.redirect_stdout(debugger.stdout):
        print("epoch 2")
    assert real.getvalue() == "epoch 2\n"


@pytest.mark.parametrize("error", [SystemExit(1), RuntimeError("the step has failed")])
def test_quitting_is_no_reason_to_restart_though_a_framework_wraps_it(error):
    error.__context__ = bdb.BdbQuit()
    assert failures.describe(error, 0).kind == "breakpoint"


def test_post_mortem_needs_a_live_link(monkeypatch):
    monkeypatch.setattr(Local, "capabilities", Capabilities(remote=False, live_logs=False))
    with pytest.raises(tg.UsageError, match="no live link"):
        tg.Gang(post_mortem=True).run(int)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root, on Linux")
@pytest.mark.parametrize("user", [0, 65534])
def test_the_port_knows_who_connects(user):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        os.fchown(client.fileno(), user, -1)
        client.connect(listener.getsockname())
        with listener.accept()[0] as connection:
            assert is_own_user(connection) is (user == 0)
