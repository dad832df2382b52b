"""An engine and agents for `simulated_jobs.py`. They speak the protocol, and only pretend to run workers."""

from in_memory import connect
from world import machine

from torchgang._protocol import messages as m
from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.link import Link
from torchgang._protocol.window import Receipts, cost
from torchgang._version import __version__

LINK_TIMEOUT = 18.0
LINE = b"x" * 99 + b"\n"


class Engine:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.agents, self.placed, self.released, self.closed = [], 0, [], 0

    def place(self, requests):
        self.world.check(not self.world.clock.in_loop, "the loop called the engine")
        if self.world.trouble("engine raises", 0.3):
            raise RuntimeError("the engine has a bug")
        return [self.start(request) for request in requests]

    def start(self, request):
        world, number = self.world, self.placed
        self.placed += 1

        def come_up():
            if number not in self.released:
                latency = self.random.choice([0.001, 0.001, 0.02, 0.2])
                ours, theirs = connect(
                    world.loop_reactor, world.reactor, lambda: self.random.random() * latency
                )
                self.agents.append(Agent(world, request.node, theirs))
                request.fill(ours)

        def release(lost):
            world.check(not world.clock.in_loop, "the loop released an agent")
            self.released.append(number)
            if world.trouble("release raises", 0.5):
                raise RuntimeError("the engine has a bug")
            return "its agent ended"

        if world.trouble("nodes are refused", 0.3):
            world.clock.later(self.random.random(), lambda: request.give_up("there is no room"))
        elif world.remote and world.trouble("nodes never start", 0.3):
            request.wait("waiting in the queue")
        else:
            world.clock.later(self.random.random() * self.random.choice([0.1, 5]), come_up)
        return release

    def close(self):
        self.closed += 1


class Agent:
    def __init__(self, world, node, end):
        self.world, self.node, self.end, self.runs, self.alive = world, node, end, {}, True
        self.numbers = {}  # its own, in each job
        self.collects = {}  # those of each job that it has yet to answer
        self.link = Link(world.reactor, end, self.obey, self.leave)
        self.link.send(m.Hello(__version__, node, machine(node) if world.remote else None))
        self.link.beat(LINK_TIMEOUT / 6, 7 if world.remote else 1 << 60)

    def obey(self, order, body):
        if not isinstance(order, m.AttemptMessage):
            return
        key = order.job, order.attempt
        if isinstance(order, m.Probe):
            self.link.send(
                m.Probed(*key, {each.token: dict.fromkeys(each.addresses, "") for each in order.beacons})
            )
        elif isinstance(order, m.Prepare):
            self.world.check(key not in self.runs, "one attempt was prepared twice")
            self.runs[key] = Run(self, order)
        elif isinstance(order, m.Collect):
            self.numbers[order.job] = order.node
            self.collects.setdefault(order.job, []).append(order)
            if len(self.collects[order.job]) == 1:
                self.offer(order)
        elif isinstance(order, m.Offer):
            self.link.send(m.Wanted(*key, order.node, order.round, []))
        elif isinstance(order, m.Sent) and key in self.runs:
            self.runs[key].soon(0.5, self.runs[key].get_ready)
        elif isinstance(order, m.Wanted):
            self.link.send(m.Output(*key, order.node, order.round, 0, 0), LINE)
            self.link.send(m.Sent(*key, order.node, order.round))
        elif isinstance(order, m.Stored):
            self.link.send(m.Collected(*key, order.node, last=self.collects[order.job].pop(0).last))
            for waiting in self.collects[order.job][:1]:
                self.offer(waiting)
        elif isinstance(order, m.Clear):
            is_lost = self.numbers[order.job] in self.world.jobs[order.job].lost_files
            self.world.check(not (order.delivered and is_lost), "a node was told to delete a lost file")
        elif key in self.runs:
            self.runs[key].obey(order, body)

    def offer(self, order):
        self.link.send(m.Offer(order.job, order.attempt, order.node, 0, [m.FileState("file")]))

    def leave(self):
        self.alive = False
        self.link.close()
        for run in self.runs.values():
            run.ranks.clear()
        self.runs.clear()

    def lose(self, silently):
        """Behind a cut link the workers run on, until the agent's own time-out."""
        for run in list(self.runs.values()):
            run.job.causes[run.key[1]].add(("node_lost", self.node))
            if run.started and not silently:
                run.job.break_peers(run.key[1])
        self.end.cut = self.end.peer.cut = silently
        if not silently:
            self.leave()


