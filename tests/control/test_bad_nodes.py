"""Which machines are blamed and replaced, against model nodes."""

import itertools
import random
from dataclasses import replace

import pytest
from world import World, machine, plan

from torchgang._control.attempt.state import WITNESS_WAIT
from torchgang._control.controller import Controller
from torchgang._control.interface import Place, Replacements, Submitted
from torchgang._control.plans import LaunchOptions, Resources, Torchrun
from torchgang._protocol.events import Began, Notice, Retrying, Waiting
from torchgang._protocol.messages import Ended, Failure, View
from torchgang._spec.status import State

ECC = Failure("exception", "raised RuntimeError: CUDA error: uncorrectable ECC error encountered")
LAUNCH = Failure("exception", "raised RuntimeError: CUDA error: unspecified launch failure")
SEGFAULT = Failure("signal", "was killed by SIGSEGV", exit_code=-11)
RAISED = Failure("exception", "raised KeyError: 'label'")
MEMORY = Failure("out_of_memory", "ran out of memory")
HANG = Failure("hang", "it has not arrived")
LOST = Failure("node_lost", "gone")
PREEMPTED = Failure("preempted", "SIGTERM")
PEER_GONE = Failure("exception", "raised RuntimeError: Connection closed by peer", secondary=True)


class Cluster(World):
    """Machines n0, n1 and so on. They are a `list` of hosts, or have a `scheduler`, or one that is `deaf`."""

    def __init__(self, size, engine="scheduler"):
        super().__init__()
        self.hosts, self.engine, self.where = [f"n{at}" for at in range(size)], engine, {}
        listed = tuple((host, 8) for host in self.hosts) if engine == "list" else ()
        self.controller = Controller(Replacements(not listed, listed))
        self.history = []  # the host of each rank, for each attempt

    def handle(self, event):
        handle = self.controller.handle

        def place(event, now):
            for effect in (effects := handle(event, now)):
                if isinstance(effect, Place):
                    self.choose(effect)
            return effects

        self.controller.handle = place
        try:
            super().handle(event)
        finally:
            self.controller.handle = handle

    def choose(self, order):
        self.agents.pop(order.node, None)
        if self.engine == "scheduler":
            taken = {host for node, host in self.where.items() if node != order.node} | order.avoid
            free = [
                host for host in (self.where.get(order.node, order.node), *self.hosts) if host not in taken
            ]
            self.where[order.node] = free[0] if free else order.node
            (self.unreachable.discard if free else self.unreachable.add)(order.node)

    def greeting(self, node):
        host = self.where.get(node) or node
        return host, self.machines.get(host) or machine(host)

    def running(self):
        self.pass_time(1)
        for _ in range(100):
            if self.workers() or len(self.outcomes) == len(self.plans):
                break
            self.pass_time(1)
        return {rank: key for key, rank in sorted(self.workers(), key=lambda pair: pair[1])}

    def host(self, key):
        return self.where.get(key[2], key[2])

    def play(self, fault, attempts=20, name="j", others=PEER_GONE, **options):
        """`fault(host, rank, attempt)` may give a failure. The other ranks then end with `others`."""
        self.submit(
            options.pop("job", None)
            or plan(name, remote=True, **{"workers_per_node": 1, "max_restarts": 20, **options})
        )
        while ranks := self.running():
            self.history.append([self.host(key) for key in ranks.values()])
            faults = {
                rank: fault(self.host(key), rank, key[1]) for rank, key in ranks.items() if key[1] < attempts
            }
            failing = [rank for rank in faults if faults[rank]]
            if not failing:
                break
            for rank in failing:
                self.strike(ranks[rank], rank, faults[rank])
            self.deliver_all()
            for key, rank in self.workers():
                if others and key not in self.stopped and key[1] == ranks[0][1]:
                    self.end_worker(key, rank, replace(others, rank=rank))
            while any(key[1] == ranks[0][1] for key in self.runs):
                self.pass_time(1)
        self.settle()
        return self.outcomes[name]

    def strike(self, key, rank, failure):
        if failure is PREEMPTED:
            self.preempt(key)
        elif failure is not LOST:
            self.end_worker(key, rank, replace(failure, rank=rank))
        elif key in self.runs:
            self.lose(key[2])

    def said(self, words):
        lines = [each.text for each in self.effects if isinstance(each, Notice)]
        lines += [each.reason for each in self.effects if isinstance(each, Waiting)]
        return [line for line in lines if words in line]

    def avoided(self):
        return {host for each in self.effects if isinstance(each, Place) for host in each.avoid}


