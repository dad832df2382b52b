import contextlib
import fcntl
import io
import os
import re
import struct
import sys
import termios
import threading
from pathlib import Path

from support import rank, wait_for_files

import torchgang as tg

two = tg.Gang(workers=2)


class Notebook(io.StringIO):
    """A text stream that tells the workers what it has been shown, and by which thread."""

    def __init__(self):
        super().__init__()
        self.threads = set()

    def write(self, text):
        self.threads.add(threading.current_thread())
        for word in re.findall(r"<(\w+)>", self.getvalue() + text):
            Path(word).touch()
        return super().write(text)


def test_output_is_live_and_printed_by_the_calling_thread():
    def speak():
        if rank() == 0:
            print("<line>")
            wait_for_files("line")
            print("<prompt>", end="")
            wait_for_files("prompt")
            os.write(1, "é".encode()[:1])
            os.write(1, "é".encode()[1:] + b"\xff")

    with contextlib.redirect_stdout(Notebook()) as shown:
        two.run(speak)
    assert shown.getvalue() == "<line>\n<prompt>é\ufffd"
    assert shown.threads == {threading.current_thread()}


def test_bytes_are_kept(capfdbinary):
    pieces = [b"\xff\n", "😀".encode()[:2], "😀".encode()[2:], b"\n" + b"x" * 1_000_000 + b"\n", b"marker\n"]

    def speak():
        for piece in pieces if rank() == 0 else []:
            sys.stdout.buffer.write(piece)

    job = two.submit(speak)
    job.wait()
    assert capfdbinary.readouterr().out == b"".join(pieces)
    logs = Path(os.environ["TORCHGANG_HOME"], "jobs", job.id, "logs/attempt-0")
    assert [(logs / f"rank-{rank}.log").read_bytes() for rank in range(2)] == [b"".join(pieces), b""]


def test_a_flood_is_neither_lost_nor_mixed(capfd):
    def speak():
        for number in range(50_000):
            print(rank(), number)
        print("done", file=sys.stderr)

    job = two.submit(speak)
    job.wait()
    out, err = capfd.readouterr()
    for speaker in range(2):
        expected = [f"{speaker} {number}" for number in range(50_000)]
        assert re.findall(rf"(?m)^(?:\[rank {speaker}\] )?({speaker} \d+)$", out) == expected
        assert [line for line in job.logs(speaker).splitlines() if line != "done"] == expected
    assert out.count("\n") == 100_000 and "[rank 1] 1 0\n" in out and "[rank 0] 0 49999\n" in out
    assert "[rank 1] done\n" in err and "done" not in out


def test_a_progress_bar_stays_on_one_line_and_its_log_small():
    def train():
        from tqdm import tqdm

        with tqdm(total=500, mininterval=0, miniters=1, disable=rank() > 0) as bar:
            for step in range(500):
                bar.set_postfix_str(f"<at{step}>")
                if step == 250:
                    wait_for_files("at250")
                bar.update()

    with contextlib.redirect_stderr(Notebook()) as shown:
        job = two.submit(train)
        job.wait()
    assert shown.getvalue().count("\r") > 500 and shown.getvalue().count("\n") == 1
    assert "500/500" in job.logs(0) and len(job.logs(0)) < 200


def test_workers_have_a_terminal_when_the_caller_does(write, start):
    write(
        "look.py",
        """
        import os, sys
        for number in range(50):
            print(number, file=[sys.stdout, sys.stderr][number % 2])
        print(sys.stdout.isatty(), sys.stderr.isatty(), *os.get_terminal_size())
        """,
    )
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    plain = {"TERM": "dumb"}  # no status line, however long the start takes
    assert start("-m", "torchgang", "run", "look.py", stdout=theirs, stderr=theirs, env=plain).wait() == 0
    os.close(theirs)
    with open(ours, "rb", 0) as terminal:
        assert terminal.read(4096).split(b"\r\n") == [
            *(b"%d" % n for n in range(50)),
            b"True True 111 33",
            b"",
        ]


def test_workers_read_the_callers_input(write, cli):
    assert cli(write("ask.py", "print(input('name? ').upper())"), input=b"ada\n").stdout == "name? ADA\n"


def test_a_closed_pipe_ends_the_job_quietly(write, start):
    command = start("-m", "torchgang", "run", write("yes.py", "while True: print('y')"))
    assert command.stdout.readline() == b"y\n"
    command.stdout.close()
    assert command.wait() == 141
    assert command.stderr.read() == b""
