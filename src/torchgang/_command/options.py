"""A job's engine, options and target, from its flags and the config files."""

import argparse
import math
import os
import shutil
import subprocess
import sys

from torchgang._client import config
from torchgang._client.targets import resolve
from torchgang._command import engine as engines
from torchgang._command.run_flags import node_range
from torchgang._os.processes import cpu_count
from torchgang._protocol.messages import Program
from torchgang._spec.errors import UsageError
from torchgang._spec.options import JobOptions
from torchgang.engines import Engine
from torchgang.engines._registry import plain_name

_COUNT_DEVICES = "import sys, torch.distributed.run as r; print(r.determine_local_world_size(sys.argv[1]))"


def configure(flags: argparse.Namespace, by_hand: bool = False) -> config.Config:
    """Load the config files, and fill in the flags for the engine and the gang's size that they give.

    `by_hand` says that this copy of the command may be one of several, even if no flag shows it.
    """
    flags.on = flags.on and plain_name(flags.on)
    placed = flags.given & {"node_rank", "rdzv_endpoint", "master_addr", "standalone"} and not flags.on
    if (by_hand or placed) and not flags.profile:
        return config.Config()  # the other copies may have other files
    settings = config.load(flags.profile)
    flags.on = flags.on or settings.on
    sized = settings.job_options({})
    per_node = sized.workers_per_node or (1 if sized.fewest_workers else sized.workers)
    if "nproc_per_node" not in flags.given and (sized.workers_per_node or "nnodes" not in flags.given):
        flags.nproc_per_node = str(per_node)
    counts_nodes = sized.workers_per_node or "nproc_per_node" not in flags.given
    if sized.workers > per_node and counts_nodes and "nnodes" not in flags.given:
        if sized.workers % per_node:
            raise UsageError(
                f"The config has workers={sized.workers}, which is no multiple of workers_per_node."
            )
        flags.nnodes = (
            f"{math.ceil((sized.fewest_workers or sized.workers) / per_node)}:{sized.workers // per_node}"
        )
        flags.on = flags.on or "local"
    return settings


def choose_engine(flags: argparse.Namespace, settings: config.Config) -> Engine:
    """Make the engine. Without --nnodes, the job gets all of its hosts, or its whole allocation."""
    engine = engines.build(flags.on or "local", flags.option, settings)
    if engine.remote and flags.nnodes == "1:1" and "nnodes" not in flags.given:
        flags.nnodes = str(engine.default_node_count("detach" in flags.given))
    return engine


def job_options(flags: argparse.Namespace, settings: config.Config, per_node: int) -> JobOptions:
    given = dict(flags.options)
    if "no_code" in flags.given:
        if "code" in given:
            raise UsageError("--no-code sends nothing, so it does not go with --code. Leave out one of them.")
        given["code"] = False
    fewest, most = node_range(flags.nnodes)
    size = {"workers": (fewest * per_node, most * per_node), "workers_per_node": per_node}
    if not flags.given & {"nnodes", "nproc_per_node"} and "workers" in settings.options and fewest == most:
        size = {}  # the engine groups them, as it does for a Gang
    # A script that torchrun would run makes its own process group.
    return settings.job_options({**given, **size, "env": variables(flags), "backend": None})


def variables(flags: argparse.Namespace) -> dict[str, str]:
    env = {}
    for name, equals, value in (entry.partition("=") for entry in flags.env):
        if not equals and name not in os.environ:
            raise UsageError(
                f"--env {name}: there is no such variable here. Set it, or write --env NAME=VALUE."
            )
        env[name] = value if equals else os.environ[name]
    return env


def workers_per_node(flags: argparse.Namespace, engine: Engine) -> int:
    if (choice := flags.nproc_per_node).strip().isdecimal():
        return int(choice)
    if engine.remote:
        raise UsageError(
            f"--nproc-per-node={choice} would count this machine's devices, not those of --on {flags.on}. "
            "Give a number."
        )
    if choice == "cpu":
        return cpu_count()
    # Only torch knows which devices its build can use, and this process must not import it.
    asked = subprocess.run([sys.executable, "-c", _COUNT_DEVICES, choice], capture_output=True, text=True)
    if asked.returncode:
        reason = "".join(asked.stderr.strip().splitlines()[-1:]).partition(": ")[2].rstrip(".")
        raise UsageError(f"--nproc-per-node={choice}: {reason}. Give a number, or `cpu`.")
    return int(asked.stdout.split()[-1])


def target_of(flags: argparse.Namespace, remote: bool) -> resolve.Target:
    if flags.module and flags.no_python and not flags.run_path:
        raise UsageError("--module needs Python, so it does not go with --no-python. Leave out one of them.")
    kinds = {
        "run_path": flags.run_path,
        "executable": flags.no_python,
        "module": flags.module,
        "script": True,
    }
    kind = next(kind for kind, chosen in kinds.items() if chosen)
    python = os.environ.get("PYTHON_EXEC") if kind in ("script", "module") and not remote else None
    if python and not shutil.which(python):
        raise UsageError(f"PYTHON_EXEC={python!r} is not a program that can be run. Correct it, or unset it.")
    if flags.warm and kind == "executable":
        raise UsageError(
            "--warm forks Python workers, so it does not go with --no-python. Leave out one of them."
        )
    python = None if not python or shutil.which(python) == sys.executable else python
    cwd = resolve.working_folder()
    # What `python` itself would put on the path here, since a node has its own PYTHONPATH.
    path = (
        [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *sys.path[1:]] if remote else []
    )
    program = Program(kind, flags.script, cwd, list(map(os.path.abspath, path)), python=python)
    return resolve.command(program, flags.args, os.environ, remote)
