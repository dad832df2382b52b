"""What tells one job's checkpoints from another's: the target, and a digest of each argument and setting.

Pickles will not do, as they differ from one process to the next. Keys and digests are a stored format.
"""

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
import marshal
import math
import os
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchgang._checkpoint.store import SETTING, WHOLE
from torchgang._client.capture import origins, settings
from torchgang._client.capture.user_code import UserCode, home_of, library_of
from torchgang._client.targets import samples
from torchgang._protocol.messages import Program
from torchgang._serialize import tensors
from torchgang._serialize.unpicklable import names_in
from torchgang._spec.errors import logged

_STAMP = re.compile(r"\d{6}|\d{4}\D\d\d\D\d\d|\d\d:\d\d|\d\.\d{4}|[0-9a-f]{8}|/tmp")
_PIECE, _DEEPEST = 16 << 20, 8
_SIMPLE = {int, float, str, bool, bytes, type(None)}
_DATA = (int, float, str, bytes, Mapping, Sequence, set, frozenset, enum.Enum, os.PathLike, type(None))
_DATA_LIBRARIES = {"numpy", "pandas", "pyarrow", "scipy", "polars", "omegaconf", "datasets", "torchvision"}


def of_command(program: Program, args: Sequence[str]) -> dict[str, str]:
    found = samples.of_command(program, args)
    whole = _Digests(None).of(list(args))
    return {**found, f"{WHOLE}target": found["target"], f"{WHOLE}its arguments": whole}


def of_call(
    program: Program, names: Mapping[str, object], code: UserCode | None = None, always: bool = True
) -> dict[str, str]:
    """`names` has the function, and then its arguments.

    Whole values take time. Without `always` they are read only if the user's code saves checkpoints.
    """
    found, code = samples.of_call(program, names), code or UserCode()
    (_, target), *arguments = names.items()
    if not always and not _saves_checkpoints(target, code):
        return found
    digests = _Digests(code)
    whole = {"target": program.name, "what the target captures": digests.of(target)}
    whole |= {f"`{name}`": digests.of(value) for name, value in arguments}
    for name, value in _settings_read(digests.definitions, code):
        whole[f"{SETTING}`{name}`"] = digests.of(value)
    if (seed := settings.torch_seed()) is not None:
        whole[f"{SETTING}seed of torch"] = str(seed)
    return {**found, **{WHOLE + key: digest for key, digest in whole.items()}}


def _saves_checkpoints(target: object, code: UserCode) -> bool:
    """Whether it does so with torchgang's function, and not with one of the user's that has its name."""
    modules = code.imported_by(["__main__", home_of(samples.innermost(target))])
    texts = [source.text for source in (*code.script, *map(code.source_of, modules))]
    names = [
        name
        for scope in (code.main, *code.modules.values())
        for name, value in list(scope.items())
        if value is sys.modules["torchgang"]
    ]
    ours = "|".join(["tg", "torchgang", *names])
    call = re.compile(rf"\b({ours})\.save_checkpoint|from torchgang import [\w\s,(]*save_checkpoint")
    return any("GangCallback" in text or ("save_checkpoint" in text and call.search(text)) for text in texts)


def _settings_read(definitions: list[Any], code: UserCode) -> Iterator[tuple[str, object]]:
    """The user's variables that these functions and classes read, or those that they use in turn."""
    seen: set[object] = set()
    volatile = origins.Origins(code, origins.VOLATILE)
    for definition in definitions:  # it grows
        if id(definition) in seen:
            continue
        seen.add(id(definition))
        for module, name, value in _variables_of(definition, code):
            inner = inspect.unwrap(value) if callable(value) else None
            if isinstance(inner, type | types.FunctionType):
                if code.is_own(inner):
                    definitions.append(inner)
            elif (module, name) not in seen and _is_setting(value, code):
                seen.add((module, name))
                if volatile.match(module, tuple(name.split("."))):
                    has_parts = hasattr(value, "keys") or hasattr(value, "__dict__")
                    value = _without_stamps(value) if has_parts else None
                yield (name if module == "__main__" else f"{module}.{name}"), value


