"""Files that are never found half written, on file systems that may fail for a moment."""

import contextlib
import errno
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torchgang._spec.errors import say

T = TypeVar("T")

NO_APPENDING = "files there cannot be appended to, as on a Databricks Volume"
_PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT)
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_appendable: set[Path] = set()
_say_once = functools.cache(say)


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


def retried(action: Callable[[], T]) -> T:
    """Return what `action` does, trying for two seconds past the errors that NFS gives for a moment."""
    for pause in _PAUSES:
        try:
            return action()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        time.sleep(pause)
    return action()


def size_so_far(path: Path, may_exist: bool = False) -> int:
    """Return where to go on with a file that another process may have begun.

    If that is likely (`may_exist`), a disk that cannot tell is an error.
    """
    try:
        return retried(path.stat).st_size
    except OSError as error:
        if may_exist and error.errno in _PASSING:  # starting at 0 would overwrite it
            raise
        return 0


def read_json_lines(path: Path, convert: Callable[[Any], T]) -> Iterator[T]:
    """Read a file that may still grow, or not exist yet. Damaged lines are left out, and the user is told."""
    damaged = 0
    with contextlib.suppress(FileNotFoundError), retried(lambda: path.open("rb")) as file:
        for line in file:
            try:
                found = convert(json.loads(line))
            except _DAMAGE:
                damaged += line.endswith(b"\n")
            else:
                yield found
    if damaged:
        _say_once(f"{path} is damaged in {damaged:,} of its lines. The others are used")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a name for a draft, which takes the place of `path` unless the block raises."""
    draft = Path(path).with_name(f".draft-{os.urandom(6).hex()}")
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write_whole(path: Path, data: bytes) -> None:
    """Write a file so that a reader finds the old content or all of the new."""
    with replacing(path) as draft:
        write_at(draft, 0, data)


def write_at(path: Path, offset: int, data: bytes, truncate: bool = False) -> None:
    """Write into a file, which is opened each time, so that a large gang needs no descriptors."""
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
