"""What the rendezvous flags mean for this copy of the command."""

import argparse
import ipaddress
import re
import socket
import uuid
from dataclasses import dataclass

from torchgang._command.run_flags import node_range
from torchgang._os.network import own_addresses
from torchgang._spec.errors import UsageError


@dataclass(frozen=True)
class Endpoint:
    backend: str
    run_id: str
    host: str | None = None  # None: anywhere on this machine
    port: int = 0


def find_endpoint(flags: argparse.Namespace) -> Endpoint:
    fewest, most = node_range(flags.nnodes)
    static = flags.rdzv_backend == "static"
    if flags.standalone and not flags.on and fewest > 1:
        raise UsageError(
            "--standalone has no way to meet other nodes. Leave it out, or rehearse with --on local."
        )
    unplaced = static and not flags.rdzv_endpoint and flags.master_port is None
    if flags.standalone or (unplaced and (most == 1 or flags.on)):
        return Endpoint("c10d", str(uuid.uuid4()))
    if static and not flags.on and flags.node_rank >= most:
        raise UsageError(
            f"--node-rank={flags.node_rank} with --nnodes={most}: node ranks run from 0 to {most - 1}."
        )
    if static and not flags.rdzv_endpoint:
        port = 29500 if flags.master_port is None else flags.master_port
        return Endpoint("static", flags.rdzv_id, flags.master_addr, port)
    parts = re.fullmatch(r"(\[[^\]]+\]|[\w.-]*)(?::(\d{1,5}))?", flags.rdzv_endpoint.strip())
    if flags.rdzv_backend not in ("static", "c10d"):
        return Endpoint(flags.rdzv_backend, flags.rdzv_id, *((parts[1], int(parts[2] or 0)) if parts else ()))
    if parts is None or int(parts[2] or 0) > 65535 or (static and parts[2] is None):
        raise UsageError(
            f"--rdzv-endpoint={flags.rdzv_endpoint!r}: give HOST:PORT, with an IPv6 address in brackets."
        )
    return Endpoint(flags.rdzv_backend, flags.rdzv_id, parts[1] or "localhost", int(parts[2] or 29400))


def waiting_notice(flags: argparse.Namespace, endpoint: Endpoint) -> str | None:
    """What to say if the other nodes do not show up soon."""
    least, most = node_range(flags.nnodes)
    if most == 1 or endpoint.host is None:
        return None
    where = f"{endpoint.host}:{endpoint.port}" if endpoint.port else endpoint.host
    if endpoint.backend != "static":
        option = "--rdzv-endpoint"
        wait = f"this node is waiting for {least} nodes in all to join {endpoint.run_id!r} at {where}"
        wait += f", and then a while for up to {most}" if most > least else ""
    else:
        option = "--rdzv-endpoint" if flags.rdzv_endpoint else "--master-addr"
        awaited = (
            f"node 0 at {where}, and for all to join"
            if flags.node_rank
            else f"the others to connect to {where}"
        )
        wait = f"node {flags.node_rank} of {most} is waiting for {awaited}"
    text = f"torchgang: {wait}. Each node needs its own copy of this command."
    host, address = endpoint.host, _resolve(endpoint.host)
    if address is None:
        return f"{text}\ntorchgang: the name {host} does not resolve here. Give an IP address as {option}."
    if ipaddress.ip_address(address).is_loopback:
        what = host if address == host.strip("[]") else f"{host} means {address} here, which"
        found = [f"{address} ({interface})" for address, interface in own_addresses().items()]
        own = f" This machine has {', '.join(found)}." if found else ""
        return (
            f"{text}\ntorchgang: {what} is a loopback address: on every machine it means that very machine, "
            "so a node on another machine can never meet this one there. If the nodes are on different "
            f"machines, give all of them the same {option}: the first node's address on their network.{own}"
        )
    return text


def _resolve(host: str) -> str | None:
    try:
        return str(socket.getaddrinfo(host.strip("[]"), None)[0][4][0])
    except (OSError, UnicodeError):
        return None
