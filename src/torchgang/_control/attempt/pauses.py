"""The threads of an attempt that stand in a debugger, and how long they wait for someone to come."""

import math
from collections.abc import Container, Iterable

from torchgang._control.interface import Effect, Send
from torchgang._control.plans import JobPlan
from torchgang._protocol.events import Notice, PauseBegan, PauseEnded
from torchgang._protocol.messages import Failure, Pause, Unattended

_QUIET_TIME = 2.0  # a caller at a terminal has come by then, and needs no advice
_LAST_CALL = 5.0  # for a pause to say that its thread runs on
_LONGEST_SILENCE = 5.0  # of a debugger that is still there, however short the time-out


def headline(pause: Pause) -> str:
    return f"rank {pause.rank} has {where(pause)}"


def where(pause: Pause) -> str:
    inside = f" in {pause.inside}" if pause.inside else ""
    return f"{'failed' if pause.after_failure else 'stopped'} at {pause.place}{inside}"


class Pauses:
    """True while there is any."""

    def __init__(self, plan: JobPlan, attempt: int) -> None:
        self._plan, self._attempt, self._timeout = plan, attempt, plan.debug_timeout or 0
        self._open: dict[str, Pause] = {}
        self._offered: dict[str, tuple[Pause, float]] = {}  # by ranks that have failed, and when
        self._asks_at = self._checks_at = self._expires_at = math.inf
        self._ended_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self._open)

    @property
    def deadline(self) -> float | None:
        return min(self._asks_at, self._checks_at, self._expires_at) if self._open else None

    def time_since(self, now: float) -> float:
        return 0 if self._open else now - self._ended_at

    def of_ranks(self, ranks: Container[int]) -> list[str]:
        pauses = (*self._open.values(), *(pause for pause, _ in self._offered.values()))
        return [pause.id for pause in pauses if pause.rank in ranks]

    def begin(self, pause: Pause, now: float) -> list[Effect]:
        if not pause.after_failure:
            return self._open_one(pause, now)
        self._offered[pause.id] = pause, now
        return []

    def open_post_mortem(self, root: Failure) -> list[Effect]:
        offers = [name for name, (pause, _) in self._offered.items() if pause.rank == root.rank]
        return self._open_one(*self._offered.pop(offers[0])) if offers else []

    def end(self, ids: Iterable[str], now: float) -> list[Effect]:
        effects: list[Effect] = []
        for name in ids:
            self._offered.pop(name, None)
            if self._open.pop(name, None):
                self._ended_at = now
                effects.append(PauseEnded(self._plan.id, name))
        return effects

    def end_all(self) -> list[Effect]:
        return self.end([*self._open, *self._offered], math.inf)

    def attend(self, now: float) -> None:
        self._asks_at = self._expires_at = math.inf
        self._checks_at = now + max(self._timeout, _LONGEST_SILENCE)

    def tick(self, nodes: Iterable[str], now: float) -> list[Effect]:
        """For when the deadline has come. Nothing means that the wait is over."""
        if now >= self._asks_at:
            return self._ask_for_help()
        if now >= self._checks_at:
            self._checks_at, self._expires_at = math.inf, now + min(_LAST_CALL, self._timeout)
            return [Send(node, Unattended(self._plan.id, self._attempt)) for node in nodes]
        return []

    def failure(self) -> Failure | None:
        """For when no one has come. A rank that has failed already has the better story."""
        waiting = [pause for pause in self._open.values() if not pause.after_failure]
        return self.failure_at(waiting[0]) if waiting else None

    def failure_at(self, pause: Pause) -> Failure:
        why = f"and no debugger came in {self._timeout:g} s (TORCHGANG_DEBUG_TIMEOUT)"
        if self._plan.debug_timeout is None:
            why = "but its engine has no live link to a running job, so no debugger can reach it"
        note = "With PYTHONBREAKPOINT=0, breakpoint() does nothing."
        return Failure("breakpoint", f"{where(pause)}, {why}", pause.rank, note=note)

    def _open_one(self, pause: Pause, now: float) -> list[Effect]:
        if not self._open:
            self._asks_at, self._checks_at = now + min(_QUIET_TIME, self._timeout / 2), now + self._timeout
            self._expires_at = math.inf
        self._open[pause.id] = pause
        return [PauseBegan(self._plan.id, self._attempt, pause)]

    def _ask_for_help(self) -> list[Effect]:
        self._asks_at, job = math.inf, self._plan.id
        text = f"{headline(next(iter(self._open.values())))}. `torchgang debug {job}` opens pdb there"
        return [Notice(job, f"{text}. The job ends if no one comes in {self._timeout:g} s")]
