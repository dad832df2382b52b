"""Giving a worker what the caller had set up. `_client/capture` is the other half."""

import contextlib
import functools
import importlib
import linecache
import logging
import operator
import os
import random
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchgang._serialize import values
from torchgang._worker.context import context, tell_user
from torchgang._worker.imports import when_imported


class Setting(NamedTuple):
    getter: str  # from `torch`. Without a setter it is an attribute
    default: object
    setter: str = ""


TORCH_SETTINGS = {
    "dtype": Setting("get_default_dtype", "torch.float32", "set_default_dtype"),
    "device": Setting("get_default_device", "cpu", "set_default_device"),
    "anomalies": Setting("is_anomaly_enabled", False, "set_anomaly_enabled"),
    "determinism": Setting("get_deterministic_debug_mode", 0, "set_deterministic_debug_mode"),
    "matmul": Setting("get_float32_matmul_precision", "highest", "set_float32_matmul_precision"),
    "cudnn": Setting("backends.cudnn.enabled", True),
    "cudnn benchmark": Setting("backends.cudnn.benchmark", False),
    "cudnn determinism": Setting("backends.cudnn.deterministic", False),
    "cudnn tf32": Setting("backends.cudnn.allow_tf32", True),
    "mkldnn": Setting("backends.mkldnn.enabled", True),
    "fp16 sums": Setting("backends.cuda.matmul.allow_fp16_reduced_precision_reduction", True),
    "bf16 sums": Setting("backends.cuda.matmul.allow_bf16_reduced_precision_reduction", True),
    **{
        f"{kind} attention": Setting(
            f"backends.cuda.{kind}_sdp_enabled", True, f"backends.cuda.enable_{kind}_sdp"
        )
        for kind in ("flash", "mem_efficient", "math")
    },
    "sharing": Setting(
        "multiprocessing.get_sharing_strategy", "file_descriptor", "multiprocessing.set_sharing_strategy"
    ),
}


class Handler(NamedTuple):
    target: str  # stdout, stderr or a file's path
    level: int
    formatter: logging.Formatter | None
    filters: list[Any]


class Logger(NamedTuple):
    name: str
    level: int
    propagate: bool
    handlers: list[Handler]


class Key(NamedTuple):
    """In a variable's path, where the other steps are attributes."""

    key: Any


class Repeated(NamedTuple):
    """A statement of the caller's, to run when the worker imports its library."""

    library: str
    place: str  # empty if it may have failed in the caller too
    pickled: bytes  # its code and variables. Loading those may import the library


@dataclass
class Setup:
    """It is complete when the whole call has been pickled."""

    main: dict[str, Any] = field(default_factory=dict)  # beside what functions bring themselves
    sources: dict[str, list[str]] = field(default_factory=dict)
    variables: list[tuple[str, tuple[str | Key, ...], Any]] = field(default_factory=list)  # of own modules
    statements: list[Repeated] = field(default_factory=list)
    torch: dict[str, Any] = field(default_factory=dict)
    loggers: list[Logger] = field(default_factory=list)
    generators: dict[str, Any] = field(default_factory=dict)


applied = Setup()  # for the worker's own children


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def import_plugins(names: Sequence[str]) -> None:
    """The function may not need them, so a node that lacks one goes on."""
    for name in names:
        with _or_else_say(f"`import {name}`"):
            importlib.import_module(name)


