"""Finding and cutting this process's connections, where a native library owns them."""

import contextlib
import os
import socket
import stat

from torchgang._os import process_tree

OpenSocket = tuple[int, int]  # its descriptor, and its inode, as a descriptor's number is used again


def open_sockets() -> set[OpenSocket]:
    found = set()
    for fd in process_tree.open_descriptors():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((facts := os.fstat(fd)).st_mode):
                found.add((fd, facts.st_ino))
    return found


def disconnect(sockets: set[OpenSocket]) -> None:
    """Both ends find the connection closed. The descriptors stay their owner's, and listeners listen on."""
    for fd, _ in sockets & open_sockets():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
            connection.getpeername()
            connection.shutdown(socket.SHUT_RDWR)
