"""What differs on a Mac. These run only on the simulated one: `make test-mac`."""

import gc
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import alive, rank, sleep_forever, sum_of_ranks, wait_for_files, wait_until

import torchgang as tg
from torchgang._os import memory, network, processes, system, unnamed_file

pytestmark = pytest.mark.skipif(system.LINUX, reason="for the simulated Mac")

# A child in the worker's session whose parent has gone, and one in a session of its own.
MESSY = """
    import os, pathlib, subprocess, time
    stubborn = "trap '' TERM; exec sleep 600"
    orphan = subprocess.check_output(["sh", "-c", f"({stubborn}) >/dev/null & echo $!"], text=True)
    apart = subprocess.Popen(["sh", "-c", stubborn], start_new_session=True)
    pathlib.Path("draft").write_text(f"{os.getpid()} {orphan} {apart.pid}")
    os.rename("draft", "ready")
    while not os.path.exists("go"):
        time.sleep(0.01)
"""


def _slips():
    """What Linux would give, asked for as if by torchgang's own code."""
    given = []
    for slip in (
        "open('/proc/self/stat').close()",
        "os.statvfs('/dev/shm')",
        "os.stat('/proc')",
        "os.memfd_create",
        "os.sched_getaffinity",
        "ctypes.CDLL(None).prctl",
        "mmap.mmap(-1, 1).resize(2)",
    ):
        try:
            exec(compile(f"import ctypes, mmap, os; {slip}", processes.__file__, "exec"), {})
        except (OSError, AttributeError, SystemError):
            continue
        given.append(slip)
    return given


def test_the_simulation_holds_in_the_caller_and_in_workers():
    assert _slips() == tg.Gang().run(_slips) == []


def test_workers_start_fresh_and_get_the_callers_umask_and_enough_descriptors():
    def look():
        return "torch" in sys.modules, os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    tg.Gang().run(int)  # so that the agent is older than the umask
    earlier = os.umask(0o027)
    try:
        is_warm, umask, descriptors = tg.Gang(warm=True).run(look)
    finally:
        os.umask(earlier)
    assert (is_warm, umask) == (False, 0o027)
    assert descriptors >= 1024


def _running(write):
    job = tg.Gang().submit(write("messy.py", MESSY))
    wait_for_files("ready")
    worker, *others = (psutil.Process(int(pid)) for pid in Path("ready").read_text().split())
    job.stacks()  # a poll, for which the supervisor looks at its descendants
    return job, worker, others


@pytest.mark.parametrize("ending", ["success", "cancel", "worker", "agent"])
def test_orphans_end_with_their_job(write, ending):
    job, worker, others = _running(write)
    supervisor, agent = worker.parents()[:2]
    assert supervisor not in others[0].parents()  # nothing adopts it here
    {"success": Path("go").touch, "cancel": job.cancel, "worker": worker.kill, "agent": agent.kill}[ending]()
    assert job.wait().state == {"success": "succeeded", "cancel": "cancelled"}.get(ending, "failed")
    if ending == "agent":
        wait_until(lambda: not alive(supervisor))
    assert not any(map(alive, [worker, *others]))


def test_a_killed_supervisors_processes_end_and_another_jobs_orphans_stay(write):
    other_job, _, others = _running(write)
    Path("ready").unlink()
    job, worker, (orphan, _) = _running(write)
    apart = worker.children()
    worker.parent().kill()
    assert job.wait().state == "failed"
    wait_until(lambda: not any(map(alive, [worker, orphan, *apart])))
    assert all(map(alive, others))
    other_job.cancel()


def test_workers_and_the_store_end_when_no_one_is_left_to_end_them():
    def wait():
        Path("draft").write_text(str(os.getppid()))
        os.rename("draft", "ready")
        sleep_forever()

    job = tg.Gang().submit(wait)
    wait_for_files("ready")
    supervisor = psutil.Process(int(Path("ready").read_text()))
    wait_until(lambda: len(supervisor.children()) == 2)
    below, agent = supervisor.children(), supervisor.parent()
    for act in (psutil.Process.suspend, psutil.Process.kill):
        act(agent), act(supervisor)
    wait_until(lambda: not any(map(alive, below)))
    job.wait()


