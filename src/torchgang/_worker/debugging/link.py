"""A paused thread's link to the supervisor, and so to whoever debugs it."""

import _thread
import contextlib
import ctypes
import json
import os
import queue
import signal
import socket
import threading
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING

from torchgang._protocol import stacks
from torchgang._protocol.debugging import LONGEST_TEXT, Order, Reply
from torchgang._protocol.frames import MAX_BODY, Decoder, frame
from torchgang._protocol.messages import DEBUGGER, Chunk, Pause, Paused, Unattended, View, encode
from torchgang._worker.debugging import debuggee

if TYPE_CHECKING:
    from torchgang._worker.debugging.editor import Editor


class PauseLink:
    """It is made by the thread that stops. Another listens, so that a command can be interrupted."""

    def __init__(self, frames: Iterable[tuple[FrameType, int]], after_failure: bool = False) -> None:
        """`frames` has the outermost first, each with its line."""
        self.pid, self.tag = os.getpid(), ""  # the tag of the order that is being carried out
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self.editor: Editor | None = None
        self.is_stepping = self.is_in_command = self.is_closed = self.has_quit = False
        self.thread, self._sending = threading.current_thread(), threading.Lock()
        lines = [(each.f_code.co_filename, line, "") for each, line in frames]
        place = stacks.describe(View(debuggee.rank), lines, whole=False).place
        self._pause = Pause(
            os.urandom(6).hex(), debuggee.rank, place[-100:], self._inside()[:100], after_failure
        )
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # the user may have set a default time-out
        # If the user's code has closed that descriptor, the link ends at once.
        with theirs, contextlib.suppress(OSError):
            if debuggee.has_socket():
                with socket.socket(fileno=os.dup(debuggee.fd)) as door:
                    door.setblocking(True)
                    paused = Paused(debuggee.job, debuggee.attempt, self._pause)
                    socket.send_fds(door, [encode(paused)], [theirs.fileno()])
        _thread.start_new_thread(self._listen, ())

    def send(self, reply: Reply) -> None:
        text = reply.get("text", "")
        *firsts, last = [text[at : at + LONGEST_TEXT] for at in range(0, len(text) or 1, LONGEST_TEXT)]
        parts = [*({"tag": reply["tag"], "text": first} for first in firsts), {**reply, "text": last}]
        chunk = Chunk(debuggee.job, debuggee.attempt, DEBUGGER, debuggee.rank)
        with self._sending, contextlib.suppress(OSError):
            for part in parts:
                self._socket.sendall(frame(chunk, json.dumps(part).encode()))

    def close(self) -> None:
        self.is_closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _inside(self) -> str:
        if self.pid != debuggee.pid:
            return f"child process {self.pid}"
        return "" if self.thread is threading.main_thread() else f"thread {self.thread.name}"

    def _listen(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        decoder = Decoder()
        with contextlib.suppress(OSError):
            while data := self._socket.recv(MAX_BODY):
                for message, body in decoder.feed(data):
                    if isinstance(message, Unattended):
                        self._leave_if_running()
                    elif (order := json.loads(body)).get("to") == self._pause.id:
                        self._take(order)
        self.has_quit |= not self.is_closed  # the job is being stopped
        self.close()
        self._socket.close()
        self.orders.put(Order(do="quit"))
        if self.editor:
            self.editor.close()

    def _leave_if_running(self) -> None:
        is_running = not self.editor.has_stopped if self.editor else self.is_stepping
        if is_running:
            self.close()

    def _take(self, order: Order) -> None:
        if order["do"] == "quit":
            self.has_quit = True
            self.close()
        elif self.editor:
            self.editor.take(order)
        elif order["do"] != "interrupt":
            self.orders.put(order)
        elif self.is_in_command:
            self._interrupt()

    def _interrupt(self) -> None:
        """A signal also ends a sleep, but only the main thread gets those."""
        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_usual and self.thread is threading.main_thread():
            signal.pthread_kill(self.thread.ident or 0, signal.SIGINT)
        else:
            thread, error = ctypes.c_ulong(self.thread.ident or 0), ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
