"""Models as the texts that Spark ML can store: a line with the format's version, and a pickle in base64.

The pickle refers to nothing of torchgang's, and holds the user's own classes, because executors that
predict have only pyspark and torch.
"""

import base64
import contextlib
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from pyspark import cloudpickle

from torchgang._protocol.stacks import LIBRARY
from torchgang._serialize import old_names
from torchgang._spec.errors import UsageError

_MODEL, _RECIPE = "torchgang model 1\n", "torchgang recipe 1\n"
_lock = threading.Lock()


def serialize_torch_obj(model: Any, criterion: Any, optimizer: Any, **kwargs: Any) -> str:
    """For `torchObj`: a model, its loss, and an optimizer's class with its arguments."""
    if isinstance(model, type) or not isinstance(optimizer, type):
        raise UsageError(
            "serialize_torch_obj takes a model, and an optimizer's class such as torch.optim.Adam."
        )
    recipe = {"model": model, "criterion": criterion, "optimizer": optimizer, "optimizer_params": kwargs}
    return _encode(_RECIPE, recipe, [*model.modules(), criterion, optimizer])


def serialize_torch_obj_lazy(
    model: Any,
    criterion: Any,
    optimizer: Any,
    optimizer_params: Mapping[str, Any] | None = None,
    model_parameters: Mapping[str, Any] | None = None,
) -> str:
    """The same, from three classes, which are called on the workers."""
    recipe = {"model": model, "criterion": criterion, "optimizer": optimizer}
    more = {
        "optimizer_params": dict(optimizer_params or {}),
        "model_parameters": dict(model_parameters or {}),
    }
    return _encode(_RECIPE, {**recipe, **more}, recipe.values())


def convert_to_serialized_torch(network: Any) -> str:
    """For `modStr`."""
    return _encode(_MODEL, network, network.modules())


def model_pickle(text: str) -> bytes:
    return _decode(_MODEL, text, "modStr", "convert_to_serialized_torch")


def recipe_pickle(text: str) -> bytes:
    return _decode(_RECIPE, text, "torchObj", "serialize_torch_obj")


def build(recipe: bytes) -> tuple[Any, Any, Any]:
    """The model, the loss, and a call that makes the optimizer."""
    parts = old_names.loads(recipe)
    model, criterion = parts["model"], parts["criterion"]
    if "model_parameters" in parts:
        model, criterion = model(**parts["model_parameters"]), criterion()
    return model, criterion, lambda: parts["optimizer"](model.parameters(), **parts["optimizer_params"])


def _encode(header: str, value: object, parts: Iterable[object]) -> str:
    homes = (sys.modules.get(getattr(part, "__module__", "")) for part in parts)
    own = {
        home for home in homes if home and not LIBRARY.search(getattr(home, "__file__", None) or "<frozen")
    }
    with _lock, contextlib.ExitStack() as stack:
        for module in own:
            if module.__name__ not in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return header + base64.b64encode(cloudpickle.dumps(value)).decode()


def _decode(header: str, text: str, param: str, maker: str) -> bytes:
    if text.startswith(header):
        return base64.b64decode(text[len(header) :])
    if text.startswith(header[:-2]):
        raise UsageError(f"{param} was written by a newer torchgang. Upgrade it.")
    raise UsageError(f"{param} is not set, or not torchgang's. Make it with this module's {maker}.")
