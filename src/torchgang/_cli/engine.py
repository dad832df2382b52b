"""`--on` and `-o`: an engine from the command line."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from torchgang._client.config import Config, engine_fields
from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError
from torchgang.engines import Engine

_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_REPEATED = ("Sequence[str] | str", "Sequence[Mapping[str, Any]]")


def build(name: str, options: Sequence[str], config: Config | None = None) -> Engine:
    fields = engine_fields(name)
    values: dict[str, Any] = {}
    for option in options:
        key, equals, text = option.partition("=")
        head, dot, inner = key.partition(".")
        field = fields.get(head.replace("-", "_").lower())
        if field is None:
            hint = suggest(head, fields) if fields else "It has none. Choose another with --on."
            raise UsageError(f"-o {head}: the engine {name} has no such option. {hint}")
        kind = str(field.type)
        is_switch = kind.startswith("bool")
        whole = not dot and text.startswith("{")
        if kind.startswith("Mapping") != bool(dot) and not whole:
            form = field.name if dot else f"{field.name}.NAME"
            raise UsageError(f"-o {key}: write -o {form}=VALUE.")
        if not equals and (field.name == "sbatch" or is_switch):
            value: object = True
        elif not equals:
            raise UsageError(f"-o {key} needs a value: write -o {key}=VALUE.")
        elif field.name == "sbatch" and text.lower() in ("true", "false"):
            value = _SWITCHES[text.lower()]
        elif is_switch:
            value = _SWITCHES.get(text.lower(), text)
        elif "Mapping" in kind and (whole or "Any" in kind) and text.startswith(("{", "[")):
            value = _json(key, text)
        else:
            value = _number(text) if isinstance(field.default, float) else text
        if dot:
            values.setdefault(field.name, {})[inner] = value
        elif kind in _REPEATED:
            values.setdefault(field.name, []).extend(value if isinstance(value, list) else [value])
        else:
            values[field.name] = value
    return (config or Config()).engine(name, values)


def _json(key: str, text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(f"-o {key}: that is not valid JSON ({error}). Quote it for your shell.") from None


def _number(text: str) -> float | str:
    with contextlib.suppress(ValueError):
        return float(text)
    return text  # for the engine to refuse
