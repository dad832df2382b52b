"""What is known of a job so far. The controller's thread writes it, and the user's threads read it."""

from __future__ import annotations

import functools
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from torchgang._control.plans import JobPlan, Outcome, Report
from torchgang._control.restarts import RESIZE
from torchgang._os.files import write_at
from torchgang._os.sync import Notifier
from torchgang._protocol import measures
from torchgang._protocol.messages import (
    EXCEPTION,
    METRICS,
    RESULT,
    TIMELINE,
    Chunk,
    Collected,
    Failed,
    Failure,
    Finished,
    MissingFiles,
    Output,
    Started,
)
from torchgang._records.explain import explain
from torchgang._records.feed import NOTICE, TRACEBACK, Feed, Piece
from torchgang._records.outputs import Outputs
from torchgang._records.rank_log import RankLog
from torchgang._records.record import Record
from torchgang._runtime.placement import Pool
from torchgang._spec.options import State, Status, show_size
from torchgang._tracking.trackers import Trackers

_LONGEST_LOOK = 30.0


def add_to_history(record: Record, attempt: int, kind: str, explanation: str) -> None:
    """For an attempt that another will follow."""
    record.facts["history"] = [*record.facts.get("history", ()), [attempt, explanation.partition("\n")[0]]]
    record.facts["endings"] = [*record.facts.get("endings", ()), kind]


