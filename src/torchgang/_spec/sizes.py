"""Numbers of bytes, read from and written as text."""

import re

from torchgang._spec.checks import number, refuse


def parse_size(name: str, value: object) -> int:
    """Bytes, from a number or a text such as '4GiB'."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?\s*", value.upper())
        if match is None:
            refuse(name, value, "give a number of bytes, or a size such as '4GiB' or '500MB'")
        amount, letter, binary = match.groups()
        return int(float(amount) * (1024 if binary else 1000) ** " KMGT".index(letter or " "))
    return int(number(name, value))


def show_size(size: float) -> str:
    if 0 < size < 2**20:
        return f"{size / 2**10:.3g} KiB" if size < 1000 << 10 else "1 MiB"
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
