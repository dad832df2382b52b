import functools
import itertools
import math
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, replace

from torchgang._os.devices import memory_size, visible_gpus
from torchgang._os.processes import cpu_count, describe_exit
from torchgang._protocol.messages import Failure
from torchgang._spec.checks import refuse
from torchgang._spec.errors import PlacementError
from torchgang._spec.sizes import parse_size
from torchgang.engines import (
    JobOptions,
    NodePlan,
    NodeRequest,
    Nodes,
    Pool,
    Release,
    RemoteEngine,
    Resources,
    option,
    requested_nodes,
)
from torchgang.engines._docker.gpus import PoolGpus
from torchgang.engines._options import text, words
from torchgang.engines._shared.bundle import bundle
from torchgang.engines._shared.cleanup_guard import CleanupGuard
from torchgang.engines._shared.packing import side_by_side
from torchgang.engines._shared.reasons import with_advice

_LABEL = "torchgang.pool"
_KILLED = 137
# Its arguments are the label, the network and the client. A container may still be on its way as it begins.
_REMOVE = """for try in 1 2 3; do
  "$3" ps --all --quiet --filter "label=$1" | xargs -r "$3" rm --force
  "$3" network rm "$2" && exit
  "$3" network inspect "$2" || exit
  sleep 1
done"""
# NCCL pins its buffers for InfiniBand, and its threads need a larger stack than some daemons give.
_LIMITS = ("--ulimit=memlock=-1", "--ulimit=stack=67108864")
_ADVICE = {
    "executable file not found": "Name the image's interpreter with the engine's `python` option",
    "could not select device driver": "Docker needs NVIDIA's container toolkit to hand out GPUs",
    "nvidia.com/gpu": "For GPUs, Podman needs NVIDIA's container toolkit and `nvidia-ctk cdi generate`",
    "Unable to find image": "Check the image's name, and `docker login`",
}


def _gpu_ids(name: str, value: object) -> Sequence[str] | None:
    ids = value if isinstance(value, list | tuple) else [value]
    return None if value is None else visible_gpus({"CUDA_VISIBLE_DEVICES": ",".join(map(str, ids))})


def _size(name: str, value: object) -> object:
    if value is not None and not parse_size(name, value):
        refuse(name, value, "give a size above 0, or leave it out")
    return value


