"""A job's events as frames, for an owner that is not where the controller is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import IO

from torchgang._protocol.events import Done, Outcome
from torchgang._protocol.frames import frame
from torchgang._protocol.messages import CUT, FILE, Failed, FileState, Finished, Message, MissingFiles, Offer


class EventLog:
    """A `JobOwner` that writes the events down. Whoever decodes the frames publishes them again."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.outcome: Outcome | None = None
        self._offsets: dict[int, list[int]] = {}

    def publish(self, event: Message, body: bytes = b"") -> None:
        if isinstance(event, MissingFiles):
            event = replace(event, digests=[])
        elif isinstance(event, Offer):
            offsets = (0 if file.kind in (FILE, CUT) else -1 for file in event.files)
            self._offsets.setdefault(event.node, []).extend(offsets)
        if not isinstance(event, Finished | Failed):  # the outcome says that
            self._file.write(frame(event, body))
        if isinstance(event, Done):
            self.outcome = event.outcome
            self._file.flush()

    def wanted_files(self, node: int) -> list[int]:
        return self._offsets.pop(node)

    def shared_files(self, nodes: Sequence[int]) -> dict[int, list[tuple[FileState, str]]]:
        return {node: [] for node in nodes}

    def has_stored_files(self, node: int) -> bool:
        return True
