"""Engines place agents on machines. Give one, or its name, as `Gang(on=...)`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from torchgang.engines import _registry
from torchgang.engines._base import Capabilities, Engine

__all__ = ["SSH", "Capabilities", "Dask", "Docker", "Engine", "Kubernetes", "Local", "Ray", "Slurm", "Spark"]

if _TYPE_CHECKING:
    from torchgang.engines._dask.engine import Dask
    from torchgang.engines._docker.engine import Docker
    from torchgang.engines._kubernetes.engine import Kubernetes
    from torchgang.engines._local import Local
    from torchgang.engines._ray.engine import Ray
    from torchgang.engines._slurm.engine import Slurm
    from torchgang.engines._spark.engine import Spark
    from torchgang.engines._ssh.engine import SSH
else:
    # A launch pays only for the engine that it uses.
    def __getattr__(name: str) -> object:
        if name not in _registry.ENGINES.values():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _registry.engine_type(name.lower())

    def __dir__() -> list[str]:
        return list(__all__)
