"""TorchX's commands that start no job: `describe`, `runopts`, `builtins` and `configure`."""

import dataclasses
import inspect
import os
import pprint
from collections.abc import Callable, Sequence

from torchgang._command.parser import Parser
from torchgang._spec.errors import Error, UsageError
from torchgang.compat.torchx import _components, _config, _schedulers
from torchgang.compat.torchx.runner import get_runner
from torchgang.engines._registry import engine_type

_CONFIG = ".torchxconfig"


def main(verb: str, words: Sequence[str]) -> None:
    command = _COMMANDS[verb]
    command(Parser(prog=f"torchgang {verb}", description=command.__doc__), words)


def _describe(parser: Parser, words: Sequence[str]) -> None:
    """Print an app's roles. Its record keeps no arguments and no variables."""
    parser.add_argument("handle", metavar="HANDLE", help="SCHEDULER://SESSION/ID")
    handle = parser.parse_args(words).handle
    if (app := get_runner().describe(handle)) is None:
        raise Error(f"The app {handle} does not exist. `torchgang list` shows those that have records.")
    pprint.pprint(dataclasses.asdict(app), indent=2)


def _runopts(parser: Parser, words: Sequence[str]) -> None:
    """List the options that -cfg takes."""
    parser.add_argument("scheduler", nargs="?", help="only this scheduler's")
    chosen = parser.parse_args(words).scheduler
    for name in [chosen] if chosen else _schedulers.SCHEDULERS:
        lines = [f"    {option} (default: {default})" for option, default in _options(name).items()]
        print("\n".join([f"{name}:", *lines, ""]))


def _builtins(parser: Parser, words: Sequence[str]) -> None:
    """List the built-in components."""
    parser.add_argument(
        "--print", metavar="NAME", help="print the source of its module, to start your own from"
    )
    if chosen := parser.parse_args(words).print:
        print(
            inspect.getsource(inspect.getmodule(component := _components.find(chosen)) or component), end=""
        )
        return
    print(f"Found {len(_components.BUILT_IN)} builtin components:")
    for number, name in enumerate(_components.BUILT_IN, 1):
        print(f" {number:2}. {name}")


def _configure(parser: Parser, words: Sequence[str]) -> None:
    """Add a section for each scheduler to ./.torchxconfig. The sections that it has stay as they are."""
    parser.add_argument("-s", "--schedulers", metavar="X", default="", help="only these, with commas")
    parser.add_argument("-a", "--all", action="store_true", help="with each option, set to None: its default")
    parser.add_argument("--print", action="store_true", help="print the sections, and write no file")
    flags = parser.parse_args(words)
    sections = {name: _options(name) for name in _config.items(flags.schedulers) or _schedulers.SCHEDULERS}
    present = _config.load_files([_CONFIG]) if os.path.exists(_CONFIG) and not flags.print else {}
    lines = []
    for name in (name for name in sections if name not in present):
        lines += [f"[{name}]\n", *(f"{option} = None\n" for option in sections[name] if flags.all), "\n"]
    if flags.print:
        print("".join(lines), end="")
    elif lines:
        _add_to_config("".join(lines))


def _add_to_config(text: str) -> None:
    try:
        with open(_CONFIG, "a+b") as file:
            file.seek(0)
            start = file.read(2)
            encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(start, "utf-8")
            file.write((f"\n{text}" if start else text).encode(encoding))
    except OSError as error:
        raise UsageError(f"{_CONFIG} cannot be written: {error.strerror}. Use --print.") from None


def _options(scheduler: str) -> dict[str, object]:
    """Each with its default."""
    engine, extras = _schedulers.engine_and_extras(scheduler)
    defaults = {name: option.default for name, option in engine_type(engine).text_options().items()}
    return {**defaults, **dict.fromkeys(extras)}


_COMMANDS: dict[str, Callable[[Parser, Sequence[str]], None]] = {
    "describe": _describe,
    "runopts": _runopts,
    "builtins": _builtins,
    "configure": _configure,
}
