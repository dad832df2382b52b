"""Serving calls. The main thread runs them, and another takes the caller's orders meanwhile."""

import _thread
import contextlib
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import types
from typing import Any

from torchgang._os.sync import SafeEvent
from torchgang._protocol import session as said
from torchgang._protocol.frames import Decoder, frame
from torchgang._protocol.messages import SESSION, Failure, Message, View
from torchgang._serialize import tensors, values
from torchgang._spec.errors import logged
from torchgang._worker import channel as channels
from torchgang._worker import failures, gpu, watch
from torchgang._worker.session import cells, models
from torchgang._worker.session.groups import SessionGroups
from torchgang._worker.session.namespace import RankNamespace
from torchgang._worker.session.pieces import IncomingValue, OutgoingValue
from torchgang._worker.session.rich import RankDisplay
from torchgang._worker.targets import restore

_LONGEST_SHOW = 1.0
_FIXES = {
    values.Unpicklable: " Ask for plain data, such as a state_dict, instead.",
    values.Partial: f" For that part, use to_local(). For the whole, use {tensors.FULL_STATE_DICT}.",
}


def session(backend: str | None, in_notebook: bool) -> None:
    """The target of a session's job."""
    channel = channels.current()
    assert channel is not None
    CallServer(channel, backend, in_notebook).serve()


class _MainWatcher(watch.Watcher):
    def view(self) -> View:
        return self._look(View(self._channel.rank), watch._stack_of(self._main))


