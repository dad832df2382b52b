"""The control loop in memory. benchmarks/simulation.py runs 10,000 seeds."""

import pytest
from in_memory import Clock, MemoryReactor
from simulated_jobs import World, simulate

from torchgang._checkpoint.service import CheckpointService
from torchgang._protocol.events import Done


def test_every_job_ends_blames_the_right_rank_and_releases_all():
    endings = set()
    for seed in range(300):
        try:
            endings.update(simulate(seed))
        except BaseException:
            print(f"Repeat it with: python benchmarks/simulation.py 1 {seed}")
            raise
    kinds = {"exception", "signal", "preempted", "node_lost", "placement", "timeout", "internal"}
    assert endings >= {"succeeded", "cancelled", *kinds}


def test_an_error_that_is_no_jobs_own_ends_them_all_and_the_pool_goes_on():
    world = World(seed=3)
    world.troubles.clear()
    first = next(iter(world.jobs.values()))
    first.faults, first.length, first.cancel_after = {}, 1000, None
    first.disk_is = first.storage_is = "fine"
    later = type(first)(world, "later")
    later.faults, later.cancel_after, later.disk_is, later.storage_is = {}, None, "fine", "fine"
    world.jobs = {first.name: first, "later": later}
    for job in world.jobs.values():
        vars(job.plan.options).update(timeout=None)
    world.clock.later(0, first.submit)
    world.clock.later(20, lambda: 1 / 0)
    world.clock.later(30, later.submit)
    world.clock.later(31, world.pool.retire)
    world.loop_reactor.main()
    assert first.events[-1].outcome.reports[0].failure.summary == "ZeroDivisionError: division by zero"
    assert isinstance(later.events[-1], Done) and later.events[-1].outcome.state == "succeeded"


@pytest.mark.parametrize(("moves_for", "ends_at", "gives_up"), [(500, 500, False), (100, 160, True)])
def test_a_last_upload_is_awaited_while_bytes_move(moves_for, ends_at, gives_up):
    class Slow:
        where, pieces_moved, is_open = "s3://bucket", 0, True
        release = print

    clock, storage, said = Clock(limit=1000), Slow(), []
    reactor = MemoryReactor(clock, lambda thread: iter([500, 0]).__next__)
    for second in range(moves_for):
        clock.later(second + 0.5, lambda second=second: setattr(storage, "pieces_moved", second + 1))
    CheckpointService(storage, reactor, said.append, pytest.fail).close(reactor.stop)
    reactor.run()
    assert round(clock.now) == ends_at and said[0] == "waiting for the checkpoint storage at s3://bucket"
    assert said[-1].startswith("gave up") == gives_up
