"""Whole jobs on the real control loop, with slow, failing and reordered parts. A seed decides all.

`simulate(seed)` raises unless every job ends once, blames a true cause and releases all that it took.
"""

import math
import os
import random
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace

from in_memory import Clock, MemoryReactor
from simulated_nodes import LINK_TIMEOUT, Engine
from world import plan

from torchgang._protocol import messages as m
from torchgang._protocol.events import Done, Notice, Retrying
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import JobInputs, Timeouts
from torchgang._spec.status import State

# Those of the first kind may cost any job of the pool an attempt.
HARMFUL = ["engine raises", "nodes are refused", "nodes never start", "nodes crash", "links are cut"]
HARMLESS = ["slow engine", "release raises", "slow nodes"]


class Storage:
    """In the place of a job's `Checkpoints`."""

    where, pieces_moved, is_open = "memory", 0, True

    def __init__(self, job):
        self.job, self.released = job, 0

    def commit(self, *args):
        self.job.world.check(not self.job.world.clock.in_loop, "the loop wrote a checkpoint")
        reported = any(getattr(event, "stream", "") == m.METRICS for event in self.job.events)
        self.job.world.check(reported, "a checkpoint overtook the report before it")
        if self.job.storage_is == "failing":
            raise OSError("the bucket is gone")

    def drop_internal(self, *args):
        pass

    end_attempt = prune = drop_internal

    def reason(self, error):
        return str(error)

    def release(self):
        self.released += 1


