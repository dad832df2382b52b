"""What kind of file system a file is on, where Linux tells."""

import contextlib
import os

# These grant a `flock` without asking other machines, at least as they are set up by default.
_LOCAL_LOCKS = {"fuse", "gpfs", "beegfs", "localflock", "nolock", "local_lock=flock", "local_lock=all"}
_TABLE = "/proc/self/mountinfo"


def is_fuse(file: str | int) -> bool:
    """Mounts of object stores are."""
    return "fuse" in _kind_and_options(file)


def has_local_locks(file: str | int) -> bool:
    """Whether other machines may share the files, but not the locks on them."""
    return not _LOCAL_LOCKS.isdisjoint(_kind_and_options(file))


def _kind_and_options(file: str | int) -> set[str]:
    with contextlib.suppress(OSError), open(_TABLE, errors="replace") as table:
        device = os.stat(file).st_dev
        wanted = f"{os.major(device)}:{os.minor(device)}"
        for line in table:
            if line.split()[2] == wanted:
                kind, *_, options = line.partition(" - ")[2].split()
                return {kind.partition(".")[0], *options.split(",")}
    return set()
