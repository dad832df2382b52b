"""Who this process is, to a debugger. `hooks.install` sets it."""

import os

fd, inode = -1, 0  # of the socket to the supervisor
job, attempt, rank = "", 0, 0
root = ""  # the folder that stands for the caller's "/"
pid = 0  # of the rank's own process. It stays 0 in a spawned child


def has_socket() -> bool:
    """A daemon closes the descriptors that it inherits, and the number may then be another file's."""
    try:
        return os.fstat(fd).st_ino == inode
    except OSError:
        return False
