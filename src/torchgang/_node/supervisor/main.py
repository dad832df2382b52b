"""The supervisor: the parent of one attempt's workers on one node.

Every process that the attempt starts stays below its supervisor, so jobs that share an agent are
cleaned up apart. And as the supervisor is a process of its own, it can still do that when the agent
or the fork server has been killed.
"""

from __future__ import annotations

import functools
import os
import signal
import socket
import struct
import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, NoReturn

from torchgang._node.supervisor.launch import Launch, start_worker
from torchgang._node.supervisor.loads import Loads
from torchgang._node.supervisor.memory import MemoryWatch
from torchgang._node.supervisor.nccl import WatchdogLines
from torchgang._node.supervisor.output import Relay, open_stream
from torchgang._node.supervisor.sampling import Sampler
from torchgang._node.supervisor.stopping import Stopper, Worker
from torchgang._node.supervisor.store import Store
from torchgang._os import process_tree
from torchgang._os.processes import describe_exit
from torchgang._os.reactor import Reactor
from torchgang._protocol.link import Link, socket_pair
from torchgang._protocol.messages import (
    CHECKPOINT,
    DATA,
    INTERRUPT,
    OUTPUT,
    STDERR,
    STDOUT,
    TABLES,
    WINDOW,
    Assignment,
    Chunk,
    Counted,
    CountStops,
    Ended,
    Failed,
    Failure,
    Finished,
    Load,
    Loaded,
    Message,
    Poll,
    Polled,
    Preemption,
    Prepare,
    Ready,
    Release,
    Remark,
    Saved,
    Start,
    Started,
    Stop,
    StopAt,
    UsesCuda,
    WindowUpdate,
    WorkerPlan,
)
from torchgang._worker.stops import NOTICES

_UNKILLABLE_AFTER = 30.0


