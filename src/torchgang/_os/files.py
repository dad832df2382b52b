"""Writing the files of a record."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path

NO_APPENDING = "files there cannot be appended to, as on a Databricks Volume"
_appendable: set[Path] = set()


def can_append(folder: Path) -> bool:
    """False for a mount of an object store, which takes each file whole. The folder need not exist yet.

    A folder that takes no file at all counts as True: whoever writes there gets the true reason.
    """
    if folder in _appendable:
        return True
    nearest = next(filter(os.path.isdir, (folder, *folder.absolute().parents)))
    probe, created = nearest / f".torchgang-{os.urandom(4).hex()}", False
    try:
        probe.write_bytes(b"a")
        created = True
        with probe.open("ab") as file:
            file.write(b"b")
    except OSError as error:
        return not created or error.errno in (errno.ENOSPC, errno.EDQUOT)
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()
    _appendable.add(folder)
    return True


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
