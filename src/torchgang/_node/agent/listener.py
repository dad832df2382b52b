"""What a scheduler runs on a node. It waits for the controller to dial, and gives it an agent.

It stays when that agent is lost, so that the next one needs no new place in the queue. It also keeps the
agent's link while the controller is away, so that the workers go on.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import sys
import time
import traceback

from torchgang._node.agent.remote import RemoteAgent, read_settings, usable_addresses
from torchgang._os import process_tree
from torchgang._os.network import own_addresses
from torchgang._protocol.link import Connection, PatientSocket, socket_pair
from torchgang._protocol.messages import StillStoring
from torchgang._protocol.redial import GREETING, WELCOME, receive
from torchgang._protocol.resumable import Resumable
from torchgang._protocol.startup import ANNOUNCEMENT, BEATS, NUMBER_VARIABLE, AgentSettings
from torchgang._protocol.tls_listener import TlsListener
from torchgang._worker.stops import NOTICES

_SIGNALS = (*NOTICES, signal.SIGINT, signal.SIGHUP)
_WAIT = 4  # link timeouts, at least, for a controller to come
_REDIAL_TIME = 3.0  # after which a controller whose connection has closed is taken for dead
_LOOK = 0.5  # at the clock, and for a signal that another thread has got
_LAST_WORDS = 5.0  # for those of an agent to reach the controller
_DISMISSED, _NOTIFIED, _FORSAKEN = 70, 71, 72  # an agent's exit codes


class _PatientAgent(RemoteAgent):
    def _greet(self) -> None:
        super()._greet()
        self._keep_saves()

    def _keep_saves(self) -> None:
        """A supervisor would take a controller that is away for storage that hangs, and give its saves up."""
        for key, run in self._runs.items():
            if run.ready and self._controller.is_silent:
                run.link.send(StillStoring(*key))
        self._reactor.later(self._settings.link_timeout / BEATS, self._keep_saves)


class _Listener:
    def __init__(self, settings: AgentSettings, number: int) -> None:
        self._settings, self._number = settings, number
        self._patience = max(settings.patience, _WAIT * settings.link_timeout)
        self._addresses = usable_addresses(settings.interface)
        self._arrivals: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()  # None only wakes
        self._agent: int | None = None
        self._signal = 0
        self._stream: Resumable | None = None
        self._token = b""
        self._cut_at: float | None = None
        self._is_forsaken = False

    def run(self) -> int:
        process_tree.adopt_orphans()
        for number in _SIGNALS:
            signal.signal(number, self._pass_on)
        signal.signal(signal.SIGCHLD, lambda *_: self._arrivals.put(None))
        while (code := self._serve()) != _DISMISSED:
            if code == _NOTIFIED or self._signal:
                return 128 + (self._signal or signal.SIGTERM)
            if code == _FORSAKEN or self._is_forsaken:
                print("its controller has stayed away (TORCHGANG_CALLER_TIMEOUT)", file=sys.stderr)
                return self._settings.unwanted_code
        return 0

    def announce(self, **facts: object) -> None:
        text = json.dumps({"number": self._number, "host": socket.gethostname(), **facts})
        with contextlib.suppress(OSError):
            os.write(1, f"\n{ANNOUNCEMENT}{text}\n".encode())

    def _pass_on(self, number: int, frame: object) -> None:
        self._signal = number
        self._arrivals.put(None)
        process_tree.send([self._agent] if self._agent else [], number)

    def _serve(self) -> int:
        """Run one agent if a controller comes in time, and return its exit code."""
        settings, local = self._settings, self._fork_agent()  # before there is any thread
        ports = [settings.port + settings.port_step * self._number] * 2 if settings.port else settings.ports
        listener = TlsListener(settings.identity, ports, [self._arrivals.put], self._number, stays=True)
        self.announce(port=listener.port, addresses=list(own_addresses()))
        self._stream, self._cut_at, self._is_forsaken = None, time.monotonic(), False
        while (code := process_tree.reap()[0].get(self._agent or 0)) is None:
            self._attend(local)
        self._agent = None
        process_tree.send(process_tree.descendants(), signal.SIGKILL)
        if self._stream:
            self._stream.ended.wait(_LAST_WORDS if self._cut_at is None else 0)
            self._stream.close()
            self._stream.ended.wait()
        local.close()
        listener.close()
        listener.thread.join()
        while not self._arrivals.empty():
            if late := self._arrivals.get():
                late.close()
        return code

    def _attend(self, local: socket.socket) -> None:
        """Wait for one thing to happen."""
        if self._stream:
            wait = self._patience if self._settings.relayed and not self._signal else _REDIAL_TIME
        else:
            wait = 0 if self._signal else self._patience
        if (cut_at := self._cut_at) is not None and time.monotonic() >= cut_at + wait:
            self._is_forsaken = True
            (self._stream or local).close()
        with contextlib.suppress(queue.Empty):
            if connection := self._arrivals.get(timeout=_LOOK):
                with contextlib.suppress(OSError):
                    if self._admit(connection, local):
                        return
                connection.close()

    def _admit(self, connection: Connection, local: socket.socket) -> bool:
        is_new, token = GREETING.unpack(receive(connection, GREETING.size))
        if self._is_forsaken or (self._stream and self._stream.ended.is_set()):
            return False
        if self._stream and is_new:  # the controller has given this agent up, and will dial again
            process_tree.send([self._agent] if self._agent else [], signal.SIGKILL)
            self._stream.close()
            return False
        if not is_new and not (self._stream and token == self._token):
            return False
        connection.send(memoryview(WELCOME.pack(socket.gethostname().encode())))
        if not self._stream:
            local.send(b".")
            # The agent gives up on a silent controller before the stream would.
            self._stream, self._token = Resumable(local, 2 * self._patience, self._on_cut), token
        self._cut_at = None
        self._stream.attach(connection, then=self._on_attached)
        return True

    def _on_cut(self) -> None:
        self._cut_at = time.monotonic()

    def _on_attached(self) -> None:
        self._cut_at = None  # the connection before may have closed only just now

    def _fork_agent(self) -> socket.socket:
        ours, theirs = socket_pair()
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        listener, self._agent = os.getpid(), os.fork()
        if not self._agent:
            ours.close()
            os._exit(self._be_agent(theirs, listener))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        theirs.close()
        return ours

    def _be_agent(self, plain: socket.socket, listener: int) -> int:
        try:
            process_tree.die_with(listener)
            for number in (*_SIGNALS, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            if not plain.recv(1):  # a controller has come
                return _FORSAKEN
            connection = PatientSocket(plain, self._settings.patience)
            agent = _PatientAgent(connection, self._settings, self._addresses)
            agent.run()
        except BaseException:
            traceback.print_exc()
            return 1
        if agent.dismissed or agent.notice:
            return _DISMISSED if agent.dismissed else _NOTIFIED
        return _FORSAKEN if connection.has_given_up else 0


def main(args: list[str]) -> None:
    settings = read_settings()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # Such as "SLURM_PROCID+2": the scheduler numbers the nodes of each role from 0.
    variable, _, offset = os.environ.pop(NUMBER_VARIABLE).partition("+")
    listener = _Listener(settings, int(os.environ[variable]) + int(offset))
    try:
        code = listener.run()
    except OSError as error:
        sys.exit(str(error))
    listener.announce(left=code)
    os._exit(code)
