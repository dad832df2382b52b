"""From an `AppDef` to a job.

An app that only starts torchrun on each replica becomes a gang, which gives it a root cause, free ports and
all the rest. Any other is run as it is written: one process for each replica.
"""

import argparse
import contextlib
import math
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._command.run_flags import RUN, node_range
from torchgang._control.plans import LaunchOptions, Torchrun, Variant
from torchgang._protocol.messages import Program
from torchgang._records.facts import Facts
from torchgang._records.record import new_id
from torchgang._spec.errors import UsageError, warn
from torchgang._spec.options import RANK_VARIABLES, JobOptions
from torchgang.compat.torchx._schedulers import Scheduler
from torchgang.compat.torchx.components.dist import for_bash
from torchgang.compat.torchx.specs.api import MISSING, AppDef, Role, macros
from torchgang.engines import Engine

_FIRST_HOST = "TORCHX_RANK0_HOST"
_PYTHONS = ("python", "python3")
_TORCHRUN = ["python", "-m", "torch.distributed.run"]
# With any other, torchrun itself must run.
_FLAGS_OF_A_GANG = {
    *("nnodes", "nproc_per_node", "node_rank", "standalone", "master_addr", "master_port", "max_restarts"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "monitor_interval", "start_method"),
    *("role", "module", "no_python", "tee"),
}


def check(app: AppDef) -> None:
    """It may be of TorchX's own class."""
    if not getattr(app, "roles", None):
        raise UsageError("Give an AppDef with at least one role.")
    names = [role.name for role in app.roles]
    for role in app.roles:
        if role.entrypoint in ("", MISSING) or role.num_replicas < 1 or names.count(role.name) > 1:
            raise UsageError(
                f"The role {role.name!r} needs an entrypoint, at least one replica, and a name of its own."
            )
        if getattr(role, "overrides", None):
            warn(f"The overrides of the role {role.name!r} are ignored.")


def translate(
    app: AppDef, scheduler: Scheduler, env: Mapping[str, str], workspace: str | None, detach: bool
) -> JobRequest:
    """`env` goes to every role. An empty `workspace` sends nothing but the script."""
    remote = scheduler.engine.remote
    cwd = _folder(workspace) if workspace and remote else resolve.working_folder()
    code: Any = False if scheduler.in_place else () if workspace == "" else None
    common = JobOptions(max_restarts=min(role.max_retries for role in app.roles), code=code, detach=detach)
    has_default = not scheduler.uses_images or getattr(scheduler.engine, "image", True)
    if not all(role.image or has_default for role in app.roles):
        raise UsageError(
            "Containers need an image with Python and torch, such as pytorch/pytorch. Give the component "
            "--image, or write -cfg image=NAME. To run with no container, write -s local_cwd."
        )
    return _Translator(scheduler, new_id(), env, cwd, common).run(app)


