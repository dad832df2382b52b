"""The names of series of checkpoints, and the folders in which they lie.

"" is the default series. A user's begins with no dot, and torchgang's own with one.
"""

import re

from torchgang._spec.errors import UsageError

_NAME = r"[A-Za-z0-9_][A-Za-z0-9._=-]{0,99}"
_NAMED, _INTERNAL = "torchgang-named-", "torchgang-internal-"


def named(name: object, most: int = 100) -> str:
    """The series for a user's `name=`."""
    if name is None:
        return ""
    if not isinstance(name, str) or not re.fullmatch(_NAME, name) or len(name) > most:
        raise UsageError(
            f"name={name!r} cannot name a series of checkpoints. Give a text such as 'best', of at most "
            f"{most} letters, digits and . _ - =, which begins with a letter, a digit or _."
        )
    return str.__str__(name)


def is_internal(series: str) -> bool:
    return series.startswith(".")


def folder(series: str) -> str:
    """Below the job's `checkpoint_dir`. Empty for the default series."""
    if series and not re.fullmatch(rf"\.?{_NAME}", series):
        raise ValueError(f"{series!r} is no series of checkpoints")
    return _INTERNAL + series[1:] if is_internal(series) else series and _NAMED + series


def in_folder(name: str) -> str | None:
    """The series that a folder of that name holds."""
    found = re.fullmatch(f"({_NAMED}|{_INTERNAL})({_NAME})", name)
    return found and ("." if found[1] == _INTERNAL else "") + found[2]
