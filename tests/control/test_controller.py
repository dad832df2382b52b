"""The controller, against model nodes."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from world import GPUS, World, plan

from torchgang._control.attempt.state import CULPRIT_WAIT
from torchgang._control.gpus import Ledger, device_index, gpus_needed
from torchgang._control.interface import CancelRequested, Heard
from torchgang._control.plans import NodePlan
from torchgang._protocol.events import Retrying, Waiting
from torchgang._protocol.messages import Collect, Failed, Failure, Finished, Prepare, Release, Start, Stop
from torchgang._spec.status import State


def running(**options):
    world = World()
    world.submit(plan(**options))
    world.deliver_all()
    return world


job_options = st.fixed_dictionaries(
    {
        "workers": st.integers(1, 4) | st.tuples(st.integers(1, 2), st.integers(2, 4)),
        "workers_per_node": st.integers(1, 4),
        "max_disruptions": st.integers(0, 2),
        "max_restarts": st.integers(0, 2),
        "gpus_per_worker": st.sampled_from([None, 1]),
        "timeout": st.sampled_from([None, 5]),
    }
)


@given(st.lists(job_options, min_size=1, max_size=3), st.booleans(), st.data())
def test_every_job_ends_exactly_once_whatever_happens(jobs, remote, data):
    world, cancelled, troubled = World(), set(), set()
    for number, options in enumerate(jobs):
        world.submit(plan(f"j{number}", remote=remote, **options))
    for _ in range(data.draw(st.integers(0, 70))):
        what = data.draw(
            st.sampled_from(
                ["deliver"] * 8
                + ["stop", "finish", "fail", "fail", "lose", "cancel", "wait", "preempt", "block"]
            )
        )
        if what in ("deliver", "stop") and (
            steps := world.deliveries() if what == "deliver" else world.stops()
        ):
            steps[data.draw(st.integers(0, len(steps) - 1))]()
        elif what in ("finish", "fail") and world.workers():
            key, rank = data.draw(st.sampled_from(world.workers()))
            failure = (
                Failure("exception", "x", rank, secondary=data.draw(st.booleans()))
                if what == "fail"
                else None
            )
            troubled.update([key[:2]] if failure else [])
            world.end_worker(key, rank, failure)
        elif what == "lose" and world.agents:
            world.lose(data.draw(st.sampled_from(sorted(world.agents))))
        elif what == "preempt" and world.runs:
            world.stop_calls = data.draw(st.integers(0, 1))
            world.preempt(data.draw(st.sampled_from(sorted(world.runs))))
        elif what == "block":
            world.unreachable ^= {f"n{data.draw(st.integers(0, 3))}"}
        elif what == "cancel":
            name = data.draw(st.sampled_from(sorted(world.plans)))
            cancelled.update({name} - world.outcomes.keys() - {order.job for order in world.orders(Collect)})
            world.handle(CancelRequested(name))
        elif what == "wait":
            world.advance(2)
    world.settle()

    assert world.outcomes.keys() == world.plans.keys()
    assert world.controller.deadline() is None
    for name, outcome in world.outcomes.items():
        assert (outcome.state is State.CANCELLED) == (name in cancelled)
        assert (outcome.state is State.FAILED) == bool(outcome.reports)
        options = world.plans[name].options
        retries = [effect for effect in world.effects if isinstance(effect, Retrying) and effect.job == name]
        kinds = [retry.failed.reports[0].failure.kind for retry in retries]
        assert outcome.attempt == len(kinds) and kinds.count("exception") <= options.max_restarts
        assert kinds.count("node_lost") + kinds.count("preempted") <= options.max_disruptions
        if outcome.state is State.SUCCEEDED:
            assert (name, outcome.attempt) not in troubled
            starts = [
                start
                for start in world.orders(Start)
                if (start.job, start.attempt) == (name, outcome.attempt)
            ]
            workers = [worker for start in starts for worker in start.workers]
            assert (options.fewest_workers or options.workers) <= len(workers) <= options.workers
            assert [worker.rank for worker in workers] == list(range(len(workers)))
            assert {worker.env["WORLD_SIZE"] for worker in workers} == {str(len(workers))}
            assert len({worker.env["MASTER_PORT"] for worker in workers}) == 1


@given(
    st.permutations(range(4)),
    st.integers(0, 3),
    st.sampled_from(
        [("exception", 1), ("exit", 3), ("signal", -signal.SIGSEGV), ("signal", -signal.SIGKILL)]
    ),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_the_culprit_is_blamed_in_any_order_of_arrival(order, culprit, death, aborts):
    world = running(workers=4, workers_per_node=1)
    for rank in order:
        victim = (
            Failure("signal", "", rank, exit_code=-6)
            if aborts[rank]
            else Failure("exception", "", rank, secondary=True)
        )
        failure = Failure(death[0], "", rank, exit_code=death[1]) if rank == culprit else victim
        world.end_worker(("j", 0, f"n{rank}"), rank, failure)
        world.deliver_all()
        assert not world.stopped or order.index(rank) >= order.index(culprit), (
            "the culprit was stopped unheard"
        )
    world.settle()
    assert world.outcomes["j"].reports[0].failure.rank == culprit


def test_victims_alone_stop_the_job_after_a_wait():
    world = running(workers=2)
    world.end_worker(("j", 0, "n0"), 0, Failure("exception", "", 0, secondary=True))
    world.deliver_all()
    world.advance(CULPRIT_WAIT - 0.1)
    assert not world.orders(Stop) and world.controller.deadline() == CULPRIT_WAIT
    world.advance(0.2)
    assert world.orders(Stop)


def test_an_error_raised_by_the_stop_signal_does_not_hide_the_timeout():
    world = running(workers=1, timeout=10, max_restarts=3)
    world.advance(10)
    world.end_worker(("j", 0, "n0"), 0, Failure("exception", "", 0, late=True))
    world.settle()
    assert (world.outcomes["j"].attempt, world.outcomes["j"].reports[0].failure.kind) == (0, "timeout")


def test_a_restart_has_a_new_store_and_one_number_for_all():
    world = running(workers=2, workers_per_node=1, max_restarts=1)
    world.end_worker(("j", 0, "n1"), 1, Failure("exception", "", 1))
    world.settle()
    envs = [start.workers[0].env for start in world.orders(Start)]
    assert [env["TORCHELASTIC_RESTART_COUNT"] for env in envs] == ["0", "0", "1", "1"]
    assert (
        envs[0]["MASTER_PORT"] == envs[1]["MASTER_PORT"] != envs[2]["MASTER_PORT"] == envs[3]["MASTER_PORT"]
    )
    assert sum(isinstance(effect, Retrying) for effect in world.effects) == 1
    assert world.outcomes["j"].state is State.SUCCEEDED


def test_ranks_are_released_only_when_all_have_finished():
    world = running(workers=3, workers_per_node=2)
    for key, rank in world.workers():
        assert not world.orders(Release)
        world.say(key, Finished("j", 0, rank))
        world.deliver_all()
    assert len(world.orders(Release)) == 2


@pytest.mark.parametrize(("losses", "state"), [(2, State.SUCCEEDED), (3, State.FAILED)])
def test_an_agent_that_dies_before_the_start_is_replaced_twice(losses, state):
    world = World()
    world.submit(plan())
    for _ in range(losses):
        link = world.links["n0", world.agents["n0"]]
        world.lose("n0")
        while link:
            world.handle(link.popleft())
    world.settle()
    assert world.outcomes["j"].state is state


def test_words_of_a_replaced_agent_are_ignored():
    world = running()
    world.handle(Heard("n0", world.agents["n0"] - 1, Failed("j", 0, Failure("exception", "", 0))))
    world.settle()
    assert world.outcomes["j"].state is State.SUCCEEDED


def test_a_job_waits_for_gpus_and_says_so():
    world = running(workers=3, gpus_per_worker=1)
    world.submit(plan("second", workers=2, gpus_per_worker=1))
    world.submit(plan("cpu"))
    world.deliver_all()
    assert [start.job for start in world.orders(Start)] == ["j", "cpu"]
    assert [effect.job for effect in world.effects if isinstance(effect, Waiting)] == ["second"]
    world.settle()
    assert world.outcomes["second"].state is State.SUCCEEDED


@pytest.mark.parametrize(
    ("sizes", "each", "ids", "devices"),
    [
        ([2], 1, [["GPU-aa", "7"]], [0, 1]),
        ([2], 2, [list(GPUS)], [0, 2]),
        ([1, 2], 1, [["GPU-aa"], ["7", "MIG-b/1"]], [0]),
        ([3], 0.5, [["GPU-aa", "7"]], [0, 0, 1]),
        ([3], 1 / 3, [["GPU-aa"]], [0, 0, 0]),
        ([3], 0.4, [["GPU-aa", "7"]], [0, 0, 1]),
    ],
)
def test_gpu_assignment(sizes, each, ids, devices):
    nodes = [NodePlan(str(i), size, "m", "", GPUS) for i, size in enumerate(sizes)]
    assert Ledger().acquire("j", nodes, [each] * len(nodes)) == ids
    assert [gpus_needed(size, each) for size in sizes] == [len(node) for node in ids]
    assert [device_index(rank, each) for rank in range(sizes[0])] == devices


@pytest.mark.parametrize(
    ("options", "inherited", "threads"),
    [
        ({"workers": 1}, {}, None),
        ({"workers": 2}, {}, "1"),
        ({"workers": 2, "workers_per_node": 1}, {}, "1"),
        ({"cpus_per_worker": 0.25}, {}, "1"),
        ({"cpus_per_worker": 4.5}, {}, "4"),
        ({"cpus_per_worker": 4}, {"OMP_NUM_THREADS": "3"}, "3"),
        ({"cpus_per_worker": 4, "env": {"OMP_NUM_THREADS": 2}}, {"OMP_NUM_THREADS": "3"}, "2"),
    ],
)
def test_thread_rule(options, inherited, threads):
    assert running(inherited=inherited, **options).orders(Prepare)[0].env.get("OMP_NUM_THREADS") == threads


def test_an_outer_jobs_rank_variables_are_dropped():
    outer = dict.fromkeys(
        ["RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "TORCHELASTIC_ERROR_FILE"], "5"
    )
    env = running(inherited={**outer, "SLURM_CONF": "kept"}).orders(Prepare)[0].env
    assert not env.keys() & outer.keys()
    assert env["SLURM_CONF"] == "kept"