class Job:
    """What a job's ranks will do, and its owner."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        pick, chance = world.random.choice, world.random.random
        workers = pick([1, 2, 3, 4, (1, 3), (2, 4)])
        self.faults = {
            attempt: pick(["exception", "signal", "preempted"]) for attempt in range(3) if chance() < 0.3
        }
        self.culprit, self.length, self.saves = pick(range(12)), pick([0.1, 3, 20]), chance() < 0.4
        self.payload_size, self.output_size = (
            pick([0] * 9 + [100] * 20 + [12 << 20]),
            pick([100] * 29 + [10 << 20]),
        )
        self.disk_is = pick(["fine"] * 5 + ["slow", "stalling", "failing"])
        self.storage_is = pick(["fine"] * 4 + ["slow", "failing", "silent"])
        self.cancel_after = chance() * 15 if chance() < 0.15 else None
        options = {
            "workers": workers,
            "workers_per_node": 1 if isinstance(workers, tuple) else pick([1, 2, 4]),
            "max_restarts": pick([0, 1, 2]),
            "max_disruptions": pick([0, 1, 3]),
            "gpus_per_worker": pick([None, None, 1]),
            "timeout": 60 if self.storage_is == "silent" else pick([None] * 6 + [4]),
            "grace_period": 5,
        }
        made = plan(name, remote=world.remote, **options)
        self.plan = replace(made, rejoin_timeout=30, manifest="packed" if world.remote else "")
        self.lost_files = set()  # by the node's number
        self.causes, self.broken, self.runs = defaultdict(set), set(), []
        self.events, self.printed, self.has_raised, self.ended_at = [], 0, False, None

    def submit(self):
        self.storage, self.payload = Storage(self), None
        if self.payload_size:
            self.payload = tempfile.TemporaryFile()  # noqa: SIM115 (the loop must close it)
            os.ftruncate(self.payload.fileno(), self.payload_size)
        self.world.submitted.append(self)
        self.world.pool.submit(
            self.plan, JobInputs(self.storage, [self.payload]), self, idle_time=self.world.idle_time
        )
        if self.cancel_after is not None:
            signal = self.world.random.choice(["SIGTERM", "SIGKILL"])
            self.world.clock.later(self.cancel_after, lambda: self.world.pool.cancel(self.name, signal))
        self.world.clock.later(self.length, lambda: self.world.pool.look(self.name))

    def break_peers(self, attempt):
        self.broken.add(attempt)
        for run in self.runs:
            for rank in sorted(run.ranks) if run.key[1] == attempt else ():
                run.lose_peer(rank)

    def publish(self, event, body=b""):
        self.world.check(not self.world.clock.in_loop, "the loop called a job's owner")
        self.events.append(event)
        self.printed += len(body) if isinstance(event, m.Chunk) and event.stream == m.STDOUT else 0
        if isinstance(event, Done):
            self.ended_at = self.world.clock.now
            left = [run for run in self.runs if run.ranks and not run.agent.end.cut]
            self.world.check(not left, "done while workers run")
        if self.disk_is == "failing" and self.world.random.random() < 0.2:
            self.has_raised |= not isinstance(event, Done)
            if isinstance(event, m.Output):
                self.lost_files.add(event.node)
            raise OSError("Stale file handle")

    def wanted_files(self, node):
        return [0]

    def shared_files(self, nodes):
        return {node: [] for node in nodes}

    def has_stored_files(self, node):
        return True

    def verify(self):
        assert [event for event in self.events if isinstance(event, Done)] == self.events[-1:], (
            "one end, and last"
        )
        assert self.payload is None or self.payload.closed
        outcome, options = self.events[-1].outcome, self.plan.options
        notices = " ".join(event.text for event in self.events if isinstance(event, Notice))
        assert self.storage.released == 1 or "gave up on the checkpoint storage" in notices
        failures = [event.failed for event in self.events if isinstance(event, Retrying)]
        assert [failed.attempt for failed in failures] == list(range(outcome.attempt))
        for failed in [*failures, outcome]:
            if failed.state is State.FAILED:
                self.verify_blame(failed.reports[0], failed.attempt)
        assert outcome.state is not State.CANCELLED or self.cancel_after is not None
        if outcome.state is State.SUCCEEDED:
            assert outcome.attempt not in self.faults and not self.has_raised
            nodes = sum(isinstance(event, m.Started) for event in self.events)
            assert outcome.attempt or self.printed == nodes * self.output_size, "output was lost"
        is_sound = not (self.faults or self.has_raised or options.timeout or self.cancel_after is not None)
        if is_sound and not self.world.troubles & {*HARMFUL}:
            assert outcome.state is State.SUCCEEDED, "another job's trouble has reached it"
            if (
                self.disk_is == self.storage_is == "fine"
                and not options.gpus_per_worker
                and not self.world.troubles
            ):
                assert self.ended_at < 150, "another job's stall has held it up"

    def verify_blame(self, root, attempt):
        kind, troubles = root.failure.kind, self.world.troubles
        if kind in ("exception", "signal"):
            assert (kind, root.failure.rank) in self.causes[attempt], f"{root} is only a victim"
        elif kind == "preempted":
            assert (kind, root.host) in self.causes[attempt]
        elif kind == "node_lost" and "no node took its place" not in root.failure.summary:
            assert root.host in self.world.lost, f"{root.host} was never lost"
        else:
            excuses = {
                "node_lost": troubles & {*HARMFUL},
                "placement": troubles & {*HARMFUL},
                "timeout": self.plan.options.timeout,
                "internal": self.has_raised,
                "resize": self.plan.options.fewest_workers,
            }
            assert excuses[kind], root


class World:
    def __init__(self, seed):
        self.random, self.clock = random.Random(seed), Clock(limit=5000)
        self.remote, self.idle_time = self.random.random() < 0.6, self.random.choice([0, 600])
        self.troubles = {name for name in HARMFUL + HARMLESS if self.random.random() < 0.12}
        self.violations, self.lost, self.submitted, self.threads = [], set(), [], Counter()
        self.reactor, self.loop_reactor = MemoryReactor(self.clock), MemoryReactor(self.clock, self.duration)
        self.engine = Engine(self)
        timeouts = Timeouts(40, LINK_TIMEOUT) if self.remote else None
        self.pool = ControlLoop(self.engine.place, timeouts, self.engine.close, self.loop_reactor)
        self.jobs = {f"j{number}": Job(self, f"j{number}") for number in range(self.random.randint(1, 3))}

    def check(self, condition, text):
        """Not by raising, which the loop would survive."""
        if not condition:
            self.violations.append(f"{text}, at {self.clock.now:.3f} s")

    def trouble(self, name, chance):
        return name in self.troubles and self.random.random() < chance

    def duration(self, thread):
        """The loop makes a job's threads as it accepts the job, so in the order of `submitted`."""
        chance, number = self.random.random, self.threads[thread]
        self.threads[thread] += 1
        if thread == "engine":
            return lambda: chance() * (4 if "slow engine" in self.troubles else 0.01)
        job = self.submitted[number]
        return {
            "slow": lambda: chance() * 2,
            "stalling": lambda: 200 if chance() < 0.03 else 0,
            "silent": lambda: math.inf,
        }.get(job.storage_is if thread == "checkpoints" else job.disk_is, lambda: chance() * 0.001)

    def lose_a_node(self, silently):
        if agents := [agent for agent in self.engine.agents if agent.alive and not agent.end.cut]:
            agent = self.random.choice(agents)
            self.lost.add(agent.node)
            agent.lose(silently)

    def run(self):
        for job in self.jobs.values():
            self.clock.later(self.random.random() * self.random.choice([0, 30]), job.submit)
        for name, silently in (("nodes crash", False), ("links are cut", True)):
            if name in self.troubles and (self.remote or not silently):
                for _ in range(self.random.randint(1, 4)):
                    self.clock.later(self.random.random() * 30, lambda cut=silently: self.lose_a_node(cut))
        self.clock.later(31, self.pool.retire)
        self.loop_reactor.main()

    def verify(self):
        assert not self.loop_reactor.errors, self.loop_reactor.errors
        assert not self.violations, self.violations
        for job in self.jobs.values():
            job.verify()
        assert sorted(self.engine.released) == list(range(self.engine.placed)) and self.engine.closed == 1
        assert all(agent.end.peer.closed for agent in self.engine.agents)
        assert not [thread for thread in self.loop_reactor.threads if thread.is_open]


def simulate(seed):
    """Return how the jobs have ended."""
    world = World(seed)
    world.run()
    world.verify()
    outcomes = (job.events[-1].outcome for job in world.jobs.values())
    return [each.reports[0].failure.kind if each.reports else each.state.value for each in outcomes]
