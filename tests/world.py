"""A controller with no processes: a fake clock, and model nodes whose messages arrive in any order."""

import itertools
from collections import defaultdict, deque
from dataclasses import replace

from torchgang._control.controller import Controller
from torchgang._control.interface import Heard, NodeDown, NodeUp, Place, Send, Submitted, Tick
from torchgang._control.plans import JobPlan, NodePlan, RolePlan
from torchgang._protocol.events import Done
from torchgang._protocol.manifests import FileTree
from torchgang._protocol.messages import (
    Beacon,
    Collect,
    Collected,
    Counted,
    CountStops,
    Ended,
    Failed,
    Finished,
    Machine,
    Poll,
    Polled,
    Preemption,
    Prepare,
    Probe,
    Probed,
    Program,
    Ready,
    Release,
    Start,
    Stop,
)
from torchgang._spec.options import JobOptions

GPUS = ("GPU-aa", "7", "MIG-b/1", "0")


def plan(name="j", inherited=None, remote=False, **given):
    options = JobOptions().updated(given)
    nodes = tuple(
        NodePlan(f"n{i}", size, "m", "127.0.0.1", GPUS) for i, size in enumerate(options.node_sizes())
    )
    made = JobPlan(
        name,
        options,
        nodes,
        (RolePlan("default", options, Program("script", "x.py", "/")),),
        inherited=inherited or {},
    )
    if remote:
        nodes = tuple(NodePlan(node.name, node.workers) for node in nodes)
        return replace(made, nodes=nodes, remote=True, code=FileTree({}, [], {}))
    return made


def machine(node, **changes):
    addresses = {f"172.17.0.{node[1:]}": "docker0", f"10.0.0.{node[1:]}": "eth0"}
    gpus = [f"{node}-{gpu}" for gpu in GPUS]
    found = Machine(node, "/py", "3.11", True, 8, 1 << 34, gpus, ["HOME", "RANK"], Beacon(7, node, addresses))
    return replace(found, **changes)


