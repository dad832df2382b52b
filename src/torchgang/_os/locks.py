"""Locks on folders, which end with the process that holds them."""

import contextlib
import fcntl
import os

_held: set[int] = set()


def lock_folder(path: str | os.PathLike[str], wait: bool = True) -> int | None:
    """Return the lock's descriptor, or None if another has it. Some file systems grant every lock."""
    _held.add(fd := os.open(path, os.O_RDONLY))
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        hand_over(fd)
        return None
    except OSError:
        pass
    return fd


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
