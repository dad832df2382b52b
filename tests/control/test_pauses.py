"""What the controller does while ranks stand in a debugger."""

from dataclasses import replace

import pytest
from world import World, plan

from torchgang._control.interface import Attended, CancelRequested
from torchgang._protocol import messages as m
from torchgang._protocol.events import Notice, PauseBegan, PauseEnded
from torchgang._protocol.messages import Failure, View

OWN = Failure("exception", "raised KeyError", 1)
VICTIM = Failure("exception", "raised RuntimeError", 0, secondary=True)


def running(debug_timeout=600, **options):
    world = World()
    job = plan(**{"workers": 3, "workers_per_node": 1, **options})
    world.submit(replace(job, debug_timeout=debug_timeout))
    world.handle(Attended("j"))
    world.deliver_all()
    return world


def say(world, rank, kind, *parts):
    world.say(("j", 0, f"n{rank}"), kind("j", 0, *parts))
    world.deliver_all()


def pause(world, rank, **more):
    say(world, rank, m.Paused, m.Pause(f"p{rank}", rank, "a.py:9", **more))


def resume(world, rank):
    say(world, rank, m.Resumed, f"p{rank}")


def fail(world, failure):
    say(world, failure.rank, m.Failed, failure)


def debug(world, seconds):
    for _ in range(seconds // 10):
        world.handle(Attended("j"))
        world.pass_time(9.75)


def events(world, kind):
    return [effect for effect in world.effects if isinstance(effect, kind)]


def told(world):
    return [notice.text for notice in events(world, Notice)]


def root(world):
    world.settle()
    assert len(events(world, PauseBegan)) == len(events(world, PauseEnded))
    return world.outcomes["j"].reports[0].failure


@pytest.mark.parametrize(("options", "kind"), [({"timeout": 50}, "timeout"), ({"hang_timeout": 40}, "hang")])
def test_clocks_stand_still_in_a_debugger_and_then_go_on(options, kind):
    world = running(debug_timeout=20, **options)
    world.views = lambda node: [View(0, call="barrier", waited=world.now)] if node == "n0" else []
    world.pass_time(10)
    pause(world, 1)
    debug(world, 200)
    assert world.controller.time_left("j", world.now) == pytest.approx(40 * (kind == "timeout"), abs=1)
    resume(world, 1)
    world.pass_time(35)
    assert not world.orders(m.Stop) and not told(world)
    world.pass_time(15)
    assert root(world).kind == kind and world.controller.time_left("j", world.now) == 0


@pytest.mark.parametrize("seconds", [0, 700])
def test_a_pause_that_no_one_attends_ends_the_job_with_no_restart(seconds):
    world = running(max_restarts=3)
    pause(world, 1, inside="thread feeder")
    pause(world, 2)
    debug(world, seconds)
    world.pass_time(585)
    advice = "rank 1 has stopped at a.py:9 in thread feeder. `torchgang debug j` opens pdb there."
    assert told(world) == ([] if seconds else [f"{advice} The job ends if no one comes in 600 s"])
    assert not world.orders(m.Stop)
    world.pass_time(20)
    assert (root(world).kind, root(world).rank, world.outcomes["j"].attempt) == ("breakpoint", 1, 0)


def test_a_debugger_that_is_late_for_an_attempt_does_no_harm():
    world = World()
    world.submit(plan(remote=True))
    world.handle(Attended("j"))
    world.settle()
    assert world.outcomes["j"].state == "succeeded"


def test_a_rank_that_was_left_in_a_long_step_runs_on():
    world = running()
    pause(world, 1)
    world.pass_time(601)
    assert len(world.orders(m.Unattended)) == 3
    resume(world, 1)
    world.pass_time(700)
    assert not world.orders(m.Stop)


@pytest.mark.parametrize(("timeout", "reason"), [(None, "no live link"), (0, "no debugger came in 0 s")])
def test_a_job_that_cannot_wait_fails_at_once(timeout, reason):
    world = running(debug_timeout=timeout)
    pause(world, 2, after_failure=True)
    assert not world.orders(m.Stop)
    pause(world, 1)
    assert world.orders(m.Stop) and reason in root(world).summary and not events(world, PauseBegan)


def test_other_ranks_failures_wait_for_the_user_and_are_told_once():
    world = running()
    pause(world, 2)
    fail(world, OWN)
    fail(world, replace(OWN, rank=0))
    debug(world, 100)
    assert told(world) == ["the job has failed, and ends when you leave the debugger: rank 1 raised KeyError"]
    assert not world.orders(m.Stop)
    resume(world, 2)
    assert world.orders(m.Stop) and root(world) == OWN


def test_a_culprit_that_leaves_the_debugger_has_time_to_speak():
    world = running()
    pause(world, 1)
    fail(world, VICTIM)
    debug(world, 20)
    resume(world, 1)
    world.pass_time(2)
    assert not world.orders(m.Stop)
    fail(world, OWN)
    assert root(world) == OWN


@pytest.mark.parametrize("attended", [True, False])
def test_only_the_root_cause_gets_a_post_mortem(attended):
    world = running()
    fail(world, VICTIM)
    for rank in (1, 2):
        pause(world, rank, after_failure=True)
    assert not events(world, PauseBegan)
    for rank in (1, 2):
        fail(world, replace(OWN, rank=rank))
    world.pass_time(500)
    assert [each.pause.rank for each in events(world, PauseBegan)] == [1] and not world.orders(m.Stop)
    if attended:
        resume(world, 1)
    else:
        world.pass_time(110)
    assert world.orders(m.Stop) and root(world) == OWN


def test_a_rank_that_has_died_since_its_offer_is_not_waited_for():
    world = running()
    pause(world, 1, after_failure=True)
    resume(world, 1)
    fail(world, OWN)
    assert world.orders(m.Stop) and not events(world, PauseBegan)


@pytest.mark.parametrize("event", ["lost", "cancel", "preempt"])
def test_no_pause_outlasts_its_node_or_its_job(event):
    world = running()
    pause(world, 1)
    if event == "lost":
        world.lose("n1")
    elif event == "cancel":
        world.handle(CancelRequested("j"))
        pause(world, 2)
    else:
        world.preempt(("j", 0, "n0"))
    world.deliver_all()
    assert world.orders(m.Stop) and len(events(world, PauseBegan)) == len(events(world, PauseEnded)) == 1
