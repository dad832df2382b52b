"""The file format of arguments, results and exceptions.

    MAGIC | pickle | the bytes of each tensor storage | JSON list of their places | its length

Storages lie outside the pickle, so they are written from, and read into, their own memory.
Results stay in job records, so the format and the names of `stored_storage` and
`rebuild_exception`, which pickles refer to, are frozen for this version of MAGIC.
"""

import functools
import importlib
import io
import json
import math
import operator
import os
import pickle
import struct
import sys
import tempfile
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from torchgang._serialize import classes, lightning, old_names, recipes, reducers, tensors
from torchgang._serialize.unpicklable import locate
from torchgang._spec.errors import logged
from torchgang._spec.settings import size_setting
from torchgang._spec.sizes import show_size

MAGIC = b"torchgang value 1\n"
_MOST_BYTES = "64GiB"
_MOST_LEFT_OUT = 50
_MOST_AT_ONCE = 1 << 30  # a Mac refuses to read 2 GiB
_LENGTH = struct.Struct("!Q")

Write = Callable[[memoryview], object]


class Unpicklable(Exception):
    """Says which part of a value cannot be pickled. The pickler's error is the cause."""


class TooLarge(Unpicklable):
    pass


class Partial(Unpicklable):
    """The value holds one rank's part of a sharded tensor."""


class Call:
    """Unpickles as the value of a call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduced = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _CountingFile:
    def __init__(self, write: Write) -> None:
        self.size = 0
        self.broken = False
        self._most = size_setting("TORCHGANG_MAX_VALUE", _MOST_BYTES)
        self._write = write

    def expect(self, more: int) -> None:
        if self.size + more > self._most:
            self.broken = True
            raise TooLarge(
                f"it takes at least {show_size(self.size + more)}, and TORCHGANG_MAX_VALUE allows "
                f"{show_size(self._most)}. Raise that, or use a file on shared storage"
            )

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self.expect(len(view))
        try:
            self._write(view)
        except OSError:
            self.broken = True
            raise
        self.size += len(view)


class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, write: Write, by_source: Mapping[int, recipes.Recipe] | None = None) -> None:
        self.by_source = {**recipes.built_here(), **(by_source or {})}
        self._begun: set[int] = set()
        self.left_out: dict[int, object] = {}  # these travel as their text
        self._file = _CountingFile(write)
        super().__init__(self._file, protocol=5)
        self._storages: dict[int, tuple[int, Any]] = {}
        self._latest: object = None

    def write_value(self, value: object, names: dict[str, object]) -> None:
        """`names` gives the user's words for the parts of `value`, for an error."""
        self._file.write(MAGIC)
        try:
            self.dump(value)
        except Exception as error:
            if self._file.broken:
                raise
            if isinstance(error, Partial):
                raise Partial(f"{locate(self._latest, names)} {error}") from None
            reason = str(error).strip().split("\n")[0][:300]
            raise Unpicklable(
                f"{locate(self._latest, names)} cannot be pickled ({type(error).__name__}: {reason})"
            ) from error
        self._file.expect(self._storage_bytes())
        places = []
        for _, storage in self._storages.values():
            places.append((self._file.size, storage.nbytes()))
            for piece in tensors.pieces(storage):
                self._file.write(piece)
        index = json.dumps(places).encode()
        self._file.write(index + _LENGTH.pack(len(index)))

    def reducer_override(self, value: Any) -> Any:
        self._latest = value
        if id(value) in self.left_out:
            return str, (object.__repr__(value),)
        if recipe := self.by_source.get(id(value)):
            self._begun.add(id(value))
            namespace = self.globals_ref.setdefault(id(recipe.namespace), {"__name__": "__main__"})
            return recipes.reduce(recipe, namespace, self._begun)
        if isinstance(value, BaseException):
            return _reduce_exception(value)
        if isinstance(value, types.CodeType):
            # Newer cloudpickles drop the file's name, and with it the source in every traceback.
            build, args = self.dispatch_table[types.CodeType](value)
            return operator.methodcaller("replace", co_filename=value.co_filename), (Call(build, *args),)
        is_odd_module = isinstance(value, types.ModuleType) and type(value) is not types.ModuleType
        if is_odd_module and sys.modules.get(name := vars(value).get("__name__", "")) is value:
            # Such as torch.ops or torch.backends.cudnn, which a function brings along by naming them.
            return importlib.import_module, (name,)
        parallel = sys.modules.get("torch.nn.parallel.distributed")
        if parallel is not None and isinstance(value, parallel.DistributedDataParallel):
            # The wrapper is tied to a process group that does not exist anywhere else.
            return operator.getitem, ((value.module,), 0)
        if tensors.is_part(value):
            raise Partial("is only this rank's part of a sharded tensor")
        if tensors.is_dtensor(value):  # a whole one, whose mesh exists nowhere else
            return operator.getitem, ((value.detach().to_local(),), 0)
        if reduced := self.reduce_storage(value) or self.reduce_trainer(value) or reducers.reduce(value):
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            classes.note_sent(value, reduced)
        return reduced

    def salvage(self, value: object) -> None:
        """Choose `left_out` so that the rest of the value can be written."""
        for _ in range(_MOST_LEFT_OUT):
            trial = Pickler(len)
            trial.left_out = self.left_out
            with logged("pickle all of a value"):
                trial.dump(value)
                return
            self.left_out[id(trial._latest)] = trial._latest

    def _storage_bytes(self) -> int:
        return sum(storage.nbytes() for _, storage in self._storages.values())

    def reduce_trainer(self, value: object) -> Any:
        return lightning.reduce(value)

    def reduce_storage(self, value: object) -> Any:
        if (parts := tensors.split_storage(value)) is None:
            return None
        storage, dtype = parts
        number, _ = self._storages.setdefault(storage._cdata, (len(self._storages), storage))
        return stored_storage, (number, dtype, str(storage.device))