@contextlib.contextmanager
def _or_else_say(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if what:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            tell_user(f"the workers lack the effect of {what}, which raised {reason}")


def point_at_shipped_file(names: dict[str, Any], root: str) -> None:
    """Correct the `__file__` of code that came by value, which may look for files beside it."""
    if root and isinstance(file := names.get("__file__"), str) and os.path.isfile(root + file):
        names["__file__"] = root + file
        if file in linecache.cache:
            linecache.cache[root + file] = linecache.cache[file]


def apply(setup: Setup, root: str, remote: bool = False) -> None:
    """`root` is the folder that stands for the caller's "/", on another machine or in a trial."""
    applied.variables, applied.statements, applied.torch = setup.variables, setup.statements, setup.torch
    main = main_namespace()
    for name, value in setup.main.items():
        if main.get(name) is None:
            main[name] = value
    _set_sources_and_variables(setup)
    point_at_shipped_file(main, root)
    for statement in setup.statements:
        when_imported(statement.library, functools.partial(_repeat, statement))
    for name, value in setup.torch.items():
        with _or_else_say(f"torch's setting of {name} to {value}"):
            _set_torch(TORCH_SETTINGS[name], value)
    for logger in setup.loggers:
        _set_logger(logger, remote)


def add(setup: Setup) -> None:
    """Apply what a later call of a session brings."""
    replaced = [each[:2] for each in setup.variables]
    kept = [each for each in applied.variables if each[:2] not in replaced]
    # A child gets the script's classes whole.
    applied.variables = [*kept, *(each for each in setup.variables if each[0] != "__main__")]
    _set_sources_and_variables(setup)


def _set_sources_and_variables(setup: Setup) -> None:
    for name, lines in setup.sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    for module, path, value in setup.variables:
        when_imported(module, functools.partial(_set_variable, module, path, value))


def _set_variable(module: str, path: tuple[Any, ...], value: Any) -> None:
    owner: Any = functools.reduce(getattr, path[:-1], sys.modules[module])
    if isinstance(path[-1], Key):
        owner[path[-1].key] = value
        return
    old: Any = getattr(owner, "__dict__", {}).get(path[-1])
    setattr(owner, path[-1], value)
    if old is value or type(old) is not type(value):
        return
    if not isinstance(old, int | float | str | bytes | None):
        _replace_defaults(vars(sys.modules[module]), old, value)
    # Closures and other modules may still hold the object that the import has made.
    if isinstance(old, list):
        old[:] = value
    elif type(old) in (dict, set):
        old.clear()
        old.update(value)
    elif hasattr(old, "__dict__") and not isinstance(old, type | types.FunctionType):
        if isinstance(old, dict):
            dict.update(old, value)
        vars(old).update(vars(value))


def _replace_defaults(names: dict[str, Any], old: object, new: object) -> None:
    """As in `def log(value, meter=METER)`."""
    methods = (member for each in names.values() if isinstance(each, type) for member in vars(each).values())
    for function in (*names.values(), *methods):
        if type(function) is types.FunctionType and function.__globals__ is names and function.__defaults__:
            function.__defaults__ = tuple(new if each is old else each for each in function.__defaults__)


def _repeat(statement: Repeated) -> None:
    with _or_else_say(statement.place):
        code, names = values.loads(statement.pickled)
        exec(code, {"__name__": "__main__", **names})


def _set_torch(setting: Setting, value: Any) -> None:
    torch = importlib.import_module("torch")
    if isinstance(value, torch.device):
        value = context().device if value.type == "cuda" else value
    if setting.setter:
        operator.attrgetter(setting.setter)(torch)(value)
    else:
        owner, _, name = setting.getter.rpartition(".")
        setattr(operator.attrgetter(owner)(torch), name, value)


def is_unconfigured(logger: logging.Logger) -> bool:
    """A bare `logging.info(...)` gives the root a handler, which is no one's choice."""
    if logger is not logging.root:
        return not logger.level and not logger.handlers
    formats = [(type(each), getattr(each.formatter, "_fmt", None)) for each in logger.handlers]
    implicit = [(logging.StreamHandler, logging.BASIC_FORMAT)]
    return logger.level == logging.WARNING and formats in ([], implicit)


def _set_logger(wanted: Logger, remote: bool) -> None:
    """On another machine the caller's log file is out of reach, so its lines go to the job's log."""
    logger = logging.getLogger(wanted.name)
    if not is_unconfigured(logger):
        return  # an import has seen to it, perhaps by rank
    logger.setLevel(wanted.level)
    logger.propagate = wanted.propagate
    streams = [each for each in wanted.handlers if each.target in ("stdout", "stderr")]
    handlers = wanted.handlers
    if remote:
        handlers = streams or [each._replace(target="stderr") for each in handlers[:1]]
    logger.handlers = list(map(_handler, handlers)) or logger.handlers


def _handler(wanted: Handler) -> logging.Handler:
    if wanted.target in ("stdout", "stderr"):
        handler: logging.Handler = logging.StreamHandler(getattr(sys, wanted.target))
    else:
        handler = logging.FileHandler(wanted.target, encoding="utf-8", delay=True)
    handler.setLevel(wanted.level)
    handler.formatter, handler.filters = wanted.formatter, wanted.filters
    return handler


def seed(generators: dict[str, Any]) -> None:
    """Restore the random generators. That comes last, because an import may draw or seed."""
    if "torch" in generators:
        torch, (number, state) = importlib.import_module("torch"), generators["torch"]
        if torch.backends.cuda.is_built():
            torch.cuda.manual_seed_all(number)
        torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    if "random" in generators:
        random.setstate(generators["random"])
    if "numpy" in generators:
        importlib.import_module("numpy.random").set_state(generators["numpy"])
