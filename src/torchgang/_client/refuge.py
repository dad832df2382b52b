"""Where records and searches go when `TORCHGANG_HOME` cannot take them."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

from torchgang._errors import UsageError, warn
from torchgang._settings import home

_FIX = "Set TORCHGANG_HOME to a folder that you can write to."
_folders: list[Path] = []


def taken() -> list[Path]:
    """This process's temporary home, if it has needed one."""
    return _folders[-1:]


def instead_of_home(problem: OSError) -> Path:
    for parent in (None, "/dev/shm"):
        if not any(folder.is_dir() for folder in taken()):
            with contextlib.suppress(OSError):
                _folders.append(Path(tempfile.mkdtemp(prefix="torchgang-", dir=parent)))
    if not any(folder.is_dir() for folder in taken()):
        raise UsageError(f"Neither {home()} ({problem.strerror}) nor a temporary folder takes files. {_FIX}")
    warn(f"Records cannot be kept in {home()} ({problem.strerror}), so they go to {_folders[-1]}. {_FIX}")
    return _folders[-1]
