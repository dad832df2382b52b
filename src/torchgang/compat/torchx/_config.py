"""`.torchxconfig`, and TorchX's way to write a dict on a command line."""

import configparser
import os
import re
from pathlib import Path

from torchgang._client.config import read_text
from torchgang._spec.errors import UsageError

Sections = dict[str, dict[str, str | None]]


def load() -> Sections:
    """As in TorchX, the file in the home folder beats the one in the working folder."""
    if named := os.environ.get("TORCHXCONFIG"):
        return load_files([named])
    return load_files([*filter(os.path.isfile, (os.path.expanduser("~/.torchxconfig"), ".torchxconfig"))])


def load_files(names: list[str]) -> Sections:
    """The first beats the others."""
    sections: Sections = {}
    for path in map(Path, reversed(names)):
        parser = configparser.ConfigParser(interpolation=None)
        parser.optionxform = str  # type: ignore[assignment, method-assign]  # names keep their case
        try:
            parser.read_string(re.sub(r"\r\n?", "\n", read_text(path)), str(path.absolute()))
        except configparser.Error as error:
            line = getattr(error, "lineno", None) or getattr(error, "errors", [("?",)])[0][0]
            raise UsageError(
                f"{path.absolute()}, line {line}: write [SECTION] or NAME = VALUE, and each of them once."
            ) from None
        for name in parser.sections():
            values = {key: None if value == "None" else value for key, value in parser[name].items()}
            sections.setdefault(name, {}).update(values)
    return sections


def pairs(source: str, text: str) -> dict[str, str]:
    """From `a=1,b=2`. A value may hold `,` and `;` too, if no name and `=` follow them."""
    found = {}
    for entry in re.split(r"[,;](?=\s*[\w./-]+\s*=)", text) if text.strip() else ():
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not name or not equals:
            raise UsageError(f"{source}: write NAME=VALUE,NAME=VALUE.")
        found[name] = "" if value in ('""', "''") else value
    return found


def items(text: str) -> list[str]:
    return [item.strip() for item in re.split("[,;]", text) if item.strip()]