@dataclass(frozen=True)
class Docker(RemoteEngine):
    """Containers on a network of their own, through `docker`, or else `podman`. Each is one node.

    Args:
        image: An image with Python and torch.
        volumes: Each as for `docker run --volume`, such as "/data:/data:ro".
        gpus: The ids of the GPUs to choose from. Default: those that the caller sees.
        shm_size: The size of each container's /dev/shm. Default: half of this machine's memory.
        run_args: More arguments for `docker run`. A `--network` replaces the containers' own.
        python: The image's interpreter. Default: `python3`.
        start_timeout: Seconds to wait for a container, its image's download included.
    """

    image: str | None = option(check=text, shown=True)
    _: KW_ONLY
    volumes: Sequence[str] | str = option((), words)
    gpus: Sequence[str] | str | None = option(check=_gpu_ids)
    shm_size: int | str | None = option(check=_size)
    run_args: Sequence[str] | str = option((), words)

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> Nodes:
        nodes = requested_nodes(options, options.workers_per_node or options.workers, self.image or "")
        return self._with_devices(nodes, env)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> Nodes:
        return self._with_devices(super().plan_app(roles, env), env)

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[Nodes]:
        """Plan by this machine's size, which a remote daemon's may differ from."""
        nodes = self.plan(options, env)
        count = side_by_side(
            replace(options, gpus_per_worker=0), options.workers, cpu_count(), 0, memory_size()
        )
        if each := sum(node.resources.gpus for node in nodes):
            count = min(count, len(_gpu_choices(self, env)) // each)
        every = self._with_devices(nodes * count, env)
        return (every[first : first + len(nodes)] for first in range(0, len(every), len(nodes)))

    def _with_devices(self, nodes: Sequence[NodePlan], env: Mapping[str, str]) -> Nodes:
        if not (need := sum(node.resources.gpus for node in nodes)):
            return tuple(nodes)
        have = _gpu_choices(self, env)
        if need > len(have):
            raise PlacementError(
                f"{len(nodes)} containers need {need} GPUs, but there are {len(have)}. Use fewer workers, "
                "a fraction to share a GPU, or name those of another Docker host with Docker(gpus=...)."
            )
        free = iter(have)
        shares = (
            replace(node.resources, devices=(*itertools.islice(free, node.resources.gpus),)) for node in nodes
        )
        return tuple(replace(node, resources=share) for node, share in zip(nodes, shares, strict=True))

    def open(self) -> Pool:
        containers = _Containers(self)
        return self.open_pool(containers.place, containers.remove)

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        pool = f"torchgang-{job[-8:]}"
        runs = (_run_command(self, pool, f"{pool}-{node.name}", node.name, node.resources) for node in nodes)
        commands = [*runs] if _users_network(self) else [_create_network(pool), *runs]
        hidden = ([_without_value(*pair) for pair in itertools.pairwise(["", *line])] for line in commands)
        return "".join(f"{bundle().show(line)}\n" for line in hidden)


def _gpu_choices(engine: Docker, env: Mapping[str, str]) -> Sequence[str]:
    return visible_gpus(env) if engine.gpus is None else engine.gpus


def _client() -> str:
    return "podman" if not shutil.which("docker") and shutil.which("podman") else "docker"


def _users_network(engine: Docker) -> str | None:
    for before, word in itertools.pairwise(["", *engine.run_args]):
        if before in ("--network", "--net"):
            return word
        if word.startswith(("--network=", "--net=")):
            return word.partition("=")[2]
    return None


def _run_command(
    engine: Docker,
    pool: str,
    name: str,
    node: str,
    resources: Resources,
    limits: Sequence[str] = _LIMITS,
    is_podman: bool = False,
) -> list[str]:
    python, *arguments = engine.agent_command()
    devices, network = ",".join(resources.devices), _users_network(engine)
    is_podman |= _client() == "podman"
    joins_container = bool(network and network.startswith("container:"))
    options = {
        "name": name,
        "hostname": None if network == "host" or joins_container else node,
        "network": None if network else pool,
        "network-alias": None if network else node,
        # Torch's store asks for this address's name. Offline, Docker's DNS takes 10 s to say no.
        "add-host": None if joins_container else "loopback:::ffff:127.0.0.1",
        "label": f"{_LABEL}={pool}",
        "log-driver": "none",  # its streams are the link
        "shm-size": parse_size("shm_size", engine.shm_size or memory_size() // 2),
        "stop-timeout": math.ceil(resources.grace) + 5,
        "cpus": resources.cpus,
        "memory": resources.memory,
        "memory-swap": resources.memory,
        "gpus": None if is_podman else devices and f'"device={devices}"',
        "entrypoint": python,
    }
    flags = [f"--{key}={value}" for key, value in options.items() if value]
    if devices:
        flags += limits
    if is_podman:  # it ignores --gpus, or reads it otherwise
        flags += [f"--device=nvidia.com/gpu={gpu}" for gpu in resources.devices]
    flags += [*(f"--volume={volume}" for volume in engine.volumes), *engine.run_args]
    return [_client(), "run", "--interactive", *flags, "--", resources.image or "", *arguments]


def _without_value(before: str, word: str) -> str:
    """Hide a variable's value, which may be a secret."""
    if word.startswith("--env=") or (word.startswith("-e") and len(word) > 2):
        return "=".join([*word.split("=")[: 1 + word.startswith("--")], "..."])
    return f"{word.partition('=')[0]}=..." if before in ("-e", "--env") and "=" in word else word


def _create_network(pool: str) -> list[str]:
    return [_client(), "network", "create", f"--label={_LABEL}={pool}", pool]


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
        self._removal = [
            "sh",
            "-c",
            _REMOVE,
            "torchgang-remove",
            f"{_LABEL}={self._pool}",
            self._pool,
            _client(),
        ]
        self._guard: CleanupGuard | None = None
        self._has_network = bool(_users_network(engine))
        self._is_podman = False  # behind `docker`. It is found out only for GPUs
        self._starts: dict[str, int] = {}
        self._present: set[str | None] = set()
        self._gpus = PoolGpus()
        self._limits: Sequence[str] | None = None  # those that the daemon allows, once that is known

    def place(self, requests: Sequence[NodeRequest]) -> list[Release]:
        if not shutil.which(_client()):
            raise OSError("there is no `docker` on PATH. Install Docker's client, or Podman")
        self._guard = self._guard or CleanupGuard(self._removal)
        if not self._has_network and (made := _docker(_create_network(self._pool))).returncode:
            raise OSError(f"Docker says: {' '.join(made.stderr.split()).rstrip('.')}")
        self._has_network = True
        for image in {request.resources.image for request in requests} - self._present:
            self._present.add(image)
            threading.Thread(target=_say_if_absent, args=(image, requests), daemon=True).start()
        if not any(request.resources.devices for request in requests):
            return [self._start(request) for request in requests]
        starts: list[Future[Release]] = [Future() for _ in requests]
        threading.Thread(target=self._start_with_gpus, args=(requests, starts), daemon=True).start()
        return [functools.partial(_release_if_started, start) for start in starts]

    def remove(self) -> None:
        if self._guard:
            _docker(self._removal)
            self._guard.dismiss()
        self._gpus.release()

    def _start_with_gpus(self, requests: Sequence[NodeRequest], starts: Sequence[Future[Release]]) -> None:
        ids = self._gpus.take(
            (gpu for request in requests for gpu in request.resources.devices),
            _gpu_choices(self._engine, os.environ),
            lambda: requests[0].wait("waiting for GPUs that other jobs of this program hold"),
        )
        if ids is None:
            return
        if self._limits is None:
            self._is_podman = "Podman" in _docker([_client(), "version"]).stdout
            self._limits = _LIMITS if self._allows_limits(requests[0].resources.image or "") else ()
        for request, start in zip(requests, starts, strict=True):
            devices = tuple(ids[gpu] for gpu in request.resources.devices)
            resources = replace(request.resources, devices=devices)
            if start.set_running_or_notify_cancel():
                try:
                    start.set_result(self._start(replace(request, resources=resources)))
                except OSError as error:
                    start.set_result(lambda lost: "")
                    request.give_up(f"the agent could not be started: {error}")

    def _allows_limits(self, image: str) -> bool:
        """Try to raise NCCL's limits. A rootless daemon, or one in a container, cannot."""
        flags = ["--rm", "--network=none", f"--label={_LABEL}={self._pool}", *_LIMITS]
        tried = _docker(
            [_client(), "run", *flags, "--entrypoint=true", "--", image], self._engine.start_timeout
        )
        return "rlimit" not in tried.stderr

    def _start(self, request: NodeRequest) -> Release:
        number = self._starts[request.node] = self._starts.get(request.node, -1) + 1
        name = f"{self._pool}-{request.node}" + (f"-{number}" if number else "")
        limits = self._limits or ()
        command = _run_command(
            self._engine, self._pool, name, request.node, request.resources, limits, self._is_podman
        )
        return self._engine.pipe_agent(request, command, explain=functools.partial(_explain, name, request))


def _release_if_started(start: Future[Release], lost: bool) -> str | Failure:
    return "" if start.cancel() else start.result()(lost)


def _say_if_absent(image: str, requests: Sequence[NodeRequest]) -> None:
    if _docker([_client(), "image", "inspect", "--format=.", "--", image]).returncode:
        requests[0].wait(f"waiting for Docker to pull {image}")


def _explain(name: str, request: NodeRequest, code: int | None, errors: list[str]) -> str | Failure:
    container, inspect = (
        f"the container {request.node}",
        [_client(), "inspect", "--format={{.State.OOMKilled}}", name],
    )
    if code == _KILLED and "true" in _docker(inspect, 5).stdout:
        return Failure("out_of_memory", f"{container} was OOMKilled. Raise memory_per_worker")
    errors = [line for line in errors if "docker run --help" not in line]
    if not code or code > 128 or not errors:
        return f"{container} {describe_exit(128 - code if code and code > 128 else code or 0)}"
    reason = f"{request.resources.image}: {errors[-1].removeprefix('docker: ').rstrip('.')}"
    return with_advice(reason, errors, _ADVICE)
