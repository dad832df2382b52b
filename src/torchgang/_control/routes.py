"""Choosing, for each machine of a job, an address that the others were seen to reach."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchgang._protocol.messages import Beacon

# Up to this many machines try every pair. More try a sample, so that the cost stays linear.
_MESH = 16


class Unreachable(Exception):
    def __init__(self, text: str, endpoints: tuple[int, int]) -> None:
        super().__init__(text)
        self.endpoints = endpoints


@dataclass(frozen=True)
class Peer:
    host: str
    beacon: Beacon


def peers(index: int, count: int) -> list[int]:
    """Whom a machine dials: the first, which serves the store, and those after itself."""
    return sorted({0, *((index + step) % count for step in range(1, min(count, _MESH)))} - {index})


def choose(endpoints: Sequence[Peer], findings: Sequence[Mapping[str, Mapping[str, str]]]) -> list[str]:
    """`findings` holds, for each endpoint, the problems that it had with each address of its peers."""
    usable = [list(endpoint.beacon.addresses) for endpoint in endpoints]
    for index, found in enumerate(findings):
        for peer in peers(index, len(endpoints)):
            problems = found[endpoints[peer].beacon.token]
            usable[peer] = [address for address in usable[peer] if not problems[address]]
            if not usable[peer]:
                raise Unreachable(_explain(endpoints[index], endpoints[peer], problems), (index, peer))
    # Gloo cannot connect an IPv4 address to an IPv6 one.
    for version_6 in (False, True):
        alike = [[address for address in found if (":" in address) == version_6] for found in usable]
        if all(alike):
            return [found[0] for found in alike]
    mixed = ", ".join(
        f"{endpoint.host} at {found[0]}" for endpoint, found in zip(endpoints, usable, strict=True)
    )
    odd = max(index for index, found in enumerate(usable) if (":" in found[0]) != (":" in usable[0][0]))
    raise Unreachable(f"some nodes have only IPv4 and others only IPv6 ({mixed}). Use one kind", (0, odd))


def _explain(source: Peer, target: Peer, problems: Mapping[str, str]) -> str:
    pair = f"{source.host} cannot reach {target.host}"
    if not problems:
        return f"{pair}, which has no network address but loopback"
    tried = ", ".join(
        f"{address} on {target.beacon.addresses[address]} ({problem or 'works, but not from every node'})"
        for address, problem in problems.items()
    )
    return (
        f"{pair} on port {target.beacon.port}. Tried {tried}. Nodes need TCP between them, on any port. "
        "Open the firewall, or name the network to use with the engine's `interface` option"
    )
