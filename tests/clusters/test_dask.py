import functools
import os
import time

import lab_dask
import lab_gpus
import pytest
from support import wait_until
from work import (
    TrainsOnShards,
    check_a_bad_machine_is_replaced,
    saving_when_told,
    started,
    training,
    until_disturbed,
    where,
)

import torchgang as tg
from torchgang.engines import Dask
from torchgang.engines._shared import hosted
from torchgang.testing import EngineContract

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def client(dask_cluster):
    yield dask_cluster
    wait_until(lambda: not any(dask_cluster.processing().values()), timeout=20)


class TestContract(EngineContract, TrainsOnShards):
    @pytest.fixture
    def make_engine(self):
        return functools.partial(Dask, address=lab_dask.ADDRESS)


def test_loader_workers_run_below_daemonic_workers_and_bulk_crosses_the_scheduler(client):
    def load():
        import torch

        return sum(batch.item() for batch in torch.utils.data.DataLoader(range(10), num_workers=2))

    assert client.submit(lambda: __import__("multiprocessing").current_process().daemon).result()
    with tg.Gang(4, on=Dask(client), cpus_per_worker=0.5, gpus_per_worker=1) as gang:
        assert gang.submit(load).results() == [45] * 4
        results = gang.submit(where()).results()
        assert gang.run(bytes.upper, data := os.urandom(20 << 20)) == data.upper()
    assert [(host, total, env["CUDA_VISIBLE_DEVICES"]) for host, total, env in results] == [
        (host, 4, "4,5") for host in ("n1", "n1", "n2", "n2")
    ]


def test_jobs_of_two_clients_that_each_need_every_worker_take_turns():
    def span():
        start = time.time()
        time.sleep(0.5)
        return start, time.time()

    gangs = [tg.Gang(2, on=on, warm=False) for on in ("dask", Dask(address=lab_dask.ADDRESS))]
    jobs = [gang.submit(span) for gang in gangs * 2]
    times = [moment for pair in sorted(job.result() for job in jobs) for moment in pair]
    assert times == sorted(times)


def test_a_job_that_waits_holds_nothing_and_other_tasks_stay_off_a_held_thread(client):
    with tg.Gang(1, on="dask", warm=False) as holder:
        taken = holder.run(lambda: os.uname().nodename)
        job = tg.Gang(2, on="dask", warm=False).submit(int)
        wait_until(lambda: "other torchgang jobs hold" in (job.status().reason or ""))
        assert client.submit(lambda: os.uname().nodename, pure=False).result() != taken
    assert job.results() == [0, 0]


def test_an_impossible_request_fails_with_the_arithmetic():
    with pytest.raises(tg.PlacementError, match=r"3 workers x 1 CPU = 3 CPUs, but the cluster has 2 CPUs"):
        tg.Gang(3, on="dask").run(int)
    with pytest.raises(tg.PlacementError, match="/no/python cannot be run"):
        tg.Gang(2, on=Dask(python="/no/python")).run(int)


def test_a_killed_worker_is_replaced(nodes):
    job = tg.Gang(2, on="dask", backend="gloo", max_disruptions=1).submit(until_disturbed(2))
    next(parent for parent in training(nodes)[0].parents() if "spawn_main" in str(parent.cmdline())).kill()
    assert (job.results(), job.status().attempt) == ([("saved", 2)] * 2, 1)


def test_a_machine_with_hardware_errors_is_replaced(capsys):
    check_a_bad_machine_is_replaced("dask", capsys)


def test_with_no_other_worker_the_job_goes_on_with_the_bad_one(monkeypatch, capsys):
    def work():
        if os.uname().nodename == "n2" and tg.context().attempt < 2:
            raise RuntimeError("GPU is lost")

    monkeypatch.setattr(hosted, "_AVOIDING_WAIT", 0.5)
    tg.Gang(2, on="dask", warm=False, max_restarts=1).run(work)
    assert "no other node can be had, so the job goes on with n2" in capsys.readouterr().err


def test_workers_do_not_inherit_dasks_setting_for_malloc(client):
    def read():
        return os.environ.get("MALLOC_TRIM_THRESHOLD_")

    assert client.submit(read).result() and tg.Gang(1, on="dask", warm=False).run(read) is None


def test_a_worker_that_retires_lets_the_job_save_first(client, nodes):
    server = lab_dask.join(nodes[0], threads=2)
    try:
        (large,) = wait_until(lambda: [worker for worker, size in client.nthreads().items() if size == 2])
        job = started(tg.Gang(2, on="dask", warm=False).submit(saving_when_told()))
        client.retire_workers([large], close_workers=True)
        with pytest.raises(tg.JobFailed) as raised:
            job.result()
        assert (raised.value.kind, job.checkpoint()) == ("preempted", "saved in time")
    finally:
        server.terminate()
        server.wait()


def test_each_worker_has_one_of_the_gpus_that_dask_shows(client):
    found = lab_gpus.placed(Dask(client, python=lab_gpus.python()), 4, cpus_per_worker=0.5, gpus_per_worker=1)
    assert found == ([("n1", 4), ("n1", 5), ("n2", 4), ("n2", 5)], "nccl")
