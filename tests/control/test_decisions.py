"""What the controller decides in the rarer turns of a job, against model nodes."""

from dataclasses import replace

import pytest
from world import World, machine, plan

from torchgang._control.attempt import state
from torchgang._control.attempt.phases import IllegalTransition, Phase, Phases
from torchgang._control.bad_nodes import PoolMemory
from torchgang._control.interface import (
    Aborted,
    CancelRequested,
    LinkClosed,
    Place,
    Replacements,
    StacksRequested,
)
from torchgang._control.job import JobState, Queued
from torchgang._control.plans import LaunchOptions, Resources
from torchgang._control.spares import Spares
from torchgang._protocol import messages as m
from torchgang._protocol.events import Began, Notice, Stacks
from torchgang._protocol.messages import Failure, View

N0, N1 = ("j", 0, "n0"), ("j", 0, "n1")


def running(job=None, **options):
    world = World()
    world.submit(job or plan(**{"workers": 2, "workers_per_node": 1, **options}))
    world.deliver_all()
    return world


def told(world):
    return [effect.text for effect in world.effects if isinstance(effect, Notice)]


def root(world):
    world.settle()
    return world.outcomes["j"].reports[0].failure


def watch(world, seconds, views):
    """`views` gives the ranks' answers to a poll, for the seconds that have passed."""
    start = world.now
    world.views = lambda node: [view for view in views(world.now - start) if f"n{view.rank}" == node]
    world.pass_time(seconds)
    world.deliver_all()


def waiting_for_rank_1(seconds, **more):
    return [
        View(0, place="a.py:1", call="all_reduce", number=3, waited=seconds),
        View(1, place="a.py:9", **more),
    ]


def test_a_fault_in_the_controller_ends_that_job_alone_and_frees_its_gpus(monkeypatch):
    def plans(job, *args):
        return [][0] if job.id == "j" else sound(job, *args)

    sound = state.worker_plans
    monkeypatch.setattr(state, "worker_plans", plans)
    world = World()
    world.checks_leftovers = False
    for name in ("j", "other"):
        world.submit(plan(name, workers=4, gpus_per_worker=1))
    assert (root(world).kind, root(world).summary) == ("internal", "IndexError: list index out of range")
    assert world.outcomes["other"].state == "succeeded" and world.orders(m.Stop)[0].signal == "SIGKILL"


def test_illegal_transitions_are_refused():
    with pytest.raises(IllegalTransition, match="n0 cannot go from ABSENT to RUNNING"):
        Phases(["n0"]).move("n0", Phase.RUNNING)
    job = JobState(plan(remote=True), {}, PoolMemory(), Spares((), Replacements(), set), False, 0)
    job.gather(0)
    with pytest.raises(IllegalTransition, match="Queued cannot follow Rendezvous"):
        job._enter(Queued(), 0)


def test_a_hang_is_told_once_then_fails_and_names_the_missing_rank():
    world = running(hang_timeout=100)
    watch(world, 110, lambda seconds: waiting_for_rank_1(seconds, stack="the stack"))
    assert told(world) == [
        "rank 0 has waited 60 s in all_reduce #3; rank 1 has not arrived, and is at a.py:9"
    ]
    assert (root(world).kind, root(world).rank) == ("hang", 1) and "the stack" in root(world).traceback


def test_a_wait_for_a_checkpoint_is_no_hang_and_only_a_longer_one_is_news():
    world = running(hang_timeout=100)
    watch(world, 130, lambda seconds: waiting_for_rank_1(seconds, transferring=True))
    for _ in range(2):
        watch(world, 90, waiting_for_rank_1)
    assert len(told(world)) == 1 and not world.orders(m.Stop)


@pytest.mark.parametrize(("polled", "rank"), [(True, 1), (False, 0)])
def test_a_watchdogs_time_out_is_blamed_on_the_rank_that_was_missed(polled, rank):
    world = running()
    watch(world, 10, waiting_for_rank_1 if polled else lambda seconds: [])
    world.end_worker(N0, 0, Failure("hang", "timed out", 0, note="NCCL"))
    assert (root(world).rank, root(world).note) == (rank, "NCCL")


@pytest.mark.parametrize(
    ("calls", "said"),
    [(["barrier"] * 2, "no rank is missing"), (["barrier", "broadcast"], "rank 1 is in broadcast instead")],
)
def test_ranks_that_all_wait(calls, said):
    world = running(hang_timeout=8)
    watch(
        world, 12, lambda seconds: [View(rank, call=call, waited=seconds) for rank, call in enumerate(calls)]
    )
    assert said in root(world).summary


