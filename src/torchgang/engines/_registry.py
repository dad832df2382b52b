"""Engines by their names."""

from __future__ import annotations

import importlib

from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError
from torchgang.engines._base import Engine

ENGINES = {
    "local": "Local",
    "dask": "Dask",
    "docker": "Docker",
    "kubernetes": "Kubernetes",
    "ray": "Ray",
    "slurm": "Slurm",
    "spark": "Spark",
    "ssh": "SSH",
}


def plain_name(name: object) -> str:
    """Letter case does not matter."""
    plain = str(name).strip().lower()
    if not isinstance(name, str) or plain not in ENGINES:
        raise UsageError(f"on={name!r} is not an engine. {suggest(plain, ENGINES)}")
    return plain


def engine_type(name: object) -> type[Engine]:
    name = plain_name(name)
    module = "torchgang.engines._local" if name == "local" else f"torchgang.engines._{name}.engine"
    kind: type[Engine] = getattr(importlib.import_module(module), ENGINES[name])
    return kind