def test_ctrl_c_unwinds_a_worker(write, start):
    waiting = "import pathlib, time\ntry:\n    pathlib.Path('ready').touch()\n    time.sleep(600)\n"
    write("train.py", waiting + "finally:\n    pathlib.Path('unwound').touch()\n")
    caller = start("-c", "import torchgang; torchgang.Gang().run('train.py')")
    wait_for_files("ready")
    caller.send_signal(signal.SIGINT)
    caller.wait()
    assert Path("unwound").exists()


def test_a_peak_is_told_in_the_right_unit():
    with pytest.raises(tg.JobFailed, match=r"Its peak was [\d.]+ MiB"):
        tg.Gang().run(lambda: os.kill(os.getpid(), signal.SIGKILL))


def _shared_files(*owners):
    return [path for pid in owners for path in Path(tempfile.gettempdir()).glob(f"torchgang-file-{pid}-*")]


def test_a_loop_over_a_shard_goes_on_after_a_kill_and_leaves_no_files():
    import pyarrow
    import torch

    def train(rows):
        import torch

        sum_of_ranks()
        supervisor, state = psutil.Process().parent(), {"total": 0.0, "attempts": []}
        for batch in (steps := tg.steps(rows.batches(2), state)):
            sum_of_ranks()
            if (steps.step, tg.context().attempt, rank()) == (2, 0, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            state["total"] += batch["x"].sum().item()
            state["attempts"].append(tg.context().attempt)
        tg.save_checkpoint({"own": torch.tensor(rank())}, per_rank=True)
        assert tg.load_checkpoint()["own"] == rank()
        if rank() == 0:  # its child is spawned
            assert len(list(torch.utils.data.DataLoader(rows, batch_size=None, num_workers=1))) == 8
        owners = supervisor.pid, supervisor.ppid()
        return state, owners, [len(_shared_files(pid)) for pid in owners]

    rows = tg.shard(pyarrow.table({"x": [float(number) for number in range(16)]}))
    job = tg.Gang(workers=2, max_restarts=1, checkpoint_dir="kept").submit(train, rows)
    (first, owners, counts), (second, _, _) = job.results()
    assert first["total"] + second["total"] == sum(range(16))
    assert first["attempts"][0] == 0 and first["attempts"][-1] == 1
    assert job.checkpoint() == [{"own": torch.tensor(0)}, {"own": torch.tensor(1)}]
    assert all(counts)
    wait_until(lambda: not _shared_files(*owners))


def test_a_shared_file_goes_with_its_last_reference_and_not_with_a_fork():
    file = unnamed_file.UnnamedFile()
    file.write(b"kept")
    if not (child := os.fork()):
        del file
        os._exit(0)
    os.waitpid(child, 0)
    unnamed_file.sweep()
    assert subprocess.check_output(["cat", path := file.path]) == b"kept"
    assert os.stat(path).st_mode & 0o077 == 0
    del file
    gc.collect()
    assert not os.path.exists(path)


def test_the_finders_files_disturb_nothing(python, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "home"))
    job = tg.Gang(checkpoint_dir="kept").submit(int)
    job.wait()
    Path("kept").mkdir(exist_ok=True)
    for folder, _, _ in os.walk("."):
        Path(folder, ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    assert tg.Gang(checkpoint_dir="kept").run(int) == tg.attach("last").wait().attempt == 0
    listed = python("-m", "torchgang", "list")
    assert job.id in listed.stdout and ".DS_Store" not in listed.stdout + listed.stderr
    assert tg.attach(job.id).result() == 0


def test_a_macs_interfaces(monkeypatch):
    import socket
    from types import SimpleNamespace

    addresses = {
        "lo0": ["127.0.0.1", "::1"],
        "utun4": ["10.8.0.2"],
        "en0": ["fe80::1%en0", "2001:db8::7", "192.168.1.7"],
        "en5": ["192.168.2.7"],
    }
    entries = {
        name: [
            SimpleNamespace(family=socket.AF_INET6 if ":" in a else socket.AF_INET, address=a) for a in own
        ]
        for name, own in addresses.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(
        psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "en5") for n in entries}
    )
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(addresses)))
    assert list(network.own_addresses()) == ["192.168.1.7", "10.8.0.2", "2001:db8::7"]
    assert network.loopback() == "lo0"
    assert memory.available() > 0


@pytest.mark.parametrize("folder", ["/private/tmp", "/private/var/folders/zz/zyxvpxvq6csfxvn_n00000/T"])
def test_a_macs_temporary_folders_are_no_project(folder):
    from torchgang._client.code.ignores import is_shared

    assert is_shared(folder) and not is_shared(f"{folder}/project")
