"""The text of batch scripts, and srun's arguments. Nothing here asks Slurm's controller."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torchgang._protocol.startup import NUMBER_VARIABLE
from torchgang._spec.errors import UsageError
from torchgang.engines import JobOptions, NodePlan, Resources
from torchgang.engines._shared.bundle import bundle
from torchgang.engines._shared.grouping import runs
from torchgang.engines._slurm import containers, shell

if TYPE_CHECKING:
    from torchgang.engines._slurm.engine import Slurm

OUTPUT = "output"
STEP_FAILED = "srun: failed"  # the job would else wait on, for the sake of its other steps
CLAIM = "claim"  # a link to the number of the one job that may run the script
NOTICE_MARGIN = 10  # seconds from the end of the grace period to the time limit
_Directives = Mapping[str, str | float | bool]


def queue_options(engine: Slurm) -> _Directives:
    """Collect the options of sbatch that the user has given."""
    typed = {name: getattr(engine, name) for name in ("partition", "account", "time", "qos", "constraint")}
    return {**{name: value for name, value in typed.items() if value is not None}, **(engine.sbatch or {})}


def for_listeners(engine: Slurm, resources: Sequence[Resources], spool: Path) -> str:
    """Write the script of a job that only gives nodes. The caller asks for a new one, if it needs one."""
    groups = runs(resources)
    lines = _start(engine, [(each, str(len(nodes))) for each, nodes in groups], {"no-requeue": True}, spool)
    if len(groups) > 1:
        lines.append('unset "${!SLURM_MEM_PER@}"')  # srun takes those of two components for a conflict
    if not all(each.image for each in resources):
        lines.append(shell.find_python(engine.python, bool(engine.setup)))
    lines += containers.pulls(engine, resources)
    # Over NFS, other hosts may see what is written to an open file half a minute late.
    output = shlex.quote(str(spool / OUTPUT))
    lines.append(
        f"""relay() {{ trap '' TERM; while IFS= read -r l; do printf '%s\\n' "$l" >>{output}; done; }}"""
    )
    for number, (each, nodes) in enumerate(groups):
        listeners = _listeners(engine, each, srun(len(nodes), number if len(groups) > 1 else None), spool)
        numbering = f"{NUMBER_VARIABLE}=SLURM_PROCID+{nodes.start}"
        lines.append(f"{{ {numbering} {listeners} || echo {STEP_FAILED}; }} 2>&1 | relay &")
    return "\n".join([*lines, "wait\n"])


def _listeners(engine: Slurm, resources: Resources, srun: Sequence[str], spool: Path) -> str:
    arguments = bundle().arguments_in(str(spool), "listener", _scratch(engine, resources))
    if not resources.image:
        return f'{shlex.join(srun)} --input=none "$python" {shlex.join(arguments)}'
    bootstrap, *orders, source = map(shlex.quote, arguments)  # a container may not see the spool
    command = shlex.join(containers.command(engine, resources, srun))
    return f'{command} -c "$(<{bootstrap})" {" ".join(orders)} <{source}'


def _scratch(engine: Slurm, resources: Resources) -> str | None:
    return containers.scratch(engine) if resources.image else engine.scratch


def for_head(engine: Slurm, nodes: Sequence[NodePlan], options: JobOptions, spool: Path) -> str:
    groups = [(each, str(len(members))) for each, members in runs([node.resources for node in nodes])]
    life = {"requeue" if options.disruptions_allowed else "no-requeue": True}
    if options.fewest_workers:
        groups = [(groups[0][0], f"{math.ceil(options.fewest_workers / nodes[0].workers)}-{len(nodes)}")]
        life |= {"no-kill": True, "ntasks-per-node": False}  # with that, Slurm gives only the fewest nodes
    head = shlex.join(bundle().arguments_in(str(spool), "head", engine.scratch))
    resources = [node.resources for node in nodes]
    if all(each.image for each in resources):
        python = shell.find_python_outside()
    else:
        python = shell.find_python(engine.python, bool(engine.setup))
    lines = [*_start(engine, groups, life, spool), python, *containers.pulls(engine, resources)]
    return "\n".join([*lines, f'exec "$python" {head}\n'])


def srun(nodes: int, group: int | None, first: int | None = None) -> list[str]:
    """Ask for one task on each node, which no limit on binding or on waiting applies to."""
    words = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL"]
    words += ["--cpu-bind=none", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--whole"]
    words += [] if group is None else [f"--het-group={group}"]
    return words + ([] if first is None else ["--overlap", f"--relative={first}"])


def step(engine: Slurm, resources: Resources, nodes: int, group: int | None, first: int) -> list[str]:
    """Return the command for listeners in an allocation. The bundle comes on its input."""
    words = [*srun(nodes, group, first), *_gpus_of_all_tasks()]
    if resources.image:
        words = containers.command(engine, resources, words)
    else:
        words.append(engine.python or sys.executable)
    return [*words, *bundle().arguments("listener", _scratch(engine, resources))]


def render_steps(engine: Slurm, resources: Sequence[Resources]) -> str:
    return "".join(
        f"{NUMBER_VARIABLE}=SLURM_PROCID+{nodes.start} "
        f"{bundle().show(step(engine, each, len(nodes), None, nodes.start))}\n"
        for each, nodes in runs(resources)
    )


def _gpus_of_all_tasks() -> list[str]:
    """Ask for all of a node's GPUs, if the allocation has them by the task. We run only one."""
    kind, _, each = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")
    tasks = [int(count) for count in re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_TASKS_PER_NODE", ""))]
    if not (each.isdecimal() and tasks):
        return []
    return [f"--gres={_gres(kind, int(each) * min(tasks))}"]


def _gres(kind: str | None, count: int) -> str:
    return f"gpu:{kind}:{count}" if kind else f"gpu:{count}"


def _start(
    engine: Slurm, groups: Sequence[tuple[Resources, str]], life: _Directives, spool: Path
) -> list[str]:
    """Write a script's directives and setup. Groups are the components of a heterogeneous job."""
    lines = ["#!/bin/bash"]
    for number, (resources, nodes) in enumerate(groups):
        if number:
            lines.append("#SBATCH hetjob")
        wanted = _resources(engine, resources)
        directives = {
            "job-name": f"torchgang-{spool.name[-8:]}",
            "nodes": nodes,
            "ntasks-per-node": 1,
            **wanted,
            "output": _output_pattern(spool),
            "open-mode": "append",
            "signal": f"USR1@{min(65535, math.ceil(resources.grace) + NOTICE_MARGIN)}",
            **life,
            **queue_options(engine),
        }
        if (gpus := wanted.get("gres")) and "gpu" not in str(directives["gres"]):
            directives["gres"] = f"{gpus},{directives['gres']}"
        lines += [_directive(name, value) for name, value in directives.items() if value is not False]
    claim = shlex.quote(str(spool / CLAIM))
    lines.append(f'ln -s "$SLURM_JOB_ID" {claim} 2>/dev/null')
    lines.append(f'if owner=$(readlink {claim}) && [ "$owner" != "$SLURM_JOB_ID" ]; then exit; fi')
    return [*lines, *shell.setup_lines(engine.setup)]


def _output_pattern(spool: Path) -> str:
    """Escape the output's path, all of which Slurm reads as a pattern. A backslash turns that off."""
    path = str(spool / OUTPUT)
    if not re.search(r"[%\\]", path):
        return OUTPUT
    if re.search(r"[\n\r]", path):
        raise UsageError(f"Slurm cannot write to {path!r}. Set TORCHGANG_HOME to a path with no line break.")
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _resources(engine: Slurm, resources: Resources) -> _Directives:
    given = " ".join(engine.sbatch or ())
    wanted: dict[str, str | int] = (
        {} if "cpus-per-gpu" in given else {"cpus-per-task": math.ceil(resources.cpus or 1)}
    )
    if resources.gpus and "gpus" not in given:
        wanted["gres"] = _gres(engine.gpu_type, resources.gpus)
    if resources.memory and "mem-per-" not in given:
        wanted["mem"] = f"{math.ceil(resources.memory / 2**20)}M"
    return wanted


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    quoted = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'  # sbatch's own quoting, which is no shell's
    return f"#SBATCH --{name}={text if re.fullmatch(r'[A-Za-z0-9_@:,./=+-]+', text) else quoted}"