def test_stacks_come_folded_and_as_none_when_nothing_runs():
    world = running()
    world.views = lambda node: [View(int(node[1:]), stack="here\n")]
    world.handle(StacksRequested("j"))
    world.deliver_all()
    world.handle(CancelRequested("j"))
    world.handle(StacksRequested("j"))
    assert [each.stacks for each in world.effects if isinstance(each, Stacks)] == [
        "ranks 0, 1:\nhere\n",
        None,
    ]


def test_a_node_that_ends_without_a_word_has_failed_and_one_that_repeats_itself_has_not():
    world = running()
    world.say(N0, m.Ready("j", 0, 1, 0))
    world.end_run(N1)
    world.deliver_all()
    assert root(world).summary == "its workers ended without a word" and len(world.orders(m.Start)) == 2


def test_a_rank_that_has_returned_early_is_named():
    world = running()
    world.end_worker(N1, 1)
    world.deliver_all()
    world.end_worker(N0, 0, Failure("exception", "closed", 0, secondary=True))
    assert root(world).note.startswith("Rank 1 had returned already")


def test_a_notice_after_the_last_rank_has_finished_changes_nothing():
    world = running(workers=1)
    world.say(N0, m.Finished("j", 0, 0))
    world.preempt(N0)
    world.settle()
    assert world.outcomes["j"].state == "succeeded" and not told(world)


def test_ranks_that_call_should_stop_unequally_are_named():
    world = running()
    for key, calls in ((N0, 5), (N1, 4)):
        world.say(key, m.Counted("j", 0, int(key[2][1:]), calls, undisturbed=True))
    world.settle()
    assert told(world)[0].startswith("should_stop() was called 5 times by rank 0, but 4 times by rank 1.")


def test_the_caller_may_stop_the_survivors_itself():
    world = running(replace(plan(workers=2), launch=LaunchOptions(caller_stops=True)))
    world.end_worker(N0, 0, Failure("exception", "x", 0))
    world.pass_time(10)
    assert not world.orders(m.Stop)
    world.handle(CancelRequested("j"))
    assert root(world).rank == 0


def test_daemons_are_stopped_when_the_others_have_finished_however_they_take_it():
    job = plan(workers=2, workers_per_node=1)
    roles = job.roles[0], replace(job.roles[0], name="server", daemon=True)
    world = running(replace(job, roles=roles, is_app=True).on([job.nodes[0], replace(job.nodes[1], role=1)]))
    world.end_worker(N0, 0)
    world.deliver_all()
    world.end_worker(N1, 1, Failure("signal", "killed", 1))
    world.settle()
    assert world.outcomes["j"].state == "succeeded" and len(world.orders(m.Stop)) == 1


def test_an_abort_while_files_come_back_fails_the_job():
    world = running(remote=True)
    for pair in world.workers():
        world.end_worker(*pair)
    while not world.orders(m.Collect):
        (world.deliveries() or world.stops())[0]()
    world.handle(Aborted("j", Failure("internal", "the disk has gone")))
    assert root(world).summary == "the disk has gone"


def test_nodes_that_keep_dying_before_the_start_end_the_job():
    world = World()
    world.submit(plan(remote=True))
    while "j" not in world.outcomes:
        if world.runs:
            world.links["n0", world.agents["n0"]].clear()
            world.lose("n0")
        world.deliveries()[0]()
    assert root(world).kind == "node_lost" and len(world.orders(m.Prepare)) == 1 + state.REPLACEMENTS


def test_a_node_that_keeps_leaving_must_stay_a_while_before_the_job_is_stopped_for_it():
    world = World()
    world.unreachable.add("n1")
    world.greeting = lambda node: (f"{node}-{world.now}", machine(node))  # so that no one machine is to blame
    world.submit(plan(remote=True, workers=(1, 2), workers_per_node=1, max_disruptions=9))
    waits = []
    for _ in range(4):
        world.pass_time(20)
        world.unreachable.clear()
        while "n1" not in world.agents:
            world.pass_time(0)
        came = world.now
        while [each for each in world.effects if isinstance(each, Began)][-1].workers < 2:
            world.pass_time(0)
        waits.append(round(world.now - came))
        world.unreachable.add("n1")
        world.lose("n1")
    assert waits == [0, 0, 30, 60]


