"""An engine's options. One declaration gives the argument, its check, `-o NAME=VALUE` and the config key."""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from typing import Any, Literal

from torchgang._spec.checks import refuse
from torchgang._spec.errors import UsageError
from torchgang._spec.paths import check_path

Check = Callable[[str, Any], object]
Form = Literal["value", "list", "table", "object"]
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclasses.dataclass(frozen=True)
class EngineOption:
    default: object
    check: Check | None
    form: Form
    parse: Callable[[str], object]
    flag: bool


def option(
    default: object = None,
    check: Check | None = None,
    *,
    form: Form | None = None,
    parse: Callable[[str], object] | None = None,
    flag: bool = False,
    shown: bool = False,
) -> Any:
    """Declare an option of an engine, where a plain dataclass field does not say enough.

    Args:
        default: Its type chooses `form`, `parse` and `flag`, unless those are given.
        check: Gets the option's name and value. Returns the value to keep, or raises `UsageError`.
        form: "value"; "list", which `-o` adds to each time; "table", for `-o NAME.KEY=VALUE`;
            or "object", which only Python can give.
        parse: Turns the text after `=` into a value. It may raise `ValueError`.
        flag: `-o NAME` with no value means True.
        shown: It appears in the engine's `repr`, and so in messages. Leave it off for what may be secret.
    """
    kind = type(default)
    form = form or ("list" if kind is tuple else "value")
    declared = EngineOption(default, check, form, parse or _PARSERS.get(kind, str), flag or kind is bool)
    return dataclasses.field(default=default, repr=shown, hash=form == "value", metadata={"option": declared})


def declared_options(engine: Any) -> dict[str, EngineOption]:
    """List the options of an engine or its class, by name."""
    found = {}
    for field in dataclasses.fields(engine) if dataclasses.is_dataclass(engine) else ():
        if field.init:
            default = None if field.default is dataclasses.MISSING else field.default
            found[field.name] = field.metadata.get("option") or option(default).metadata["option"]
    return found


def parse_switch(text: str) -> object:
    return _SWITCHES.get(text.lower(), text)  # any other text is for the check to refuse


def parse_json(text: str) -> object:
    """Read a JSON object or list. Any other text stays text."""
    try:
        return json.loads(text) if text.startswith(("{", "[")) else text
    except ValueError as error:
        raise ValueError(f"that is not valid JSON ({error}). Quote it for your shell") from None


def _parse_float(text: str) -> object:
    try:
        return float(text)
    except ValueError:
        return text  # for the check to refuse


_PARSERS: dict[type, Callable[[str], object]] = {bool: parse_switch, int: int, float: _parse_float}


def text(name: str, value: object) -> str | None:
    given = os.fspath(value) if isinstance(value, os.PathLike) else value
    if given is not None and (not isinstance(given, str) or not given or "\0" in given):
        refuse(name, value, "give a text, or leave it out")
    return given


def path(name: str, value: object) -> str | None:
    given = text(name, value)
    return given and check_path(name, given)


def local_path(name: str, value: object) -> str | None:
    """Check a path on this machine, and make it absolute."""
    given = path(name, value)
    return given and os.path.abspath(os.path.expanduser(given))


def existing_file(name: str, value: object) -> str | None:
    if (found := local_path(name, value)) and not os.path.exists(found):
        refuse(name, text(name, value), "there is no such file")
    return found


def words(name: str, value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else () if value is None else value
    if not isinstance(given, list | tuple) or not all(
        isinstance(word, str) and word and "\0" not in word for word in given
    ):
        raise UsageError(f"{name} is a {type(value).__name__}, or has an empty entry: give a list of texts.")
    return tuple(given)


def port_range(name: str, value: object) -> tuple[int, int] | None:
    bounds = value
    if value is None:
        return None
    if isinstance(value, range) and value:
        bounds = value[0], value[-1]
    elif isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+)\s*[-:,]\s*(\d+)\s*", value)):
        bounds = int(match[1]), int(match[2])
    if not (
        isinstance(bounds, list | tuple)
        and [type(port) for port in bounds] == [int, int]
        and 0 < bounds[0] < bounds[1] < 65536
    ):
        refuse(name, value, "give the lowest and the highest of a range, such as (29500, 29600)")
    return bounds[0], bounds[1]
