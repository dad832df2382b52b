"""A job's options, from its flags and the config files."""

from __future__ import annotations

import argparse
import math
import os
from typing import Any

from torchgang._client import config
from torchgang._command.flags import node_range
from torchgang._spec.errors import UsageError
from torchgang._spec.options import JobOptions
from torchgang.engines import Engine
from torchgang.engines._registry import plain_name

_ONE_BY_DEFAULT = "1:1"
_SAME_NAME = (
    "max_restarts",
    "warm",
    "cpus_per_worker",
    "gpus_per_worker",
    "memory_per_worker",
    "timeout",
    "code",
    "outputs",
    "max_disruptions",
    "hang_timeout",
    "checkpoint_dir",
    "keep_checkpoints",
    "force_resume",
    "detach",
    "log_to",
)


def configure(flags: argparse.Namespace) -> config.Config:
    """Also fills in the flags for the engine and the gang's size, where a config file gives them."""
    flags.on = flags.on and plain_name(flags.on)
    by_hand = flags.given & {"node_rank", "rdzv_endpoint", "master_addr", "standalone"} and not flags.on
    if (flags.legacy or by_hand) and not flags.profile:
        return config.Config()  # this copy is one of several, and the others may have other files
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


def count_nodes(flags: argparse.Namespace, engine: Engine) -> None:
    """Without --nnodes, a command means all the hosts or the whole allocation that the engine was given."""
    if engine.remote and flags.nnodes == _ONE_BY_DEFAULT and "nnodes" not in flags.given:
        flags.nnodes = str(engine.default_node_count(getattr(flags, "detach", False)))


def job_options(flags: argparse.Namespace, settings: config.Config, per_node: int) -> JobOptions:
    if flags.no_code and flags.code:
        raise UsageError("--no-code sends nothing, so it does not go with --code. Leave out one of them.")
    fewest, most = node_range(flags.nnodes)
    given: dict[str, Any] = {name: getattr(flags, name) for name in _SAME_NAME if name in flags.given}
    given.update({"code": False} if flags.no_code else {})
    if "shutdown_timeout" in flags.given or "grace_period" not in settings.options:
        given["grace_period"] = flags.shutdown_timeout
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
