"""A stack, as the user wants to see it."""

import linecache
import os
import re
from dataclasses import replace

from torchgang._protocol.messages import View

Line = tuple[str, int, str]  # file, number and function

LIBRARY = re.compile(r"(site|dist)-packages|/lib/python3|^<frozen")
_OWN = "/torchgang/_"
_MOST_FRAMES = 200


def describe(view: View, lines: list[Line], whole: bool) -> View:
    """Add the place in the user's code, and if `whole` the stack. `lines` has the outermost frame first."""
    theirs = [index for index, line in enumerate(lines) if _OWN not in line[0]]
    users = [index for index in theirs if not LIBRARY.search(lines[index][0])]
    start = min(users or theirs, default=len(lines))  # the target may itself be installed
    lines = lines[start:][-_MOST_FRAMES:]
    own = [line for line in lines if _OWN not in line[0] and not LIBRARY.search(line[0])] or lines
    place = f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""
    return replace(view, place=place, stack="".join(map(_show, lines)) if whole else "")


def _show(line: Line) -> str:
    file, number, function = line
    source = linecache.getline(file, number).strip()
    return f'  File "{file}", line {number}, in {function}\n' + (f"    {source}\n" if source else "")


def parse_dump(text: str) -> list[Line]:
    """What faulthandler has written for one thread."""
    found = re.findall(r'  File "(.*)", line (\d+) in (.*)', text)
    return [(file, int(number), function) for file, number, function in reversed(found)]
