"""The files that `outputs` names and that exist already. A job resumes from them as it would locally."""

import contextlib
import glob
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchgang._client.code import credentials
from torchgang._client.code.ignores import is_shared, unwanted
from torchgang._spec.patterns import is_asked_for
from torchgang._spec.settings import home

_LARGEST_SECRET = 64 << 10


def particular(patterns: Iterable[str]) -> list[str]:
    """Not `.`, nor such as `*.json`: those match data and private files all over the project."""
    starts = ((pattern, pattern.replace("../", "")) for pattern in patterns)
    return [pattern for pattern, start in starts if start not in (".", "..") and not start.startswith("*")]


def find(cwd: str, patterns: Iterable[str]) -> Iterator[str]:
    """Their names, from the working folder. Git's ignore rules do not count, but those for secrets do."""
    for pattern in particular(patterns):
        is_literal = os.path.lexists(os.path.join(cwd, pattern))
        fixed = itertools.takewhile(lambda part: not glob.has_magic(part), pattern.split("/"))
        top = os.path.normpath(os.path.join(cwd, *([pattern] if is_literal else fixed)))
        for path in _walk(top, is_top=True):
            if is_asked_for(name := os.path.relpath(path, cwd), [pattern]) and not _is_secret(path):
                yield name


def _walk(path: str, is_top: bool = False) -> Iterator[str]:
    is_folder = os.path.isdir(path) and (is_top or not os.path.islink(path))
    if unwanted(path, is_folder) or os.path.basename(path).startswith(".draft-"):
        return
    if not is_folder:
        if os.path.exists(path):
            yield path
    elif (real := os.path.realpath(path)) != os.path.realpath(home()):
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(path)):
                if not is_shared(real) or not os.path.isdir(os.path.join(path, name)):
                    yield from _walk(os.path.join(path, name))


def _is_secret(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and (os.path.getsize(path) <= _LARGEST_SECRET or path.endswith(".pem")):
            return credentials.has_secret_contents(path, Path(path).read_bytes())
    return False
