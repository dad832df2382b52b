"""Locks on folders and files, which end with the process that holds them."""

import contextlib
import fcntl
import os

_held: set[int] = set()


def lock_folder(path: str | os.PathLike[str], wait: bool = True) -> int | None:
    """Return the lock's descriptor, or None if another has it. Some file systems grant every lock."""
    fd = os.open(path, os.O_RDONLY)
    try:
        lock(fd, wait)
    except BlockingIOError:
        hand_over(fd)
        return None
    return fd


def lock(fd: int, wait: bool = True) -> bool:
    """Return False if the file system has no such locks. Raises BlockingIOError if another has it."""
    _held.add(fd)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def unlock(fd: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child that has just been forked may still share it
    hand_over(fd)


def hand_over(fd: int) -> None:
    """Leave the lock to the process that has inherited it."""
    _held.discard(fd)
    os.close(fd)


def _let_go_after_fork() -> None:
    """A forked child may outlive its parent. The numbers stay taken, as objects still hold them."""
    while _held:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), _held.pop(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_after_fork)