@dataclass(frozen=True)
class _Translator:
    scheduler: Scheduler
    job_id: str
    env: Mapping[str, str]
    cwd: str
    common: JobOptions

    def run(self, app: AppDef) -> JobRequest:
        if len(app.roles) == 1 and (flags := self._as_gang(app.roles[0])):
            return self._gang(app, flags)
        options = replace(self.common, workers=sum(role.num_replicas for role in app.roles))
        target = resolve.app(app.name, [self._part(role) for role in app.roles])
        return self._request(app, self.scheduler.engine, options, target, LaunchOptions(ranked=False))

    def _request(
        self, app: AppDef, engine: Engine, options: JobOptions, target: resolve.Target, launch: LaunchOptions
    ) -> JobRequest:
        roles = [
            {"name": role.name, "image": role.image, "replicas": role.num_replicas} for role in app.roles
        ]
        size = options.workers_per_node or 1  # the ranks of one replica
        facts: Facts = {"torchx": {"name": app.name, "roles": roles, "size": size}}
        launch = replace(launch, first_host_variable=_FIRST_HOST)
        return JobRequest(engine, options, target, launch, lenient=True, job_id=self.job_id, facts=facts)

    def _gang(self, app: AppDef, flags: argparse.Namespace) -> JobRequest:
        role, size = app.roles[0], int(flags.nproc_per_node)
        fewest, most = node_range(flags.nnodes)
        options = self.common.updated(
            {
                **self._resources(role, size),
                "workers": (fewest * size, most * size),
                "max_restarts": role.max_retries + flags.max_restarts,
                "env": _without_ranks(self._replica(role, 0).env),
            }
        )
        kind = "module" if flags.module else "executable" if flags.no_python else "script"
        target = replace(self._target(kind, flags.script, options.env), args=tuple(flags.args))
        run_id = flags.rdzv_id if "rdzv_id" in flags.given else self.job_id
        engine: Any = self.scheduler.engine
        if role.image and self.scheduler.uses_images and hasattr(engine, "image"):
            engine = replace(engine, image=role.image)
        return self._request(
            app, engine, options, target, LaunchOptions(torchrun=Torchrun(run_id, flags.role))
        )

    def _as_gang(self, role: Role) -> argparse.Namespace | None:
        replicas = [self._replica(role, number) for number in range(min(2, role.num_replicas))]
        if list(replicas[0].args[:3]) != _TORCHRUN:
            return None
        try:
            first, *others = (RUN.parse(replica.args[3:], {}) for replica in replicas)
        except UsageError:
            return None  # the nodes' own torchrun may know better
        alike = replicas[0].env == replicas[-1].env and all(
            (other.script, other.args) == (first.script, first.args) for other in others
        )
        plain = first.given <= _FLAGS_OF_A_GANG and not any(name.startswith("PET_") for name in role.env)
        sized = first.nproc_per_node.isdecimal() and node_range(first.nnodes)[1] == role.num_replicas
        return first if alike and plain and sized and first.rdzv_backend in ("static", "c10d") else None

    def _part(self, role: Role) -> resolve.Part:
        replicas = [self._replica(role, number) for number in range(role.num_replicas)]
        if any(_FIRST_HOST in word for word in replicas[0].args) and role.entrypoint == "bash":
            replicas = [self._replica(role, number, as_written=True) for number in range(role.num_replicas)]
        kind, taken = _kind_of([replica.args for replica in replicas])
        checked = JobOptions(env=_without_ranks(replicas[0].env))
        target = self._target(kind, replicas[0].args[taken - 1], checked.env)
        options = self.common.updated({**self._resources(role, 1), "workers": role.num_replicas})
        variants = tuple(replace(replica, args=replica.args[taken:]) for replica in replicas)
        image = role.image if self.scheduler.uses_images else None
        return resolve.Part(role.name, target, options, image=image or None, variants=variants)

    def _replica(self, role: Role, number: int, as_written: bool = False) -> Variant:
        """Its whole command, and its variables."""
        fill = macros.Values(self.scheduler.img_root, self.job_id, str(number), _FIRST_HOST).substitute
        words = [role.entrypoint, *map(str, role.args)]
        program, *args = words if as_written else _without_wrapping(words)
        env = {name: fill(str(value)) for name, value in {**role.env, **self.env}.items()}
        return Variant((program, *map(fill, args)), {**self.scheduler.env, **env})

    def _target(self, kind: str, name: str, env: Mapping[str, str]) -> resolve.Target:
        remote, path = self.scheduler.engine.remote, os.path.join(self.cwd, name)
        if kind == "executable" and "/" not in name and remote and os.path.isfile(path):
            name = f"./{name}"
        elif kind == "executable" and not remote:
            name = sys.executable if name in _PYTHONS else shutil.which(name, path=env.get("PATH")) or name
        program = Program(kind, name, self.cwd, [])
        if remote and (os.path.isabs(name) or os.path.exists(path)):  # the image may have it
            return resolve.Target(program)
        return resolve.command(program, (), {**os.environ, **env}, remote)

    def _resources(self, role: Role, size: int) -> dict[str, Any]:
        """For each of a replica's workers."""
        asked, wanted = role.resource, dict[str, Any](workers_per_node=size)
        if asked.gpu > 0 and self.scheduler.assigns_gpus:
            wanted["gpus_per_worker"] = asked.gpu // size or 1 / math.ceil(size / asked.gpu)
        if asked.cpu > 0 and self.scheduler.engine.remote:
            wanted["cpus_per_worker"] = (asked.cpu - self.scheduler.spare_cpus) / size
        if asked.memMB > 0 and self.scheduler.engine.remote:
            wanted["memory_per_worker"] = (asked.memMB << 20) // size
        return wanted


def _without_wrapping(words: list[str]) -> list[str]:
    """One form for all the ways to start torchrun."""
    if len(words) == 3 and words[:2] == ["bash", "-c"]:
        with contextlib.suppress(ValueError):
            # The same line must come out again, or bash would have had work to do.
            if (inner := shlex.split(words[2]))[:1] == ["torchrun"] and for_bash(inner) == words[2]:
                words = inner
    if words[0] == "torchrun":
        return [*_TORCHRUN, *words[1:]]
    return ["python", *words[1:]] if words[0] in _PYTHONS and words[1:3] == _TORCHRUN[1:] else words


def _kind_of(commands: Sequence[tuple[str, ...]]) -> tuple[str, int]:
    """The kind of program, and how many words name it. Python's own get tracebacks and stacks."""
    first = commands[0]
    if first[0] in _PYTHONS and first[1:]:
        kind, taken = ("module", 3) if first[1] == "-m" else ("script", 2)
        named = len(first) >= taken and not first[taken - 1].startswith("-")
        if named and all(command[:taken] == first[:taken] for command in commands):
            return kind, taken
    return "executable", 1


def _without_ranks(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in RANK_VARIABLES}


def _folder(workspace: str) -> str:
    if not os.path.isdir(path := os.path.abspath(os.path.expanduser(workspace.removeprefix("file://")))):
        raise UsageError(f"The workspace {workspace!r} is no folder on this machine. Give one that is.")
    return path
