"""Who is at the other end of a connection on the loopback."""

import os
import socket
import struct

from torchgang._os.system import LINUX


def is_own_user(connection: socket.socket) -> bool:
    """For IPv4. Only Linux tells, so it is true elsewhere."""
    if not LINUX:
        return True
    theirs, ours = (
        f"{struct.unpack('=I', socket.inet_aton(host))[0]:08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    )
    for table, prefix in (("tcp", ""), ("tcp6", f"{0:016X}{socket.htonl(0xFFFF):08X}")):
        with open(f"/proc/net/{table}") as lines:
            for fields in map(str.split, lines):
                # A socket that has been closed has no inode, and shows root as its owner.
                if fields[1:3] == [prefix + theirs, prefix + ours] and fields[9] != "0":
                    return int(fields[7]) == os.geteuid()
    return False
