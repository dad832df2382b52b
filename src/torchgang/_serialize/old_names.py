"""Opening pickles that name parts of torchgang which have since moved.

Results, exceptions, checkpoints and sparktorch's texts outlive the release that wrote them. Whatever can
be in one needs a row here when it moves or is renamed. This module is also a `pickle_module` for torch.
"""

import io
import pickle
from typing import Any

# From a module, or a "module:name", to a module or a "module:name". All are below `torchgang`, which
# itself is "". A row is used only if the old place has no such name. Public places do not move again.
MOVED = {
    # Version 0.1.0.
    "_wire.values": "_serialize.values",
    "_spec:JobOptions": "_spec.options",
    "_spec:Module": "_spec.options",
    "engines._hosts": "engines._ssh.hosts",
    **dict.fromkeys(("_spec", "_client.app", "_client.catalog", "_data.shard", "_tuning.space"), ""),
    **dict.fromkeys(("_worker.checkpoints", "_worker.context", "_worker.metrics", "_worker.stops"), ""),
    **{f"engines._{name}": "engines" for name in ("base", "local", "ssh", "docker", "slurm", "kubernetes")},
    **{f"engines._{name}": "engines" for name in ("ray", "dask", "spark")},
    **{f"_torchx.{name}": "compat.torchx.specs.api" for name in ("resources", "specs", "status")},
    **{f"_torchx.{name}": f"compat.torchx.components.{name}" for name in ("dist", "utils")},
    "_torchx.runner": "compat.torchx.runner",
    "_torchx.runner:AppDryRunInfo": "compat.torchx.specs.api",
    **{f"compat.horovod._{name}": "compat.horovod.torch" for name in ("collectives", "optimizer")},
    **{
        f"compat.ray_tune._{name}": "compat.ray_tune"
        for name in ("analysis", "experiment", "spaces", "trainable")
    },
    **{f"compat.sparktorch._{name}": "compat.sparktorch" for name in ("model", "texts")},
}


def new_place(module: str, name: str) -> tuple[str, str] | None:
    """The module and the name that the table gives for these."""
    package, _, inner = module.partition(".")
    outer, dot, rest = name.partition(".")  # a method's name begins with its class's
    moved = MOVED.get(f"{inner}:{outer}", MOVED.get(inner))
    if package != "torchgang" or moved is None:
        return None
    inner, _, renamed = moved.partition(":")
    return f"{package}.{inner}".rstrip("."), (renamed or outer) + dot + rest


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if (place := new_place(module, name)) is None:
                raise
        return super().find_class(*place)


def load(file: Any, **options: Any) -> Any:
    return Unpickler(file, **options).load()


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))
