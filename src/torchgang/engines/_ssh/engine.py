from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchgang._control.plans import NodePlan
from torchgang._os.processes import describe_exit
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import NodeRequest, Pool, Release
from torchgang._spec.checks import refuse
from torchgang._spec.errors import PlacementError, UsageError
from torchgang._spec.options import JobOptions
from torchgang.engines._shared.packing import side_by_side
from torchgang.engines._shared.remote import RemoteEngine, python_choices, text_option
from torchgang.engines._ssh import hosts as _hosts

# Nothing here weakens a check. BatchMode turns a prompt, which no one would see, into an error.
_SETTINGS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ConnectTimeout=20",
    "ControlMaster=no",  # the user's own sessions would end with ours. An existing master is still used
    "RemoteCommand=none",
    "ServerAliveInterval=60",
)
_ADVICE = {
    "IDENTIFICATION HAS CHANGED": "Its key is not the known one. Find out why before you update known_hosts",
    "Host key verification failed": "Log in once by hand, to check its key and accept it",
    "Permission denied (": "torchgang cannot type a password or a passphrase: set up a key, or an ssh-agent",
}
_NO_PYTHON = 127
_MEASURE = b"""unset OMP_NUM_THREADS
gpus=$(nvidia-smi -L 2>/dev/null | grep -c ^GPU)
echo torchgang $(nproc) $gpus $(grep MemTotal /proc/meminfo | tr -cd 0-9)
"""


