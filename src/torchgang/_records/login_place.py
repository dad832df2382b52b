"""login.json: how a job behind a login node, and its checkpoints, are found. It has place.json's form."""

import contextlib
from pathlib import Path
from typing import Any, cast

from torchgang._os.files import write_whole
from torchgang._records.facts import PlaceFacts, decode_place, encode

_NAME = "login.json"


def write(folder: Path, place: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # the job itself can do without
        write_whole(folder / _NAME, encode(cast(PlaceFacts, place)))


def read(folder: Path) -> PlaceFacts | None:
    try:
        return decode_place((folder / _NAME).read_bytes(), folder / _NAME)
    except OSError:
        return None


def show_checkpoints(place: Any) -> str:
    return f"{place['login']['destination']}:{place['checkpoints']}"
