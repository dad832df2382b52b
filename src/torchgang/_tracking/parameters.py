"""The arguments that are worth a tracker's while: plain values that do not look like secrets."""

import enum
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from torchgang._spec.errors import logged
from torchgang._spec.paths import without_secrets

_MOST, _LONGEST, _DEEPEST = 200, 250, 3
_NEVER = r"(secret|pass(word|wd|phrase)|pwd|credential)s?"
_WORD = rf"({_NEVER}|(token|key)s?|pass|auth|authorization)"  # a number of tokens or keys is no secret
_SECRET_NAME, _SECRET_NUMBER = (re.compile(rf"(?i){word}($|[\W_\d])") for word in (_WORD, _NEVER))
_SECRET_SETTING = re.compile(rf"(?i){_WORD}\w*['\"]?\s*[=:]")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def of_call(arguments: Mapping[str, object]) -> dict[str, object]:
    found: dict[str, object] = {}
    with logged("list the parameters of a call"):  # these are the user's objects
        found.update(itertools.islice(_flattened(arguments, "", 0), _MOST))
    return found


def of_command(args: Sequence[str]) -> dict[str, object]:
    """From `--name value`, `--name=value`, `name=value` and `--switch`."""
    found: dict[str, object] = {}
    for word, following in itertools.pairwise([*args, "--"]):
        if named := re.fullmatch(r"-{0,2}([A-Za-z][\w.-]*)=(.*)", word, re.DOTALL):
            found[named[1]] = _typed(named[1], named[2])
        elif named := re.fullmatch(r"--?([A-Za-z][\w.-]*)", word):
            is_switch = following.startswith("-") and not _NUMBER.fullmatch(following)
            found[named[1]] = is_switch or _typed(named[1], following)
    return of_call(found)


def _typed(name: str, text: str) -> object:
    if re.search(r"(?i)(key|token)$", name) or not _NUMBER.fullmatch(text) or len(text) > _LONGEST:
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _flattened(values: Mapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for key, value in itertools.islice(values.items(), _MOST):
        name, kind = f"{prefix}{key}", type(value)
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
        if not isinstance(key, str) or _SECRET_NUMBER.search(words):
            continue
        if hasattr(kind, "__dataclass_fields__") or kind.__name__ in ("Namespace", "SimpleNamespace"):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict) and depth < _DEEPEST:
            yield from _flattened(value, f"{name}.", depth + 1)
        elif value is None or isinstance(value, bool | int | float):
            yield name, value
        elif kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
            yield from _flattened({key: value.item()}, prefix, depth)  # type: ignore[attr-defined]
        elif (text := _as_text(value)) is not None and not _SECRET_NAME.search(words):
            yield name, text[:_LONGEST]


def _as_text(value: object) -> str | None:
    if isinstance(value, list | tuple) and len(value) <= _LONGEST:
        return str(value) if all(isinstance(item, int | float) for item in value) else None
    if isinstance(value, str | os.PathLike | enum.Enum):
        text = re.sub(r"://[^/@]*@", "://", without_secrets(str(value)[: 8 * _LONGEST]))
        return None if _SECRET_SETTING.search(text) else text
    return None
