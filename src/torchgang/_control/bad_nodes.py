"""Telling a bad machine from a bug in the user's code.

A bug follows a rank, or strikes anywhere. A bad machine fails with whatever ranks it has. So before one is
blamed for what code could have done, its ranks move, and must do better on another machine.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchgang._control.admission import Node
from torchgang._control.attempt.ranks import Ranks
from torchgang._control.attempt.state import Attempt, Witness
from torchgang._control.plans import JobPlan, NodePlan
from torchgang._protocol.messages import Failure

# No program causes these. Other Xids, such as 13, 31 and 43, can be a kernel's own doing.
_BROKEN = re.compile(
    r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|GPU requires reset"
    r"|Xid( \(\S+\))?:? (48|64|74|79|94|95|119|120)\b"
)
# Mostly a GPU or its driver, but a program can cause them too.
_DOUBTFUL = re.compile(
    r"unspecified launch failure|CUDA (error: )?unknown error|busy or unavailable|system not yet initialized"
    r"|driver initialization failed|[Dd]river/library version mismatch"
)
_HARDWARE, _GPU, _LOSS = "hardware", "gpu", "loss"  # signatures, beside those of plain failures
_HARDWARE_STRIKES, _STRIKES = 2, 3
_CHANCE = 0.05  # that a bug which strikes at random hits one machine so often in a row
_STRIKE_LIFE, _VERDICT_LIFE = 24 * 3600.0, 3600.0


def machine_of(place: NodePlan, node: Node) -> str:
    """A name outlasts a reboot. But a container's name says nothing of where it runs."""
    return _boot(node) if place.resources.image else node.host or ""


def _boot(node: Node) -> str:
    return node.machine.id.partition("net:")[0] if node.machine else ""


@dataclass(frozen=True)
class Verdict:
    """Why a machine is bad."""

    text: str
    signature: str
    hosts: frozenset[str]  # as its agents have called it
    nodes: frozenset[str]  # that were on it
    time: float


@dataclass(frozen=True)
class _Strike:
    machine: str
    signature: str
    rank: int
    ranks: frozenset[int]  # all that the machine had
    time: float