class OwnedJob:
    def __init__(
        self,
        plan: JobPlan,
        record: Record,
        pool: Pool,
        left_out: dict[str, str],
        on_news: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_news` is called after new output, and at the end."""
        self._on_news = on_news
        self.plan = plan
        self.record = record
        self.status = Status(State.PENDING, plan.first_attempt)
        self.pids: dict[int, int] = {}
        self.hosts: dict[int, str] = {}
        self.endings: dict[int | None, Failure | None] = {}  # of the ranks whose code has ended, well or not
        self.outcome: Outcome | None = None
        self.outputs = Outputs(plan, record)
        self.trackers = Trackers()
        self._unwritten: dict[Path, OSError] = {}
        self._notices = RankLog(record.notices)
        self._stacks: tuple[int, str | None] = 0, None  # how many answers there were, and the latest
        self._pool = pool
        self._left_out = left_out
        self._lock, self._changed = threading.RLock(), Notifier()
        self._feed = Feed(plan.most_log_bytes)
        self._ends = {path: _size(path) for path in (record.metrics, record.timeline)}
        self._room = {"output": plan.most_log_bytes, METRICS: plan.most_log_bytes}
        self._logs: dict[int, RankLog] = {}
        self._logs_are_whole = True
        self._sizes: dict[Path, int] = {}

    # For the user's threads

    @property
    def ended(self) -> bool:
        return self.outcome is not None

    def cancel(self, signal: str = "SIGTERM") -> None:
        """Safe in a signal handler."""
        if self.outcome is None:
            self._pool.cancel(self.plan.id, signal)

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        self._changed.wait_for(lambda: self.outcome or condition(), timeout)

    def wait_until_done(self) -> None:
        self.wait_for(lambda: False)

    def wait_for_output(self, timeout: float | None) -> None:
        self.wait_for(lambda: self._feed, timeout)

    def take_output(self) -> tuple[list[Piece], bool]:
        """The next output, and whether it is the last."""
        with self._lock:
            return self._feed.take(), self.outcome is not None and not self._feed

    def stacks(self) -> str | None:
        answers = self._stacks[0]
        if self.outcome is None:
            self._pool.look(self.plan.id)
        self.wait_for(lambda: self._stacks[0] > answers, _LONGEST_LOOK)
        stacks = self._stacks[1] if self._stacks[0] > answers else None
        for root in self.outputs.roots:
            stacks = stacks and stacks.replace(root + "/", "/")
        return stacks

    # For the controller's thread

    def waiting(self, reason: str) -> None:
        self._set(Status(State.PENDING, self.status.attempt, reason))
        self.tell(reason)

    def began(self, attempt: int, workers: int) -> None:
        self.record.facts["sizes"] = {**self.record.facts.get("sizes", {}), str(attempt): workers}

    def seen(self, stacks: str | None) -> None:
        self._stacks = self._stacks[0] + 1, stacks
        self._changed.ring()

    def started(self, message: Started) -> None:
        self.pids.update(zip(message.ranks, message.pids, strict=True))
        self.hosts.update(dict.fromkeys(message.ranks, message.host))
        self._set(Status(State.RUNNING, message.attempt))
        self._changed.ring()
        for rank in message.ranks:
            self._log(rank).write("", b"")

    def rank_ended(self, message: Finished | Failed) -> None:
        if isinstance(message, Failed):
            self.endings[message.failure.rank] = message.failure
        else:
            self.endings[message.rank] = None
        self._changed.ring()

    def chunk(self, message: Chunk, body: bytes) -> None:
        if message.stream == RESULT:
            self._append(self.record.result(message.rank), body)
        elif message.stream == EXCEPTION:
            self._append(self.record.exception(message.attempt, message.rank), body)
        elif message.stream == METRICS:
            if self._has_room(METRICS, body):
                self._add_lines(self.record.metrics, body)
            self.trackers.log(measures.parse(body))
            self._show(message.rank, METRICS, body)
        elif message.stream == TIMELINE:
            self._add_lines(self.record.timeline, body)
        else:
            if self._has_room("output", body):
                self._log(message.rank).write(message.stream, body)
            else:
                self._log(message.rank).skip(body)
            self._show(message.rank, message.stream, body)

    def retrying(self, failed: Outcome, plan: str) -> None:
        text = self._close_attempt(failed)
        kind = failed.reports[0].failure.kind
        add_to_history(self.record, failed.attempt, kind, text)
        if kind != RESIZE:
            self.tell(text)
        self.tell(plan)
        shutil.rmtree(self.record.results, ignore_errors=True)
        self._close_logs()
        self.endings = {}
        self._sizes, self._unwritten, self.pids, self.record.in_memory = {}, {}, {}, {}
        self._set(Status(State.RUNNING, failed.attempt + 1))

    def settled(self, message: MissingFiles) -> None:
        self.outputs.settled(message)

    def output(self, message: Output, body: bytes) -> None:
        self.outputs.receive(message, body)

    def collected(self, message: Collected) -> bool:
        return self.outputs.collected(message)

    def done(self, outcome: Outcome) -> None:
        try:
            self._conclude(outcome)
        finally:
            with self._lock:
                self.record.facts.update(state=outcome.state.value, attempt=outcome.attempt, reason=None)
                self.status = self.record.status
                self.trackers.close(outcome.state.value, self.status.reason or "")
                self.outcome = outcome
            self._changed.ring()
            self._on_news()

    def _conclude(self, outcome: Outcome) -> None:
        failure = None
        if outcome.state is not State.FAILED and self.record.checkpoints.exists():
            self.tell(f"the job's checkpoints stay in {self.record.checkpoints} until you delete them")
        for notice in self.outputs.conclude(outcome.state is State.SUCCEEDED):
            self.tell(notice)
        if outcome.state is State.FAILED:
            root = outcome.reports[0]
            failure = {
                "kind": root.failure.kind,
                "rank": root.failure.rank,
                "role": self._role_of(root.failure.rank),
                "host": root.host,
                "exit_code": root.failure.exit_code,
                "summary": root.failure.summary,
                "text": self._close_attempt(outcome),
            }
        if outcome.state is not State.SUCCEEDED:
            shutil.rmtree(self.record.results, ignore_errors=True)
        self._close_logs()
        results = {rank: self.record.result(rank) for rank in range(self.plan.returning)}
        folder = self.record.folder
        self.record.update(
            history=self.record.facts.get("history", []),
            state=outcome.state.value,
            attempt=outcome.attempt,
            reason=None,
            ended=time.time(),
            failure=failure,
            returning=self.plan.returning,
            returned=[rank for rank, path in results.items() if path in self._sizes],
            unsaved={
                str(rank): str(self._unwritten[path])
                for rank, path in results.items()
                if path in self._unwritten
            },
            outputs=[
                str(path.relative_to(folder) if path.is_relative_to(folder) else path)
                for path in self.outputs.paths
            ],
        )
        self.record.unlock()

    def _set(self, status: Status) -> None:
        if status != self.status:
            self.record.update(state=status.state.value, attempt=status.attempt, reason=status.reason)
            self.status = status

    def _role_of(self, rank: int | None) -> str | None:
        if not self.plan.roles:
            return self.plan.role_of(self.plan.nodes[0]).name
        return self.record.role_of(rank) or None

    def _close_logs(self) -> None:
        for log in self._logs.values():
            log.close()
        self._logs = {}

    def _close_attempt(self, failed: Outcome) -> str:
        rank = failed.reports[0].failure.rank
        log = None if rank is None else self.record.log(failed.attempt, rank)
        text = self._explain(failed.reports, log)
        for failure in (report.failure for report in failed.reports):
            if failure.rank is not None and failure.traceback:
                traceback = failure.traceback.encode(errors="replace")
                self._log(failure.rank).conclude(traceback)
                self._show(failure.rank, TRACEBACK, traceback)
        return text

    def _explain(self, reports: tuple[Report, ...], log: Path | None) -> str:
        plan, workers = self.plan, self.record.workers()
        rank = reports[0].failure.rank
        name, end = self.record.name_of(rank), b"" if rank is None else self._log(rank).unwritten_end
        if not plan.remote:
            return explain(reports, workers, log, name=name, unwritten=end)
        from torchgang._records import hints

        roots = self.outputs.roots
        localize = functools.partial(hints.as_on_the_caller, roots=roots)
        text = explain(reports, workers, log, localize, name, end)
        hint = (
            hints.hint(text, plan, reports[0], self._left_out, roots)
            if log and reports[0].failure.kind != "hang"
            else ""
        )
        return "\n\n".join(filter(None, [localize(text), hint]))

    def tell(self, text: str) -> None:
        line = f"torchgang: {text}\n".encode(errors="replace")
        self._notices.write("", line)
        self._show(0, NOTICE, line)

    def _log(self, rank: int) -> RankLog:
        if rank not in self._logs:
            self._logs[rank] = RankLog(self.record.log(self.status.attempt, rank), self._cannot_write)
        return self._logs[rank]

    def _cannot_write(self, error: OSError) -> None:
        if self._logs_are_whole:
            self._logs_are_whole = False
            self.tell(f"the job goes on, but its logs in {self.record.logs} have gaps: {error.strerror}")

    def _has_room(self, kind: str, data: bytes) -> bool:
        had_room, self._room[kind] = self._room[kind] >= 0, self._room[kind] - len(data)
        if had_room and self._room[kind] < 0:
            limit = show_size(self.plan.most_log_bytes)
            self.tell(
                f"the job goes on, but its record takes no more than {limit} of {kind} (TORCHGANG_MAX_LOGS)"
            )
        return self._room[kind] >= 0

    def _add_lines(self, path: Path, data: bytes) -> None:
        try:
            write_at(path, self._ends[path], data)
            self._ends[path] += len(data)
        except OSError as error:
            self._cannot_write(error)

    def _append(self, path: Path, data: bytes) -> None:
        """What the disk has no room for is kept in memory, where this process can still load it."""
        offset = self._sizes.get(path, 0)
        self._sizes[path] = offset + len(data)
        try:
            if path not in self._unwritten:
                write_at(path, offset, data)
        except OSError as error:
            self._unwritten[path] = error
            self.record.move_to_memory(path, offset)
        if file := self.record.in_memory.get(path):
            try:
                file.write(data)
                file.flush()
            except OSError:
                del self.record.in_memory[path]

    def _show(self, rank: int, stream: str, data: bytes) -> None:
        with self._lock:
            self._feed.put(Piece(self.status.attempt, rank, stream, data))
        self._changed.ring()
        self._on_news()


def _size(path: Path) -> int:
    """An earlier head may have begun the file."""
    try:
        return path.stat().st_size
    except OSError:
        return 0
