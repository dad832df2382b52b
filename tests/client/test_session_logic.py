"""What a session decides and shows, without processes."""

import linecache
import types

import pytest

import torchgang as tg
from torchgang._client.display import folding
from torchgang._client.session import stalls
from torchgang._protocol import session as said
from torchgang._protocol.messages import STDERR, STDOUT, View
from torchgang._records.feed import Piece
from torchgang._serialize import values
from torchgang._worker.session import cells
from torchgang._worker.session.pieces import IncomingValue, OutgoingValue
from torchgang.engines import Capabilities, Local

ALL = [0, 1, 2]


def progress(*ranks):
    """Each is the call that it waits in, and its count in the default group."""
    return {
        rank: said.RankProgress(1, {"0": said.GroupProgress(ALL, count)}, View(rank, call=call, waited=2))
        for rank, (call, count) in enumerate(ranks)
    }


def test_a_wait_for_a_rank_with_nothing_to_run_is_a_stall():
    found = progress(("barrier", 1), ("barrier", 1), ("", 0))
    assert stalls.find_stall(found, [0, 1], [0, 1]) == (
        0,
        "ranks 0, 1 waited in barrier for rank 2, which the call had left out",
    )
    assert stalls.find_stall(found, [0, 1], ALL)[1].endswith("which had finished the call")


@pytest.mark.parametrize(
    "found",
    [
        progress(("broadcast", 1), ("broadcast", 1), ("", 1)),  # its root has done its part
        progress(("send", 1), ("recv", 1), ("", 0)),
        progress(("barrier", 1), ("", 0), ("", 0)),  # rank 1 still computes
    ],
)
def test_a_long_wait_that_can_end_is_none(found):
    assert stalls.find_stall(found, [0, 1], ALL) is None


def survey(rank, count=0, models=(), **more):
    groups = {"": said.GroupProgress(ALL, 0), "0": said.GroupProgress(ALL, count)}
    groups |= {name: said.GroupProgress(members, 0) for name, members in more.items()}
    return said.RankSurvey(rank, groups, "0", 1, {name: list(models) for name in groups}, False)


def test_groups_are_reconnected_only_if_the_ranks_differ():
    assert stalls.plan_repair([survey(rank, 5) for rank in ALL], 0) is None
    assert stalls.plan_repair([survey(0, 5), survey(1, 5), survey(2, 4)], 0).reconnects
    plan = stalls.plan_repair([survey(rank, 5, ["net"]) for rank in ALL], 0)
    assert (plan.reconnects, plan.used) == (False, ["0"])
    plan = stalls.plan_repair([survey(0, half=[0, 1]), survey(1, whole=[1, 2]), survey(2, whole=[1, 2])], 0)
    assert plan.reconnects and plan.keep == ["0", "whole"]


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(folding, "time", clock := types.SimpleNamespace(now=1.0, monotonic=lambda: clock.now))
    return clock


def test_equal_outputs_are_folded_and_each_ranks_order_is_kept(capsys, clock):
    console = folding.FoldingConsole(labels=True)
    for rank in (2, 0, 1):
        console.show([Piece(0, rank, STDOUT, part) for part in (b"same", b"\n")])
        console.rich.append((console.outputs, rank, {"text/plain": "odd" if rank % 2 else "even"}))
        console.show([Piece(0, rank, STDERR, b"last\n")])
    assert capsys.readouterr().out == ""
    clock.now += 1
    console.show([])
    assert capsys.readouterr() == (
        "[ranks 0, 1, 2] same\n[ranks 0, 2] even\n[rank 1] odd\n",
        "[ranks 0, 1, 2] last\n",
    )


@pytest.mark.parametrize("size", [0, said.PIECE - 40, said.PIECE, 3 * said.PIECE])
def test_a_value_arrives_after_one_that_was_given_up(size):
    sent = [(0, b"given"), (1, b"up")]
    outgoing, incoming = OutgoingValue(lambda *piece: sent.append(piece)), IncomingValue()
    values.Pickler(outgoing.write).write_value(bytes(size), {})
    for piece in [*sent, (outgoing.piece, bytes(outgoing.rest))]:
        assert len(piece[1]) <= said.PIECE
        incoming = incoming.plus(*piece)
    assert incoming.load(str) == bytes(size)


def test_only_the_source_of_definitions_is_kept_for_good():
    name = cells.prepare("def kept(): pass", "exec").statements.co_filename
    for number in range(1000):
        cells.prepare(f"x = [{number} for _ in ()]", "exec")
    assert linecache.getline(name, 1) == "def kept(): pass\n"
    assert sum(each.startswith("<gang cell") for each in linecache.cache) < 500


def test_a_session_needs_its_caller_and_a_live_link(monkeypatch):
    with pytest.raises(tg.UsageError, match="detach=True"):
        tg.Gang(1, detach=True).session()
    monkeypatch.setattr(Local, "capabilities", Capabilities(live_logs=False))
    with pytest.raises(tg.UsageError, match="no live link"):
        tg.Gang(1).session()
