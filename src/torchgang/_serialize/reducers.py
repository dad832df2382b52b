"""Pickling what pickle itself refuses, or would change in silence.

Results stay in job records, so the names and arguments of the public functions are frozen.
"""

import copyreg
import functools
import importlib
import io
import os
import sys
import types
import warnings
from typing import Any

from torchgang._protocol.stacks import LIBRARY

# A copy of these would not be what the process's own functions use.
_PROCESS_WIDE = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
    "_Environ": ("os", "environ"),
    "Logger": ("loguru", "logger"),
}
_CACHE = type(functools.lru_cache(int))
_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


def reduce(value: Any) -> Any:
    """What `__reduce__` would return, or None for a value that needs no help."""
    if isinstance(value, _CACHE) and (
        value.__module__ == "__main__" or _global(value.__module__, value.__qualname__) is not value
    ):
        return cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, functools.cached_property):
        return type(value), (value.func,), {"attrname": value.attrname}
    if place := _place_of_singleton(value):
        return attribute, place
    torch = sys.modules.get("torch")
    if not hasattr(torch, "jit") or torch is None:
        return None
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(value)
    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _reduce_script(torch, value)
    if isinstance(value, torch.nn.Module) and "parametrizations" in vars(value).get("_modules", ()):
        plain = torch.nn.utils.parametrize.type_before_parametrizations(value)
        return copyreg._reconstructor, (plain, object, None), vars(value), None, None, parametrize  # type: ignore[attr-defined]
    return None


def _global(module: str, name: str) -> object:
    return functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )


def _place_of_singleton(value: object) -> tuple[str, str] | None:
    """Also of a library's marker, such as `dataclasses.MISSING`, which only its identity tells."""
    kind = type(value)
    if (place := _PROCESS_WIDE.get(kind.__name__)) and _global(*place) is value:
        return place
    is_marker = (
        kind.__bases__ == (object,) and kind.__module__ != "__main__" and getattr(value, "__dict__", 1) == {}
    )
    if is_marker or kind.__module__ == "dataclasses":
        names = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
        return next(((kind.__module__, name) for name, each in names.items() if each is value), None)
    return None


def attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_tensor(tensor: Any) -> Any:
    """Torch leaves out the gradient and the hooks. Those of libraries serve this process alone."""
    hooks = [
        (method, hook)
        for name, method in _HOOKS.items()
        for hook in (getattr(tensor, name, None) or {}).values()
        if is_the_users(hook)
    ]
    gradient = tensor.grad if tensor.requires_grad and tensor.is_leaf else None
    if not hooks and gradient is None:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward hook")
        build, args = tensor.__reduce_ex__(5)
    return build, args, (gradient, hooks), None, None, equip


def is_the_users(hook: Any) -> bool:
    function = getattr(hook, "func", None) or getattr(hook, "__func__", hook)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    own = os.path.dirname(os.path.dirname(__file__)) + os.sep
    return not isinstance(code, types.CodeType) or not (
        LIBRARY.search(code.co_filename) or code.co_filename.startswith(own)
    )


def equip(tensor: Any, state: tuple[Any, list[tuple[str, Any]]]) -> None:
    tensor.grad, hooks = state
    for method, hook in hooks:
        getattr(tensor, method)(hook)


def _reduce_script(torch: Any, script: Any) -> Any:
    """Its tensors travel again beside it, so that an optimizer still has the very same."""
    torch.jit.save(script, buffer := io.BytesIO())
    if isinstance(script, torch.jit.ScriptFunction):
        return load_script, (buffer.getvalue(),)
    tensors = [
        *script.named_parameters(remove_duplicate=False),
        *script.named_buffers(remove_duplicate=False),
    ]
    return load_script, (buffer.getvalue(),), tensors, None, None, set_tensors


def load_script(data: bytes) -> Any:
    return importlib.import_module("torch").jit.load(io.BytesIO(data), map_location="cpu")


def set_tensors(script: Any, tensors: list[tuple[str, Any]]) -> None:
    for path, tensor in tensors:
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, script), name, tensor)


def parametrize(module: Any, state: dict[str, Any]) -> None:
    """Each such module has a class of its own, which torch makes."""
    torchs = importlib.import_module("torch.nn.utils.parametrize")
    module.__setstate__(state)
    torchs._inject_new_class(module)
    for name in module.parametrizations:
        torchs._inject_property(module, name)
