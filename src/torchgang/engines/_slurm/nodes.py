"""What Slurm says of its nodes: which kinds a job may get, and the names of hosts."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torchgang.engines import Resources
from torchgang.engines._slurm import commands

if TYPE_CHECKING:
    from torchgang.engines._slurm.engine import Slurm

_KIND_LINE = re.compile(r"(?m)^\s*([^|\s]+)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|([^|\s]*)\|(\S*)\s*$")
_NAME_LINE = re.compile(r"(?m)^\s*([\w.-]+)\|([\w.-]+)\s*$")


@dataclass(frozen=True)
class NodeKind:
    count: int
    cpus: int
    memory: int
    gpus: int


def asked_for(engine: Slurm, name: str) -> str:
    """Return an option of sbatch, wherever the user has given it."""
    given = (engine.sbatch or {}).get(name) or getattr(engine, name, None)
    return str(given or os.environ.get(f"SBATCH_{name.upper()}") or "")


def clusters(engine: Slurm) -> str:
    """Name those that sbatch chooses from. Empty means the one at hand."""
    return asked_for(engine, "clusters") or os.environ.get("SLURM_CLUSTERS", "")


def kinds(engine: Slurm) -> list[NodeKind]:
    """List those of the partition that meet the constraint. Only GPUs of the wanted type count."""
    wanted, constraint = asked_for(engine, "partition").split(","), asked_for(engine, "constraint")
    model = f":{re.escape(engine.gpu_type)}(?::no_consume)?" if engine.gpu_type else "[^,]*"
    rows = _all_kinds(os.environ.get("SLURM_CONF"), clusters(engine))
    found = []
    for name, count, cpus, megabytes, resources, features in rows:
        chosen = name.rstrip("*") in wanted or (wanted == [""] and name.endswith("*"))
        if chosen and meets(constraint, features.split(",")):
            plain = re.sub(r"\(.*?\)", "", resources)  # less the sockets
            gpus = sum(map(int, re.findall(rf"(?i)(?:^|,)gpu{model}:(\d+)(?=,|$)", plain)))
            found.append(NodeKind(int(count), int(cpus), int(megabytes) << 20, gpus))
    return found


@functools.cache
def _all_kinds(config: str | None, clusters: str) -> list[tuple[str, ...]]:
    return _KIND_LINE.findall(_sinfo(clusters, "--exact", "--format=%P|%D|%c|%m|%G|%f"))


def _sinfo(clusters: str, *words: str) -> str:
    command = ["sinfo", *commands.on(clusters), "--noheader", "--all", *words]
    return commands.persist(lambda: commands.call(*command), commands.briefly)


def meets(constraint: str, features: Collection[str]) -> bool:
    """Tell whether a node with these features can be one of a job with that `--constraint`."""

    def value(tokens: Iterator[str], either: bool) -> bool:
        result, operator = True, ""
        for token in tokens:  # Slurm reads from left to right, with no precedence
            if token in ")]":
                break
            if token in "&,|":
                operator = token
            elif not token.startswith("*"):
                # In "[a*2&b*4]" some nodes have the one, and some the other.
                inner = token == "[" and "*" in constraint
                has = value(tokens, inner) if token in "([" else token in features
                result = (result or has) if operator == "|" or (operator and either) else (result and has)
        return result

    return value(iter(re.findall(r"[][()&,|]|\*\d+|[^][()&,|*\s]+", constraint)), False)


def names_of(hosts: Collection[str], clusters: str = "") -> list[str]:
    """Return Slurm's names for the hosts that it knows. One side may spell a host without its domain."""
    known = _NAME_LINE.findall(_sinfo(clusters, "--Node", "--format=%N|%n"))
    found: set[str] = set()
    for host in map(str.lower, hosts):
        short = host.partition(".")[0]
        exact = {node for node, name in known if name.lower() == host}
        alike = {node for node, name in known if name.lower().partition(".")[0] == short}
        found |= exact or alike or {node for node, _ in known if node.lower() in (host, short)}
    return sorted(found)


def excluded(engine: Slurm, hosts: Collection[str]) -> str:
    """Add these hosts to the user's own `--exclude`."""
    own = asked_for(engine, "exclude")
    if "/" in own:  # sbatch takes it for a file of names
        with contextlib.suppress(OSError):
            own = ",".join(re.sub("#.*", "", Path(own).read_text()).split())
    return ",".join(filter(None, [own, *names_of(hosts, clusters(engine))]))


def arithmetic(engine: Slurm, resources: Sequence[Resources]) -> str:
    def show(cpus: float, gpus: int, memory: int) -> str:
        return f"{cpus:g} CPUs, {gpus} GPUs" + (f" and {memory / 2**30:.1f} GiB" if memory else "")

    most = show(*(max(getattr(each, name) or 0 for each in resources) for name in ("cpus", "gpus", "memory")))
    have = "; ".join(f"{kind.count} with {show(kind.cpus, kind.gpus, kind.memory)}" for kind in kinds(engine))
    limits = " and ".join(filter(None, [engine.gpu_type, asked_for(engine, "constraint")]))
    counted = f" (counting only {limits})" if limits else ""
    return f"The job needs {len(resources)} nodes with {most}" + (
        f", and the partition has {have}{counted}." if have else "."
    )
