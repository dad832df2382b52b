"""What the controller does as nodes come and go, against model nodes and a fake clock."""

import pytest
from world import World, machine, plan

import torchgang as tg
from torchgang._control.interface import NodeDown
from torchgang._control.restarts import RestartPolicy
from torchgang._protocol.events import Began, Retrying
from torchgang._protocol.messages import Failure, StopAt
from torchgang._spec.options import JobOptions
from torchgang._spec.status import State


def started(unreachable=(), **options):
    world = World()
    world.unreachable = set(unreachable)
    world.submit(plan(remote=True, workers_per_node=1, **options))
    world.pass_time(1)
    return world


def sizes(world):
    return [effect.workers for effect in world.effects if isinstance(effect, Began)]


def take_away(world, node):
    world.unreachable.add(node)
    world.lose(node)


def test_the_job_goes_on_without_rank_0s_node_and_grows_for_free_when_it_returns():
    world = started(workers=(1, 2), max_disruptions=1)
    take_away(world, "n0")
    world.pass_time(100)
    assert sizes(world) == [2, 1] and world.runs["j", 1, "n1"][0].env["MASTER_ADDR"] == "127.0.0.1"
    world.stop_calls = 7
    world.unreachable.clear()
    while not world.orders(StopAt):
        world.pass_time(0)
    assert {order.call for order in world.orders(StopAt)} == {8} and sizes(world) == [2, 1]
    world.pass_time(31)
    world.settle()
    assert sizes(world) == [2, 1, 2] and world.outcomes["j"].state is State.SUCCEEDED


def test_a_delayed_replacement_means_one_restart():
    world = started(workers=3, max_restarts=1)
    take_away(world, "n1")
    world.pass_time(200)
    assert sizes(world) == [3] and not world.runs
    world.unreachable.clear()
    world.settle()
    assert sizes(world) == [3, 3] and world.outcomes["j"].attempt == 1


def test_a_node_that_never_returns_ends_the_job_as_lost():
    world = started(workers=(2, 3))
    take_away(world, "n1"), take_away(world, "n2")
    world.settle()
    assert world.outcomes["j"].reports[0].failure.kind == "node_lost" and 600 < world.now < 640


def test_an_elastic_job_starts_with_what_there_is_but_not_with_less_than_its_least():
    assert sizes(started(["n1"], workers=(2, 3))) == [2]
    assert started(["n0", "n1"], workers=(2, 3)).outcomes["j"].reports[0].failure.kind == "placement"


@pytest.mark.parametrize("flaw", ["no torch", "unreachable"])
def test_a_node_that_returns_broken_does_not_disturb_the_job(flaw):
    world = started(["n0"], workers=(1, 2))
    world.machines["n0"] = machine("n0", has_torch=flaw != "no torch")
    world.blocked = lambda node, address: node == "n0"
    world.unreachable.clear()
    world.pass_time(200)
    assert sizes(world) == [1] and list(world.runs) == [("j", 0, "n1")]


def test_a_job_that_is_finishing_does_not_grow():
    world = started(["n2"], workers=(2, 3))
    world.end_worker(("j", 0, "n1"), 1)
    world.unreachable.clear()
    world.pass_time(100)
    world.settle()
    assert sizes(world) == [2] and world.outcomes["j"].state is State.SUCCEEDED


def test_no_attempt_starts_while_workers_behind_a_cut_link_may_live():
    world = started(workers=(1, 2))
    world.handle(NodeDown("n1", world.agents.pop("n1"), "silence", afterlife=40))
    del world.runs["j", 0, "n1"]
    world.pass_time(38)
    assert sizes(world) == [2] and any(isinstance(effect, Retrying) for effect in world.effects)
    world.pass_time(3)
    assert sizes(world) == [2, 2]


def test_only_a_job_that_keeps_failing_at_once_in_one_way_backs_off():
    def delays(summaries, lasted=0.1, saved=False):
        recovery = RestartPolicy(JobOptions(max_restarts=99))
        return [recovery.after(Failure("exception", text), lasted, saved).delay for text in summaries]

    assert delays("aaaaaaaaab") == [0, 0, 0, 0.5, 1, 2, 4, 8, 10, 0]
    assert delays("a" * 9, saved=True) == delays("a" * 9, lasted=60) == [0] * 9


@pytest.mark.parametrize("workers", [(3, 2), (0, 2), (1,), (1, "2")])
def test_a_wrong_range_is_refused(workers):
    with pytest.raises(tg.UsageError, match="workers="):
        tg.Gang(workers)