class Supervisor:
    _order: Prepare
    _stopper: Stopper

    def __init__(self, fd: int, preloaded: Mapping[str, str] | None, remark: str) -> None:
        """`preloaded` is None outside a fork server, else the variables that its imports have set."""
        self._preloaded, self._remark = preloaded, remark
        self._library_fds = process_tree.open_descriptors() - {fd}
        self._reactor = Reactor()
        self._agent = Link(
            self._reactor, socket.socket(fileno=fd), self._from_agent, self._orphaned, self._drained
        )
        self._payload = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._tables: IO[bytes] | None = None
        self._pulses, self._pulse_fd = os.pipe()
        self._store: Store | None = None
        self._alive: dict[int, Worker] = {}
        self._channels: dict[int, Link] = {}
        self._relays: list[Relay] = []
        self._workers: list[Worker] = []
        self._memory = MemoryWatch()
        self._watchdog = WatchdogLines()
        self._census = Sampler(self._reactor, self._workers, self._alive, self._agent.send)
        self._loads = Loads(self._agent.send, self._tell)
        self._in_flight = {OUTPUT: 0, DATA: 0}
        self._started = self._released = self._closing = self._ended = False

    def run(self) -> None:
        process_tree.adopt_orphans()
        self._reactor.on_signal(signal.SIGCHLD, self._reap)
        self._reactor.watch(self._pulses, self._read_pulses)
        self._reactor.run()

    def _from_agent(self, message: Message, body: bytes) -> None:
        try:
            if isinstance(message, Prepare):
                self._prepare(message)
            elif isinstance(message, Stop):
                self._stopper.interrupted |= message.signal == INTERRUPT
                self._stop(signal.SIGTERM if message.signal == INTERRUPT else signal.Signals[message.signal])
            elif isinstance(message, Release):
                self._release()
            elif self._ended:
                pass  # the stop order has overtaken the payload
            elif isinstance(message, WindowUpdate):
                self._in_flight[message.window] -= message.size
                self._relays = self._relays[1:] + self._relays[:1]  # so that each is read first in its turn
                self._throttle()
            elif isinstance(message, Chunk) and message.stream == TABLES:
                self._store_tables(body)
            elif isinstance(message, Chunk):
                (self._loads if message.stream == CHECKPOINT else self._payload).write(body)
            elif isinstance(message, Start):
                self._start(message.workers)
            else:
                self._pass_down(message)
        except OSError as error:
            self._fail(Failure("placement", str(error)))
            self._stop(signal.SIGKILL)

    def _store_tables(self, data: bytes) -> None:
        try:
            self._tables = self._tables or tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
            self._tables.write(data)
            self._tables.flush()
        except OSError as error:
            where = f"{tempfile.gettempdir()} ({error.strerror})"
            raise OSError(f"its shards do not fit into {where}. Set TMPDIR there to a larger disk") from None

    def _pass_down(self, message: Message) -> None:
        python = self._order.program.kind != "executable"
        if isinstance(message, Loaded):
            self._loads.loaded(message)
        elif isinstance(message, Saved):
            self._tell(message.rank, message)
        elif isinstance(message, CountStops) and not python:
            for worker in self._alive.values():
                self._agent.send(Counted(message.job, message.attempt, worker.rank, 0))
        elif isinstance(message, CountStops | StopAt | Poll):
            for channel in self._channels.values() if python else ():
                if channel.flushed or not isinstance(message, Poll):
                    channel.send(message)
            if isinstance(message, Poll):
                self._memory.forget_old_kills()
                self._census.begin(message, python)

    def _tell(self, rank: int, message: Message) -> None:
        for pid, worker in self._alive.items():
            if worker.rank == rank:
                self._channels[pid].send(message)

    def _prepare(self, order: Prepare) -> None:
        self._order = order
        if self._remark:
            self._agent.send(Remark(order.job, order.attempt, self._remark))
        for number in NOTICES:
            notice = Preemption(order.job, order.attempt, number.name)
            self._reactor.on_signal(number, functools.partial(self._agent.send, notice))
        self._stopper = Stopper(self._reactor, self._alive, order.grace, order.program.kind != "executable")
        if order.store_host is not None:
            self._store = Store(order.store_host, order.store_port, order.ports)
        self._agent.send(Ready(order.job, order.attempt, os.getpid(), self._store.port if self._store else 0))

    def _start(self, workers: list[WorkerPlan]) -> None:
        self._started = True
        self._payload.flush()
        for plan in workers:
            self._start_worker(plan)
        if self._store:
            self._store.serve_in_child() if self._preloaded is None else self._store.serve_here()
        ranks = [worker.rank for worker in self._alive.values()]
        self._agent.send(
            Started(self._order.job, self._order.attempt, ranks, list(self._alive), socket.gethostname())
        )

    def _start_worker(self, plan: WorkerPlan) -> None:
        order, warm = self._order, self._preloaded is not None
        names = [STDOUT] if order.terminal.merged else [STDOUT, STDERR]
        streams = [open_stream(name, order.terminal) for name in names]
        ours, theirs = socket_pair()
        dump = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the process)
        fds = self._payload.fileno(), self._pulse_fd, dump.fileno()
        tables = f"/proc/{os.getpid()}/fd/{self._tables.fileno()}" if self._tables else ""
        assignment = Assignment(order.job, order.attempt, order.program, plan, *fds, tables)
        env = {**(self._preloaded or {}), **order.env, **plan.env}
        launch = Launch(
            assignment, env, streams[0][1], streams[-1][1], theirs.fileno(), self._library_fds, warm
        )
        with theirs:
            pid = start_worker(launch)
        for name, (our_end, their_end) in zip(names, streams, strict=True):
            os.close(their_end)
            chunk = Chunk(order.job, order.attempt, name, plan.rank)
            self._relays.append(
                Relay(self._reactor, our_end, functools.partial(self._relay, chunk), order.window)
            )
        worker = self._alive[pid] = Worker(plan.rank, pid, dump, errors=self._relays[-1])
        self._workers.append(worker)
        worker.warn = lambda name: self._tell(plan.rank, Stop(order.job, order.attempt, name))
        self._channels[pid] = Link(
            self._reactor, ours, functools.partial(self._from_worker, worker), lambda: None
        )
        if not warm:
            self._channels[pid].send(assignment)

    def _from_worker(self, worker: Worker, message: Message, body: bytes) -> None:
        if isinstance(message, Failed):
            worker.failed = True
            self._fail(self._memory.explain(replace(message.failure, late=bool(worker.signals_sent))))
        elif isinstance(message, Polled):
            self._census.answer(message)
        elif isinstance(message, UsesCuda):
            worker.uses_cuda = True
        elif isinstance(message, Load):
            self._loads.ask(message)
        elif isinstance(message, Preemption) and worker.signals_sent:
            pass  # the signal was ours
        else:
            worker.finished |= isinstance(message, Finished)
            self._forward(message, body)

    def _relay(self, chunk: Chunk, data: bytes) -> None:
        self._forward(chunk, data, OUTPUT)
        self._watchdog.read_output(chunk.rank, data)
        if warning := self._memory.read_output(data):
            self._agent.send(Remark(chunk.job, chunk.attempt, f"rank {chunk.rank}: {warning}"))

    def _forward(self, message: Message, body: bytes = b"", window: str = DATA) -> None:
        self._in_flight[window] += len(body)
        self._agent.send(message, body)
        if self._is_full(window):
            self._throttle()

    def _is_full(self, window: str) -> bool:
        """Without an agent all goes nowhere, but a worker must not block on it."""
        size = self._order.window if window == OUTPUT else WINDOW
        waits = self._in_flight[window] >= size and not self._agent.closed
        return waits or self._agent.congested

    def _fail(self, failure: Failure) -> None:
        self._agent.send(Failed(self._order.job, self._order.attempt, failure))

    def _throttle(self) -> None:
        for relay in self._relays:
            relay.pause(self._is_full(OUTPUT))
        for channel in self._channels.values():
            channel.pause(self._is_full(DATA))

    def _drained(self) -> None:
        self._throttle()
        self._exit_if_done()

    def _read_pulses(self) -> None:
        for (pid,) in struct.iter_unpack("i", os.read(self._pulses, 4096)):
            if pid in self._alive:
                self._alive[pid].responsive = True

    def _release(self) -> None:
        for channel in self._channels.values():
            channel.send(Release(self._order.job, self._order.attempt))
        self._released = True
        self._reap()

    def _stop(self, number: int) -> None:
        self._stopper.stop(number)
        if self._store:
            self._store.expect_end()
        self._started = True
        self._release()

    def _orphaned(self) -> None:
        if not self._started or self._ended:
            self._reactor.stop()
        else:
            self._throttle()
            # An agent that leaves in good order has sent Stop. After any other, a new attempt is near.
            abrupt = self._order.replaceable and not self._stopper.begun
            self._stop(signal.SIGKILL if abrupt else signal.SIGTERM)

    def _reap(self) -> None:
        if not self._started or self._ended:
            return
        peaks: dict[int, int] = {}
        ended, children_left = process_tree.reap(peaks)
        for pid, code in ended.items():
            if worker := self._alive.pop(pid, None):
                self._worker_ended(worker, code, peaks[pid])
            elif self._store and pid == self._store.pid and not self._store.child_ended(code):
                self._fail(Failure("node_lost", f"the process that served the store {describe_exit(code)}"))
        if children_left:
            self._stopper.sweep()
        # Other nodes may still need the store.
        if self._alive or (self._store and not self._released):
            return
        if not self._closing:
            self._closing = True
            if self._store:
                self._store.close()
            if children_left:
                self._stopper.end_leftovers()
                self._reactor.later(self._order.grace + _UNKILLABLE_AFTER, self._end)
        if not children_left:
            self._end()

    def _worker_ended(self, worker: Worker, code: int, peak: int) -> None:
        channel = self._channels.pop(worker.pid)
        channel.drain()
        channel.close()
        if worker.failed or -code in worker.signals_sent:
            return
        if code:
            kind = "signal" if code < 0 else "exit"
            # A SIGKILL is no reaction to our signal, but one from outside that was slow to show.
            late = bool(worker.signals_sent) and code != -signal.SIGKILL
            failure = Failure(kind, describe_exit(code), worker.rank, exit_code=code, late=late)
            if code == -signal.SIGABRT:
                worker.errors.drain()  # its last lines say why
            self._fail(self._watchdog.explain(self._memory.explain(failure, peak)))
        elif not worker.finished:
            worker.finished = True
            self._forward(Finished(self._order.job, self._order.attempt, worker.rank))

    def _end(self) -> None:
        self._ended = True
        for relay in self._relays:
            relay.drain()
        self._agent.send(Ended(self._order.job, self._order.attempt))
        self._exit_if_done()

    def _exit_if_done(self) -> None:
        if self._ended and self._agent.flushed:
            self._reactor.stop()


def run(fd: int, preloaded: Mapping[str, str] | None = None, remark: str = "") -> NoReturn:
    try:
        os.set_inheritable(fd, False)
        Supervisor(fd, preloaded, remark).run()
    except BaseException:
        traceback.print_exc()
        process_tree.send(process_tree.descendants(), signal.SIGKILL)
        os._exit(1)
    os._exit(0)


def main(args: list[str]) -> None:
    os.setsid()
    run(int(args[0]))
