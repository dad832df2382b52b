"""A job that a gateway runs for a caller who follows it. Its record there lets it go on alone."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchgang._client.gateway.backlog import Backlog
from torchgang._client.gateway.files import FileRelay
from torchgang._client.owned_job import OwnedJob
from torchgang._protocol import messages as m
from torchgang._protocol.events import Began, Done, OnLoginNode
from torchgang._protocol.frames import frame
from torchgang._records.outputs.index import Entry, Key
from torchgang._records.recorder import Recorder
from torchgang._runtime.placement import Pool
from torchgang._tracking.trackers import Trackers


class GatewayJob(OwnedJob):
    def __init__(self, recorder: Recorder, pool: Pool, checkpoints: str) -> None:
        super().__init__(recorder, pool, Trackers())
        recorder.publish = super().publish  # the caller's own recorder says the same
        self.backlog = Backlog(self.record.folder)
        self.files = FileRelay(self.plan, self._versions, self.record.folder / "sending")
        self._checkpoints = checkpoints
        self.publish(OnLoginNode(self.id, checkpoints))

    def publish(self, event: m.Message, body: bytes = b"") -> None:
        try:
            if not isinstance(event, OnLoginNode):
                super().publish(event, body)
        finally:
            self._pass_on(event, body)

    def shared_files(self, nodes: Sequence[int]) -> dict[int, list[tuple[m.FileState, str]]]:
        with self._publishing:
            listing = super().shared_files(nodes)
        self.files.note_change()
        return listing

    def _pass_on(self, event: m.Message, body: bytes) -> None:
        if isinstance(event, m.FileMessage):
            if isinstance(event, m.Sent):
                self.files.note_change()
            return
        if isinstance(event, Began):
            self.files.attempt = event.attempt
        elif isinstance(event, m.MissingFiles):
            event = m.MissingFiles(event.job, event.attempt, event.host, event.root, [])
        elif isinstance(event, Done):
            self.files.note_change(is_last=True)
            if os.path.exists(self._checkpoints):
                self.backlog.add(frame(OnLoginNode(self.id, self._checkpoints, has_checkpoints=True)))
        self.backlog.add(frame(event, body), is_last=isinstance(event, Done))

    @contextlib.contextmanager
    def _versions(self) -> Iterator[dict[Key, tuple[Entry, Path]]]:
        with self._publishing:
            yield self._recorder.outputs.versions()

    def _queue_for_display(self, event: m.Message, body: bytes) -> None:
        pass
