"""Finding a component, and calling it with the words of a command line."""

import argparse
import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchgang._command.parser import Parser
from torchgang._spec.checks import suggest
from torchgang._spec.errors import Error, UsageError
from torchgang.compat.torchx import _config
from torchgang.compat.torchx.components import dist, utils
from torchgang.compat.torchx.specs.api import AppDef

Component = Callable[..., AppDef]
BUILT_IN: dict[str, Component] = {
    "dist.ddp": dist.ddp,
    "dist.spmd": dist.spmd,
    "utils.binary": utils.binary,
    "utils.echo": utils.echo,
    "utils.python": utils.python,
    "utils.sh": utils.sh,
    "utils.touch": utils.touch,
}
# TorchX's modules that torchgang.compat.torchx can stand in for.
_MODULES = ("", ".specs", ".specs.api", ".runner", ".components", ".components.dist", ".components.utils")


def build(name: str, words: Sequence[str] | Mapping[str, Any], defaults: Mapping[str, str | None]) -> AppDef:
    """Call a component. `name` is that of a built-in component, or FILE:FUNCTION."""
    path = name.rpartition(":")[0]
    try:
        with _as_if_imported_from(path) if path else contextlib.nullcontext():
            app = _call(name, find(name), words, defaults)
    except Error:
        raise
    except Exception as error:
        raise UsageError(
            f"The component {name} has raised {type(error).__name__}: {error}{_last_line_in(path, error)}"
        ) from error
    if not hasattr(app, "roles"):
        raise UsageError(
            f"The component {name} has returned a {type(app).__name__}. Make it return an AppDef."
        )
    return app


def _last_line_in(path: str, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == os.path.abspath(path)]
    return f" ({path}:{lines[-1]})" if lines else ""


def find(name: str) -> Component:
    path, _, function = name.rpartition(":")
    if not path:
        if (short := name.removeprefix("torchx.components.")) not in BUILT_IN:
            raise UsageError(
                f"{name!r} is no component. {suggest(name, BUILT_IN)} For your own, write FILE.py:FUNCTION."
            )
        return BUILT_IN[short]
    if not os.path.isfile(path):
        raise UsageError(f"The file {path!r} does not exist in {os.getcwd()}. Check the path.")
    module = sys.modules["_torchx_component"]
    with open(path, "rb") as file:
        exec(compile(file.read(), module.__file__ or path, "exec", dont_inherit=True), vars(module))
    found: Component | None = vars(module).get(function)
    if not callable(found):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UsageError(
            f"{path} has no function {function!r}. {suggest(function, known) if known else 'Add it.'}"
        )
    return found


@contextlib.contextmanager
def _as_if_imported_from(path: str) -> Iterator[None]:
    """Its neighbours can be imported, and `torchx` too where that is not installed."""
    module = types.ModuleType("_torchx_component")
    module.__file__ = os.path.abspath(path)
    lent = {module.__name__: module}
    if importlib.util.find_spec("torchx") is None:
        lent |= {
            f"torchx{name}": importlib.import_module(f"torchgang.compat.torchx{name}") for name in _MODULES
        }
        lent["torchx.version"] = lent["torchx"]
    folders = [os.path.dirname(module.__file__), os.getcwd()]
    sys.modules.update(lent)
    sys.path += folders
    try:
        yield
    finally:
        del sys.path[-len(folders) :]
        for name in lent:
            sys.modules.pop(name, None)


def _call(
    name: str,
    component: Component,
    words: Sequence[str] | Mapping[str, Any],
    defaults: Mapping[str, str | None],
) -> AppDef:
    parameters = [
        each for each in inspect.signature(component).parameters.values() if each.kind != each.VAR_KEYWORD
    ]
    known = [each.name for each in parameters]
    given = dict(words) if isinstance(words, Mapping) else _parse(name, component, parameters, words)
    for key in given.keys() - known:
        raise UsageError(f"{name} has no argument {key!r}. {suggest(key, known)}")
    hints, values = typing.get_type_hints(component), {**defaults, **given}
    positional, keywords = list[Any](), {}
    for each in parameters:
        value = values.get(each.name, () if each.kind == each.VAR_POSITIONAL else each.default)
        if value is each.empty:
            raise UsageError(f"{name} needs --{each.name}. Its --help lists the arguments.")
        if each.kind == each.VAR_POSITIONAL:
            rest = value.split() if isinstance(value, str) else value or ()
            positional += [_convert(each.name, word, hints.get(each.name)) for word in rest]
            continue
        if each.name in values:
            value = _convert(f"--{each.name}", value, hints.get(each.name, type(each.default)))
        if each.kind == each.KEYWORD_ONLY:
            keywords[each.name] = value
        else:
            positional.append(value)
    return component(*positional, **keywords)


def _parse(
    name: str, component: Component, parameters: Sequence[inspect.Parameter], words: Sequence[str]
) -> dict[str, Any]:
    summary, _, details = (inspect.getdoc(component) or "").partition("\n")
    helps = dict(re.findall(r"(?m)^\s+(\w+): (.*)$", details.replace("%", "%%")))
    parser = Parser(prog=name, description=summary, add_help=False, argument_default=argparse.SUPPRESS)
    parser.complaint = "{prog}: {message}. Its --help lists the arguments. A script's go after `--`."
    parser.add_argument("--help", action="help", help="show this help")
    rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), None)
    for each in parameters:
        names = [*([f"-{each.name}"] if len(each.name) == 1 else []), f"--{each.name}"]
        if each.name == rest:
            parser.add_argument(rest, nargs=argparse.REMAINDER, help=helps.get(rest))
        else:
            parser.add_argument(*names, metavar="X", help=helps.get(each.name))
    given = vars(parser.parse_args(words))
    if rest and given.get(rest, [])[:1] == ["--"]:
        del given[rest][0]
    return {key: value for key, value in given.items() if value != []}


def _convert(source: str, value: object, hint: Any) -> object:
    if not isinstance(value, str):
        return value
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _convert(source, value, next(each for each in inner if each is not type(None)))
    if origin is dict:
        key, kind = inner or (str, str)
        return {
            _convert(source, name, key): _convert(source, text, kind)
            for name, text in _config.pairs(source, value).items()
        }
    if origin is list:
        return [_convert(source, item, inner[0] if inner else str) for item in _config.items(value)]
    try:
        if origin is bool:
            return {"true": True, "false": False}[value.lower()]
        return origin(value) if origin in (int, float) else value
    except (ValueError, KeyError):
        expected = {bool: "True or False", int: "a whole number"}.get(origin, "a number")
        raise UsageError(f"{source}={value!r}: give {expected}.") from None
