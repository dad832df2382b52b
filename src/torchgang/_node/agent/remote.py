"""An agent on another machine than the caller's. It also handles addresses, code and new files."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import socket
import sys
import threading
from dataclasses import replace

from torchgang._node.agent import cache, probe
from torchgang._node.agent.files.exchange import Exchange
from torchgang._node.agent.local import Agent, _Supervised
from torchgang._node.agent.supplies import data
from torchgang._node.agent.supplies.supply import Supply
from torchgang._node.agent.workspace import Workspace
from torchgang._node.bootstrap import read_exactly
from torchgang._node.supervisor import nccl
from torchgang._os import devices, network
from torchgang._os.processes import BOOT, cpu_count
from torchgang._protocol.link import Connection, Pipes, take_stream
from torchgang._protocol.manifests import unpack
from torchgang._protocol.messages import (
    CODE,
    DATA,
    FILES,
    AttemptMessage,
    Chunk,
    Clear,
    Collect,
    Collected,
    Ended,
    Failure,
    FileMessage,
    Hello,
    Machine,
    Message,
    MissingFiles,
    Prepare,
    Probe,
    Probed,
    Ready,
    Start,
    Stop,
    WindowUpdate,
)
from torchgang._protocol.startup import BEATS, AgentSettings, read_sized
from torchgang._version import __version__

_BUNDLE = os.path.dirname(os.path.dirname(BOOT))
_SCRATCH = os.path.dirname(_BUNDLE)


class RemoteAgent(Agent):
    def __init__(self, connection: Connection, settings: AgentSettings, addresses: dict[str, str]) -> None:
        super().__init__(connection)
        self._settings = settings
        self._beacon = probe.open_beacon(self._reactor, addresses, settings.ports)
        self._reached: probe.Problems = {}
        self._files: dict[str, Exchange] = {}  # by job

    def run(self) -> None:
        if self._settings.hosts:
            lifeline = take_stream(0)
            self._reactor.watch(lifeline, functools.partial(self._lose_lifeline, lifeline))
        threading.Thread(target=cache.tidy, args=[_SCRATCH], daemon=True).start()
        super().run()
        for files in self._files.values():
            files.clear(delivered=False)

    def _greet(self) -> None:
        overruled = (
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
            if self._settings.interface
            else ()
        )
        gpus = devices.visible_gpus(os.environ)
        machine = Machine(
            id=_machine_id(),
            python=sys.executable,
            python_version="{}.{}".format(*sys.version_info),
            has_torch=importlib.util.find_spec("torch") is not None,
            cpus=cpu_count(),
            memory=devices.memory_size(),
            gpus=list(gpus),
            variables=[name for name in os.environ if name not in overruled],
            beacon=self._beacon,
            gpu_uuids=devices.uuids(gpus),
            other_gpus=devices.other_gpus(),
        )
        self._controller.send(Hello(__version__, socket.gethostname(), machine))
        # Twice the controller's time-out: a caller stalls more easily than an agent.
        self._controller.beat(self._settings.link_timeout / BEATS, 2 * BEATS)

    def _from_controller(self, message: Message, body: bytes) -> None:
        if not isinstance(message, AttemptMessage):
            super()._from_controller(message, body)
            return
        key, files = (message.job, message.attempt), self._files.get(message.job)
        try:
            if isinstance(message, Probe | Prepare) and self.notice and not self._runs:
                self._leave()  # the job goes on elsewhere
            elif isinstance(message, Probe):
                self._probe(message)
            elif isinstance(message, Prepare):
                super()._from_controller(self._localize(message), body)
            elif files is None:
                if isinstance(message, Collect):
                    self._controller.send(Collected(*key, message.node, last=message.last))
                else:
                    super()._from_controller(message, body)
            elif not self._about_files(files, message, body):
                super()._from_controller(message, body)
        except OSError as error:
            self._refuse(message, Failure("placement", f"its working folder cannot be set up: {error}"))

    def _about_files(self, files: Exchange, message: AttemptMessage, body: bytes) -> bool:
        """Return whether that is all that the message asks for."""
        run = self._runs.get((message.job, message.attempt))
        match message:
            case Collect():
                files.collect(message)
            case FileMessage():
                files.hear(message, body)
            case WindowUpdate() if message.window == FILES:
                files.resume(message.size)
            case Clear():
                self._files.pop(message.job).clear(message.delivered)
                self._leave_if_unused()
            case Stop(signal="SIGKILL") if not run:
                files.hurry()
            case Chunk() if run and message.stream == CODE:
                files.workspace.receive(body)
                self._acknowledge(run, run.receipts.add(message, body, DATA))
            case Start() if run:
                files.start(message)
                return False
            case _:
                files.watch(message)
                return False
        return True

    def _refuse(self, order: AttemptMessage, failure: Failure) -> None:
        self._report(order, failure)
        if run := self._runs.get((order.job, order.attempt)):
            self._close(run)
        else:
            self._controller.send(Ended(order.job, order.attempt))

    def _from_supervisor(self, run: _Supervised, message: Message, body: bytes) -> None:
        pass_on = functools.partial(super()._from_supervisor, run, message, body)
        files = self._files.get(run.order.job)
        if files and isinstance(message, Ready):
            files.when_supplied(lambda: None if run.link.closed else pass_on())
            return
        if files:
            files.watch(message)
        pass_on()

    def _say_ended(self, order: Prepare) -> None:
        if files := self._files.get(order.job):
            key, workspace = (order.job, order.attempt), files.workspace
            files.end(lambda wrote: self._controller.send(Ended(*key, wrote, bool(workspace.local))))
        else:
            super()._say_ended(order)

    def _throttle(self) -> None:
        for files in self._files.values():
            files.resume()
        super()._throttle()

    def _in_use(self) -> bool:
        return super()._in_use() or bool(self._files)

    def _localize(self, order: Prepare) -> Prepare:
        program = order.program
        if order.manifest:
            if order.job not in self._files:
                inputs = [*order.data.sent, *order.data.mapped] if order.data else []
                made = Workspace(_SCRATCH, order.job, unpack(order.manifest), program.cwd, inputs)
                self._files[order.job] = Exchange(
                    order.job, made, self._reactor, self._controller, self._refuse
                )
            program = self._files[order.job].workspace.translate(program)
            self._files[order.job].workspace.expect_contents()
        elif not os.path.isdir(program.cwd):
            raise OSError(f"{program.cwd} does not exist there. code=False needs a shared file system")
        env = {**{name: os.environ[name] for name in order.inherit}, **order.env}
        if self._settings.interface and order.nccl_interface:  # the user has named it, so no file counts
            env.setdefault(nccl.INTERFACE, order.nccl_interface)
        return replace(order, program=program, env=env, inherit=[], manifest="", ports=self._settings.ports)

    def _get_supplies(self, supply: Supply) -> Prepare:
        order = supply.order
        if order.data and not (workspace := self._files[order.job].workspace).has_data:
            data.provide(supply, _SCRATCH, workspace, order.data)
            workspace.has_data = True
        return super()._get_supplies(supply)

    def _begin(self, order: Prepare) -> None:
        if files := self._files.get(order.job):
            # Before the supervisor's Ready, so that the contents get ahead of Start.
            root, wanted = files.workspace.root, files.workspace.wanted
            missing = MissingFiles(order.job, order.attempt, socket.gethostname(), root, wanted)
            files.prepare(order, functools.partial(self._controller.send, missing))
        super()._begin(order)

    def _probe(self, order: Probe) -> None:
        def report(problems: probe.Problems) -> None:
            known = {token: self._reached[token] for token in tokens if token in self._reached}
            self._reached.update({token: found for token, found in problems.items() if "" in found.values()})
            self._controller.send(Probed(order.job, order.attempt, {**known, **problems}))

        tokens = [beacon.token for beacon in order.beacons]
        unknown = [beacon for beacon in order.beacons if beacon.token not in self._reached]
        probe.Prober(self._reactor, unknown, report)

    def _scratch(self) -> str:
        return _SCRATCH

    def _folders_in_use(self) -> list[str]:
        return [
            *super()._folders_in_use(),
            _BUNDLE,
            *(files.workspace.root for files in self._files.values()),
        ]

    def _lose_lifeline(self, fd: int) -> None:
        self._reactor.watch(fd)
        self._leave()


def _machine_id() -> str:
    """The same for processes that share a loopback interface and devices, whatever their host's name."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read().strip() + os.readlink("/proc/self/ns/net") + os.readlink("/proc/self/ns/mnt")
    except OSError:
        return os.urandom(16).hex()


def usable_addresses(interface: str | None) -> dict[str, str]:
    found = network.own_addresses()
    chosen = {
        address: name for address, name in found.items() if not interface or name in interface.split(",")
    }
    if interface and not chosen:
        have = ", ".join(f"{name} ({address})" for address, name in found.items()) or "only loopback"
        sys.exit(f"it has no interface {interface} with an address. It has {have}. Correct `interface`")
    return chosen


def _connect(settings: AgentSettings) -> Connection:
    if not settings.hosts:
        return Pipes(take_stream(0), take_stream(1))
    from torchgang._protocol import tls

    try:
        return tls.dial(settings.hosts, settings.port, settings.identity, settings.number)
    except OSError as error:
        sys.exit(
            f"it cannot reach the controller on port {settings.port}. Tried {error}. "
            "If a firewall is in the way, give an open range as `ports`"
        )


def read_settings() -> AgentSettings:
    return AgentSettings(**json.loads(read_sized(lambda size: read_exactly(0, size))))


def main(args: list[str]) -> None:
    settings = read_settings()
    addresses = usable_addresses(settings.interface)
    try:
        agent = RemoteAgent(_connect(settings), settings, addresses)
    except OSError as error:
        sys.exit(str(error))
    agent.run()