def test_a_probes_answer_that_comes_after_the_last_attempt_is_ignored():
    world = running(remote=True, workers=1)
    world.end_worker(N0, 0)
    world.deliver_all()
    world.stops()[0]()
    world.say(N0, m.Probed("j", 0, {}))
    world.settle()
    assert world.outcomes["j"].state == "succeeded" and world.plans["j"].cwd == "/"


def test_words_of_an_earlier_attempt_are_ignored():
    world = running(workers=1, max_restarts=1)
    world.end_worker(N0, 0, Failure("exception", "x", 0))
    world.pass_time(0)
    world.say(N0, m.Failed("j", 0, Failure("exception", "again", 0)))
    world.settle()
    assert (world.outcomes["j"].state, world.outcomes["j"].attempt) == ("succeeded", 1)


def test_a_lost_node_is_the_root_cause_however_slowly_its_engine_says_why():
    world = running()
    world.handle(LinkClosed("n1", world.agents["n1"]))
    world.end_worker(N0, 0, Failure("exception", "an error that does not look like a lost peer's", 0))
    world.deliver_all()
    world.lose("n1")
    assert world.orders(m.Stop) and root(world).kind == "node_lost" and not told(world)


def test_an_attempt_does_not_start_with_a_node_whose_link_has_closed():
    world = World()
    world.submit(plan(workers=2, workers_per_node=1))
    while world.links["n0", world.agents["n0"]]:
        world.deliveries()[0]()
    world.handle(LinkClosed("n0", world.agents["n0"]))
    world.deliver_all()
    assert not world.orders(m.Start)
    world.lose("n0")
    world.settle()
    assert (world.outcomes["j"].state, world.outcomes["j"].attempt) == ("succeeded", 0)


def test_a_node_is_not_asked_for_again_once_the_job_that_wanted_it_has_ended():
    world = World()
    world.unreachable.add("n1")
    world.submit(plan("other", remote=True))
    world.submit(plan(remote=True, workers=(1, 2), workers_per_node=1))
    world.deliver_all()
    world.handle(CancelRequested("j"))
    world.pass_time(60)
    assert [each.node for each in world.effects if isinstance(each, Place)] == ["n0", "n1"]


def test_a_node_that_is_lost_after_its_part_has_ended_does_no_harm():
    world = running()
    world.end_worker(N1, 1)
    world.say(N1, m.Failed("j", 0, Failure("node_lost", "the fork server died")))
    world.lose("n1")
    world.settle()
    assert world.outcomes["j"].state == "succeeded"


def test_a_notice_before_the_start_stops_the_attempt_for_free():
    world = World()
    world.submit(plan())
    world.deliveries()[0]()
    world.links["n0", world.agents["n0"]].clear()
    world.preempt(N0)
    world.settle()
    assert len(world.orders(m.Prepare)) == 2 and (world.outcomes["j"].state, world.outcomes["j"].attempt) == (
        "succeeded",
        0,
    )


def test_two_notices_begin_one_drain_and_an_error_while_saving_is_the_root_cause():
    world = running()
    world.stop_calls = 1
    world.preempt(N0), world.preempt(N1)
    world.deliver_all()
    world.end_worker(N0, 0, Failure("exception", "the save has failed", 0))
    assert root(world).summary == "the save has failed" and len(told(world)) == 1


def test_resources_cover_smaller_ones_of_the_same_image():
    assert Resources(4, 1).covers(Resources(2)) and not Resources(4).covers(Resources(4, 1))
    assert not Resources(4, image="a").covers(Resources(image="b"))


def test_the_output_window_shrinks_as_the_gang_grows():
    sizes = [plan(workers=nodes, workers_per_node=1).window for nodes in (1, 16, 2048)]
    assert sizes == [8 << 20, 1 << 20, 16 << 10]


@pytest.mark.parametrize("has_new", [True, False])
def test_a_job_whose_snapshots_advance_restarts_without_a_pause(has_new):
    world = running(workers=1, max_restarts=9)
    for attempt in range(4):
        key = ("j", attempt, "n0")
        world.say(key, m.SnapshotsHeld(*key[:2], [], has_new))
        world.end_worker(key, 0, Failure("signal", "was killed", 0))
        world.deliver_all()
        world.end_run(key)
        world.deliver_all()
    assert bool(world.workers()) == has_new
