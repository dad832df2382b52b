from __future__ import annotations

import functools
import itertools
import math
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torchgang._control.plans import NodePlan, Resources
from torchgang._os.devices import memory_size, visible_gpus
from torchgang._os.processes import cpu_count, describe_exit
from torchgang._protocol.messages import Failure
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import NodeRequest, Pool, Release
from torchgang._spec.checks import refuse
from torchgang._spec.errors import PlacementError
from torchgang._spec.options import JobOptions
from torchgang._spec.sizes import parse_size
from torchgang.engines._docker.gpus import PoolGpus
from torchgang.engines._shared.bundle import bundle
from torchgang.engines._shared.cleanup_guard import CleanupGuard
from torchgang.engines._shared.packing import side_by_side
from torchgang.engines._shared.piped import PipedAgent
from torchgang.engines._shared.remote import RemoteEngine, requested_nodes, text_option, words_option

_LABEL = "torchgang.pool"
_KILLED = 137
# Its arguments are the label and the network. A container may still be on its way as it begins.
_REMOVE = """for try in 1 2 3; do
  docker ps --all --quiet --filter "label=$1" | xargs -r docker rm --force
  docker network rm "$2" && exit
  docker network inspect "$2" || exit
  sleep 1
done"""
# NCCL pins its buffers for InfiniBand, and its threads need a larger stack than some daemons give.
_NCCL_LIMITS = ("--ulimit=memlock=-1", "--ulimit=stack=67108864")
_ADVICE = {
    "executable file not found": "Name the image's interpreter with the engine's `python` option",
    "could not select device driver": "Docker needs NVIDIA's container toolkit to hand out GPUs",
    "Unable to find image": "Check the image's name, and `docker login`",
}


