"""Lists of hosts, as users write them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torchgang._spec.errors import UsageError
from torchgang._spec.settings import decode_typed

_ENTRY = re.compile(
    r"""(?P<user>\w[\w.@\\-]*@)?
    (?: \[(?P<bracketed>[\w:.%]+)\] (?::(?P<port6>\d+))?
      | (?P<name>\w[\w.-]*) (?::(?P<port>\d+))?
      | (?P<bare>[0-9a-f]*:[0-9a-f]*:[\w:.%]*) )
    (?:\s+slots\s*=\s*(?P<slots>\d+))? (?:\s+max[-_]slots\s*=\s*\d+)?""",
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class Host:
    destination: str
    port: int | None = None
    slots: int | None = None

    @property
    def name(self) -> str:
        return f"{self.destination}:{self.port}" if self.port else self.destination


def from_list(entries: Iterable[object]) -> tuple[Host, ...]:
    return _merge((parse(entry, "hosts") for entry in entries), "hosts")


def from_file(path: str) -> tuple[Host, ...]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read()
    except OSError as error:
        raise UsageError(
            f"hostfile={path!r}: {error.strerror}. Give a file with a host on each line."
        ) from None
    lines = re.split(r"\r\n|\r|\n", decode_typed(data))
    entries = ((number, line.partition("#")[0].strip()) for number, line in enumerate(lines, 1))
    return _merge((parse(entry, f"{path}, line {number}") for number, entry in entries if entry), path)


def parse(entry: object, where: str) -> Host:
    match = _ENTRY.fullmatch(" ".join(entry.split())) if isinstance(entry, str) else None
    port = match and (match["port"] or match["port6"])
    if match is None or (port and not 0 < int(port) < 65536):
        raise UsageError(f"{where}: {entry!r:.100} is no host. Write [USER@]HOST[:PORT] [slots=N].")
    name = (match["user"] or "") + (match["bracketed"] or match["name"] or match["bare"])
    return Host(name, int(port) if port else None, int(match["slots"]) if match["slots"] else None)


def _merge(hosts: Iterable[Host], where: str) -> tuple[Host, ...]:
    """Give a host one more slot each time that it is listed again, as in the node files of PBS and MPI."""
    merged: dict[str, Host] = {}
    for host in hosts:
        if host.slots == 0:
            continue
        if earlier := merged.get(host.name):
            host = replace(host, slots=(earlier.slots or 1) + (host.slots or 1))
        merged[host.name] = host
    if not merged:
        raise UsageError(f"{where} names no host with a slot. Give at least one.")
    return tuple(merged.values())
