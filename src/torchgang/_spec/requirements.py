"""The texts that `packages` takes: which of them are files, and how they may be shown."""

import re
from collections.abc import Iterable

_URL = re.compile(r"(\w://)(?:[^/\s:@]*:(?!\d+/)\S*@|[^/\s]*@)?([^/\s?`'\")]*)[^\s`'\")]*")


def is_path(entry: str) -> bool:
    """Whether it names a file or a folder, perhaps with extras, and not a package or an option."""
    if "://" in entry or " @" in entry or entry.startswith("-"):
        return False
    return bool(re.fullmatch(r"(?s)[./~].*|[\w.-]+/.*|.*\.(txt|in|toml|lock|whl)(\[.*\])?", entry))


def plain_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(requirement: str) -> str:
    """The package that a line asks for, or "" if it does not say."""
    found = re.match(r"([A-Za-z0-9][\w.-]*)\s*($|[\s\[(<>=!~;@])", requirement)
    return plain_name(found[1]) if found else ""


def without_tokens(text: str, secrets: Iterable[str] = ()) -> str:
    """Of a URL only the host is left, as indexes put their tokens into paths and queries too."""
    text = _URL.sub(r"\1\2/...", text)
    for secret in secrets:
        text = text.replace(secret, "****") if len(secret) > 5 else text
    return text
