"""Writing the files of a record."""

from __future__ import annotations

import os
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds the old content or all of the new."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        write_at(draft, 0, data)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def write_at(path: Path, offset: int, data: bytes, truncate: bool = False) -> None:
    """Opens the file each time, so that a large gang needs no descriptors."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        written = 0
        while written < len(data):
            written += os.pwrite(fd, memoryview(data)[written:], offset + written)
        if truncate:
            os.ftruncate(fd, offset + written)
    finally:
        os.close(fd)