def _without_stamps(value: Any, depth: int = 0) -> object:
    """Of settings that were made with the time or a random number, those that look like neither."""
    if isinstance(value, str | os.PathLike):
        return None if _STAMP.search(str(value)) else value
    if isinstance(value, int | float):
        return value if value < 1e9 else None
    if depth < _DEEPEST and isinstance(value, list | tuple):
        return [_without_stamps(each, depth + 1) for each in value]
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {key: _without_stamps(each, depth + 1) for key, each in parts.items() if depth < _DEEPEST}


def _variables_of(definition: Any, code: UserCode) -> Iterator[tuple[str, str, Any]]:
    """What a class holds or a function reads, each with its module's name and its own."""
    if isinstance(definition, type):
        for name, member in vars(definition).items():
            if not name.startswith("_") or callable(member):
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                yield definition.__module__, f"{definition.__name__}.{name}", function
        yield from ((definition.__module__, base.__name__, base) for base in definition.__bases__)
        return
    words = list(dict.fromkeys(names_in(definition.__code__)))
    scopes = [(definition.__module__, definition.__globals__)]
    scopes += [(word, code.modules[word]) for word in words if word in code.modules]  # imported inside it
    for module, names in scopes:  # it grows
        for word in (word for word in words if word in names and not word.startswith("__")):
            if not isinstance(value := names[word], types.ModuleType):
                yield module, word, value
            elif (inner := home_of(value)) in code.modules and inner not in dict(scopes):
                scopes.append((inner, code.modules[inner]))
    defaults = [*(definition.__defaults__ or ()), *(definition.__kwdefaults__ or {}).values()]
    for number, default in enumerate(defaults, 1):
        yield definition.__module__, f"{definition.__qualname__}'s default {number}", default


def _is_setting(value: object, code: UserCode) -> bool:
    """Data, and no logger, writer or client, whose insides change as it works."""
    if isinstance(value, _DATA) or _is_shard(value):
        return value is not os.environ
    if isinstance(value, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(value):
        return not home_of(value).startswith("torchgang") and not isinstance(value, type)
    home = home_of(value)
    is_torchs = home == "torch" or home.startswith(("torch.nn", "torch.utils.data", "torchgang._data"))
    return code.is_own(value) or is_torchs or library_of(value) in _DATA_LIBRARIES


def _is_shard(value: object) -> bool:
    return hasattr(value.__class__, "batches") and home_of(value).startswith("torchgang")


class _Digests:
    def __init__(self, code: UserCode | None) -> None:
        self.definitions: list[Any] = []  # the user's own that it has met
        self._code = code
        self._known: dict[int, tuple[object, str]] = {}

    def of(self, value: Any) -> str:
        if type(value) in _SIMPLE:
            return _hash(marshal.dumps(value, 2))
        if _is_shard(value) and value._source:
            return _hash(value._source.identity().encode())
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"
            found = hashlib.sha256(type(value).__name__.encode())
            with logged("read all of a value for its fingerprint"):
                for part in self._parts(value):
                    found.update(part.encode(errors="replace") + b"\0")
            self._known[id(value)] = value, found.hexdigest()[:16]
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[str]:
        kind, torch = type(value), sys.modules.get("torch")
        if self._code:
            named = (each for each in (value, kind) if isinstance(each, type | types.FunctionType))
            self.definitions += filter(self._code.is_own, named)
        if isinstance(value, str | int | float | complex | range | enum.Enum | os.PathLike):
            yield str(value)
        elif isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
            yield value.__name__
        elif isinstance(value, bytes | bytearray):
            yield _hash(value)
        elif torch and isinstance(value, torch.Tensor):
            yield from _tensor(value)
        elif home_of(value).startswith("numpy") and hasattr(kind, "dtype"):
            yield from self._array(value)
        elif isinstance(value, Mapping):
            yield from self._mapping(value)
        elif isinstance(value, list | tuple):
            yield from self._sequence(value)
        elif isinstance(value, set | frozenset):
            simple = set(map(type, value)) in ({int}, {str})
            yield from self._sequence(sorted(value)) if simple else sorted(map(self.of, value))
        else:
            yield from map(self.of, _insides(value))

    def _sequence(self, items: Sequence[object]) -> Iterator[str]:
        if set(map(type, items)) <= _SIMPLE:
            yield _hash(marshal.dumps(list(items), 2))  # this version has no references, which vary
        else:
            yield from map(self.of, items)

    def _mapping(self, mapping: Mapping[Any, Any]) -> Iterator[str]:
        if (kinds := set(map(type, mapping))) in ({int}, {str}):
            keys = sorted(mapping)
            yield from (*self._sequence(keys), *self._sequence([mapping[key] for key in keys]))
        elif kinds:
            yield from sorted(self.of(key) + self.of(item) for key, item in mapping.items())

    def _array(self, array: Any) -> Iterator[str]:
        yield f"{array.shape} {array.dtype}"
        if file := getattr(array, "filename", None):  # it is mapped, and may be far larger than memory
            start = array.ctypes.data - sys.modules["numpy"].frombuffer(array._mmap, "uint8").ctypes.data
            yield f"{os.path.basename(file)} {os.stat(file).st_mtime_ns} {array.offset} {start}"
            yield str(array.strides)
            return
        if array.dtype.hasobject or not array.ndim:
            yield from self._sequence(array.reshape(-1).tolist())
            return
        yield str(order := _memory_order(array.shape, array.strides))
        for piece in _pieces(array.transpose(order), array.itemsize):
            yield _hash(sys.modules["numpy"].ascontiguousarray(piece).reshape(-1).view("uint8"))


def _insides(value: Any) -> Iterator[object]:
    home = home_of(value)
    if home.startswith(("logging", "loguru", "torchgang._client", "torchgang._records")):
        return
    elif home.startswith("datasets") and hasattr(value, "_fingerprint"):
        yield value._fingerprint
    elif home.startswith("pandas") and hasattr(value, "iloc"):
        frame = value.to_frame() if value.ndim == 1 else value
        yield from (list(map(str, frame.columns)), frame.index.to_numpy())
        yield from (column.to_numpy() for _, column in frame.items())
    elif hasattr(type(value), "named_modules"):
        # Not its weights and buffers: they are new each time, and a checkpoint replaces them.
        yield re.sub(r" at 0x\w+", "", repr(value))
        yield list(value.parameters())
        for module in value.modules():
            yield type(module)
            yield {
                name: each
                for name, each in vars(module).items()
                if name[0] != "_" and name != "training" and not hasattr(each, "shape")
            }
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.FunctionType):
        constants = [each for each in value.__code__.co_consts if type(each) in _SIMPLE]
        yield from samples.function_parts(value, constants)
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__
    elif isinstance(reduced := value.__reduce_ex__(4), str):
        yield reduced
    else:
        yield from (*reduced[1:3], *(list(items) for items in reduced[3:5] if items))


