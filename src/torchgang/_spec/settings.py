"""What users set outside their code: variables, and files that they have typed."""

from __future__ import annotations

import contextlib
import math
import os
from typing import TYPE_CHECKING

from torchgang._spec.errors import UsageError
from torchgang._spec.paths import check_path
from torchgang._spec.sizes import parse_size

if TYPE_CHECKING:
    from pathlib import Path


def setting(name: str, default: float) -> float:
    """The number in an environment variable."""
    text = os.environ.get(name)
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text or default)) < math.inf:
            return value
    raise UsageError(f"{name}={text!r}: give a number, 0 or more.")


def size_setting(name: str, default: str) -> int:
    return parse_size(name, os.environ.get(name) or default)


def home() -> Path:
    """The folder for records."""
    from pathlib import Path

    if chosen := os.environ.get("TORCHGANG_HOME"):
        return Path(os.path.abspath(os.path.expanduser(check_path("TORCHGANG_HOME", chosen))))
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "torchgang")


def decode_typed(data: bytes) -> str:
    """A file as editors save it: UTF-8, or UTF-16 with its mark."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
