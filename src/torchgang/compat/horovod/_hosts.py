"""`horovod.run`'s hosts, as an engine."""

import socket
from dataclasses import replace
from typing import Any

from torchgang._spec.errors import UsageError
from torchgang.engines import SSH, Engine, Local
from torchgang.engines._ssh import hosts as _hosts


def engine_for(
    workers: int, hosts: str | None, hostfile: str | None, port: int | None, options: dict[str, Any]
) -> Engine:
    """As in Horovod, each host is filled before the next. `options` are those of `SSH`."""
    if hosts is not None and hostfile is not None:
        raise UsageError("horovod.run takes `hosts` or `hostfile`, not both.")
    if hostfile is not None:
        listed = _hosts.from_file(hostfile)
    elif hosts is not None:
        listed = _hosts.from_list(" slots=".join(entry.rsplit(":", 1)) for entry in hosts.split(","))
    else:
        return Local()
    used, left = [], workers
    for host in listed:
        if left:
            used.append(replace(host, port=host.port or port, slots=(slots := min(left, host.slots or 1))))
            left -= slots
    if left:
        raise UsageError(f"{workers} processes do not fit into the hosts' {workers - left} slots. Add some.")
    if all(host.destination in ("localhost", "127.0.0.1", socket.gethostname()) for host in used):
        return Local()
    given = {name: value for name, value in options.items() if value}
    return SSH([f"{host.name} slots={host.slots}" for host in used], **given)
