"""What the name of a file says: whether `outputs` asks for it, and what it is likely to be."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

EVERYTHING = "/"  # as a pattern of outputs, which no user can give
_COUNT = "(global[-_]?)?(checkpoint|ckpt|snapshot|step|epoch|iter|iteration)[-_=]?[0-9]+"
# The whole name, as a run's folder may well be called `resnet_epoch90`.
_NUMBERED = re.compile(rf"(?i)(tmp[-_]|checkpoint[-_]|ckpt[-_])?{_COUNT}([-_]{_COUNT})?(\.ckpt|\.tmp)?")
_NUMBER = re.compile("[0-9]+")
_LOGS = (".log", ".txt", ".out", ".err", ".csv", ".tsv", ".jsonl", ".ndjson")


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


def may_be_asked_for(folder: str, patterns: Iterable[str]) -> bool:
    """Whether one of `outputs` could name a file below the folder."""
    starts = ("" if pattern == "." else re.split(r"[*?[]", pattern)[0] for pattern in patterns)
    return any(f"{folder}/".startswith(start) or start.startswith(f"{folder}/") for start in starts)


def area_of(name: str) -> str:
    """What is shared whole or not at all: an entry of the working folder, with those numbered alike."""
    parts = name.split("/")
    return _NUMBER.sub("*", "/".join(parts[: parts.count("..") + 1]))


def is_local(name: str, areas: Collection[str], patterns: Iterable[str]) -> bool:
    """Whether it lies in one of the areas that each node keeps to itself, and `outputs` does not name it."""
    return (EVERYTHING in areas or area_of(name) in areas) and not is_asked_for(name, patterns)


def checkpoint_folder(name: str) -> tuple[str, str, list[int]] | None:
    """The numbered checkpoint that a file lies in, such as `out/checkpoint-500`, its series, its numbers."""
    parts = name.split("/")[:-1]
    for depth, part in enumerate(parts):
        if _NUMBERED.fullmatch(part):
            series = "/".join([*parts[:depth], without_numbers(part)])
            return "/".join(parts[: depth + 1]), series, [int(each) for each in _NUMBER.findall(part)]
    return None


def without_numbers(name: str) -> str:
    return _NUMBER.sub("#", name)


def is_log(name: str) -> bool:
    """Whether a file of that name is of use at any length."""
    base = name.rpartition("/")[2]
    return base.endswith(_LOGS) or "tfevents" in base or base in ("log", "stdout", "stderr")
