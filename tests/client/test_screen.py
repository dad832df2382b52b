"""How output is laid out and saved, without processes."""

import re

from hypothesis import given
from hypothesis import strategies as st

from torchgang._client.display.screen import Screen
from torchgang._os.files import write_at
from torchgang._records.feed import Feed, Piece
from torchgang._records.rank_log import RankLog


def screen(interactive=False, prefixed=True):
    return Screen(lambda speaker: b"%d:" % speaker if prefixed else b"", interactive)


def play(target, *writes):
    return b"".join(target.write(speaker, data, 0) for speaker, data in writes)


def as_seen(output):
    """The rows of a terminal that has been sent `output`."""
    rows = []
    for line in output.split(b"\n"):
        row = b""
        for part in line.split(b"\r"):
            row = part + row[len(part) :]
        rows.append(row.rstrip())
    return rows


@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"\r", b"\n"]), max_size=12), st.booleans())
def test_one_speakers_bytes_are_kept(pieces, slow):
    target, shown = screen(prefixed=False), b""
    for now, piece in enumerate(pieces):
        shown += target.write(0, piece, now * slow) + target.tick((now + 0.9) * slow)
    assert shown + target.close() == b"".join(pieces)


@given(st.lists(st.tuples(st.integers(0, 2), st.text("x\n", max_size=5)), max_size=20))
def test_lines_that_end_promptly_stay_whole(writes):
    target = screen()
    writes = [(speaker, text.encode()) for speaker, text in [*writes, (0, "\n"), (1, "\n"), (2, "\n")]]
    lines = (play(target, *writes) + target.close()).splitlines()
    for speaker in range(3):
        said = b"".join(text for who, text in writes if who == speaker)
        assert [line[2:] for line in lines if line.startswith(b"%d:" % speaker)] == said.splitlines()
    assert len(lines) == sum(text.count(b"\n") for _, text in writes)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.text("x\r\n", max_size=5), st.booleans()), max_size=20),
    st.booleans(),
)
def test_ranks_never_share_a_line(writes, interactive):
    target, shown, now = screen(interactive), b"", 0
    for speaker, text, pause in writes:
        shown += target.write(speaker, text.replace("x", "abc"[speaker]).encode(), now)
        now += pause
        shown += target.tick(now)
    for row in as_seen(shown + target.close()):
        assert re.fullmatch(rb"|0:a*|1:b*|2:c*", row), shown


def test_an_unfinished_line_shows_after_a_moment():
    target = screen()
    assert play(target, (0, b"Continue? ")) == b""
    assert target.tick(target.deadline()) == b"0:Continue? "
    assert play(target, (1, b"other\n"), (0, b"yes\n")) == b"\n1:other\n0:yes\n"


def test_a_bar_gives_way_to_a_line_and_comes_back():
    shown = play(screen(interactive=True), (0, b"\r10%"), (0, b"\r20% ##"), (1, b"hi\n"))
    assert as_seen(shown) == [b"1:hi", b"0:20% ##"]


def test_bars_of_two_ranks_share_a_line_and_both_end_up_shown():
    updates = [(rank, b"\r%d%%" % done) for done in range(101) for rank in (0, 1)]
    for interactive in (True, False):
        assert as_seen(play(screen(interactive), *updates, (0, b"\n"), (1, b"\n"))) == [
            b"0:100%",
            b"1:100%",
            b"",
        ]


def test_the_log_keeps_streams_apart_and_bars_short(tmp_path):
    log = RankLog(tmp_path / "log", lambda *where: write_at(*where, truncate=True) or True)
    log.write("out", b"first ")
    for done in range(100):
        log.write("err", b"\r%d%%" % done)
        log.write("err", b"\n\rinner\x1b[A" if done > 90 else b"")
    log.write("out", b"half\r\nopen")
    assert (tmp_path / "log").read_bytes().count(b"\n") < 12
    assert b"first half\r\n" in (tmp_path / "log").read_bytes()
    log.conclude(b"Traceback\n")
    assert (tmp_path / "log").read_bytes().endswith(b"\nopen\nTraceback\n")


def test_a_backlog_goes_to_disk_and_keeps_its_order():
    feed, pieces = Feed(), [Piece(0, number, "stdout", bytes([number]) * 500_000) for number in range(60)]
    taken = []
    for piece in pieces:
        feed.put(piece)
        taken += feed.take() if piece.rank == 40 else []
    assert feed._in_memory < 10 << 20
    while feed:
        taken += feed.take()
    assert taken == pieces
