"""Debugging real workers, from a real terminal, kernel and debugpy."""

import os
import re
import signal
import socket
import subprocess

import psutil
import pytest
from debuggers import DapClient, Terminal, port_of
from notebooks import Kernel
from support import wait_until

import torchgang as tg

pytestmark = pytest.mark.slow
COMMAND = ("-m", "torchgang")
COUNTING = """
    import os
    def count(rank):
        total = 40 + rank
        breakpoint()
        total += 100
        print("total is", total)
        total += 1000
        return total
    print("ended with", count(int(os.environ["RANK"])))
"""


def run(*words, workers=1, **options):
    return Terminal(*COMMAND, "run", f"--nproc-per-node={workers}", *words, **options)


def step_to(user, line):
    """From Python 3.13 on, pdb stops in the line of the breakpoint, and not in the next."""
    shown = user.type("where")
    while not re.search(rf"(?m)^> .*\({line}\)", shown):
        shown = user.type("next")


@pytest.fixture
def detached(cli):
    jobs = []

    def detached(*words):
        jobs.append(job := tg.attach(cli("--detach", *words).stdout.strip()))
        wait_until(lambda: " has " in (job.status().reason or ""))
        return job

    yield detached
    for job in jobs:
        job.cancel()


def test_the_user_steps_through_one_rank_and_picks_among_several(write):
    with run(write("count.py", COUNTING), workers=3) as user:
        shown = user.until()
        while "ranks 0, 1, 2: stopped at count.py" not in shown:
            shown = user.type("ranks")
        assert "not stopped" in user.type("rank 7")
        assert user.type("rank 2").endswith("[rank 2] (Pdb) ")
        assert user.type("rank, total").startswith("(2, 42)\n")
        assert "torchgang" not in user.type("where").replace(os.getcwd(), "")
        step_to(user, 6)
        user.type("total = 7")
        assert re.match(r"\[rank 2\] total is 7\n> .*count.py\(7\)", user.type("next"))
        values = user.type("all p total")
        assert sorted(values.splitlines()[:3]) == ["[rank 0] 40", "[rank 1] 41", "[rank 2] 7"]
        assert len(user.type("p 'x' * 2_000_000")) > 2_000_000

        user.process.send("half a li")
        user.until("half a li")
        user.interrupt()
        assert "--KeyboardInterrupt--" in user.until()
        user.type("print('sleep' + 'ing'); __import__('time').sleep(600)", "sleeping")
        user.interrupt()
        assert "KeyboardInterrupt" in user.until()
        user.type("interact")
        assert user.type("total + 1").startswith("8\n")
        user.process.sendeof()
        assert user.until().endswith("[rank 2] (Pdb) ")

        for _ in range(10):  # and so out of the script
            if (shown := user.type("next")).endswith("[rank 0] (Pdb) "):
                break
            assert "_worker" not in shown
        assert shown.endswith("[rank 0] (Pdb) ")
        user.process.sendline("all c")
        code, shown = user.end()
    assert code == 0 and "ended with 1140" in shown and "ended with 1141" in shown


@pytest.mark.parametrize("way", ["q", "end of input", "signal"])
def test_leaving_the_prompt_ends_the_job_for_good(way, write):
    with run("--max-restarts=3", write("count.py", COUNTING), workers=2) as user:
        shown = user.until()
        while "ranks 0, 1" not in shown:
            shown = user.type("ranks")
        if way == "signal":
            user.process.kill(signal.SIGTERM)
        else:
            user.process.send("q\n" if way == "q" else "\x04")
        code, shown = user.end()
    expected = (143, "stopped by SIGTERM") if way == "signal" else (1, "was ended from the debugger")
    assert code == expected[0] and expected[1] in shown and "restart" not in shown and "total is" not in shown


def test_threads_children_and_other_debuggers(write):
    script = """
        import multiprocessing, pdb, sys, threading

        class ForkedPdb(pdb.Pdb):
            def interaction(self, *args):
                with open("/dev/stdin") as sys.stdin:
                    pdb.Pdb.interaction(self, *args)

        def look(name):
            ForkedPdb().set_trace() if name == "fork" else pdb.set_trace()
            pass

        if __name__ == "__main__":
            contexts = {name: multiprocessing.get_context(name) for name in ("fork", "spawn")}
            runners = [contexts[name].Process(target=look, args=[name]) for name in contexts]
            for runner in [*runners, threading.Thread(target=look, args=["thread"], name="feeder")]:
                runner.start()
            from IPython.terminal.debugger import set_trace
            name = "main"
            set_trace()
            pass
    """
    with run(write("many.py", script)) as user:
        user.until()
        wait_until(lambda: len(set(re.findall("rank 0: .*", user.type("ranks")))) == 4)
        names = set()
        for _ in range(4):
            user.type("rank 0")
            names.add(user.type("p name").split()[0])
        assert names == {"'fork'", "'spawn'", "'thread'", "'main'"} and "in thread feeder" in user.type(
            "ranks"
        )
        user.process.sendline("all c")
        assert user.end()[0] == 0


