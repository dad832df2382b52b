"""Taking one call at a time to a session's ranks, and leaving them fit for the next however it ends."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import IO, Any

from torchgang._client import launcher
from torchgang._client.debugging import terminal
from torchgang._client.display import status_line
from torchgang._client.display.folding import FoldingConsole
from torchgang._client.request import JobRequest
from torchgang._client.session import stalls
from torchgang._client.session.inbox import RankState, SessionInbox
from torchgang._control.hangs import name_ranks
from torchgang._protocol import session as said
from torchgang._protocol.events import Report
from torchgang._protocol.frames import frame
from torchgang._protocol.messages import SESSION, Message
from torchgang._records import results
from torchgang._records.explain import explain
from torchgang._serialize import tensors
from torchgang._spec.errors import CallFailed, Error, UsageError, logged
from torchgang._worker.session.pieces import IncomingValue

_GRACE = 0.25  # for ranks to end a failed call by themselves, before their collectives are made to fail
_ASK_EVERY = 0.5
_TELL_AFTER = 5.0
_MOST_NAMES = 12


class SessionCalls:
    """For one thread at a time. An interrupt may come anywhere, so the next call finishes what it has cut."""

    def __init__(self, request: JobRequest) -> None:
        self._display = FoldingConsole(labels=request.options.workers > 1)
        self._inbox = SessionInbox(self._display)
        self._options = request.options
        self.ranks: list[RankState] = []  # those whose variables the user knows
        self.end = ""  # why no more calls can be made
        self._call, self._called = 0, list[RankState]()
        self._unsettled = 0  # the user's call after which the ranks are not yet fit for another
        self._repairs = 0
        self.job = launcher.start(replace(request, display=self._display, subscribers=[self._inbox]))
        self._inbox.write = self.job.write

    def prepare(self) -> None:
        """Wait until the ranks can take a call."""
        if self.end:
            raise UsageError(f"This session {self.end}. Start another with gang.session().")
        self.job.status()  # refuses in a forked process
        self._raise_if_lost()
        if not self.ranks:
            self._wait_until_ready()
        if self._unsettled:
            self._give_up()

    def call(self, ranks: Sequence[int], call: said.RankCall, payload: IO[bytes] | None = None) -> list[Any]:
        """Returns the values of the ranks that send theirs."""
        try:
            self._unsettled = self._call + 1
            self._send(call, [self.ranks[rank] for rank in ranks], payload)
            failure = self._wait_for_answers(interrupted=False)
        except Error:
            raise
        except BaseException:
            self._give_up()
            raise
        finally:
            self._display.close()
        if failure:
            self._debug(failure)
            self._repair()
            raise failure
        self._unsettled = 0
        wanted = [state for state in self._called if call.returning is None or state.rank in call.returning]
        return list(map(self._take_result, wanted))

    def close(self, gently: bool) -> None:
        ranks, self.end = self.ranks, self.end or "has been closed"
        try:
            if gently and ranks and not self._unsettled and ranks is self._inbox.ranks:
                self._write(ranks, said.EndSession())

                def have_left() -> bool:
                    return all(state.has_left for state in ranks)

                # Not for ever, as a thread of the user's may never end.
                patience = max(self._options.grace_period, _TELL_AFTER)
                self._follow(
                    lambda: have_left() or self.job.ended or self._inbox.ranks is not ranks, patience
                )
                if have_left():
                    self.job.wait()
        finally:
            self.job.cancel()
        self.job.follow(None)

    # One call

    def _write(self, ranks: Iterable[RankState], message: Message, body: bytes = b"") -> None:
        data, attempt = frame(message, body), self._inbox.attempt
        if self.ranks is self._inbox.ranks:
            for state in ranks:
                self.job.write(attempt, state.rank, SESSION, data)

    def _send(self, call: said.RankCall, ranks: list[RankState], payload: IO[bytes] | None = None) -> None:
        self._call, self._called = self._call + 1, ranks
        piece, body = 0, b""
        if payload:
            payload.seek(0)
            body = payload.read(said.PIECE)
            while following := payload.read(said.PIECE):
                self._write(ranks, said.ValuePiece(self._call, piece), body)
                if piece >= said.PIECES_AHEAD:
                    self._wait_until_taken(piece - said.PIECES_AHEAD)
                piece, body = piece + 1, following
        self._write(ranks, replace(call, call=self._call, piece=piece), body)

    def _wait_until_taken(self, piece: int) -> None:
        self._wait(lambda: all(state.taken >= (self._call, piece) for state in self._called))

    def _running(self) -> list[int]:
        return [state.rank for state in self._called if state.answer.call < self._call]

    def _failed(self) -> list[RankState]:
        """The root cause first."""
        found = [
            (state.answer.failure.secondary, state.answered_at, state.rank)
            for state in self._called
            if state.answer.call == self._call and state.answer.failure
        ]
        return [self.ranks[rank] for *_, rank in sorted(found)]

    def _wait_for_answers(self, interrupted: bool) -> CallFailed | None:
        def have_answered() -> bool:
            return not self._running()

        stall = None
        while not (interrupted or stall or self._wait(lambda: have_answered() or self._failed(), _ASK_EVERY)):
            stall = self._find_stall()
        if not self._wait(have_answered, 0 if stall else _GRACE):
            self._write(self.ranks, said.CutGroups())
            if not self._wait(have_answered, _TELL_AFTER):
                self._tell_of_waiting(interrupted)
                self._wait(have_answered)
        if stall:
            text = f"{stall[1]}. A collective needs all the ranks of its group."
            return CallFailed(text, kind="hang", rank=stall[0], host=self.job.hosts.get(stall[0]))
        return None if interrupted else self._failure()

    def _find_stall(self) -> tuple[int, str] | None:
        if len(running := self._running()) == len(self.ranks):
            return None
        for state in self.ranks:
            state.progress = None
        self._write(self.ranks, said.AskProgress(self._call))
        self._wait(lambda: all(state.progress for state in self.ranks) or not self._running(), _ASK_EVERY)
        found = {s.rank: s.progress for s in self.ranks if s.progress and s.progress.call == self._call}
        if len(found) < len(self.ranks) or running != self._running() or not running:
            return None
        return stalls.find_stall(found, running, [state.rank for state in self._called])

    def _tell_of_waiting(self, interrupted: bool) -> None:
        running = name_ranks(self._running())
        if interrupted or not (failed := self._failed()):
            self.job.tell(
                f"waiting for {running} to stop. Another interrupt ends this wait, and the next call takes "
                "it up again. Closing the session stops the ranks at once"
            )
        elif failure := failed[0].answer.failure:
            self.job.tell(
                f"rank {failure.rank} {failure.summary}. The call goes on in {running}, until an interrupt"
            )

    def _failure(self) -> CallFailed | None:
        if not (failed := self._failed()):
            return None
        reports = [Report(s.answer.failure, self.job.hosts.get(s.rank)) for s in failed if s.answer.failure]
        root = reports[0]
        text = explain(reports, len(self.ranks), None)
        error = CallFailed(text, kind=root.failure.kind, rank=root.failure.rank, host=root.host)
        with logged("load a rank's exception"):
            if isinstance(cause := failed[0].value.load(lambda _: "cpu"), BaseException):
                error.__cause__ = cause
        if error.__cause__ is None and root.failure.kind != "exit":
            summary = root.failure.summary.removeprefix("raised ")
            error.__cause__ = RuntimeError(f"{summary} (the exception itself cannot be loaded here)")
        return error

    def _take_result(self, state: RankState) -> Any:
        value, state.value, device = state.value, IncomingValue(), self._options.map_location
        try:
            return value.load(lambda saved_on: device or tensors.where_it_was(saved_on))
        except Exception as error:
            text = f"The value of rank {state.rank} cannot be loaded here: {type(error).__name__}: {error}."
            if isinstance(error, ImportError | AttributeError):
                text += " Its classes must be importable in the caller too."
            raise CallFailed(text, rank=state.rank, host=self.job.hosts.get(state.rank)) from error

    # After a call that has failed

    def _debug(self, failure: CallFailed) -> None:
        """Only with someone at the prompt, as a pause that no one attends would end the session."""
        if not (self._options.post_mortem and self.job.prompts and failure.kind == "exception"):
            return
        with terminal.taken() as has_user:
            if not has_user:
                return
        self.job.tell(str(failure).partition("\n")[0])
        self._send(said.RankCall(0, "debug", returning=[]), self._failed()[:1])
        while self._running():
            self._wait(lambda: not self._running(), _ASK_EVERY)

    def _give_up(self) -> None:
        self._write(self._called, said.InterruptCall(self._call))
        self._wait_for_answers(interrupted=True)
        self._repair()

    def _repair(self) -> None:
        try:
            self._send(said.RankCall(0, "survey", self._unsettled), self.ranks)
            if not (failure := self._wait_for_answers(interrupted=False)):
                surveys = list(map(self._take_result, self.ranks))
                if plan := stalls.plan_repair(surveys, self._repairs):
                    self._repairs += plan.reconnects
                    self._send(said.RankCall(0, "repair", plan), self.ranks)
                    failure = self._wait_for_answers(interrupted=False)
            if failure:
                self.job.tell(f"the process groups could not be repaired: {failure}")
                self.job.follow(0)
            self._unsettled = 0
        finally:
            self._display.close()

    # Waiting

    def _wait_until_ready(self) -> None:
        inbox, job = self._inbox, self.job
        live = status_line.Live(job.record, job.status, self._display.status)
        try:
            while not self.ranks:
                self._wait(lambda: inbox.ranks and all(state.is_ready for state in inbox.ranks), live=live)
                ranks = inbox.ranks  # they may have failed since
                if all(state.is_ready for state in ranks):
                    self.ranks = ranks
        finally:
            self._display.close()
            with contextlib.suppress(Error, OSError):
                live.close()

    def _wait(
        self, condition: Callable[[], object], timeout: float = math.inf, live: status_line.Live | None = None
    ) -> bool:
        is_met = self._follow(lambda: self._is_lost() or condition(), timeout, live)
        self._raise_if_lost()
        return is_met

    def _follow(
        self, condition: Callable[[], object], timeout: float, live: status_line.Live | None = None
    ) -> bool:
        """Show the output until the condition is met, and all that came before that."""
        inbox, job, deadline = self._inbox, self.job, time.monotonic() + timeout
        while True:
            events, is_met, outputs = inbox.events, bool(condition()), inbox.outputs
            job.follow(0, live)
            while job.has_output and self._display.outputs < outputs:
                job.follow(0, live)
            if is_met or (left := deadline - time.monotonic()) <= 0:
                return is_met
            if not job.has_output:
                pause = min(left, self._display.pause, _GRACE if live else math.inf)
                inbox.changed.wait_for(lambda seen=events: inbox.events != seen, pause)  # type: ignore[misc]

    def _is_lost(self) -> bool:
        has_restarted = bool(self.ranks) and self.ranks is not self._inbox.ranks
        return self.job.ended or has_restarted or any(state.has_left for state in self.ranks)

    def _raise_if_lost(self) -> None:
        if not self._is_lost():
            return
        if self.end:  # another thread has closed it
            raise UsageError(f"This session {self.end}.")
        ranks, job, failure = self.ranks, self.job, self._inbox.last_failure
        lost = _lost_variables(ranks)
        if not job.ended and ranks is not self._inbox.ranks and failure:
            self.ranks, self._called, self._unsettled = [], [], 0
            root = failure.reports[0]
            text = f"{explain(failure.reports, len(ranks), None)}\n\nAll ranks start again.{lost}"
            raise CallFailed(text, kind="restart", rank=root.failure.rank, host=root.host)
        self.end = "has ended"
        if not job.ended:
            rank = next(state.rank for state in ranks if state.has_left)
            self.close(gently=False)
            text = f"rank {rank} exited with code 0\n\nThe session has ended.{lost}"
            raise CallFailed(text, kind="exit", rank=rank, host=job.hosts.get(rank))
        job.wait()
        try:
            results.raise_unless_succeeded(job.record)
        except Error as error:
            if ranks:
                self.end = "has ended: " + str(error).partition("\n")[0].rstrip(".")
                error.args = (f"{error}\n\nThe session has ended.{lost}",)
            raise
        raise CallFailed(f"All ranks exited with code 0\n\nThe session has ended.{lost}", kind="exit", rank=0)


def _lost_variables(ranks: Sequence[RankState]) -> str:
    own = {name: None for state in ranks for name, mark in state.marks.items() if mark == said.OWN}
    if not (names := [name for name in own if not name.startswith("_")]):
        return ""
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f" These variables are lost: {', '.join(names[-_MOST_NAMES:])}{more}."
