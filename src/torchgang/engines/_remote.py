"""The base of all engines for other machines."""

import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchgang._control.gpus import gpus_needed
from torchgang._control.interface import Replacements
from torchgang._control.plans import NodePlan, Resources
from torchgang._protocol.messages import Failure
from torchgang._protocol.startup import LINK_TIMEOUT, AgentSettings
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import NodeRequest, Placer, Pool, Release, Timeouts
from torchgang._spec.checks import positive
from torchgang._spec.errors import UsageError, log_error
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import setting
from torchgang.engines._base import Engine, Nodes
from torchgang.engines._options import option, path, port_range, text


@dataclass(frozen=True, kw_only=True)
class RemoteEngine(Engine):
    """An engine whose nodes get torchgang and the user's code from the caller.

    Args:
        python: The nodes' interpreter.
        interface: The network interface for training, or several to choose from, with commas.
        ports: The lowest and the highest port that torchgang may listen on.
        scratch: The folder on each node for code and working folders. Default: its temporary folder.
        start_timeout: Seconds to wait for a node.
    """

    python: str | None = option(check=path)
    interface: str | None = option(check=text)
    ports: Sequence[int] | str | None = option(check=port_range)
    scratch: str | None = option(check=path)
    start_timeout: float = option(600.0, positive)

    def open(self) -> Pool:
        return self.open_pool(lambda requests: [self._start_or_give_up(request) for request in requests])

    def open_pool(self, place: Placer, close: Callable[[], object] = lambda: None) -> Pool:
        """Make a pool, for an engine that overrides `open`.

        `place` gets the nodes that are needed together, and returns a `Release` for each.
        `close` frees what the agents have shared, when the pool ends.
        """
        return ControlLoop(place, self.timeouts(), close, replacements=self._replacements())

    def agent_command(self, python: str | None = None) -> list[str]:
        """Return the command that a node must run. Its standard input and output are the link."""
        from torchgang.engines._shared.bundle import bundle

        return [python or self.python or "python3", *bundle().arguments("remote-agent", self.scratch)]

    def pipe_agent(
        self,
        request: NodeRequest,
        command: Sequence[str],
        *,
        script: bytes = b"",
        env: Mapping[str, str] | None = None,
        explain: Callable[[int | None, list[str]], str | Failure] | None = None,
        is_passing: Callable[[list[str]], bool] | None = None,
    ) -> Release:
        """Run a command on this machine that leads to `agent_command` on a node, and answer the request.

        Args:
            script: The command's first input, such as a line for a shell.
            env: The command's environment. Default: the caller's.
            explain: Turns its exit code, if it has one, and its last lines of errors into a reason.
            is_passing: Tells by those lines if a command that did not reach the node is worth another try.
        """
        from torchgang.engines._shared.piped import PipedAgent

        return PipedAgent(request, command, script, self.agent_settings(), explain, env, is_passing).release

    def agent_settings(self) -> AgentSettings:
        """Return what each agent is told as it starts."""
        ports = None if self.ports is None else list(map(int, self.ports))
        return AgentSettings(self.timeouts().link, self.interface, ports)

    def timeouts(self) -> Timeouts:
        """Return the seconds that agents get to start, and to stay silent."""
        if (link := setting("TORCHGANG_LINK_TIMEOUT", LINK_TIMEOUT)) < 1:
            raise UsageError(f"TORCHGANG_LINK_TIMEOUT={link:g}: give a number of seconds, 1 or more.")
        return Timeouts(self.start_timeout, link)

    def rejoin_timeout(self) -> float:
        return self.start_timeout

    def _replacements(self) -> Replacements:
        return Replacements(heeds_avoid=True)

    def _start_or_give_up(self, request: NodeRequest) -> Release:
        """One node's trouble must not lose what frees the others."""
        try:
            return self.start_agent(request)
        except Exception as error:
            log_error("start an agent")
            request.give_up(f"the agent could not be started: {str(error).rstrip('.')}")
            return lambda lost: ""


def requested_nodes(options: JobOptions, size: int, image: str | None = None) -> Nodes:
    """Plan `node-0`, `node-1`, ... with `size` workers each. A smaller last one asks for as much."""
    size = min(size, options.workers)
    resources = Resources(
        cpus=options.cpus_per_worker and round(options.cpus_per_worker * size, 3),
        gpus=gpus_needed(size, options.gpus_per_worker or 0),
        memory=(options.memory_per_worker or 0) * size or None,
        image=image,
        grace=options.grace_period,
        elastic=options.fewest_workers is not None,
        gpu_part=part if (part := round(size * (options.gpus_per_worker or 0), 4)) < 1 else 0,
    )
    return tuple(
        NodePlan(f"node-{number}", min(size, options.workers - first), resources=resources)
        for number, first in enumerate(range(0, options.workers, size))
    )


def python_choices(python: str | None, has_setup: bool) -> list[str]:
    """List the interpreters that a node tries, in order."""
    return [python] if python else ["python3"] if has_setup else [sys.executable, "python3"]


def quote_path(path: str) -> str:
    """Quote a path for another machine's shell, where `~/` is the home folder."""
    return '"$HOME"' + shlex.quote(path[1:]) if path.startswith("~/") else shlex.quote(path)
