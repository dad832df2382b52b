"""Fetching a checkpoint from behind a login node, when the user asks for it: both ends."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchgang._checkpoint import opening
from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._protocol.events import CheckpointFile
from torchgang._protocol.frames import frame, pieces
from torchgang._spec.errors import Error
from torchgang.engines._login import session
from torchgang.engines._login.calls import frames


def newest(place: Any, series: str, device: str) -> Any:
    """As `opening.newest`, in the caller."""
    login = session.Login.from_json(place["login"])
    arriving = frames(session.live_session(login).calls.stream("checkpoint", place["checkpoints"], series))
    with tempfile.TemporaryDirectory(prefix="torchgang-") as folder:
        copy = _store(folder)
        try:
            for name, parts in itertools.groupby(arriving, lambda each: vars(each[0])["name"]):
                copy.adopt(name, (body for _, body in parts))
        except OSError as error:
            raise Error(
                f"The checkpoint cannot be copied to {folder}: {error.strerror}. Set TMPDIR."
            ) from None
        return opening.newest(folder, series, device)


def newest_as_frames(location: str, series: str) -> Iterator[bytes]:
    """In the gateway."""
    if not (found := _store(location).newest(lambda text: None, series)):
        return
    with contextlib.ExitStack() as stack:
        files = {f"rank-{index}.pt": stack.enter_context(file) for index, (file, _) in enumerate(found.parts)}
        files["manifest.json"] = stack.enter_context(Path(location, found.name, "manifest.json").open("rb"))
        for name, file in files.items():
            for piece in pieces(file):
                yield frame(CheckpointFile("", f"{found.name}/{name}"), piece)


def _store(location: str) -> Checkpoints:
    return Checkpoints(Policy(location, {}, keep=1, force=True))
