import queue
import random
import socket
import threading

import pytest

from torchgang._protocol.resumable import Resumable


class Ends:
    def __init__(self, timeout=60):
        self.cuts = queue.SimpleQueue()
        (self.here, near), (self.there, far) = socket.socketpair(), socket.socketpair()
        self.streams = [Resumable(end, timeout, lambda: self.cuts.put(True)) for end in (near, far)]
        self.wire = None

    def join(self):
        pair = socket.socketpair()
        self.wire = pair[0].dup()
        for stream, end in zip(self.streams, pair, strict=True):
            stream.attach(end)

    def cut(self):
        with self.wire:
            self.wire.shutdown(socket.SHUT_RDWR)
        assert self.cuts.get(timeout=20) and self.cuts.get(timeout=20)

    def close(self):
        for each in (*self.streams, self.here, self.there, self.wire):
            if each:
                each.close()


@pytest.fixture
def ends():
    yield (made := Ends())
    made.close()


def test_every_byte_arrives_once_however_often_the_connection_is_cut(ends):
    data, received = random.Random(0).randbytes(30 << 20), bytearray()
    threading.Thread(target=ends.here.sendall, args=[data], daemon=True).start()
    ends.join()
    for stop in sorted(random.Random(1).sample(range(len(data)), 12)):
        received += ends.there.recv(stop - len(received), socket.MSG_WAITALL)
        ends.cut()
        ends.join()
    received += ends.there.recv(len(data) - len(received), socket.MSG_WAITALL)
    assert received == data


def test_what_was_said_while_it_was_cut_comes_before_the_end(ends):
    ends.here.sendall(b"last words")
    ends.here.close()
    ends.join()
    assert ends.there.makefile("rb").read() == b"last words"
    assert all(stream.ended.wait(20) for stream in ends.streams) and ends.cuts.empty()


def test_a_silent_connection_counts_as_cut():
    ends = Ends(timeout=0.06)
    ends.wire, silent = socket.socketpair()
    ends.streams[0].attach(silent)
    assert ends.cuts.get(timeout=20)
    ends.close()