class Run:
    """One attempt on one node."""

    def __init__(self, agent, order):
        self.agent, self.world, self.order = agent, agent.world, order
        self.key, self.job = (order.job, order.attempt), agent.world.jobs[order.job]
        self.send, self.random = agent.link.send, agent.world.random
        self.ranks, self.unprinted, self.room = set(), 0, order.window
        self.received = self.taken = 0
        self.receipts, self.may_end, self.stopped, self.started = Receipts(), False, False, False
        self.job.runs.append(self)
        if order.manifest:
            self.send(m.MissingFiles(*self.key, agent.node, "/root", []))
        if not (order.sharing and order.sharing.incoming):
            self.soon(0.5, self.get_ready)

    def get_ready(self):
        self.send(m.Ready(*self.key, 1, 29500 if self.order.store_host else 0))

    def soon(self, within, action, *args):
        def act():
            if self.agent.runs.get(self.key) is self:
                action(*args)

        self.world.clock.later(self.random.random() * within, act)

    def obey(self, order, body):
        match order:
            case m.Chunk():
                self.received += len(body)
                self.world.check(
                    self.received - self.taken <= m.WINDOW + 2 * MAX_BODY, "a window was overrun"
                )
                self.soon(3 if "slow nodes" in self.world.troubles else 0, self.take, order, body)
            case m.Start() if not self.stopped:
                self.start(order.workers)
            case m.WindowUpdate(window=m.OUTPUT):
                self.room += order.size
                self.print()
            case m.Saved() if 0 in self.ranks:
                self.end_rank(0)
            case m.Poll():
                self.send(m.Polled(*self.key, order.round, [m.View(rank) for rank in self.ranks]))
            case m.CountStops():
                for rank in self.ranks:
                    self.send(m.Counted(*self.key, rank, 0))
            case m.Release():
                self.may_end = True
                self.end_if_done()
            case m.Stop():
                self.may_end = self.stopped = True
                self.soon(0 if order.signal == "SIGKILL" else 2, self.kill)

    def take(self, chunk, body):
        self.taken += len(body)
        if update := self.receipts.add(chunk, body, m.DATA):
            self.send(update)

    def start(self, workers):
        job, attempt = self.job, self.key[1]
        self.world.check(self.received == job.payload_size, "Start overtook the payload")
        self.world.check(
            not [run for run in job.runs if run.ranks and run.key != self.key], "attempts overlap"
        )
        self.ranks, self.started = {worker.rank for worker in workers}, True
        self.gpus = set(filter(None, workers[0].env.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        for other in (run for each in self.world.jobs.values() for run in each.runs):
            shared = other is not self and other.ranks and not other.agent.end.cut and other.gpus & self.gpus
            self.world.check(not shared, "one GPU for two gangs")
        self.send(m.Started(*self.key, sorted(self.ranks), sorted(self.ranks), self.agent.node))
        self.unprinted = job.output_size
        self.print()
        fault = job.faults.get(attempt)
        for rank in sorted(self.ranks):
            if attempt in job.broken:
                self.lose_peer(rank)
            elif fault is None:
                self.soon(job.length, self.finish, rank)
            elif rank == job.culprit % int(workers[0].env["WORLD_SIZE"]):
                self.soon(job.length, self.fail_first, rank, fault)

    def print(self):
        while self.unprinted and self.room > 0:
            chunk, body = m.Chunk(*self.key, m.STDOUT), bytes(min(self.unprinted, MAX_BODY))
            self.send(chunk, body)
            self.unprinted, self.room = self.unprinted - len(body), self.room - cost(chunk, body)
        self.end_if_done()

    def finish(self, rank):
        if rank == 0 and rank in self.ranks and self.job.saves:
            self.send(m.Chunk(*self.key, m.METRICS), LINE)
            self.send(m.Chunk(*self.key, m.CHECKPOINT), LINE)
            self.send(m.Save(*self.key, 0, 1))
        else:
            self.end_rank(rank)

    def fail_first(self, rank, fault):
        """Its peers notice at once, but its own word may take a while."""
        if rank not in self.ranks or self.stopped:
            return
        if fault == "preempted":
            self.job.causes[self.key[1]].add((fault, self.agent.node))
            self.send(m.Preemption(*self.key, "SIGTERM"))
            return
        self.job.causes[self.key[1]].add((fault, rank))
        self.ranks.discard(rank)
        self.job.break_peers(self.key[1])
        self.ranks.add(rank)
        self.soon(
            2,
            self.end_rank,
            rank,
            m.Failure(fault, "planted", rank, exit_code=-11 if fault == "signal" else 1),
        )

    def lose_peer(self, rank):
        aborted = m.Failure("signal", "was killed by SIGABRT", rank, exit_code=-6)  # as by NCCL's watchdog
        raised = m.Failure("exception", "Connection closed by peer", rank, secondary=True)
        if not any(culprit == rank for _, culprit in self.job.causes[self.key[1]]):
            self.soon(0.5, self.end_rank, rank, self.random.choice([aborted, raised]))

    def end_rank(self, rank, failure=None):
        if rank in self.ranks:
            self.ranks.discard(rank)
            self.send(m.Failed(*self.key, failure) if failure else m.Finished(*self.key, rank))
            self.end_if_done()

    def kill(self):
        self.ranks.clear()
        self.end_if_done()

    def end_if_done(self):
        is_needed = self.order.store_host is not None and not self.may_end
        has_begun = self.started or self.stopped
        if (
            has_begun
            and not (self.ranks or self.unprinted or is_needed)
            and self.agent.runs.get(self.key) is self
        ):
            del self.agent.runs[self.key]
            self.send(m.Ended(*self.key, wrote=bool(self.order.sharing) and self.job.saves))
