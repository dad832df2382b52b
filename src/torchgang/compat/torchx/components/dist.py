"""In the place of `torchx.components.dist`."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from torchgang._spec.errors import UsageError
from torchgang.compat.torchx import specs
from torchgang.compat.torchx.specs.api import IMAGE, AppDef, Role, macros, parse_mounts

__all__ = ["ddp", "parse_nnodes", "spmd"]

# Once its macro is filled in, bash reads it as the first replica's address.
FIRST_HOST = f"$${{{macros.rank0_env}:=localhost}}"
_DEBUG = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "NCCL_DESYNC_DEBUG": "1",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCH_SHOW_CPP_STACKTRACES": "1",
}


def ddp(
    *script_args: str,
    script: str | None = None,
    m: str | None = None,
    image: str = IMAGE,
    name: str | None = None,
    h: str | None = None,
    cpu: int | None = None,
    gpu: int | None = None,
    memMB: int | None = None,
    j: str | None = None,
    env: dict[str, str] | None = None,
    max_retries: int = 0,
    rdzv_port: int = 29500,
    rdzv_backend: str | None = None,
    rdzv_conf: str | None = None,
    mounts: list[str] | None = None,
    debug: bool = False,
    tee: int = 3,
    entrypoint: str | None = None,
    rdzv_endpoint: str | None = None,
    resource: str | None = None,
    nnodes: int | None = None,
    nproc_per_node: int | None = None,
    role: str | None = None,
) -> AppDef:
    """One role, whose replicas each run torchrun. It takes the arguments of every TorchX release.

    Args:
        script_args: The script's own arguments.
        script: The script's path.
        m: A module, in the place of a script.
        image: For containers: an image with Python and torch.
        name: EXPERIMENT/RUN. Either may be left out.
        h: A named resource for each node, such as gpu.small. It beats cpu, gpu and memMB.
        cpu: For each node. Default: 2.
        gpu: For each node. Default: 0.
        memMB: For each node. Default: 1024.
        j: [[FEWEST:]NODESx]PROCESSES. Default: 1x2.
        env: Variables, as A=1,B=2.
        max_retries: How often the app starts again after a failure.
        rdzv_port: The port on the first node, where torchrun's own agents run.
        rdzv_backend: Default: c10d, or etcd for a script with an rdzv_endpoint.
        rdzv_conf: More settings for the rendezvous.
        mounts: For containers, as type=bind,src=/data,dst=/data,readonly.
        debug: Turn on torch's checks and stack traces.
        tee: As for torchrun.
        entrypoint: The script, as TorchX 0.1.0 names it. It asks for no resources by default.
        rdzv_endpoint: HOST:PORT of the rendezvous.
        resource: The same as h.
        nnodes: In the place of j. Default: 1.
        nproc_per_node: In the place of j. Default: 1.
        role: The role's name.
    """
    targets = [target for target in (script, m, entrypoint) if target]
    if len(targets) != 1:
        raise UsageError("dist.ddp needs one of --script, -m and --entrypoint, and no more.")
    counted = nnodes is not None or nproc_per_node is not None
    if j is None or (counted and entrypoint):  # a config file may hold a j that is meant for other calls
        fallback = 1 if counted or entrypoint else 2
        j = f"{1 if nnodes is None else nnodes}x{fallback if nproc_per_node is None else nproc_per_node}"
    elif counted:
        raise UsageError(
            f"-j {j} gives the nodes and their processes. Leave out --nnodes and --nproc_per_node."
        )
    fewest, most, processes, _ = parse_nnodes(j)
    fewest = max(1, fewest)
    backend = rdzv_backend or ("etcd" if rdzv_endpoint and not entrypoint else "c10d")
    stem = m.rpartition(".")[2] if m else Path(targets[0]).stem
    replicas = Role(
        role or ("worker" if entrypoint else stem),
        image,
        min_replicas=fewest,
        env={**(env or {}), **(_DEBUG if debug else {})},
        num_replicas=most,
        max_retries=max_retries,
        mounts=parse_mounts(mounts or ()),
    )
    if not entrypoint or any([h, resource, cpu, gpu, memMB]):
        replicas.resource = specs.resource(cpu, gpu, memMB, h or resource)
    flags = ["--rdzv_backend", backend, *(["--rdzv_conf", rdzv_conf] if rdzv_conf else [])]
    flags += ["--rdzv_id", macros.app_id, "--nnodes", f"{fewest}:{most}" if fewest < most else str(most)]
    flags += ["--nproc_per_node", str(processes)]
    flags += ["--node_rank", macros.replica_id] if backend == "static" else []
    rest = [*(["-m"] if m else []), *targets, *map(str, script_args)]
    if entrypoint:
        flags += ["--rdzv_endpoint", rdzv_endpoint or "localhost:29500", "--role", replicas.name]
        replicas.entrypoint, replicas.args = "python", ["-m", "torch.distributed.run", *flags, *rest]
        return AppDef(name or "test-name", [replicas])
    endpoint = rdzv_endpoint or ("localhost:0" if most == 1 else f"{FIRST_HOST}:{rdzv_port}")
    flags += ["--rdzv_endpoint", endpoint, "--tee", str(tee), "--role", ""]
    replicas.entrypoint, replicas.args = "bash", ["-c", for_bash(["torchrun", *flags, *rest])]
    replicas.port_map = {"c10d": rdzv_port}
    experiment, run = name.split("/", 1) if name and "/" in name else ("", name)
    replicas.env.setdefault("LOGLEVEL", os.environ.get("LOGLEVEL", "WARNING"))
    replicas.env["TORCHX_TRACKING_EXPERIMENT_NAME"] = experiment or "default-experiment"
    replicas.env["TORCHX_TRACKING_RUN_NAME"] = run or stem
    return AppDef(run or stem, [replicas])


def spmd(
    *args: str,
    script: str | None = None,
    m: str | None = None,
    image: str = IMAGE,
    name: str = "/",
    h: str = "gpu.small",
    j: str = "1x1",
    env: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    debug: bool = False,
) -> AppDef:
    """Like dist.ddp, but a bare j counts nodes, and each has one process for each GPU of h."""
    if "x" not in j:
        if (gpus := specs.named_resources[h].gpu) < 1:
            raise UsageError(f"{h} has no GPUs to count, so -j needs the processes too, as in -j {j}x2.")
        j = f"{j}x{gpus}"
    app = ddp(
        *args, script=script, m=m, image=image, name=name, h=h, j=j, env=env, mounts=mounts, debug=debug
    )
    app.roles[0].max_retries = max_retries
    return app


def for_bash(words: Sequence[str]) -> str:
    """All is quoted but the first replica's address."""
    return " ".join(
        word if re.fullmatch(re.escape(FIRST_HOST) + r":\d+", word) else shlex.quote(word) for word in words
    )


def parse_nnodes(j: str) -> tuple[int, int, int, str]:
    """The fewest nodes, the most, the processes on each, and the nodes as torchrun's --nnodes."""
    if found := re.fullmatch(r"(?:((?:(\d+):)?(\d+))x)?(\d+)", j):
        most, processes = int(found[3] or 1), int(found[4])
        if (fewest := int(found[2] or most)) <= most and most and processes:
            return fewest, most, processes, found[1] or "1"
    raise UsageError(f"-j {j}: give [[FEWEST:]NODESx]PROCESSES, each above 0, such as 4, 2x4 or 1:2x4.")
