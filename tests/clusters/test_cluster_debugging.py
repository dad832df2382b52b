"""Debugging ranks on other machines, by the longest way from a prompt to a worker."""

import lab_login
import pytest
from debuggers import DapClient, Terminal, port_of

import torchgang as tg

pytestmark = pytest.mark.cluster
CALLER = """
    import sys, torchgang as tg

    def count():
        total = 40 + tg.context().rank
        if total == 41:
            breakpoint()
            total += 100
        return total

    engine = tg.engines.Slurm(login=sys.argv[1], ssh_config=sys.argv[2])
    gang = tg.Gang(2, workers_per_node=1, on=engine, warm=False)
    print(gang.submit(count).results())
    print(gang.options(detach=True).submit(count).id)
"""


def test_behind_a_login_node(slurm, write):
    script = write("count.py", CALLER)
    with lab_login.site(slurm) as site:
        with Terminal(script, lab_login.LOGIN, site.config) as user:
            assert user.until().endswith("[rank 1] (Pdb) ")
            user.type("total = 8")
            user.process.sendline("c")
            code, shown = user.end()
        assert code == 0 and "[40, 108]" in shown
        job = tg.attach(shown.split()[-1])
        try:
            with Terminal("-m", "torchgang", "debug", job.id) as user:
                user.until()
                user.type("total = 7")
                user.process.sendeof()
                assert user.end()[0] == 0
            with Terminal("-m", "torchgang", "debug", job.id, "--port=0") as user:
                (editor := DapClient(port_of(user))).attach()
                thread, frame = editor.stop()
                assert frame["source"]["path"] == str(script)
                editor.ask("setBreakpoints", source={"path": str(script)}, breakpoints=[{"line": 8}])
                editor.ask("continue", threadId=thread)
                assert editor.value("total", editor.stop()[1]) == "107"
                editor.ask("disconnect")
                editor.close()
                assert "succeeded" in user.end()[1]
            assert job.results() == [40, 107]
        finally:
            job.cancel()
