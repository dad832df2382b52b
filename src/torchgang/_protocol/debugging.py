"""What a user's debugger and a pause say to each other. Each chunk is one JSON object."""

from typing import TypedDict

LONGEST_TEXT = 32 << 10  # of one object, so that it fits a chunk however it is escaped


class Order(TypedDict, total=False):
    to: str  # the pause
    tag: str  # the replies to it have the same
    # show: say where it stands. line: pdb's input, which ends if there is no `text`. interrupt. quit.
    # attach, dap, detach: an editor comes, sends `text` in Latin-1, and lets it go on.
    do: str
    text: str


class Reply(TypedDict, total=False):
    tag: str
    text: str
    prompt: str  # it waits for the next line
    nested: bool  # and that line is for something that runs inside pdb
    error: str
    output: int  # in the place of a tag: `text` is what this rank has printed
