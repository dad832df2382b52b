"""The random generators that data draws from: the global ones, and those that it holds itself."""

import array
import collections
import contextlib
import ctypes
import functools
import marshal
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torchgang._data.epochs import Epochs
from torchgang._resume.data.layers import fields, is_a

States = dict[str, tuple[str, bytes]]  # by the path to each: its kind and its state

_MOST_OBJECTS, _DEEPEST, _MOST_ITEMS = 2000, 8, 32
_ATOMS = (int, float, bool, str, bytes, type(None))
_METHODS = ("__iter__", "__next__", "__getitem__", "__getitems__", "__call__")
_LIBRARIES = ("torch.", "torchgang.", "numpy", "accelerate.", "tqdm.")


class Generators:
    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._own: dict[str, tuple[str, Any]] = {}
        self._holders: dict[str, Any] = {}

    def find(self) -> None:
        """Look through what the roots hold, nearest first, and through the variables that their code uses."""
        self._own, self._holders = {}, {}
        shared = [getattr(random.random, "__self__", None), *(each for _, each in _global().values())]
        if numpy := sys.modules.get("numpy.random"):
            shared.append(numpy.random.__self__)
        seen = {id(each): each for each in shared}
        waiting = collections.deque((str(number), root, 0) for number, root in enumerate(self._roots))
        while waiting and len(seen) < _MOST_OBJECTS:
            path, value, depth = waiting.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if kind := _kind(value):
                self._own[path] = kind, value
            elif depth < _DEEPEST:
                self._holders[path] = fields(value)
                for name, inner in _inside(value):
                    if type(inner) not in _ATOMS:
                        waiting.append((f"{path}.{name}", inner, depth + 1))

    def own(self) -> States:
        return _states(self._own)

    def all(self) -> States:
        return _states(_global() | self._own)

    def restore(self, states: States) -> None:
        """Also of those that the data makes only when it is first read."""
        known = _global() | self._own if states else {}
        for path, (kind, state) in states.items():
            outer, _, name = path.rpartition(".")
            if path in known:
                if known[path][0] == kind:
                    _set(kind, known[path][1], state)
            elif (
                (holder := self._holders.get(outer))
                and holder.get(name) is None
                and (made := _made(kind, state))
            ):
                holder[name], self._own[path] = made, (kind, made)

    def restore_own(self, states: States) -> None:
        """Only of those that the data has now."""
        self.restore({path: state for path, state in states.items() if path in self._own})


def changed(states: States, earlier: States) -> States:
    return {path: state for path, state in states.items() if earlier.get(path) != state}


def torch_state(generator: Any) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def set_torch_state(generator: Any, state: bytes) -> Any:
    torch = sys.modules["torch"]
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return generator


def _global() -> dict[str, tuple[str, Any]]:
    found: dict[str, tuple[str, Any]] = {"python": ("python", random)}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = "numpy", numpy
    if torch := sys.modules.get("torch"):
        found["torch"] = "torch", torch.default_generator
        if torch.cuda.is_initialized():
            found["cuda"] = "torch", torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def _kind(value: Any) -> str | None:
    if type(value) is random.Random:
        return "python"
    if type(value) is Epochs:  # a shard's count of epochs seeds its order
        return "epochs"
    if is_a(value, "torch", "Generator"):  # a loader's child may not touch its parent's GPU
        is_child = sys.modules["torch.utils.data"].get_worker_info() is not None
        return None if is_child and value.device.type != "cpu" else "torch"
    if is_a(value, "numpy.random", "RandomState"):
        return "numpy"
    return "bits" if is_a(value, "numpy.random", "Generator") else None


def _states(generators: dict[str, tuple[str, Any]]) -> States:
    return {path: (kind, _get(kind, each)) for path, (kind, each) in generators.items()}


def _get(kind: str, generator: Any) -> bytes:
    if kind == "torch":
        return torch_state(generator)
    if kind == "epochs":
        return str(generator.upcoming).encode()
    if kind == "python":
        version, words, gauss = generator.getstate()
        return marshal.dumps((version, array.array("I", words).tobytes(), gauss), 2)
    state = generator.get_state(legacy=False) if kind == "numpy" else generator.bit_generator.state
    return marshal.dumps(_packed(state), 2)


def _set(kind: str, generator: Any, state: bytes) -> None:
    if kind == "torch":
        set_torch_state(generator, state)
    elif kind == "epochs":
        generator.upcoming = int(state)
    elif kind == "python":
        version, words, gauss = marshal.loads(state)
        generator.setstate((version, tuple(array.array("I", words)), gauss))
    elif kind == "numpy":
        generator.set_state(_unpacked(marshal.loads(state)))
    else:
        generator.bit_generator.state = _unpacked(marshal.loads(state))


def _made(kind: str, state: bytes) -> Any:
    made: Any
    if kind == "python":
        made = random.Random()
    elif kind == "torch":
        made = sys.modules["torch"].Generator()
        if len(state) != len(torch_state(made)):  # a GPU's
            return None
    elif kind == "epochs":
        return None
    else:
        import numpy.random

        bits = getattr(numpy.random, marshal.loads(state)["bit_generator"])()
        made = numpy.random.RandomState(bits) if kind == "numpy" else numpy.random.Generator(bits)
    _set(kind, made, state)
    return made


def _packed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _packed(each) for name, each in value.items()}
    return (value.dtype.str, value.tobytes()) if hasattr(value, "dtype") else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unpacked(each) for name, each in value.items()}
    return sys.modules["numpy"].frombuffer(value[1], value[0]) if isinstance(value, tuple) else value


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, type | types.ModuleType) or str(kind.__module__).startswith("torchgang._resume"):
        return
    if kind in (list, tuple, dict, collections.OrderedDict):
        if len(value) <= _MOST_ITEMS:
            yield from list(value.items() if isinstance(value, dict) else enumerate(value))
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not set yet
                yield name, cell.cell_contents
        yield from _named(value.__code__, value.__globals__)
    elif kind is types.GeneratorType:
        if frame := value.gi_frame:
            yield from [*frame.f_locals.items(), *_named(frame.f_code, frame.f_globals)]
    elif kind is types.MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif kind is functools.partial:
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    else:
        yield from [(name, each) for name, each in fields(value).items() if name != "_iterator"]
        if not str(kind.__module__).startswith(_LIBRARIES):
            methods = ((name, getattr(kind, name, None)) for name in _METHODS)
            yield from ((name, each) for name, each in methods if type(each) is types.FunctionType)


def _named(code: types.CodeType, variables: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    if str(variables.get("__name__")).startswith(_LIBRARIES):
        return []
    return [(name, variables[name]) for name in code.co_names if name in variables]
