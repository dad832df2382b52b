"""Turning what a tool has said into a reason for the user."""

import re
from collections.abc import Mapping, Sequence


def with_advice(reason: str, errors: Sequence[str], advice: Mapping[str, str]) -> str:
    """Add the advice for the first of the known signs that the errors show."""
    found = next((text for sign, text in advice.items() if sign in "\n".join(errors)), None)
    return f"{reason}. {found}" if found else reason


def one_line(error: Exception) -> str:
    """Shorten an error's text, and leave out the frames of a Python or Java stack that a server has sent."""
    text = re.sub(r"(?m)^Traceback .*\n(?: .*\n)*|^\s+at .*", "", str(error))
    return " ".join(text.split())[:500].rstrip(".") or type(error).__name__