def on(bad, failure):
    return lambda host, rank, attempt: failure if host in bad.split() else None


def of_rank(bad, failure):
    return lambda host, rank, attempt: failure if rank == bad else None


@pytest.mark.parametrize("engine", ["scheduler", "list"])
@pytest.mark.parametrize(
    ("failure", "workers", "failures"),
    [(ECC, 1, 2), (ECC, 2, 2), (LOST, 2, 3), (LAUNCH, 2, 3), (SEGFAULT, 2, 6), (MEMORY, 3, 4), (HANG, 8, 3)],
)
def test_a_machine_that_keeps_failing_is_replaced(engine, failure, workers, failures):
    cluster = Cluster(workers + 1, engine)
    outcome = cluster.play(on("n0", failure), workers=workers)
    assert (outcome.state, outcome.attempt) == (State.SUCCEEDED, failures)
    assert cluster.history[-1] == [f"n{workers}", *cluster.hosts[1:workers]]
    (evidence,) = cluster.said("n0 is a bad node: ")
    assert failure.summary in evidence and f" {failures} " in evidence
    assert (cluster.history[-2][0] != "n0") == (failure is not ECC) == bool(cluster.said("keeps failing"))


@pytest.mark.parametrize("failure", [SEGFAULT, RAISED, MEMORY, HANG, LOST, LAUNCH])
@pytest.mark.parametrize(("rank", "workers"), [(0, 1), (0, 2), (1, 2), (3, 6)])
def test_a_bug_of_one_rank_costs_no_node_and_moves_ranks_once_at_most(failure, rank, workers):
    cluster = Cluster(workers + 1)
    cluster.play(of_rank(rank, failure), attempts=12, workers=workers)
    assert not cluster.said("bad node") and not cluster.avoided()
    assert [hosts == cluster.hosts[:workers] for hosts in cluster.history].count(False) == (workers > 1)


@pytest.mark.parametrize("failure", [SEGFAULT, LOST, LAUNCH])
def test_nodes_that_fail_in_turn_are_not_blamed(failure):
    cluster = Cluster(4)
    cluster.play(lambda host, rank, attempt: host == f"n{attempt % 3}" and failure, workers=3)
    assert not cluster.said("bad node") and not cluster.said("keeps failing")


@pytest.mark.parametrize("failure", [RAISED, LOST, ECC])
def test_nodes_that_fail_together_are_not_blamed(failure):
    cluster = Cluster(3)
    cluster.play(on("n0 n1", failure), attempts=8, workers=2)
    assert len(cluster.history) == 9 and not cluster.said("n0")


@pytest.mark.parametrize("failure", [PREEMPTED, PEER_GONE, replace(HANG, exit_code=-6)])
def test_preemptions_and_victims_are_not_blamed(failure):
    cluster = Cluster(3)
    cluster.play(on("n1", failure), attempts=8, workers=2, others=None)
    assert cluster.history == [["n0", "n1"]] * 9


@pytest.mark.parametrize("others", [RAISED, None])
def test_the_fastest_node_is_not_blamed_for_what_all_ranks_would_do(others):
    cluster = Cluster(6)
    cluster.play(on("n0", RAISED), attempts=9, workers=5, others=others)
    assert len(cluster.said("keeps failing")) == 1 and not cluster.said("bad node")


def test_a_bug_that_strikes_at_random_keeps_no_node_out():
    for seed in range(12):
        victims = random.Random(seed).choices(range(2), k=12)
        cluster = Cluster(3)
        cluster.play(lambda host, rank, at, victims=victims: rank == victims[at] and SEGFAULT, 12, workers=2)
        assert len(cluster.said("is a bad node:")) == len(cluster.said("after all"))


@pytest.mark.parametrize("how", ["waits", "returns", "is first"])
def test_the_rank_that_has_moved_shows_that_it_gets_further(how):
    cluster = Cluster(3)
    cluster.submit(plan(remote=True, workers=2, workers_per_node=1, max_restarts=9))
    for rank in (1, 1):
        cluster.strike(cluster.running()[rank], rank, LAUNCH)
    ranks, start = cluster.running(), cluster.now
    if how == "is first":
        cluster.strike(ranks[1], 1, PEER_GONE)
        cluster.deliver_all()
    cluster.strike(ranks[0], 0, LAUNCH)
    cluster.deliver_all()
    assert bool(cluster.stopped) == (how == "is first")
    if how == "returns":
        cluster.end_worker(ranks[1], 1)
    cluster.views = lambda node: [View(1, call="all_reduce")] if node == "n0" else []
    cluster.pass_time(WITNESS_WAIT / 2)
    assert cluster.said("n1 is a bad node") and cluster.now < start + WITNESS_WAIT


