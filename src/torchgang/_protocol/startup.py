"""What a process that has just been bootstrapped reads first. It may hold a key, so it is no argument."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from torchgang._spec.settings import setting

LENGTH = struct.Struct("!Q")
LINK_TIMEOUT = 30.0
BEATS = 6  # in the time after which a link counts as lost
# For listeners: how their lines about themselves begin, what tells them their number, and how they exit
# when no controller has come.
ANNOUNCEMENT, NUMBER_VARIABLE, UNWANTED = "torchgang porter: ", "TORCHGANG_NODE_NUMBER", 42


def caller_timeout() -> float:
    """Return the seconds for which a scheduler's nodes wait for a caller that is asleep or cut off."""
    return setting("TORCHGANG_CALLER_TIMEOUT", 3600.0)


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
    # The rest is for listeners.
    patience: float = field(default_factory=caller_timeout)  # with a controller that is silent
    relayed: bool = False  # a connection may close though the controller lives, or will come back
    port_step: int = 0  # from one number's port to the next, where they share a network
    unwanted_code: int = UNWANTED


def sized(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


def read_sized(read: Callable[[int], bytes]) -> bytes:
    """Undo `sized`. `read` gives exactly so many bytes."""
    return read(*LENGTH.unpack(read(LENGTH.size)))