class CallServer:
    def __init__(self, channel: channels.Channel, backend: str | None, in_notebook: bool) -> None:
        self._channel, self._write, self._writing = channel, channel.writer(SESSION), threading.RLock()
        self._calls: queue.SimpleQueue[tuple[said.RankCall, IncomingValue] | None] = queue.SimpleQueue()
        self._main, self._watcher = threading.get_ident(), _MainWatcher(channel)
        self._running = self._interrupted = 0  # the latest call that has begun, and that was interrupted
        self._interrupt_waits = False
        self._raised: types.TracebackType | None = None  # for a post-mortem, until the next call
        self._shown = SafeEvent()
        self._names = RankNamespace()
        self._display = RankDisplay(self._show, in_notebook)
        self._groups = SessionGroups(backend)

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)
        _thread.start_new_thread(self._take_orders, ())
        self._send(said.SessionReady())
        while work := self._calls.get():
            self._answer(*work)
            del work

    # The thread that takes orders

    def _take_orders(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        decoder, value, latest = Decoder(), IncomingValue(), 0
        while data := self._channel.inboxes[SESSION].get():
            for order, body in decoder.feed(data):
                match order:
                    case said.ValuePiece(call, piece):
                        value = value.plus(piece, body)
                        self._send(said.PieceTaken(call, piece))
                    case said.RankCall():
                        self._calls.put((order, value.plus(order.piece, body)))
                        value, latest = IncomingValue(), order.call
                    case said.InterruptCall(call):
                        self._interrupt(call)
                        if call > latest:  # the caller has not got as far as sending it, and needs an answer
                            value, latest = IncomingValue(), call
                            self._calls.put((said.RankCall(call, "exec", ""), IncomingValue()))
                    case said.CutGroups() if self._groups.cut():
                        self._interrupt(latest)
                    case said.AskProgress(call):
                        with logged("tell of a call's progress"):
                            self._send(
                                said.RankProgress(call, self._groups.progress(call), self._watcher.view())
                            )
                    case said.RichOutputTaken():
                        self._shown.set()
                    case said.EndSession():
                        self._calls.put(None)
        self._calls.put(None)

    def _interrupt(self, call: int) -> None:
        self._interrupted = call
        signal.pthread_kill(self._main, signal.SIGINT)

    def _interrupt_later(self, call: int) -> None:
        time.sleep(0.02)
        if call == self._running:
            self._interrupt(call)

    # The main thread

    def _on_interrupt(self, number: int, frame: types.FrameType | None) -> None:
        """Only the user's call may be cut short, and not while it is in the middle of a message."""
        codes = []
        while frame:
            codes.append(frame.f_code)
            frame = frame.f_back
        if CallServer._run.__code__ not in codes:
            return
        if CallServer._send_whole.__code__ in codes:
            self._interrupt_waits = True
        elif any(code.co_name == "__del__" for code in codes):  # such as a DataLoader's. It would be ignored
            _thread.start_new_thread(self._interrupt_later, (self._running,))
        else:
            raise KeyboardInterrupt

    def _answer(self, call: said.RankCall, given: IncomingValue) -> None:
        failure: Failure | None = None
        value, self._running, self._interrupt_waits = self._outgoing(call), call.call, False
        self._raised = self._raised if call.action == "debug" else None
        try:
            if call.action == "debug":
                self._run(call, given, value)
            elif call.action == "survey":
                values.Pickler(value.write).write_value(self._groups.survey(call.argument), {})
            elif call.action == "repair":
                self._groups.repair(call.argument)
            else:
                self._groups.begin(call.call)
                self._run(call, given, value)
        except BaseException as error:
            if not self._channel.mine:
                failures.print_as_python_would(error)
                os._exit(failures.exit_code(error))
            # The frames are let go with the error, so a call that ran out of memory holds none.
            failure, value = failures.describe(error, self._channel.rank), self._outgoing(call)
            failures.send_exception(error, value.write)
            if self._channel.assignment.worker.post_mortem and not failure.secondary:
                self._raised = error.__traceback__
        if not self._channel.mine:
            os._exit(0)
        signal.signal(signal.SIGINT, self._on_interrupt)  # trainers leave handlers of their own
        for stream in (sys.stdout, sys.stderr):
            with logged("flush a standard stream"):
                stream.flush()
        answer = said.RankAnswer(call.call, value.piece, failure, self._names.changed_marks())
        self._send(answer, bytes(value.rest))

    def _run(self, call: said.RankCall, given: IncomingValue, value: OutgoingValue) -> None:
        if self._interrupted >= call.call:
            raise KeyboardInterrupt
        result = self._carry_out(call, self._load(call, given) if given else None)
        gpu.synchronize()  # its errors are this call's, and so is the wait for a collective on the GPU
        if self._channel.mine and (call.returning is None or self._channel.rank in call.returning):
            name = call.argument if call.action == "eval" and call.argument.isidentifier() else "result"
            try:
                values.Pickler(value.write).write_value(result, {name: result})
            except values.Unpicklable as error:
                text = f"the value cannot be sent back: {error}.{_FIXES.get(type(error), '')}"
                raise pickle.PicklingError(text) from None

    def _load(self, call: said.RankCall, given: IncomingValue) -> Any:
        before = dict(self._names.main)
        with self._names.borrowing(call.marks):
            _, loaded, _, _, setup = given.load(gpu.own_device_for)
            self._names.main.update(setup.main)
        restore.add(setup)
        if call.action == "assign":
            self._names.main.update(loaded)
            self._names.own(*loaded)
        with logged("compare optimizers with models"):
            models.tell_of_parted_optimizers(before)
        return loaded

    def _carry_out(self, call: said.RankCall, loaded: Any) -> Any:
        for name in call.imports:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        if call.action == "run":
            function, args, kwargs = loaded
            return function(*args, **kwargs)
        if call.action == "assign":
            return None
        if call.action == "debug":
            if not all(failures.is_launchers(each) for each, _ in traceback.walk_tb(self._raised)):
                importlib.import_module("pdb").post_mortem(self._raised)
            return None
        if call.action == "reload":
            name, path, source = call.argument
            return self._names.reload(name, path, source, self._channel.assignment.program.root)
        cell, result = cells.prepare(call.argument, call.action), None
        try:
            if cell.statements:
                exec(cell.statements, self._names.main)
            if cell.expression:
                result = eval(cell.expression, self._names.main)
            if call.action == "cell" and result is not None:
                self._display.display(result)
        finally:
            if call.action == "cell":
                self._display.show_figures()
        return result

    # Any thread

    def _show(self, output: said.RichOutput) -> None:
        """What is printed next takes another way, and must not overtake it."""
        if self._channel.mine:
            self._shown.clear()
            self._send(output)
            self._shown.wait(_LONGEST_SHOW)

    def _outgoing(self, call: said.RankCall) -> OutgoingValue:
        return OutgoingValue(lambda piece, data: self._send(said.ValuePiece(call.call, piece), data))

    def _send(self, message: Message, body: bytes = b"") -> None:
        if self._channel.mine:
            self._send_whole(frame(message, body))
        if self._interrupt_waits and threading.get_ident() == self._main:
            self._interrupt_waits = False
            raise KeyboardInterrupt

    def _send_whole(self, data: bytes) -> None:
        with self._writing, contextlib.suppress(OSError):  # the supervisor may have gone
            self._write(memoryview(data))