def test_a_child_that_has_closed_its_descriptors_can_spawn(write, cli):
    script = """
        import multiprocessing, os

        if __name__ == "__main__":
            if os.fork():
                raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
            os.closerange(3, 1024)
            child = multiprocessing.get_context("spawn").Process(target=print, args=["spawned"])
            child.start()
            child.join()
            os._exit(child.exitcode)
    """
    assert "spawned" in cli(write("daemon.py", script)).stdout


def test_a_job_that_no_one_answers_says_how_to_attach_and_ends(write, cli):
    script = write("count.py", COUNTING)
    shown = cli("--max-restarts=3", script, env={"TORCHGANG_DEBUG_TIMEOUT": "1"}, code=1).stderr
    assert re.search(r"rank 0 has stopped at count.py:\d. `torchgang debug \S+` opens pdb there", shown)
    assert "and no debugger came in 1 s" in shown and "restart" not in shown
    script.write_text(
        script.read_text() + "import sys; print([n for n in sys.modules if n.endswith(('db', 'dbs'))])"
    )
    assert cli(script, env={"PYTHONBREAKPOINT": "0"}).stdout.endswith("ended with 1140\n[]\n")


def test_a_notebook_debugs_functions_and_the_root_cause_of_a_failure(tmp_path):
    def prompt():
        return kernel.client.get_stdin_msg(timeout=90)["content"]["prompt"]

    def answer(*lines):
        prompts = []
        for line in lines:
            prompts.append(prompt())
            kernel.client.input(line)
        return prompts

    kernel = Kernel(tmp_path)
    try:
        kernel.run(
            """
            import time, torch, torch.distributed as dist, torchgang as tg
            gang = tg.Gang(2, backend="gloo", post_mortem=True)

            def total():
                value = torch.tensor(dist.get_rank() + 1)
                dist.breakpoint(rank=1)
                dist.all_reduce(value)
                return value.item()

            def fail():
                if dist.get_rank() == 0:
                    dist.barrier()
                try:
                    batch = {"image": 31 + 6}
                    batch["label"]
                finally:
                    dist.destroy_process_group()
                    time.sleep(0.5)

            class Rows(torch.utils.data.Dataset):
                def __len__(self):
                    return 1
                def __getitem__(self, index):
                    breakpoint()
                    return index
            gang.run(int)
            """
        )
        cell = kernel.send("print('sum', gang.run(total))")
        prompts = answer("up", "list", "!value += 10", "c")
        shown = kernel.output_of(cell)
        assert set(prompts) == {"[rank 1] (Pdb) "} and "dist.all_reduce(value)" in shown
        assert shown.endswith("sum 13\n")

        cell = kernel.send("try: gang.run(fail)\nexcept tg.JobFailed as error: print('failed', error.rank)")
        assert answer("p batch", "c") == ["[rank 1] (Pdb) "] * 2
        shown = kernel.output_of(cell)
        assert "KeyError: 'label'" in shown and "{'image': 37}" in shown and shown.endswith("failed 1\n")

        loading = (
            "gang.options(workers=1).run(lambda: list(torch.utils.data.DataLoader(Rows(), num_workers=1)))"
        )
        cell = kernel.send(f"print({loading})")
        answer("index = 5", "c")
        assert re.search(r"(?s)in child process \d+.*\[tensor\(\[5\]\)\]", kernel.output_of(cell))

        cell = kernel.send(loading)
        prompt()
        kernel.manager.interrupt_kernel()
        assert "KeyboardInterrupt" in kernel.output_of(cell)
        assert kernel.run("print(tg.attach('last').status().state)") == "cancelled\n"
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def test_a_detached_job_outlasts_its_debuggers(write, python, detached):
    job = detached("--nproc-per-node=2", write("count.py", COUNTING))
    assert re.fullmatch(r"rank \d has stopped at count.py:\d", job.status().reason)
    assert "give a number from 0 to 1" in python(*COMMAND, "debug", job.id, "--rank=2", code=2).stderr
    with Terminal(*COMMAND, "debug", job.id) as user:
        shown = user.until()
        while "ranks 0, 1" not in shown:
            shown = user.type("ranks")
        user.type("rank 1")
        step_to(user, 6)
        assert user.type("next").startswith("[rank 1] total is 141\n")
        user.process.kill(signal.SIGKILL)
    piped = python(*COMMAND, "debug", job.id, "--rank=1", input=b"total = 5\np total\n")
    assert "count.py(7)" in piped.stdout and "p total\n5\n" in piped.stdout and "stay" in piped.stderr
    with Terminal("-c", f"import torchgang; torchgang.attach({job.id!r}).result()") as user:
        user.until()
        user.process.sendline("all c")
        assert user.end()[0] == 0
    assert job.logs(1).endswith("ended with 1005\n")
    assert "has ended already" in python(*COMMAND, "debug", job.id, code=1).stderr