class World:
    """Model agents. Each link keeps its order; nothing else does."""

    def __init__(self):
        self.controller, self.now = Controller(), 0.0
        self.agents = {}  # name: incarnation
        self.links = defaultdict(deque)  # (name, incarnation): events on their way up
        self.runs = {}  # (job, attempt, node): the workers that still run, or None before the start
        self.stopped, self.effects, self.outcomes, self.plans = set(), [], {}, {}
        self.stores = set()
        self.writers = set()  # nodes on which jobs write files
        self.ports = itertools.count(5000)
        self.unreachable = set()  # nodes on which no agent can be started
        self.stop_calls = 0  # what each rank answers
        self.machines = {}  # those that differ from the usual
        self.views = lambda node: []
        self.checks_leftovers = True
        self.blocked = lambda node, address: address.startswith("172.")

    def submit(self, job):
        self.plans[job.id] = job
        self.handle(Submitted(job))

    def handle(self, event):
        for effect in self.controller.handle(event, self.now):
            self.effects.append(effect)
            if isinstance(effect, Place):
                assert effect.node not in self.agents
                self.agents[effect.node] = effect.incarnation
                self.links[effect.node, effect.incarnation].append(
                    NodeUp(effect.node, effect.incarnation, *self.greeting(effect.node))
                )
                if effect.node in self.unreachable:
                    self.links[effect.node, effect.incarnation].clear()
                    self.lose(effect.node)
            elif isinstance(effect, Send) and effect.node in self.agents:
                self.obey(effect.node, effect.message)
            elif isinstance(effect, Done):
                assert effect.job not in self.outcomes
                left = [key for key in self.runs if key[0] == effect.job]
                assert not (left and self.checks_leftovers), "done while something runs"
                self.outcomes[effect.job] = effect.outcome

    def greeting(self, node):
        if any(job.remote for job in self.plans.values()):
            return node, self.machines.get(node) or machine(node)
        return "host", None

    def obey(self, node, order):
        key = (order.job, order.attempt, node)
        if isinstance(order, Probe):
            problems = {
                beacon.token: {
                    address: "refused" * self.blocked(node, address) for address in beacon.addresses
                }
                for beacon in order.beacons
            }
            self.say(key, Probed(*key[:2], problems))
        elif isinstance(order, Poll):
            self.say(key, Polled(*key[:2], order.round, self.views(node)))
        elif isinstance(order, CountStops):
            for rank in self.runs.get(key) or ():
                self.say(key, Counted(*key[:2], rank, self.stop_calls))
        elif isinstance(order, Collect):
            assert not [other for other in self.runs if other[0] == order.job], (
                "files are still being written"
            )
            self.say(key, Collected(*key[:2], order.node, last=order.last))
        elif isinstance(order, Prepare):
            assert not [other for other in self.runs if other[0] == order.job and other[1] != order.attempt]
            assert key not in self.runs
            self.runs[key] = None
            self.stores.update([key] if order.store_host else [])
            self.say(key, Ready(*key[:2], 1, next(self.ports) if order.store_host else 0))
        elif isinstance(order, Start):
            assert self.runs[key] is None
            self.runs[key] = {worker.rank: worker for worker in order.workers}
            self.check_gpus()
        elif isinstance(order, Stop | Release) and key in self.runs:
            self.stopped.add(key)

    def check_gpus(self):
        held = [
            gpu
            for workers in self.runs.values()
            for worker in list((workers or {}).values())[:1]
            for gpu in worker.env.get("CUDA_VISIBLE_DEVICES", "").split(",")
            if gpu
        ]
        assert len(held) == len(set(held)), "one GPU for two gangs"

    def say(self, key, message):
        self.links[key[2], self.agents[key[2]]].append(Heard(key[2], self.agents[key[2]], message))

    def end_worker(self, key, rank, failure=None):
        del self.runs[key][rank]
        self.say(key, Failed(*key[:2], failure) if failure else Finished(*key[:2], rank))
        if not self.runs[key] and key not in self.stores:  # the store's node waits to be told
            self.end_run(key)

    def end_run(self, key):
        del self.runs[key]
        self.stopped.discard(key)
        self.say(key, Ended(*key[:2], wrote=key[2] in self.writers))

    def lose(self, node):
        incarnation = self.agents.pop(node)
        self.runs = {key: workers for key, workers in self.runs.items() if key[2] != node}
        self.stopped &= self.runs.keys()
        self.links[node, incarnation].append(NodeDown(node, incarnation, "gone"))

    def preempt(self, key):
        self.say(key, Preemption(*key[:2], "SIGTERM"))

    def pass_time(self, seconds):
        """Messages arrive and stop orders are obeyed, but no worker ends by itself."""
        for _ in range(int(seconds * 4) + 1):
            while steps := self.deliveries() or self.stops():
                steps[0]()
            self.advance(0.25)

    def advance(self, seconds):
        self.now += seconds
        self.handle(Tick())

    def deliveries(self):
        return [lambda link=link: self.handle(link.popleft()) for link in self.links.values() if link]

    def stops(self):
        return [lambda key=key: self.end_run(key) for key in sorted(self.stopped)]

    def workers(self):
        return [(key, rank) for key, workers in self.runs.items() for rank in workers or ()]

    def deliver_all(self):
        while steps := self.deliveries():
            steps[0]()

    def settle(self):
        """Let everything that is left go well."""
        for _ in range(1000):
            finishes = [lambda pair=pair: self.end_worker(*pair) for pair in self.workers()]
            if steps := self.deliveries() or self.stops() or finishes:
                steps[0]()
            elif (due := self.controller.deadline()) is not None:
                self.advance(max(0, due - self.now) + 1e-6)
            else:
                return
        raise AssertionError("never settles")

    def orders(self, kind):
        return [
            effect.message
            for effect in self.effects
            if isinstance(effect, Send) and isinstance(effect.message, kind)
        ]
