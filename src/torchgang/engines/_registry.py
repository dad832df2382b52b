"""Engines by their names: our own, and those of the entry point group `torchgang.engines`."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING

from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError
from torchgang.engines._base import Engine

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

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


def names(plugins: bool = True) -> list[str]:
    """List the engines. Finding plug-ins is slow, so try `plugins=False` first."""
    return list(ENGINES | _plugins() if plugins else ENGINES)


def plain_name(name: object) -> str:
    """Return an engine's name as it is listed. Letter case does not matter."""
    plain = _plain(str(name))
    if not isinstance(name, str) or (plain not in ENGINES and plain not in _plugins()):
        raise UsageError(f"on={name!r} is not an engine. {suggest(plain, names())}")
    return plain


def engine_type(name: object) -> type[Engine]:
    name = plain_name(name)
    if name not in ENGINES:
        return _load(name)
    module = "torchgang.engines._local" if name == "local" else f"torchgang.engines._{name}.engine"
    kind: type[Engine] = getattr(importlib.import_module(module), ENGINES[name])
    return kind


def name_of(engine: Engine) -> str:
    """Return the name for a job's record: the one that its class is registered under, else the class's."""
    kind = type(engine)
    if not kind.__module__.startswith("torchgang.engines."):
        for name, points in _plugins().items():
            # By name, so that no other plug-in is imported. A package may export a class of its modules.
            module, _, attribute = points[0].value.partition(":")
            if attribute.strip() == kind.__qualname__ and f"{kind.__module__}.".startswith(f"{module}."):
                return name
    return kind.__name__.lower()


def _plain(name: str) -> str:
    """Spell it as the keys of config files are."""
    return name.strip().lower().replace("-", "_")


@functools.cache
def _plugins() -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group="torchgang.engines"):
        if _plain(point.name) not in ENGINES:
            found.setdefault(_plain(point.name), []).append(point)
    return found


def _load(name: str) -> type[Engine]:
    point, *others = _plugins()[name]
    if any(other.value != point.value for other in others):
        rivals = " and ".join(sorted(map(_origin, [point, *others])))
        raise UsageError(f"on={name!r} is registered more than once: {rivals}. Uninstall all but one.")
    broken, fix = f"The engine {name!r} ({_origin(point)})", "Repair that package, or uninstall it"
    try:
        kind = point.load()
    except (Exception, SystemExit) as error:
        said = str(error).rstrip(".")
        raise UsageError(f"{broken} cannot be loaded: {type(error).__name__}: {said}. {fix}.") from error
    if not (isinstance(kind, type) and issubclass(kind, Engine)):
        raise UsageError(f"{broken} is not a subclass of torchgang.engines.Engine. {fix}.")
    if kind.__abstractmethods__:
        raise UsageError(f"{broken} does not define {', '.join(sorted(kind.__abstractmethods__))}. {fix}.")
    return kind


def _origin(point: EntryPoint) -> str:
    return f"{point.value}, of the package {point.dist.name}" if point.dist else point.value
