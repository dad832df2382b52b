"""A job that a gateway runs for a caller who follows it. Its record there lets it go on alone."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchgang._client.gateway.backlog import Backlog
from torchgang._client.gateway.files import FileRelay
from torchgang._client.owned_job import OwnedJob
from torchgang._protocol import messages as m
from torchgang._protocol.events import Began, Done, OnLoginNode
from torchgang._protocol.frames import frame
from torchgang._records.outputs.index import FileEntry, Key
from torchgang._records.recorder import Recorder
from torchgang._runtime.placement import JobInputs, Pool
from torchgang._tracking.trackers import Trackers


class GatewayJob(OwnedJob):
    def __init__(self, recorder: Recorder, pool: Pool, inputs: JobInputs, checkpoints: str) -> None:
        super().__init__(recorder, pool, Trackers())
        recorder.publish = super().publish  # the caller's own recorder says the same
        self.backlog = Backlog(self.record.folder)
        self.files = FileRelay(self.plan, self._versions, self.record.folder / "sending")
        self._where, self._inputs = OnLoginNode(self.id, str(self.record.folder), checkpoints), inputs
        self._wheels: dict[int, dict[str, Any]] = {}  # the caller's answers
        self._requests = itertools.count()
        if fetch_here := inputs.fetch_wheels:
            inputs.fetch_wheels = functools.partial(self._fetch_wheels, fetch_here)
        self.publish(self._where)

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

    def take_wheels(self, number: int, answer: dict[str, Any], paths: dict[str, str]) -> None:
        self._inputs.paths.update(paths)
        self._wheels[number] = answer
        self._changed.notify()

    def _fetch_wheels(self, here: Callable[[Any], dict[str, Any]], request: dict[str, Any]) -> dict[str, Any]:
        """The login node may have neither uv nor a route out."""
        if "problem" not in (answer := here(request)):
            return answer
        number = next(self._requests)
        self.backlog.add(frame(m.WheelsWanted(self.id, 0, number, request)))
        self.wait_for(lambda: number in self._wheels)
        return self._wheels.pop(number, answer)

    def _pass_on(self, event: m.Message, body: bytes) -> None:
        if isinstance(event, m.FileMessage):
            if isinstance(event, m.Sent):
                self.files.note_change()
            return
        if isinstance(event, Began):
            self.files.attempt = event.attempt
        elif isinstance(event, m.MissingFiles):
            event = replace(event, digests=[])
        elif isinstance(event, Done):
            self.files.note_change(is_last=True)
            if os.path.exists(self._where.checkpoints):
                self.backlog.add(frame(replace(self._where, has_checkpoints=True)))
        self.backlog.add(frame(event, body), is_last=isinstance(event, Done))

    @contextlib.contextmanager
    def _versions(self) -> Iterator[dict[Key, tuple[FileEntry, Path]]]:
        with self._publishing:
            yield self._recorder.outputs.versions()

    def _queue_for_display(self, event: m.Message, body: bytes) -> None:
        pass
