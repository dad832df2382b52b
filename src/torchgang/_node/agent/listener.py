"""What a scheduler runs on a node. It waits for the controller to dial, and gives it an agent.

It stays when that agent is lost, so that the next one needs no new place in the queue.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import sys
import traceback

from torchgang._node.agent.remote import RemoteAgent, read_settings, usable_addresses
from torchgang._os import process_tree
from torchgang._os.network import own_addresses
from torchgang._protocol.link import Connection
from torchgang._protocol.startup import ANNOUNCEMENT, NUMBER_VARIABLE, UNWANTED, AgentSettings
from torchgang._protocol.tls_listener import TlsListener
from torchgang._worker.stops import NOTICES

_SIGNALS = (*NOTICES, signal.SIGINT, signal.SIGHUP)
_WAIT = 4  # link timeouts
_DISMISSED, _NOTIFIED = 70, 71  # an agent's exit codes


class _Listener:
    def __init__(self, settings: AgentSettings, number: int) -> None:
        self._settings, self._number = settings, number
        self._addresses = usable_addresses(settings.interface)
        self._arrivals: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()
        self._agent: int | None = None
        self._signal = 0

    def run(self) -> int:
        process_tree.adopt_orphans()
        for number in _SIGNALS:
            signal.signal(number, self._pass_on)
        while connection := self._wait_for_controller():
            code = self._serve(connection)
            if code == _DISMISSED:
                return 0
            if code == _NOTIFIED or self._signal:
                break
        else:
            if not self._signal:
                print("no controller has come for this node", file=sys.stderr)
                return UNWANTED
        return 128 + (self._signal or signal.SIGTERM)

    def announce(self, **facts: object) -> None:
        text = json.dumps({"number": self._number, "host": socket.gethostname(), **facts})
        with contextlib.suppress(OSError):
            os.write(1, f"\n{ANNOUNCEMENT}{text}\n".encode())

    def _pass_on(self, number: int, frame: object) -> None:
        self._signal = number
        self._arrivals.put(None)
        process_tree.send([self._agent] if self._agent else [], number)

    def _wait_for_controller(self) -> Connection | None:
        settings = self._settings
        ports = [settings.port] * 2 if settings.port else settings.ports
        listener = TlsListener(settings.identity, ports, [self._arrivals.put], self._number)
        self.announce(port=listener.port, addresses=list(own_addresses()))
        try:
            return self._arrivals.get(timeout=_WAIT * settings.link_timeout)
        except queue.Empty:
            return None
        finally:
            listener.close()
            listener.thread.join()

    def _serve(self, connection: Connection) -> int:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        listener, self._agent = os.getpid(), os.fork()
        if not self._agent:
            os._exit(self._be_agent(connection, listener))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        connection.close()
        while (ended := os.wait())[0] != self._agent:
            pass
        self._agent = None
        process_tree.send(process_tree.descendants(), signal.SIGKILL)
        return os.waitstatus_to_exitcode(ended[1])

    def _be_agent(self, connection: Connection, listener: int) -> int:
        try:
            process_tree.die_with(listener)
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            agent = RemoteAgent(connection, self._settings, self._addresses)
            agent.run()
        except BaseException:
            traceback.print_exc()
            return 1
        return _DISMISSED if agent.dismissed else _NOTIFIED if agent.notice else 0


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
