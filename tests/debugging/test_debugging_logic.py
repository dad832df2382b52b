"""The parts of debugging that need no worker."""

import json
import os
import socket
import sys

import pytest

import torchgang as tg
from torchgang._client.debugging.switchboard import Switchboard
from torchgang._os.peers import is_own_user
from torchgang._protocol import messages as m
from torchgang._protocol.events import PauseBegan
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
