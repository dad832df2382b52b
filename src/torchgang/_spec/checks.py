"""Checks of arguments. Each takes the argument's name and value, and returns the value or raises."""

import math
import numbers
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from torchgang._spec.errors import UsageError

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device"


def refuse(name: str, value: object, fix: str) -> NoReturn:
    raise UsageError(f"{name}={value!r}: {fix}.")


def suggest(word: str, known: Iterable[str]) -> str:
    import difflib

    known = list(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        refuse(name, value, f"give a whole number, {least} or more")
    return int(value)


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        refuse(name, value, "give a finite number, 0 or more")
    return float(value)


def positive(name: str, value: object) -> float:
    if number(name, value) == 0:
        refuse(name, value, "give a number above 0, or leave it out")
    return number(name, value)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, value, "give True or False")
    return value


def device_name(name: str, value: object) -> str | None:
    """From a text or a `torch.device`."""
    text = str(value).strip().lower()
    if value is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        refuse(name, value, "give 'cpu', 'cuda' or a GPU such as 'cuda:1'")
    return None if value is None else text