def test_a_verdict_is_withdrawn_when_the_failure_follows_its_rank_to_the_replacement():
    cluster = Cluster(4)
    cluster.play(of_rank(1, ECC), attempts=8, workers=2)
    assert (
        cluster.said("n1 is no bad node after all: n2 has failed") and len(cluster.said("is a bad node")) == 1
    )
    cluster.effects.clear()
    cluster.play(on("", ECC), name="later", workers=4)
    assert not cluster.avoided() and not cluster.said("bad node")


def test_no_more_than_half_are_left_out_for_what_code_could_do():
    cluster = Cluster(5)
    cluster.play(lambda host, rank, attempt: host == ("n0" if attempt < 3 else "n1") and LOST, 15, workers=2)
    assert cluster.avoided() == {"n0"}


@pytest.mark.parametrize("engine", ["scheduler", "list", "deaf"])
def test_an_elastic_job_goes_on_without_it_for_good(engine):
    cluster = Cluster(3, engine)
    cluster.submit(plan(remote=True, workers=(1, 3), workers_per_node=1, max_restarts=1))
    for _ in range(2):
        cluster.strike(cluster.running()[1], 1, ECC)
    cluster.pass_time(20)
    if "n1" in cluster.agents:
        cluster.lose("n1")
    cluster.pass_time(100)
    assert [each.workers for each in cluster.effects if isinstance(each, Began)] == [3, 3, 2]
    assert [each.plan for each in cluster.effects if isinstance(each, Retrying)][-1].startswith(
        "restart after a"
    )
    assert cluster.said("going on without a node") and set(map(cluster.host, cluster.runs)) == {"n0", "n2"}


@pytest.mark.parametrize("engine", ["scheduler", "list", "deaf"])
def test_with_no_other_to_be_had_the_job_goes_on_with_it_and_its_error_has_the_evidence(engine):
    cluster = Cluster(2, engine)
    outcome = cluster.play(on("n1", ECC), workers=2, max_restarts=3)
    assert cluster.history == [["n0", "n1"]] * 5 and cluster.said("so the job goes on with n1")
    assert outcome.reports[0].failure.note.startswith("n1 is a bad node: it has had 2 hardware errors")
    assert len(cluster.said("no node could be had without n1")) == (engine == "scheduler")


@pytest.mark.parametrize("engine", ["scheduler", "list"])
def test_the_pool_remembers_hardware_for_an_hour_and_from_job_to_job(engine):
    cluster = Cluster(2, engine)
    for name in "abc":
        cluster.play(on("n0", ECC), name=name, workers=1, max_restarts=0)
    assert cluster.history == [["n0"], ["n0"], ["n1"]]
    assert len(cluster.said("as an earlier job has found, n0 is a bad node")) == 1
    cluster.advance(3600)
    cluster.effects.clear()
    cluster.play(on("", ECC), name="d", workers=2)
    assert not cluster.said("bad node")


def test_the_pool_forgets_what_only_one_code_met_and_a_node_on_which_a_job_has_succeeded():
    cluster = Cluster(3, "list")
    cluster.play(on("n0", RAISED), name="a", workers=2)
    cluster.play(on("n0", ECC), name="b", workers=2)
    cluster.play(on("", ECC), name="c", workers=3)
    cluster.play(on("", ECC), name="d", workers=2)
    assert [hosts[0] for hosts in cluster.history[6:]] == ["n2", "n0", "n0", "n2", "n0", "n0"]


def test_an_agent_that_another_job_uses_stays():
    cluster = Cluster(3)
    cluster.submit(plan("other", remote=True, workers=1))
    cluster.submit(plan(remote=True, workers=1, max_restarts=3))
    for attempt in range(2):
        cluster.pass_time(1)
        cluster.strike(("j", attempt, "n0"), 0, ECC)
    cluster.pass_time(1)
    assert list(cluster.runs) == [("other", 0, "n0"), ("j", 2, "n0")] and cluster.said("goes on with n0")