@dataclass
class PoolMemory:
    """What holds whatever code runs, by machine."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    hardware_errors: dict[str, list[float]] = field(default_factory=dict)

    def forget(self, machine: str) -> None:
        self.verdicts.pop(machine, None)
        self.hardware_errors.pop(machine, None)


class Evidence:
    """One job's. Its methods return what the user should be told."""

    def __init__(self, memory: PoolMemory, may_move_ranks: bool) -> None:
        self.verdicts: dict[str, Verdict] = {}  # by machine
        self.culprit: Verdict | None = None  # on the machine at which the latest attempt has failed
        self.is_new = False  # that verdict
        self._memory, self._may_move_ranks = memory, may_move_ranks
        self._strikes: list[_Strike] = []
        self._bugs: set[tuple[str, int | None]] = set()  # signatures, of one rank or of any
        self._suspect: _Strike | None = None  # one more like it, with other ranks, would settle it
        self._machines: dict[str, str] = {}  # of the present attempt's nodes
        self._hosts: dict[str, str] = {}

    def recall(self, now: float) -> None:
        known = self._memory.verdicts.items()
        self.verdicts.update((key, each) for key, each in known if now < each.time + _VERDICT_LIFE)

    def arrange(self, plan: JobPlan, nodes: Mapping[str, Node]) -> tuple[JobPlan, Witness | None, list[str]]:
        """Order an attempt's nodes such that a suspect has other ranks than it last failed with."""
        self._hosts = {place.name: nodes[place.name].host or "" for place in plan.nodes}
        self._machines = {place.name: machine_of(place, nodes[place.name]) for place in plan.nodes}
        boots = Counter(key for key, _ in {(key, _boot(nodes[name])) for name, key in self._machines.items()})
        # Machines that share a name cannot be told apart.
        self._machines = {name: key if boots[key] == 1 else "" for name, key in self._machines.items()}
        suspect = self._suspect
        if suspect is None or not (own := self._nodes_on(suspect.machine)):
            return plan, None, []
        if self._ranks_of(plan, own) & suspect.ranks:
            moved = replace(plan, nodes=_swapped(plan.nodes, own))
        else:
            moved = plan
        if self._ranks_of(moved, own) & suspect.ranks or suspect.rank >= plan.options.workers:
            return plan, None, []
        host, other = self._hosts[min(own)], self._hosts[Ranks(moved).node_of(suspect.rank) or ""]
        told = f"{host} keeps failing. To tell if the code is at fault, rank {suspect.rank} is now on {other}"
        return moved, Witness(suspect.rank, own), [told]

    def weigh(self, attempt: Attempt, now: float) -> list[str]:
        """Learn from an attempt that is over."""
        self.culprit, self.is_new = None, False
        if attempt.has_local_files:  # they may be its checkpoints, which a rank would find nowhere else
            self._may_move_ranks, self._suspect = False, None
        if not (reports := attempt.reports()):
            for machine in self._machines.values():
                self._memory.forget(machine)
            return []
        root = reports[0].failure
        node = next((name for name, failure in attempt.failures if failure is root), None)
        if not (node and attempt.started_at is not None and (signature := _signature(root))):
            return []
        if not (machine := self._machines[node]):
            return []
        ranks = self._ranks_of(attempt.plan, self._nodes_on(machine))
        rank = min(ranks) if root.rank is None else root.rank
        strike = _Strike(machine, signature, rank, ranks, now)
        self._strikes = [each for each in self._strikes if now < each.time + _STRIKE_LIFE]
        is_alone = all(
            self._machines[name] == machine
            for name, each in attempt.failures
            if _signature(each) == signature
        )
        told = self._clear_others(strike, is_alone, self._hosts[node])
        if (
            is_alone
            and machine not in self.verdicts
            and not self._bugs & {(signature, None), (signature, rank)}
        ):
            self._strikes.append(strike)
            if evidence := self._judge(strike, attempt):
                told.append(
                    self._convict(strike, f"{self._hosts[node]} is a bad node: {evidence} ({root.summary})")
                )
        self.culprit = self.verdicts.get(machine)
        return told

    def _clear_others(self, strike: _Strike, is_alone: bool, host: str) -> list[str]:
        """Give up the suspicions and verdicts that this failure speaks against."""
        signature = strike.signature
        others = [
            each for each in self._strikes if each.signature == signature and each.machine != strike.machine
        ]
        if signature in (_HARDWARE, _LOSS):
            # Any machine has these now and then. It is a bug if they follow a rank away from the accused.
            others = [
                each
                for each in others
                if each.rank in strike.ranks and (each.machine in self.verdicts or each is self._suspect)
            ]
            self._bugs.update((signature, rank) for each in others for rank in (each.rank, strike.rank))
        elif others or not is_alone:
            self._bugs.add((signature, None))
            others += [self._suspect] if self._suspect and self._suspect.signature == signature else []
        told = []
        for machine in sorted({each.machine for each in others}):
            if self._suspect and self._suspect.machine == machine:
                self._suspect = None
            if (verdict := self.verdicts.get(machine)) and verdict.signature == signature:
                del self.verdicts[machine]
                self._memory.forget(machine)
                told.append(
                    f"{min(verdict.hosts)} is no bad node after all: {host} has failed in the same way"
                )
        return told

    def _judge(self, strike: _Strike, attempt: Attempt) -> str | None:
        """The evidence against its machine, if that is enough."""
        machine, signature = strike.machine, strike.signature
        if signature == _HARDWARE:
            earlier = self._memory.hardware_errors.get(machine, [])
            times = [time for time in earlier if strike.time < time + _STRIKE_LIFE] + [strike.time]
            self._memory.hardware_errors[machine] = times
            return f"it has had {len(times)} hardware errors" if len(times) >= _HARDWARE_STRIKES else None
        alike = [each for each in self._strikes if each.signature == signature]
        count = sum(each.machine == machine for each in alike)
        suspect, self._suspect = self._suspect, None
        if attempt.witness and suspect and (suspect.machine, suspect.signature) == (machine, signature):
            if signature == _LOSS:
                return f"it was lost {count} times, also with other ranks"
            if attempt.witness.got_further:
                return f"it has failed {count} times in one way, also with other ranks, and no other node has"
            self._bugs.add((signature, None))  # all ranks may fail so, and this machine be the fastest
            return None
        peers = set(self._machines.values()) - {machine}
        # When half of the machines seem bad, the trouble is something else.
        if not (peers and self._may_move_ranks) or len(self.verdicts) >= max(1, len(self._machines) // 2):
            return None
        if signature == _LOSS:
            needed = _STRIKES * (1 + sum(each.machine in peers for each in alike) / len(peers))
        elif signature == _GPU:
            needed = _STRIKES
        else:
            share = len(strike.ranks) / attempt.plan.options.workers
            needed = max(_STRIKES, 1 + math.log(_CHANCE, share))
        self._suspect = strike if count + 1 >= needed else suspect
        return None

    def _convict(self, strike: _Strike, text: str) -> str:
        nodes = self._nodes_on(strike.machine)
        hosts = frozenset(self._hosts[name] for name in nodes)
        self.verdicts[strike.machine] = verdict = Verdict(text, strike.signature, hosts, nodes, strike.time)
        if strike.signature in (_HARDWARE, _GPU, _LOSS):  # other code may not need what it lacks
            self._memory.verdicts[strike.machine] = verdict
        self.is_new = True
        return text

    def _nodes_on(self, machine: str) -> frozenset[str]:
        return frozenset(name for name, each in self._machines.items() if each == machine)

    def _ranks_of(self, plan: JobPlan, nodes: frozenset[str]) -> frozenset[int]:
        on_node = Ranks(plan).on_node
        return frozenset(rank for name in nodes for rank in on_node[name])


def _signature(failure: Failure) -> str | None:
    """What failures of one cause have in common. None for those that say nothing of their node."""
    if failure.kind == "node_lost":
        return _LOSS
    if failure.kind == "hang":
        # One that has an exit code is the time-out of a rank that waited.
        return "hang" if failure.exit_code is None else None
    if failure.secondary or failure.kind not in ("exception", "exit", "signal", "out_of_memory"):
        return None
    messages = (line for line in failure.traceback.splitlines() if not line.startswith(" "))
    text = "\n".join([failure.summary, failure.note, *messages])
    if _BROKEN.search(text):
        return _HARDWARE
    if _DOUBTFUL.search(text):
        return _GPU
    if failure.kind == "out_of_memory":
        return failure.kind
    return re.sub(r"0x\w+|\d+", "0", failure.summary)


def _swapped(nodes: Sequence[NodePlan], own: frozenset[str]) -> tuple[NodePlan, ...]:
    """Each of `own` changes places with an equal node. The last are taken first, so rank 0 seldom moves."""
    order = list(nodes)
    free = [at for at, node in enumerate(nodes) if node.name not in own]
    for at, node in enumerate(nodes):
        equal = (
            to for to in reversed(free) if (nodes[to].role, nodes[to].workers) == (node.role, node.workers)
        )
        if node.name in own and (to := next(equal, None)) is not None:
            free.remove(to)
            order[at], order[to] = order[to], order[at]
    return tuple(order)