@dataclass(frozen=True)
class Docker(RemoteEngine):
    """Containers on a network of their own, through the `docker` command. Each is one node.

    Args:
        image: An image with Python and torch.
        volumes: Each as for `docker run --volume`, such as "/data:/data:ro".
        gpus: The ids of the GPUs to choose from. Default: those that the caller sees.
        shm_size: The size of each container's /dev/shm. Default: half of this machine's memory.
        run_args: More arguments for `docker run`.
        python: The image's interpreter. Default: `python3`.
        start_timeout: Seconds to wait for a container, its image's download included.
    """

    image: str | None = None
    volumes: Sequence[str] | str = field(default=(), kw_only=True)
    gpus: Sequence[str] | str | None = field(default=None, kw_only=True)
    shm_size: int | str | None = field(default=None, kw_only=True)
    run_args: Sequence[str] | str = field(default=(), kw_only=True, repr=False)

    shares_pool: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        text_option("image", self.image)
        for name in ("volumes", "run_args"):
            self._settle(name, words_option(name, getattr(self, name)))
        if self.gpus is not None:
            ids = self.gpus if isinstance(self.gpus, list | tuple) else [self.gpus]
            self._settle("gpus", visible_gpus({"CUDA_VISIBLE_DEVICES": ",".join(map(str, ids))}))
        if self.shm_size is not None and not parse_size("shm_size", self.shm_size):
            refuse("shm_size", self.shm_size, "give a size above 0, or leave it out")

    def __repr__(self) -> str:
        return f"Docker(image={self.image!r})"

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        nodes = requested_nodes(options, options.workers_per_node or options.workers, self.image or "")
        return self._with_devices(nodes, env)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        return self._with_devices(super().plan_app(roles, env), env)

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[tuple[NodePlan, ...]]:
        """By this machine's size, which a remote daemon's may differ from."""
        nodes = self.plan(options, env)
        count = side_by_side(
            replace(options, gpus_per_worker=0), options.workers, cpu_count(), 0, memory_size()
        )
        if each := sum(node.resources.gpus for node in nodes):
            count = min(count, len(self._choices(env)) // each)
        every = self._with_devices(nodes * count, env)
        return (every[first : first + len(nodes)] for first in range(0, len(every), len(nodes)))

    def _choices(self, env: Mapping[str, str]) -> Sequence[str]:
        return visible_gpus(env) if self.gpus is None else self.gpus

    def _with_devices(self, nodes: Sequence[NodePlan], env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        if not (need := sum(node.resources.gpus for node in nodes)):
            return tuple(nodes)
        have = self._choices(env)
        if need > len(have):
            raise PlacementError(
                f"{len(nodes)} containers need {need} GPUs, but there are {len(have)}. Use fewer workers, "
                "a fraction to share a GPU, or name those of another Docker host with Docker(gpus=...)."
            )
        free = iter(have)
        requests = (
            replace(node.resources, devices=(*itertools.islice(free, node.resources.gpus),)) for node in nodes
        )
        return tuple(replace(node, resources=request) for node, request in zip(nodes, requests, strict=True))

    def open(self) -> Pool:
        patience, containers = self._patience(), _Containers(self)
        return ControlLoop(containers.place, patience, containers.remove)

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        pool = f"torchgang-{job[-8:]}"
        commands = [_create_network(pool), *(self._run(pool, node.name, node.resources, 0) for node in nodes)]
        hidden = ([_without_value(*pair) for pair in itertools.pairwise(["", *words])] for words in commands)
        return "".join(f"{bundle().show(words)}\n" for words in hidden)

    def _run(
        self, pool: str, node: str, request: Resources, number: int, limits: Sequence[str] = _NCCL_LIMITS
    ) -> list[str]:
        shared_memory = parse_size("shm_size", self.shm_size or memory_size() // 2)
        devices = ",".join(request.devices)
        options = {
            "name": f"{pool}-{node}" + (f"-{number}" if number else ""),
            "hostname": node,
            "network": pool,
            "network-alias": node,
            # Torch's store asks for this address's name. Offline, Docker's DNS takes 10 s to say no.
            "add-host": "loopback:::ffff:127.0.0.1",
            "label": f"{_LABEL}={pool}",
            "log-driver": "none",  # its streams are the link
            "shm-size": shared_memory,
            "stop-timeout": math.ceil(request.grace) + 5,
            "cpus": request.cpus,
            "memory": request.memory,
            "memory-swap": request.memory,
            "gpus": devices and f'"device={devices}"',
            "entrypoint": self.python or "python3",
        }
        words = [f"--{name}={value}" for name, value in options.items() if value]
        words += limits if devices else ()
        words += [*(f"--volume={volume}" for volume in self.volumes), *self.run_args]
        agent = bundle().arguments("remote-agent", self.scratch)
        return ["docker", "run", "--interactive", *words, "--", request.image or "", *agent]


def _without_value(before: str, word: str) -> str:
    """Of a variable, which may be a secret."""
    if word.startswith("--env=") or (word.startswith("-e") and len(word) > 2):
        return "=".join([*word.split("=")[: 1 + word.startswith("--")], "..."])
    return f"{word.partition('=')[0]}=..." if before in ("-e", "--env") and "=" in word else word


def _create_network(pool: str) -> list[str]:
    return ["docker", "network", "create", f"--label={_LABEL}={pool}", pool]


def _docker(command: Sequence[str], timeout: float | None = 120) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer came in {timeout:g} s")


class _Containers:
    def __init__(self, engine: Docker) -> None:
        self._engine, self._pool = engine, f"torchgang-{os.urandom(4).hex()}"
        self._removal = ["sh", "-c", _REMOVE, "torchgang-remove", f"{_LABEL}={self._pool}", self._pool]
        self._janitor: CleanupGuard | None = None
        self._has_network = False
        self._starts: dict[str, int] = {}
        self._present: set[str | None] = set()
        self._gpus = PoolGpus()
        self._limits: Sequence[str] | None = None  # those that the daemon allows, once that is known

    def place(self, seats: Sequence[NodeRequest]) -> list[Release]:
        if not shutil.which("docker"):
            raise OSError("there is no `docker` on PATH. Install Docker's client")
        self._janitor = self._janitor or CleanupGuard(self._removal)
        if not self._has_network and (made := _docker(_create_network(self._pool))).returncode:
            raise OSError(f"Docker says: {' '.join(made.stderr.split()).rstrip('.')}")
        self._has_network = True
        for image in {seat.resources.image for seat in seats} - self._present:
            self._present.add(image)
            threading.Thread(target=_say_if_absent, args=(image, seats), daemon=True).start()
        if not any(seat.resources.devices for seat in seats):
            return [self._start(seat) for seat in seats]
        starts: list[Future[Release]] = [Future() for _ in seats]
        threading.Thread(target=self._start_with_gpus, args=(seats, starts), daemon=True).start()
        return [functools.partial(_release_if_started, start) for start in starts]

    def remove(self) -> None:
        if self._janitor:
            _docker(self._removal)
            self._janitor.dismiss()
        self._gpus.release()

    def _start_with_gpus(self, seats: Sequence[NodeRequest], starts: Sequence[Future[Release]]) -> None:
        ids = self._gpus.take(
            (gpu for seat in seats for gpu in seat.resources.devices),
            self._engine._choices(os.environ),
            lambda: seats[0].wait("waiting for GPUs that other jobs of this program hold"),
        )
        if ids is None:
            return
        if self._limits is None:
            self._limits = _NCCL_LIMITS if self._allows_limits(seats[0].resources.image or "") else ()
        for seat, start in zip(seats, starts, strict=True):
            request = replace(seat.resources, devices=tuple(ids[gpu] for gpu in seat.resources.devices))
            if start.set_running_or_notify_cancel():
                try:
                    start.set_result(self._start(replace(seat, resources=request)))
                except OSError as error:
                    start.set_result(lambda lost: "")
                    seat.give_up(f"the agent could not be started: {error}")

    def _allows_limits(self, image: str) -> bool:
        """A rootless daemon, or one in a container, cannot raise them. Only a try tells."""
        words = ["--rm", "--network=none", f"--label={_LABEL}={self._pool}", *_NCCL_LIMITS]
        tried = _docker(
            ["docker", "run", *words, "--entrypoint=true", "--", image], self._engine.start_timeout
        )
        return "rlimit" not in tried.stderr

    def _start(self, seat: NodeRequest) -> Release:
        number = self._starts[seat.node] = self._starts.get(seat.node, -1) + 1
        command = self._engine._run(self._pool, seat.node, seat.resources, number, self._limits or ())
        name = next(word for word in command if word.startswith("--name=")).removeprefix("--name=")
        return PipedAgent(
            seat, command, b"", self._engine._briefing(), functools.partial(_explain, name, seat)
        ).release


def _release_if_started(start: Future[Release], lost: bool) -> str | Failure:
    return "" if start.cancel() else start.result()(lost)


def _say_if_absent(image: str, seats: Sequence[NodeRequest]) -> None:
    if _docker(["docker", "image", "inspect", "--format=.", "--", image]).returncode:
        seats[0].wait(f"waiting for Docker to pull {image}")


def _explain(container: str, seat: NodeRequest, code: int | None, errors: list[str]) -> str | Failure:
    if (
        code == _KILLED
        and "true" in _docker(["docker", "inspect", "--format={{.State.OOMKilled}}", container], 5).stdout
    ):
        return Failure("out_of_memory", f"the container {seat.node} was OOMKilled. Raise memory_per_worker")
    errors = [line for line in errors if "docker run --help" not in line]
    if not code or code > 128 or not errors:
        return f"the container {seat.node} {describe_exit(128 - code if code and code > 128 else code or 0)}"
    advice = next((advice for sign, advice in _ADVICE.items() if sign in "\n".join(errors)), None)
    return ". ".join(
        filter(None, [f"{seat.resources.image}: {errors[-1].removeprefix('docker: ').rstrip('.')}", advice])
    )