def _tensor(tensor: Any) -> Iterator[str]:
    yield f"{tuple(tensor.shape)} {tensor.dtype}"
    if type(tensor).__name__ == "Parameter" or tensor.is_meta:
        return
    tensor = tensor.detach()
    if "sparse" in str(tensor.layout):
        tensor = tensor.to_sparse().coalesce()
        yield from (*_tensor(tensor.indices()), *_tensor(tensor.values()))
        return
    tensor = tensor if tensor.ndim else tensor.reshape(1)
    yield str(order := _memory_order(tensor.shape, tensor.stride()))
    for piece in _pieces(tensor.permute(order), tensor.element_size()):
        piece = piece.cpu().resolve_conj().contiguous()
        start = piece.storage_offset() * piece.element_size()
        end = start + piece.numel() * piece.element_size()
        yield _hash(tensors.memory_of(piece.untyped_storage())[start:end])


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The order of its axes in memory. Reading across it would be twenty times slower."""
    return sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]) if shape[axis] > 1 else 0)


def _pieces(array: Any, item_size: int) -> Iterator[Any]:
    """Cut it along its first axes, so that one which has gaps, or is on a GPU, is never copied whole."""
    row = math.prod(array.shape[1:]) * item_size
    if row > _PIECE:
        for each in array:
            yield from _pieces(each, item_size)
    elif row:
        yield from (array[start : start + _PIECE // row] for start in range(0, len(array), _PIECE // row))


def _hash(data: Any) -> str:
    """It need only tell values apart that differ by accident, and must be fast on any CPU."""
    return f"{zlib.crc32(data):08x} {len(data)}"