def test_spares_are_tried_in_turn_for_a_host_that_stays_away_but_not_at_the_start():
    cluster = Cluster(5, "list")
    cluster.submit(plan(remote=True, workers=2, workers_per_node=1, max_restarts=1))
    cluster.running()
    cluster.unreachable, cluster.machines = {"n1", "n2"}, {"n3": machine("n3", has_torch=False)}
    cluster.lose("n1")
    assert [key[2] for key in cluster.running().values()] == ["n0", "n4"]
    assert cluster.said("n2 takes the place of n1: gone") and cluster.said(
        "n4 takes the place of n3: /py has"
    )
    cluster.settle()
    assert cluster.play(on("", ECC), name="new", workers=2).reports[0].failure.kind == "placement"


def test_when_all_spares_fail_the_host_itself_is_waited_for():
    cluster = Cluster(3, "list")
    cluster.submit(plan(remote=True, workers=2, workers_per_node=1, max_restarts=1))
    cluster.running()
    cluster.unreachable = {"n1", "n2"}
    cluster.lose("n1")
    cluster.pass_time(60)
    cluster.unreachable = {"n2"}
    assert [key[2] for key in cluster.running().values()] == ["n0", "n1"]


def test_no_spare_replaces_the_host_whose_address_was_given():
    cluster, job = Cluster(3, "list"), plan(remote=True, workers=2, workers_per_node=1, max_restarts=1)
    cluster.submit(replace(job, launch=LaunchOptions(torchrun=Torchrun("run", master_addr="10.0.0.0"))))
    cluster.running()
    cluster.unreachable = {"n0"}
    cluster.lose("n0")
    cluster.pass_time(10)
    cluster.unreachable = set()
    assert [key[2] for key in cluster.running().values()] == ["n0", "n1"]


def test_a_container_is_known_by_its_machine_and_not_by_its_name():
    cluster, job = Cluster(2), plan(remote=True, workers=1, max_restarts=5)
    cluster.greeting = lambda node: (
        "pod",
        machine(cluster.where[node], id=f"{cluster.where[node]}net:[{next(pids)}]"),
    )
    pids, choose = itertools.count(), cluster.choose
    cluster.choose = lambda order: choose(replace(order, avoid=frozenset(["n0"] if order.avoid else [])))
    job = replace(job, nodes=(replace(job.nodes[0], resources=Resources(image="torch")),))
    assert cluster.play(on("n0", ECC), job=job).state is State.SUCCEEDED
    assert cluster.avoided() == {"pod"} and not cluster.said("goes on with")


def test_machines_of_one_name_are_not_blamed():
    cluster = Cluster(3)
    cluster.greeting = lambda node: ("ubuntu", machine(node))
    cluster.play(on("n1", ECC), attempts=4, workers=2)
    assert not cluster.said("bad node")


@pytest.mark.parametrize("why", ["uneven", "fed", "files stay"])
def test_ranks_that_cannot_move_prove_nothing(why):
    cluster = Cluster(3)
    if why == "fed":
        cluster.submit = lambda job: (
            cluster.plans.update(j=job),
            cluster.handle(Submitted(job, is_fed=True)),
        )
    options = {"uneven": {"workers": 3}, "files stay": {"outputs": []}}.get(why, {})
    cluster.play(on("n1", LOST), attempts=6, **{"workers": 4, "workers_per_node": 2, **options})
    assert len(cluster.history) == 7 and not cluster.said("n1")


def test_ranks_stay_with_files_that_are_too_large_to_follow_them():
    cluster = Cluster(3)
    say = cluster.say
    cluster.say = lambda key, said: say(key, replace(said, keeps=True) if isinstance(said, Ended) else said)
    cluster.play(of_rank(0, LAUNCH), attempts=4, workers=2)
    assert cluster.history == [["n0", "n1"]] * 5


def test_all_nodes_of_a_machine_move_together():
    cluster = Cluster(4, "deaf")
    cluster.host = lambda key: "n0" if key[2] in ("n0", "n1") else key[2]
    cluster.greeting = lambda node: (host := cluster.host([0, 0, node]), machine(host))
    cluster.play(on("n0", LOST), attempts=3, workers=4)
    assert cluster.history[2] == ["n3", "n2", "n0", "n0"] and cluster.said("n0 is a bad node")


def test_a_suspect_whose_ranks_have_changed_anyway_is_not_moved():
    cluster = Cluster(3, "list")
    cluster.submit(plan(remote=True, workers=(1, 3), workers_per_node=1, max_restarts=9))
    cluster.strike(cluster.running()[1], 1, LAUNCH)
    cluster.strike(cluster.running()[1], 1, LAUNCH)
    cluster.deliver_all()
    cluster.unreachable = {"n0"}
    cluster.lose("n0")
    assert [key[2] for key in cluster.running().values()] == ["n1", "n2"]
    assert cluster.said("rank 1 is now on n2")
