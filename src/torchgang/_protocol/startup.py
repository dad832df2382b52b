"""What a process that has just been bootstrapped reads first. It may hold a key, so it is no argument."""

import struct
from dataclasses import dataclass, field

LENGTH = struct.Struct("!Q")
LINK_TIMEOUT = 30.0
BEATS = 6  # in the time after which a link counts as lost
# For listeners: how their lines about themselves begin, what tells them their number, and how they exit
# when no controller has come.
ANNOUNCEMENT, NUMBER_VARIABLE, UNWANTED = "torchgang porter: ", "TORCHGANG_NODE_NUMBER", 42


@dataclass(frozen=True)
class AgentSettings:
    link_timeout: float
    interface: str | None = None
    ports: list[int] | None = None
    # With no hosts to dial, the standard streams are the link. Else the input is only a lifeline.
    hosts: list[str] = field(default_factory=list)
    port: int = 0  # to dial, or for a listener to listen on
    identity: str = field(default="", repr=False)
    number: int = 0


def sized(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data
