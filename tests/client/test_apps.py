import os
import sys
from pathlib import Path

import psutil
import pytest
from support import alive, sleep_forever, sum_of_ranks, wait_for_files

import torchgang as tg


def place():
    me = tg.context()
    return (
        me.name,
        me.rank,
        me.world_size,
        me.role_size,
        [*me.ranks("b")],
        me.addresses("a"),
        os.environ["WHO"],
    )


def test_each_role_has_its_own_target_size_and_variables(write, capsys):
    write(
        "b.py", "import os, sys; print(*map(os.environ.get, ['ROLE_NAME', 'ROLE_RANK', 'WHO']), sys.argv[1:])"
    )
    roles = [tg.Role("a", place, workers=2), tg.Role("b", "b.py", ["x y", 1], env={"WHO": "b's"})]
    job = tg.submit(tg.App("both", roles), env={"WHO": "all"})
    assert job.results() == [(f"a-{n}", n, 3, 2, [2], ["127.0.0.1"] * 2, "all") for n in (0, 1)] + [None]
    assert job.logs(role="b") == "b 0 b's ['x y', '1']\n"
    assert capsys.readouterr().out == "[b-0] b 0 b's ['x y', '1']\n"
    with pytest.raises(tg.UsageError, match="Did you mean 'a'"):
        job.results(role="aa")


def test_all_roles_form_one_group():
    roles = [tg.Role("a", sum_of_ranks), tg.Role("b", sum_of_ranks, kwargs={"offset": 10}, workers=2)]
    assert tg.submit(tg.App("sum", roles), backend="gloo").results() == [24] * 3


def test_a_daemon_is_stopped_when_the_others_have_finished():
    def serve():
        Path("draft").write_text(str(os.getpid()))
        os.rename("draft", "pid")
        sleep_forever()

    def work():
        wait_for_files("pid")
        return psutil.Process(int(Path("pid").read_text())).pid

    pid = tg.submit(tg.App("x", [tg.Role("server", serve, daemon=True), tg.Role("work", work)])).result()
    assert not psutil.pid_exists(pid) or not alive(psutil.Process(pid))


def test_a_daemons_failure_restarts_the_app_and_then_ends_it():
    def serve():
        raise KeyError(tg.context().attempt)

    app = tg.App("x", [tg.Role("work", sleep_forever), tg.Role("server", serve, daemon=True)])
    with pytest.raises(tg.JobFailed, match=r"rank 1 of 2 \(server-0\)") as raised:
        tg.submit(app, max_restarts=1).result()
    assert (raised.value.role, raised.value.__cause__.args) == ("server", (1,))


def test_a_role_that_has_returned_still_answers_rpc():
    def ask():
        from torch.distributed import rpc

        wait_for_files("returned")
        return rpc.rpc_sync("early-0", os.getpid)

    def early():
        Path("returned").touch()
        return os.getpid()

    first, second = tg.submit(
        tg.App("x", [tg.Role("early", early), tg.Role("ask", ask)]), backend="rpc"
    ).results()
    assert first == second


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: tg.Role("a b", print), "letters, digits"),
        (lambda: tg.Role("a", print, "text"), "args as a list"),
        (lambda: tg.Role("a", print, workers=(1, 2)), "cannot be elastic"),
        (lambda: tg.Role("a", print, workers=0), "1 or more"),
        (lambda: tg.App("x", [tg.Role("a", print)] * 2), "name of its own"),
        (lambda: tg.App("x", [tg.Role("a", print, daemon=True)]), "no daemons"),
        (lambda: tg.submit(print), "takes a tg.App"),
        (lambda: tg.submit(tg.App("x", [tg.Role("a", print)]), workers=2), "belongs to a role"),
        (lambda: tg.submit(tg.App("x", [tg.Role("a", "none.py")])), "does not exist"),
        (lambda: tg.submit(tg.App("x", [tg.Role("a", print)]), on="spark"), "cannot run an app"),
    ],
)
def test_a_wrong_app_is_refused(make, text, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", None)  # a refusal needs no session
    with pytest.raises(tg.UsageError, match=text):
        make()
