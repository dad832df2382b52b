"""This machine's addresses, and listening on them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import ipaddress
import random
import socket
import struct
from collections.abc import Sequence

from torchgang._os.system import LINUX

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_UP = 0x8913, 0x8915, 1
# These lead to the machine's own containers, or through a slow tunnel.
_LAST_RESORT = ("docker", "br-", "virbr", "veth", "cni", "flannel", "cali", "tun", "tailscale", "wg", "zt")
_LAST_ON_A_MAC = ("utun", "bridge", "vmenet", "vmnet", "ipsec", "ppp")


class NoFreePort(OSError):
    pass


def own_addresses() -> dict[str, str]:
    """Each address with its interface, best first. An interface has at most one of each family."""
    if LINUX:
        found, last = _linux_addresses(), tuple[str, ...](_LAST_RESORT)
    else:
        from torchgang._os import portable

        found, last = portable.addresses(), _LAST_RESORT + _LAST_ON_A_MAC
    keys = [key for key, address in found.items() if not ipaddress.ip_address(address).is_loopback]
    keys.sort(key=lambda key: (key[1], key[0].startswith(last), -_speed(key[0])))
    return {found[key]: key[0] for key in keys}


def loopback() -> str | None:
    """The interface's name. Without one, gloo looks up the host's name, which on a Mac often fails."""
    if LINUX:
        return "lo"
    return next((name for _, name in socket.if_nameindex() if name in ("lo0", "lo")), None)


def _linux_addresses() -> dict[tuple[str, bool], str]:
    found: dict[tuple[str, bool], str] = {}
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for digits, _, _, scope, _, name in map(str.split, table):
            if scope == "00":
                found.setdefault((name, True), str(ipaddress.IPv6Address(int(digits, 16))))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            with contextlib.suppress(OSError):
                if not struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)[0] & _IFF_UP:
                    found.pop((name, True), None)
                    continue
                found[name, False] = socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    return found


def _speed(interface: str) -> int:
    with contextlib.suppress(OSError, ValueError), open(f"/sys/class/net/{interface}/speed") as speed:
        return max(0, int(speed.read()))
    return 0


def listen(host: str | None, ports: Sequence[int] | None = None) -> socket.socket:
    """Listen on `host`, or with None on every address. `ports` is the lowest and highest to choose from."""
    both = host is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (host or "") else socket.AF_INET
    low, high = ports or (0, 0)
    first = random.SystemRandom().randint(low, high)  # the caller's own generator stays untouched
    for port in (*range(first, high + 1), *range(low, first)):
        try:
            return socket.create_server(
                (host or "", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise NoFreePort(f"every port from {low} to {high} is in use. Give a wider range as `ports`")