@dataclass(frozen=True)
class SSH(RemoteEngine):
    """Machines that the system's `ssh` can log in to. Each is one node.

    Args:
        hosts: Each as `[USER@]HOST[:PORT] [slots=N]`. Names from the SSH config work.
        hostfile: A file with one such host on each line, instead.
        config: An SSH config file to use in the place of the user's own.
        setup: Bash commands that run on each host first, such as `source venv/bin/activate`.
        python: The hosts' interpreter. Default: the caller's path if it exists there, else `python3`.
        interface: The network interface for training, or several to choose from, with commas.
        ports: The lowest and the highest port that torchgang may listen on.
        scratch: The folder on each host for code and working folders. Default: its temporary folder.
        start_timeout: Seconds to wait for a node.
    """

    hosts: Sequence[str] | str | None = None
    hostfile: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    config: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    setup: str | None = field(default=None, kw_only=True, repr=False)
    _known: tuple[_hosts.Host, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        hostfile, config = text_option("hostfile", self.hostfile), text_option("config", self.config)
        self._settle("setup", text_option("setup", self.setup))
        if (self.hosts is None) == (hostfile is None):
            raise UsageError(
                "SSH needs either hosts or a host file: SSH(hosts=['a', 'b']) or SSH(hostfile='hosts.txt'). "
                "On the command line: -o hosts=a,b or -o hostfile=hosts.txt."
            )
        if hostfile:
            self._settle("_known", _hosts.from_file(hostfile))
        else:
            hosts = self.hosts.split(",") if isinstance(self.hosts, str) else self.hosts
            if not isinstance(hosts, list | tuple):
                refuse("hosts", hosts, "give a list of names, or a file as hostfile=")
            self._settle("hosts", tuple(hosts))
            self._settle("_known", _hosts.from_list(hosts))
        if config:
            self._settle("config", os.path.abspath(os.path.expanduser(config)))
            if not os.path.exists(self.config or ""):
                refuse("config", config, "there is no such file")

    def __repr__(self) -> str:
        return f"SSH(hosts={[host.name for host in self._known]})"

    def default_node_count(self, detach: bool) -> int:
        return len(self._known)

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        if not shutil.which("ssh"):
            raise PlacementError("There is no `ssh` on PATH. Install OpenSSH's client.")
        size = options.workers_per_node
        placed = self._spread(options.workers) if size is None else self._fill(options.node_sizes())
        return tuple(NodePlan(host.name, workers) for host, workers in placed.items() if workers)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        """Each role has an agent of its own on the hosts that it uses."""
        return tuple(
            replace(node, role=role, name=f"{node.name} #{role + 1}" if role else node.name)
            for role, options in enumerate(roles)
            for node in self.plan(options, env)
        )

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[tuple[NodePlan, ...]]:
        """Each takes the hosts that have the most room left."""
        yield (first := self.plan(options, env))
        with concurrent.futures.ThreadPoolExecutor(32) as logins:
            sizes = dict(zip(self._known, logins.map(self._measure, self._known), strict=True))
        each, room = max(node.workers for node in first), dict[str, int]()
        for host, size in sizes.items():
            fit = side_by_side(options, each, *size) if size else 0
            room[host.name] = fit if host.slots is None else min(fit, host.slots // each)
        nodes = first
        while True:
            room.update((node.name, room[node.name] - 1) for node in nodes)
            names = sorted(room, key=lambda name: -room[name])[: len(first)]
            if room[names[-1]] <= 0:
                return
            yield (nodes := tuple(replace(node, name=name) for node, name in zip(first, names, strict=True)))

    def _measure(self, host: _hosts.Host) -> tuple[int, int, int] | None:
        """Its CPUs, GPUs and memory. None if it does not answer."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            said = subprocess.run(
                self._command(host), input=_MEASURE, capture_output=True, timeout=30, start_new_session=True
            )
            if found := re.search(rb"torchgang (\d+) (\d+) (\d+)", said.stdout):
                return int(found[1]), int(found[2]), int(found[3]) << 10
        return None

    def _spread(self, workers: int) -> dict[_hosts.Host, int]:
        if (slots := sum(host.slots or math.inf for host in self._known)) < workers:
            raise PlacementError(
                f"{workers} workers are needed, but the hosts have {slots} slots. "
                "Use fewer workers, add hosts, or raise slots=."
            )
        placed = dict.fromkeys(self._known, 0)
        while workers:
            for host in [host for host in placed if placed[host] != host.slots][:workers]:
                placed[host] += 1
                workers -= 1
        return placed

    def _fill(self, sizes: list[int]) -> dict[_hosts.Host, int]:
        roomy = [host for host in self._known if (host.slots or math.inf) >= sizes[0]]
        if len(roomy) < len(sizes):
            raise PlacementError(
                f"{len(sizes)} nodes of {sizes[0]} workers are needed, but {len(roomy)} of the "
                f"{len(self._known)} hosts can take so many. Add hosts, or change the workers on each node."
            )
        return dict(zip(roomy, sizes, strict=False))

    def open(self) -> Pool:
        return ControlLoop(lambda seats: [self._log_in(seat) for seat in seats], self._patience())

    def _log_in(self, seat: NodeRequest) -> Release:
        from torchgang.engines._shared.piped import PipedAgent

        host = next(host for host in self._known if host.name == seat.node.partition(" ")[0])
        explain = functools.partial(_explain, host.name)
        return PipedAgent(seat, self._command(host), self._script(), self._briefing(), explain).release

    def _command(self, host: _hosts.Host) -> list[str]:
        """The login shell may be of any kind, so all that it gets is one word."""
        command = ["ssh", "-T", "-x", *(f"-o{setting}" for setting in _SETTINGS)]
        command += ["-F", os.fspath(self.config)] if self.config else []
        command += ["-p", str(host.port)] if host.port else []
        return [*command, "--", host.destination, "bash" if self.setup else "sh"]

    def _script(self) -> bytes:
        """One block, so that the shell has read all of it before Python reads what follows."""
        from torchgang.engines._shared.bundle import bundle

        choices = python_choices(self.python, bool(self.setup))
        words = " ".join(map(_quote_path, choices))
        arguments = shlex.join(bundle().arguments("remote-agent", self.scratch))
        missing = shlex.quote(f"there is no {choices[-1]}")
        setup = f"eval {shlex.quote(self.setup or '')} </dev/null >&2 || {{ echo setup failed >&2; exit 1; }}"
        lines = [
            *([setup] if self.setup else []),
            f'for python in {words}; do command -v "$python" >/dev/null && exec "$python" {arguments}; done',
            f"printf '%s\\n' {missing} >&2; exit {_NO_PYTHON}",
        ]
        return os.fsencode("{\n" + "\n".join(lines) + "\n}\n")


def _quote_path(path: str) -> str:
    return '"$HOME"' + shlex.quote(path[1:]) if path.startswith("~/") else shlex.quote(path)


def _explain(host: str, code: int | None, errors: list[str]) -> str:
    said = " ".join(line if line.endswith(".") else f"{line}." for line in errors[-3:]).rstrip(".")
    advice = next((advice for sign, advice in _ADVICE.items() if sign in "\n".join(errors)), None)
    if code == _NO_PYTHON:
        advice = "Name the hosts' interpreter with the engine's `python` option"
    ending = f"ssh {describe_exit(code)}" if code else "its agent ended"
    return f"{host}: " + ". ".join(filter(None, [said if code and said else ending, advice]))
