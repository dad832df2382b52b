"""Which files the patterns of `outputs` name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

EVERYTHING = "/"  # as a pattern of outputs, which no user can give


def is_asked_for(path: str, patterns: Iterable[str]) -> bool:
    """Whether one of `outputs` names the file, or a folder above it. `path` starts at the working folder."""
    return any(
        pattern in (EVERYTHING, path)
        or (
            pattern.split("/").count("..") == path.split("/").count("..")  # no wildcard leads upwards
            and (
                pattern == "."
                or path.startswith(pattern + "/")
                or fnmatchcase(path, pattern)
                or fnmatchcase(path, pattern + "/*")
            )
        )
        for pattern in patterns
    )
