"""Opening pickles that name parts of torchgang which have since moved.

Results, exceptions, checkpoints and sparktorch's texts outlive the release that wrote them. Whatever can
be in one needs a row here when it moves or is renamed. This module is also a `pickle_module` for torch.
"""

import io
import pickle
from typing import Any

# Below `torchgang`. A key is a module, or "module:name", which comes first. So is a value, and "" is
# `torchgang` itself. Public places are best, as they do not move again.
MOVED = {
    "_wire.values": "_serialize.values",
    "_spec": "",
    "_spec:Module": "_spec.options",
}


def locate(module: str, name: str) -> tuple[str, str]:
    """Where what a pickle calls `module` and `name` is today."""
    package, _, inner = module.partition(".")
    outer, dot, rest = name.partition(".")  # a method's name begins with its class's
    moved = MOVED.get(f"{inner}:{outer}", MOVED.get(inner))
    if package != "torchgang" or moved is None:
        return module, name
    inner, _, renamed = moved.partition(":")
    return f"{package}.{inner}".rstrip("."), (renamed or outer) + dot + rest


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*locate(module, name))


def load(file: Any, **options: Any) -> Any:
    return Unpickler(file, **options).load()


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))
