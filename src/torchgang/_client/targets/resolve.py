"""Checking a target, and putting it in the form that workers run."""

from __future__ import annotations

import importlib.machinery
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

from torchgang._client.targets import fingerprint
from torchgang._control.plans import Variant
from torchgang._protocol.messages import Program
from torchgang._spec.errors import UsageError
from torchgang._spec.options import JobOptions, Module
from torchgang._spec.paths import check_path
from torchgang._tracking import parameters

if TYPE_CHECKING:
    from torchgang._data.sources.base import Source
    from torchgang._data.sources.frames import Frame


@dataclass(frozen=True)
class Target:
    program: Program
    args: tuple[str, ...] = ()
    payload: IO[bytes] | None = None
    has_bytecode: bool = False
    fingerprint: dict[str, str] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()  # of an app
    tables: tuple[Source, ...] = ()  # the shards in the payload that the caller sends
    frames: tuple[Frame, ...] = ()  # and those that Spark brings
    params: Mapping[str, object] = field(default_factory=dict, repr=False)  # for a tracker
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # of a run that is open already


@dataclass(frozen=True)
class Part:
    """A role of an app, ready to run."""

    name: str
    target: Target
    options: JobOptions
    daemon: bool = False
    image: str | None = None
    variants: tuple[Variant, ...] = ()


def app(name: str, parts: Sequence[Part]) -> Target:
    prints = {
        f"{key} of the role {part.name}": digest
        for part in parts
        for key, digest in part.target.fingerprint.items()
    }
    return Target(
        Program("app", name, working_folder(), own_path()),
        has_bytecode=any(part.target.has_bytecode for part in parts),
        fingerprint={"target": name, **prints},
        parts=tuple(parts),
        params={f"{part.name}.{key}": value for part in parts for key, value in part.target.params.items()},
    )


def resolve(
    target: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: JobOptions,
    remote: bool,
    peers: Sequence[object] = (),
) -> Target:
    if callable(target):
        return function(
            target, args, kwargs, options.backend, peers, resumes=bool(options.checkpoint_dir), seeds=True
        )
    if not isinstance(target, str | os.PathLike | Module):
        raise UsageError(
            f"The target is a {type(target).__name__}: give a function, a script's path or tg.module(name). "
            "Write run(train, x), not run(train(x))."
        )
    if kwargs:
        name = next(iter(kwargs))
        raise UsageError(
            f"A script takes no keyword arguments ({name}=...). Pass text, such as '--{name}=...'."
        )
    kind, name = ("module", target.name) if isinstance(target, Module) else ("script", os.fsdecode(target))
    program = Program(kind, name, working_folder(), own_path(), backend=options.backend)
    return command(program, [_as_text(arg) for arg in args], {**os.environ, **options.env}, remote)


def command(program: Program, args: Sequence[str], env: Mapping[str, str], remote: bool = False) -> Target:
    """With `remote`, what is installed may be so on the nodes alone."""
    name = check_path("The script's path", program.name)
    if remote and (program.kind == "module" or (program.kind == "executable" and not os.path.exists(name))):
        pass
    elif program.kind == "executable":
        if shutil.which(name) is None:
            fix = (
                f"Write ./{name} and make it executable"
                if os.path.exists(name)
                else "Check its name and PATH"
            )
            raise UsageError(f"The program {name!r} was not found, or may not be run. {fix}.")
    elif program.kind == "module":
        path = [program.cwd, *env.get("PYTHONPATH", "").split(os.pathsep), *sys.path, *program.sys_path]
        if program.python is None and not module_exists(name, path):
            raise UsageError(
                f"There is no module {name!r} in {program.cwd} or on Python's path. Check its name."
            )
    elif not os.path.exists(name):
        hint = "Give its arguments separately" if " " in name else "For a module, use -m or tg.module(name)"
        raise UsageError(f"The script {name!r} does not exist in {program.cwd}. Check the path. {hint}.")
    elif os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py")):
        raise UsageError(f"{name!r} is a folder with no __main__.py. Name the script in it.")
    return Target(
        program,
        tuple(args),
        fingerprint=fingerprint.of_command(program, args),
        params=parameters.of_command(args),
    )


def function(
    target: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: str | None = None,
    peers: Sequence[object] = (),
    resumes: bool = False,
    seeds: bool = False,
) -> Target:
    from torchgang._client.targets import payload  # scripts do without cloudpickle

    program = function_program(target, backend)
    names = name_arguments(target, program.name, args, kwargs)
    made = payload.write(program, payload.CallPickler, (target, args, kwargs), target, names, peers, seeds)
    params = parameters.of_call({**_positional(names, kwargs), **kwargs})
    return replace(made, fingerprint=fingerprint.of_call(program, names, always=resumes), params=params)


def _positional(names: Mapping[str, object], kwargs: Mapping[str, Any]) -> dict[str, object]:
    """Less the function itself, and the dict that its `**` parameter collects."""
    return {
        name: value
        for name, value in list(names.items())[1:]
        if not (type(value) is dict and value and all(value[key] is kwargs.get(key, ...) for key in value))
    }


def wrapped(wrapper: Callable[..., Any], target: Callable[..., Any], args: Sequence[Any]) -> Target:
    """Runs `wrapper(target, *args)`, under the target's own name."""
    from torchgang._client.targets import payload

    program = function_program(target)
    names = {program.name: target, "its arguments": args}
    made = payload.write(program, payload.CallPickler, (wrapper, (target, *args), {}), target, names)
    return replace(made, fingerprint={"target": program.name})


def function_program(target: Callable[..., Any], backend: str | None = None) -> Program:
    if getattr(sys.modules.get("torchgang._worker.targets.functions"), "loading", False):
        raise UsageError(
            "A worker imported the module of its function, and that import starts a job again. "
            'Move the call under `if __name__ == "__main__":` or into a function.'
        )
    inner = getattr(target, "func", target)
    name = str(getattr(inner, "__qualname__", type(inner).__qualname__)).rpartition("<locals>.")[2]
    return Program("function", name, working_folder(), own_path(), list(map(str, sys.argv)), backend=backend)


def name_arguments(
    target: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, object]:
    """The function and its arguments, by the names that the user knows them by."""
    try:
        signature = inspect.signature(target, follow_wrapped=False)
    except (TypeError, ValueError):
        return {name: target, "args": args, **kwargs}
    try:
        return {name: target, **signature.bind(*args, **kwargs).arguments}
    except TypeError as error:
        raise UsageError(
            f"{name}({', '.join(signature.parameters)}) cannot be called this way: {error}. "
            "Every argument after the target is passed to it; job options go to Gang(...)."
        ) from None


def module_exists(name: str, path: Sequence[str]) -> bool:
    """Looks without importing: a package's `__init__` may import torch."""
    top, *below = name.split(".")
    importlib.invalidate_caches()
    spec = importlib.machinery.PathFinder.find_spec(top, list(path))
    for finder in sys.meta_path:
        spec = spec or finder.find_spec(top, None)
    for part in below:
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec is not None


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("The working folder has been deleted. Change to one that exists.") from None


def own_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _as_text(arg: object) -> str:
    if isinstance(arg, str | bytes | os.PathLike):
        text = os.fsdecode(arg)
    elif hasattr(arg, "__float__"):
        text = str(arg)
    else:
        raise UsageError(
            f"A script's argument is a {type(arg).__name__}: give texts, numbers or paths, one by one."
        )
    if "\0" in text:
        raise UsageError("A script's argument holds a NUL character, which no command line can. Remove it.")
    return text
