"""What a session's caller and its ranks say to each other, as frames inside the conversation `SESSION`.

A pickled value goes ahead as `ValuePiece`s, and its last piece is the body of the call or the answer.
"""

from dataclasses import field
from typing import Any

from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.messages import Encodable, Failure, Message, View
from torchgang._spec.frozen import frozen

PIECE = MAX_BODY - 1024  # with its head, it fits in one chunk
PIECES_AHEAD = 16  # of the caller's. An interrupt waits behind no more
OWN = "own"  # the mark of a variable that the rank has bound itself
NEW_GROUPS = ""  # stands beside the groups' names, for the making of groups


@frozen
class SessionReady(Message):
    pass


@frozen
class EndSession(Message):
    pass


@frozen
class ValuePiece(Message):
    call: int
    piece: int


@frozen
class PieceTaken(Message):
    call: int
    piece: int


@frozen
class RankCall(Message):
    call: int
    action: str  # exec, eval, cell, run, assign, reload, debug, survey or repair
    argument: Any = None
    piece: int = 0
    returning: list[int] | None = None  # the ranks that send their value. None: all
    marks: dict[str, str] = field(default_factory=dict)  # of the caller's variables that it uses
    imports: list[str] = field(default_factory=list)  # the submodules that it names


@frozen
class RankAnswer(Message):
    """The value is the result, or the exception."""

    call: int
    piece: int
    failure: Failure | None = None
    marks: dict[str, str] | None = None  # of all the rank's variables, if any has changed


@frozen
class RichOutput(Message):
    data: dict[str, Any]  # by MIME type


@frozen
class RichOutputTaken(Message):
    pass


@frozen
class InterruptCall(Message):
    call: int


@frozen
class CutGroups(Message):
    """Have every collective fail, now and until the groups are repaired."""


@frozen
class AskProgress(Message):
    call: int


@frozen
class GroupProgress(Encodable):
    members: list[int]
    count: int  # of the operations that the rank has begun in this call


@frozen
class RankProgress(Message):
    call: int
    groups: dict[str, GroupProgress]
    view: View


@frozen
class RankSurvey(Encodable):
    """The state in which a failed call has left a rank's groups."""

    rank: int | None  # in the default group, if it has one
    groups: dict[str, GroupProgress]
    default: str | None
    made: int  # torch names each new group by this count
    models: dict[str, list[str]]  # the outline of each DDP model, by its group
    broken: bool


@frozen
class GroupRepair(Encodable):
    number: int  # how many have reconnected the groups before
    reconnects: bool
    keep: list[str]  # the groups that all their members have
    made: int
    alike: list[str]  # the groups whose members have the same DDP models
    used: list[str]  # of those, the ones that the call has used
