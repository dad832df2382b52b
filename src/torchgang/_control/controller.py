"""A pool's nodes and jobs. It takes an input and the time, and returns what should be done."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from torchgang._control import interface as io
from torchgang._control.admission import Node
from torchgang._control.attempt.state import Attempt
from torchgang._control.bad_nodes import PoolMemory
from torchgang._control.gpus import Ledger, gpu_shares
from torchgang._control.interface import Effect
from torchgang._control.job import JobState
from torchgang._control.spares import Spares
from torchgang._protocol.events import Done, Notice, Waiting, failed
from torchgang._protocol.messages import Failure, Stop

_FIRST_RETRY, _SLOWEST_RETRY = 1.0, 30.0


def internal_failure(error: BaseException) -> Failure:
    trace = "".join(traceback.format_exception(error))
    return Failure("internal", f"{type(error).__name__}: {error}", traceback=trace)


class Controller:
    def __init__(self, replacements: io.Replacements | None = None) -> None:
        self._replacements, self._memory = replacements or io.Replacements(), PoolMemory()
        self._nodes: dict[str, Node] = {}
        self._incarnations = 0
        self._jobs: dict[str, JobState] = {}
        self._ledger = Ledger()
        self._gpus_are_short = False
        self._retries: dict[str, float] = {}  # when to try a node again that could not be had
        self._misses: Counter[str] = Counter()

    def deadline(self) -> float | None:
        """When the next `Tick` is due."""
        times = [*(job.deadline() for job in self._jobs.values()), *self._retries.values()]
        return min((time for time in times if time is not None), default=None)

    def has(self, job: str) -> bool:
        return job in self._jobs

    def time_left(self, job: str, now: float) -> float:
        """Of its `timeout`, which does not count the time in a debugger. It is 0 for a job that is ending."""
        return self._jobs[job].time_left(now) if job in self._jobs else 0

    def handle(self, event: io.Input, now: float) -> list[Effect]:
        effects = self._apply(event, now) + self._each(self._jobs, lambda job: self._advance(job, now))
        self._gpus_are_short = False
        effects += self._each(self._jobs, lambda job: self._admit(job, now))
        if not self._jobs:
            self._retries.clear()
        return effects

    def _each(self, names: Iterable[str], step: Callable[[JobState], list[Effect]]) -> list[Effect]:
        """A fault in the step ends that job alone."""
        effects: list[Effect] = []
        for job in [self._jobs[name] for name in names if name in self._jobs]:
            try:
                effects += step(job)
            except Exception as error:
                name, present = job.plan.id, [each for each, node in self._nodes.items() if node.host]
                del self._jobs[name]
                self._ledger.release(name)
                effects += [io.Send(node, Stop(name, job.number, "SIGKILL")) for node in present]
                effects.append(Done(name, failed(internal_failure(error), job.number)))
        return effects

    def _apply(self, event: io.Input, now: float) -> list[Effect]:
        match event:
            case io.Submitted(plan, is_fed):
                spares = Spares(plan.nodes, self._replacements, self._in_use)
                self._jobs[plan.id] = JobState(plan, self._nodes, self._memory, spares, is_fed, now)
                return self._each([plan.id], lambda job: job.gather(now) + self._place_for(job))
            case io.CancelRequested(name, signal):
                return self._each([name], lambda job: job.cancel(signal))
            case io.StacksRequested(name):
                return self._each([name], lambda job: job.look(now))
            case io.Attended(name):
                return self._each([name], lambda job: job.attend(now))
            case io.Aborted(name, failure):
                return self._each([name], lambda job: job.abort(failure))
            case io.Tick():
                return self._each(self._jobs, lambda job: job.tick(now)) + self._retry_nodes(now)
        return self._from_node(event, now)

    def _from_node(self, event: io.NodeInput, now: float) -> list[Effect]:
        name, node = event.node, self._nodes.get(event.node)
        if node is None or node.order.incarnation != event.incarnation:
            return []
        if isinstance(event, io.NodeUp):
            node.host, node.machine = event.host, event.machine
            del self._misses[name]
        elif isinstance(event, io.NodeDown):
            del self._nodes[name]
            if node.host is None and (effects := self._stop_avoiding(node.order, event.reason)):
                return effects
        concerned = [event.message.job] if isinstance(event, io.Heard) else self._jobs
        effects = self._each(concerned, lambda job: job.hear(event, now))
        if name in self._nodes:
            return effects
        if any(job.needs(name) for job in self._jobs.values()):
            effects.append(self._place(name, alone=True))
        elif any(job.could_use(name) for job in self._jobs.values()):
            self._retries[name] = now + min(_SLOWEST_RETRY, _FIRST_RETRY * 1.5 ** min(20, self._misses[name]))
            self._misses[name] += 1
        return effects

    def _in_use(self) -> set[str]:
        return {name for job in self._jobs.values() for name in job.places}

    def _stop_avoiding(self, refused: io.Place, reason: str) -> list[Effect]:
        """A job has a better chance on a bad host than on none."""
        name, jobs = refused.node, self._jobs.values()
        if not (refused.avoid and any(job.depends_on(name) for job in jobs)):
            return []
        told = [effect for job in jobs if name in job.places for effect in job.take_any_host(reason)]
        return [*told, self._place(name, refused.alone)]

    def _replace_unwanted(self, job: JobState, now: float) -> list[Effect]:
        effects: list[Effect] = []
        while job.unwanted:
            name = job.unwanted.pop()
            if any(name in other.places for other in self._jobs.values() if other is not job):
                effects += job.offer(name, now)  # its agent is needed
            else:
                told = Notice(job.plan.id, f"asking for a node in the place of {self._nodes[name].host}")
                effects += [told, self._place(name, alone=True)]
        return effects

    def _retry_nodes(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        for name in [name for name, due in self._retries.items() if due <= now]:
            del self._retries[name]
            if any(job.could_use(name) for job in self._jobs.values()):
                effects.append(self._place(name, alone=True))
        return effects

    def _advance(self, job: JobState, now: float) -> list[Effect]:
        stage, name = job.stage, job.plan.id
        effects = job.advance(now)
        if isinstance(stage, Attempt) and stage.over:
            self._ledger.release(name)
        if job.outcome:
            del self._jobs[name]
            effects.append(Done(name, job.outcome))
            return effects
        effects += self._replace_unwanted(job, now)
        return effects if job.stage is stage else effects + self._place_for(job)

    def _admit(self, job: JobState, now: float) -> list[Effect]:
        """GPUs go first come, first served, so that a large job is not starved."""
        if (nodes := job.ready_nodes()) is None:
            return []
        gpus: Sequence[Sequence[str]] | None = [()] * len(nodes)
        if any(shares := gpu_shares(job.plan, nodes)):
            gpus = None if self._gpus_are_short else self._ledger.acquire(job.plan.id, nodes, shares)
        if gpus is not None:
            return job.begin(nodes, gpus, now) + self._place_for(job)
        was_told, job.waits_for_gpus, self._gpus_are_short = job.waits_for_gpus, True, True
        return (
            []
            if was_told
            else [Waiting(job.plan.id, "waiting for GPUs that other jobs of this program hold")]
        )

    def _place_for(self, job: JobState) -> list[Effect]:
        names = (
            node.name for node in job.plan.nodes if node.name not in self._nodes and job.needs(node.name)
        )
        return [self._place(name, alone=job.plan.options.fewest_workers is not None) for name in names]

    def _place(self, name: str, alone: bool) -> io.Place:
        self._incarnations += 1
        avoid = (host for job in self._jobs.values() if name in job.places for host in job.bad_hosts())
        order = io.Place(name, self._incarnations, alone, frozenset(avoid))
        self._nodes[name] = Node(order)
        self._retries.pop(name, None)
        return order
