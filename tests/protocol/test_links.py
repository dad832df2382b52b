import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchgang._os.reactor import Reactor
from torchgang._protocol.frames import MAX_BODY, Decoder, frame
from torchgang._protocol.link import Link, socket_pair
from torchgang._protocol.messages import (
    Chunk,
    Failed,
    Failure,
    Message,
    ProtocolError,
    Start,
    Stop,
    WorkerPlan,
)

names = st.text(max_size=5).filter(lambda name: "=" not in name)
messages = st.one_of(
    st.builds(Chunk, st.text(), st.integers(0, 9), st.text()),
    st.builds(
        Failed, st.text(), st.integers(), st.builds(Failure, st.text(), st.text(), st.none() | st.integers())
    ),
    st.builds(
        Start,
        st.text(),
        st.just(0),
        st.lists(st.builds(WorkerPlan, st.integers(), st.dictionaries(names, st.text()))),
    ),
)


@given(st.lists(st.tuples(messages, st.binary()), max_size=4), st.integers(1, 50))
def test_frames_survive_any_cut(sent, step):
    data, decoder = b"".join(frame(*pair) for pair in sent), Decoder()
    assert [pair for at in range(0, len(data), step) for pair in decoder.feed(data[at : at + step])] == sent


def test_undecodable_file_names_survive():
    message = Start("j", 0, [WorkerPlan(0, {"A": "\udcff"}, ["\udc80"])])
    assert list(Decoder().feed(frame(message))) == [(message, b"")]


def _with_lengths(head):
    return struct.pack("!II", len(head), 0) + head


@given(st.lists(st.binary(max_size=40) | st.binary(max_size=40).map(_with_lengths), max_size=5))
def test_arbitrary_bytes_give_messages_or_a_protocol_error(pieces):
    decoder = Decoder()
    with contextlib.suppress(ProtocolError):
        for piece in pieces:
            assert all(isinstance(message, Message) for message, _ in decoder.feed(piece))


@given(messages, st.data())
def test_a_damaged_frame_gives_a_message_or_a_protocol_error(message, data):
    damaged = bytearray(frame(message))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ProtocolError):
        assert all(isinstance(found, Message) for found, _ in Decoder().feed(bytes(damaged)))


@pytest.mark.parametrize(
    "head",
    [b"", b"[]", b'{"=": "Popen"}', b'{"=": []}', b'{"=": "Stop"}', b"[" * 100_000, b"\xff"],
    ids=range(7),
)
def test_what_is_no_message_is_refused(head):
    with pytest.raises(ProtocolError):
        list(Decoder().feed(_with_lengths(head)))


def test_an_oversized_frame_is_refused_from_its_lengths_alone():
    with pytest.raises(ProtocolError, match="oversized"):
        list(Decoder().feed(struct.pack("!II", 2, MAX_BODY + 1)))


def test_a_stop_order_overtakes_bulk_which_keeps_its_order():
    reactor, (one, other), received = Reactor(), socket_pair(), []

    def receive(message, body):
        received.append(body[0] if body else "stop")
        if len(received) == 41:
            reactor.stop()

    sender = Link(reactor, one, receive, reactor.stop)
    receiver = Link(reactor, other, receive, reactor.stop)
    for number in range(40):
        sender.send(Chunk("j", 0, "result"), bytes([number]) * MAX_BODY)
    assert sender.congested
    sender.send(Stop("j", 0))
    reactor.run()
    sender.close()
    receiver.close()
    assert received.index("stop") < 5
    assert [item for item in received if item != "stop"] == list(range(40))
