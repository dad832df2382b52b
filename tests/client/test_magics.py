"""`%gang` and `%%gang`, in a real Jupyter kernel."""

import base64
import json
import re
from pathlib import Path

import psutil
import pytest
from notebooks import Kernel
from support import alive, wait_for_files, wait_until

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/ddp_session.ipynb"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("nb"))
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def session(kernel):
    if "hello" not in kernel.run("%%gang\nos.environ['GREETING']"):
        kernel.run("%load_ext torchgang")
        assert "2 ranks are ready" in kernel.run("%gang start --workers 2 --env GREETING=hello")
        kernel.run("%%gang\nimport os, time, torch.distributed as dist\nrank = dist.get_rank()")
    return kernel


def test_the_example_builds_trains_and_repairs_a_model(kernel):
    outputs, images = [], []
    for cell in json.loads(EXAMPLE.read_text())["cells"]:
        if cell["cell_type"] == "code":
            outputs.append(output := kernel.run("".join(cell["source"])))
            images += [base64.b64decode(each["image/png"]) for each in kernel.displays if "image/png" in each]
            assert ("Error" in output or "Traceback" in output) == bool(cell["metadata"]), output
    text = "".join(outputs)
    assert re.search(r"CallFailed: rank 1 of 2 on \S+ raised ValueError: the loss is nan at step 4", text)
    assert 'raise ValueError(f"the loss is' in text and "torchgang/_client" not in text
    assert "[rank 1] bad rows: [300]" in text and "True [0, 1]" in text
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", text))) > 90
    assert [image[1:4] for image in images] == [b"PNG"]
    assert "No session is open" in kernel.run("%%gang\n1")


def test_each_rank_has_its_output_and_its_rich_displays(session):
    assert sorted(session.run("%%gang\nrank").splitlines()) == ["[rank 0] 0", "[rank 1] 1"]
    assert session.run("%%gang\nrank;") == ""
    assert session.run("%%gang --ranks 1\nos.environ['GREETING']") == "[rank 1] 'hello'\n"
    session.run("class Bold:\n    def _repr_html_(self): return '<b>hi</b>'")
    output = session.run("%%gang --ranks 0\nprint('before'); display(Bold()); print('after')")
    assert output == "[rank 0] before\n[rank 0] \n[rank 0] after\n"
    assert [each["text/html"] for each in session.displays] == ["<b>hi</b>"]


def test_progress_bars_stay_one_line_a_rank(session):
    output = session.run("%%gang\nimport tqdm\nfor _ in tqdm.trange(30, mininterval=0): time.sleep(0.02)")
    lines = [line.rpartition("\r")[2] for line in output.rstrip("\n").split("\n")]
    assert len(lines) <= 2 and all("30/30" in line for line in lines), output


def test_a_redefined_class_follows_and_the_ranks_variables_win(session):
    session.run("class Net:\n    def answer(self): return 'old'\nmodel = Net()")
    session.run("%%gang\nmodel = [Net()]")
    session.run("class Net:\n    def answer(self): return 'new'\ndef look(): return model[0].answer(), Net()")
    output = session.run(
        "ranks = %gang\nold, net = ranks.run(look)\nprint(old, net.answer(), type(net) is Net)"
    )
    assert output == "old new True\n"
    assert session.run("size = 3\n%gang push size\n%gang pull rank\nprint(rank, ranks['size'])") == "0 3\n"
    session.run("notes = []")
    session.run("%%gang\nnotes.append(rank)")
    session.run("%gang pull notes")
    assert session.run("%%gang --ranks 1\nnotes") == "[rank 1] [1]\n"


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%gang --ranks 2\n1", "give numbers from 0 to 1"),
        ("%%gang --ranks one\n1", "give ranks such as"),
        ("%%gang\n!ls", "no magics or shell escapes"),
        ("%gang strat", "Did you mean"),
        ("%gang start --wrokers 2", "--wrokers is not an option"),
        ("%gang start --on nowhere", "nowhere"),
        ("%gang pull absent", "Rank 0 has no variable `absent`"),
    ],
)
def test_a_wrong_magic_is_one_line(session, cell, words):
    output = session.run(cell)
    assert words in output and output.startswith("UsageError: ") and output.count("\n") == 1


def test_a_post_mortem_opens_at_the_root_cause_and_the_session_lives_on(session):
    session.run("%gang start --workers 2 --post-mortem")
    session.run("%%gang\nimport torch.distributed as dist\ndef fail(batch): dist.get_rank() and batch['y']")
    for leave in "cq":
        request = session.send("%%gang\nfail({'x': 31 + 6}); dist.barrier()")
        for line in ("p batch", leave):
            assert session.client.get_stdin_msg(timeout=90)["content"]["prompt"] == "[rank 1] (Pdb) "
            session.client.input(line)
        assert re.search(r"(?s)KeyError.*{'x': 37}.*CallFailed: rank 1", session.output_of(request))
    assert "'on'" in session.run("%%gang\ndist.barrier(); 'on'")
    session.run("%gang stop")


def test_an_interrupt_ends_the_cell_and_a_restart_of_the_kernel_the_ranks(session):
    cell = "%%gang\nopen(f'at{rank}', 'w').close()\ndist.barrier() if rank else time.sleep(600)"
    request = session.send(cell)
    wait_for_files(session.folder / "at0", session.folder / "at1")
    session.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in session.output_of(request)
    pids = re.findall(r"\] (\d+)", session.run("%%gang\ndist.barrier(); os.getpid()"))
    workers = [psutil.Process(int(pid)) for pid in pids]
    assert len(workers) == 2
    session.manager.restart_kernel(now=True)
    wait_until(lambda: not any(map(alive, workers)))