def test_a_rank_that_is_left_in_a_long_step_runs_on(write, detached, monkeypatch):
    script = """
        import time
        breakpoint()
        any(time.sleep(0.05) for _ in range(9999))
    """
    monkeypatch.setenv("TORCHGANG_DEBUG_TIMEOUT", "5")
    with Terminal("-c", "from torchgang._cli.debug import main; main([input()])") as user:
        job = detached(write("long.py", script))
        user.type(job.id)
        step_to(user, 3)
        user.process.sendline("next")
        wait_until(lambda: "<genexpr>" in job.stacks())
        user.interrupt()
        user.until(r"\(running\) ")
        user.process.sendeof()
    assert wait_until(lambda: not job.status().reason) and job.status().state == "running"


def test_an_editor_steps_loses_its_connection_and_comes_back(write, detached):
    script = write("count.py", COUNTING + "    count(1)\n    {}['label']\n")
    job = detached("--post-mortem", script)
    with Terminal(*COMMAND, "debug", job.id, "--port=0") as user:
        port = port_of(user)
        with socket.create_connection(("127.0.0.1", port)) as browser:
            browser.sendall(b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
            user.until("refused a connection")
        (editor := DapClient(port)).attach()
        thread, frame = editor.stop()
        assert (frame["source"]["path"], frame["name"]) == (str(script), "count")
        assert editor.value("total", frame) == "40"
        worker = psutil.Process(int(editor.value("os.getpid()", frame)))
        assert not [
            each for process in (worker, *worker.children(True)) for each in process.net_connections()
        ]
        editor.ask("next", threadId=thread)
        assert editor.stop()[1]["line"] == frame["line"] + 1
        editor.ask("setBreakpoints", source={"path": str(script)}, breakpoints=[{"line": 8}])
        editor.ask("continue", threadId=thread)
        assert editor.value("total", editor.stop()[1]) == "1140"
        editor.close()

        (editor := DapClient(port_of(user))).attach()
        assert editor.stop()[1]["line"] == 8
        editor.ask("setBreakpoints", source={"path": str(script)}, breakpoints=[])
        editor.ask("continue", threadId=thread)
        assert editor.value("total", editor.stop()[1]) == "41"  # at the next breakpoint()
        editor.ask("disconnect")
        editor.close()

        user.until("has failed at count.py:11")
        (editor := DapClient(port)).attach()
        thread, frame = editor.stop()
        assert (
            frame["line"] == 11 and "KeyError" in editor.ask("exceptionInfo", threadId=thread)["exceptionId"]
        )
        editor.ask("continue", threadId=thread)
        assert "raised KeyError" in user.end()[1]
        editor.close()


def test_a_worker_without_debugpy_says_so_and_stays_in_pdb(write, python, detached):
    write("debugpy.py", "raise ModuleNotFoundError('no debugpy here')")
    job = detached(write("count.py", COUNTING))
    with Terminal(*COMMAND, "debug", job.id, "--port=0") as user:
        editor = DapClient(port_of(user))
        editor.socket.sendall(b"Content-Length: 2\r\n\r\n{}")
        code, shown = user.end()
        editor.close()
    assert code == 1 and "no debugpy here. Install debugpy" in shown
    assert "p total\n40\n" in python(*COMMAND, "debug", job.id, input=b"p total\nc\n").stdout


def test_a_trial_says_how_to_attach(write, start, python):
    search = """
        import torchgang as tg

        def trial(x):
            breakpoint()
            return x

        print(tg.Gang(warm=False).tune(trial, {"x": [1]}, minimize=True, trials=1).best_value)
    """
    caller = start(write("search.py", search), stderr=subprocess.STDOUT)
    job = next(found[1] for line in caller.stdout if (found := re.search(rb"torchgang debug (\S+)`", line)))
    python(*COMMAND, "debug", job.decode(), input=b"x = 3\nc\n")
    assert caller.stdout.read().endswith(b"3.0\n")