def can_pickle(value: object, by_source: Mapping[int, recipes.Recipe], most_bytes: float = math.inf) -> bool:
    with logged("pickle a value that the workers can do without"):
        (trial := Pickler(len, by_source)).dump(value)
        return trial._file.size + trial._storage_bytes() <= most_bytes
    return False


def dumps(value: object, names: dict[str, object], by_source: Mapping[int, recipes.Recipe]) -> bytes:
    Pickler((buffer := io.BytesIO()).write, by_source).write_value(value, names)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        return load(file.fileno())


def refuse(reason: str) -> None:
    raise Unpicklable(reason)


def stored_storage(number: int, dtype: str, device: str) -> Any:
    raise pickle.UnpicklingError("the tensors of a torchgang value lie outside its pickle")


def _reduce_exception(error: BaseException) -> Any:
    """Pickle calls `cls(*error.args)`, which fails or lies when `__init__` takes other arguments."""
    cls = type(error)
    if isinstance(cls.__init__, types.FunctionType) and not any(
        isinstance(method, types.FunctionType) for method in (cls.__reduce__, cls.__reduce_ex__)
    ):
        reduced = error.__reduce__()
        return (rebuild_exception, (cls, reduced[1]), *reduced[2:])
    return NotImplemented


def rebuild_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(cls, *args)
    try:
        builtin.__init__(error, *args)
    except TypeError:
        error.args = args
    return error


class _Window(io.RawIOBase):
    """Reads without the descriptor's own offset, which forked workers share."""

    def __init__(self, fd: int, offset: int) -> None:
        self._fd, self._offset = fd, offset

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._fd, [memoryview(buffer)[:_MOST_AT_ONCE]], self._offset)
        self._offset += count
        return count

    def fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self.readinto(buffer)):
                raise pickle.UnpicklingError("the file is cut short")
            buffer = buffer[count:]


class _ValueUnpickler(old_names.Unpickler):
    def __init__(self, fd: int, place: tensors.Placement) -> None:
        super().__init__(io.BufferedReader(_Window(fd, len(MAGIC))))
        end = os.fstat(fd).st_size - _LENGTH.size
        (length,) = _LENGTH.unpack(os.pread(fd, _LENGTH.size, end))
        if length > end:
            raise pickle.UnpicklingError("the file is cut short")
        places = json.loads(os.pread(fd, length, end - length))
        storages: dict[int, Any] = {}

        # A closure, not a method: the memo would tie a method into a cycle that holds every tensor.
        def read_storage(number: int, dtype: str, saved_on: str) -> Any:
            if number not in storages:
                offset, size = places[number]
                storages[number] = tensors.read_storage(size, place(saved_on), _Window(fd, offset).fill)
            return tensors.with_dtype(storages[number], dtype)

        self._read_storage, self._place = read_storage, place

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is stored_storage:
            return self._read_storage
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return functools.partial(classes.fill, found)
        if module.startswith("cloudpickle") and name == "_make_skeleton_class":
            return functools.partial(classes.make_empty, found)
        if (module, name) == ("torch._utils", "_rebuild_wrapper_subclass"):
            # Such a tensor, a quantized weight for one, has no storage and names its device itself.
            place = self._place
            return lambda *args: found(*args[:6], place(str(args[6])), *args[7:])
        return found


def load(fd: int, place: tensors.Placement = tensors.where_it_was) -> Any:
    """Read the value in a file."""
    if os.pread(fd, len(MAGIC), 0) != MAGIC:
        raise pickle.UnpicklingError("the file is damaged, or was written by a newer torchgang")
    return _ValueUnpickler(fd, place).load()


def is_cut_short(path: str | os.PathLike[str]) -> bool:
    """Whether this is the beginning of a value, without its end."""
    with open(path, "rb") as file:
        fd, end = file.fileno(), os.fstat(file.fileno()).st_size - _LENGTH.size
        if not MAGIC.startswith(os.pread(fd, len(MAGIC), 0)):
            return False
        length = _LENGTH.unpack(os.pread(fd, _LENGTH.size, end))[0] if end > 0 else 0
        return not 0 < length < end or os.pread(fd, 1, end - length) + os.pread(fd, 1, end - 1) != b"[]"


def load_result(path: str | os.PathLike[str], map_location: str | None) -> Any:
    """As with `torch.load`, a `map_location` takes every tensor."""
    with open(path, "rb") as file:
        return load(file.fileno(), lambda saved_on: map_location or tensors.where_it_was(saved_on))
