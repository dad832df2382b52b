"""Offering the files that a job has written to its caller, as the nodes have offered them to the gateway."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchgang._control.plans import JobPlan
from torchgang._os.sync import Notifier
from torchgang._protocol import messages as m
from torchgang._protocol.frames import Frame
from torchgang._protocol.offers import content_frames, digests, offer_frames
from torchgang._records.outputs.folder import own_key
from torchgang._records.outputs.index import MAIN, FileEntry, Key
from torchgang._records.outputs.intake import clone
from torchgang._spec.patterns import is_asked_for

_AFTER_REFUSAL = 5.0

# Holds the job's files still, and gives each with its path.
Versions = Callable[[], contextlib.AbstractContextManager[dict[Key, tuple[FileEntry, Path]]]]


class FileRelay:
    """It offers what the caller lacks now, so the versions in between never cross the link."""

    def __init__(self, plan: JobPlan, versions: Versions, staging: Path) -> None:
        self.attempt = 0
        self._plan, self._versions, self._staging = plan, versions, staging
        self._delivered: dict[Key, m.FileState] = {}
        self._offered: dict[Key, m.FileState] = {}
        self._offer = m.Offer(plan.id, 0, 0, 0, [])
        self._rounds = itertools.count()
        self._changed, self._has_news, self._is_over = Notifier(), False, False
        self._was_last_try = False

    def note_change(self, is_last: bool = False) -> None:
        self._has_news, self._is_over = True, is_last
        self._changed.notify()

    def left_behind(self) -> list[Path]:
        with self._versions() as versions:
            files = ((key, entry.state, path) for key, (entry, path) in versions.items() if entry.is_the_jobs)
            return [path for key, state, path in files if self._delivered.get(key) != state]

    def offer(self, stored: bool) -> Iterator[Frame]:
        """Wait for a change. There are no frames once the job is over, and nothing more can go."""
        offered, self._offered = self._offered, {}
        shutil.rmtree(self._staging, ignore_errors=True)
        if stored:
            self._delivered = {
                key: it for key, it in (self._delivered | offered).items() if it.kind != m.GONE
            }
        elif offered and self._was_last_try:
            return
        elif offered:
            self._changed.wait_for(lambda: self._is_over, _AFTER_REFUSAL)
        while True:
            self._has_news, self._was_last_try = False, self._is_over
            if self._stage() or self._was_last_try:
                break
            self._changed.wait_for(lambda: self._has_news)
        if self._offered:
            files = [self._with_base(*each, index) for index, each in enumerate(self._offered.items())]
            self._offer = replace(self._offer, files=files)
            yield from offer_frames(self._offer)

    def contents(self, offsets: Sequence[int]) -> Iterator[Frame]:
        paths = [str(self._staging / str(index)) for index in range(len(offsets))]
        return content_frames(self._offer, paths, offsets)

    def _stage(self) -> bool:
        """Choose the changes of one node and attempt. Links keep them while the job replaces its files."""
        with self._versions() as versions:
            changes: dict[tuple[int, int], dict[Key, m.FileState]] = {}
            for key, (entry, _) in versions.items():
                if self._is_due(key, entry):
                    changes.setdefault((max(0, entry.attempt), max(0, entry.node)), {})[key] = entry.state
            for key in self._delivered:
                if key[0] == MAIN and not (key in versions and versions[key][0].is_the_jobs):
                    changes.setdefault((self.attempt, 0), {})[key] = m.FileState(key[1], m.GONE)
            if not changes:
                return False
            (attempt, node), self._offered = min(changes.items())
            self._offer = m.Offer(self._plan.id, attempt, node, next(self._rounds), [])
            for index, (key, file) in enumerate(self._offered.items()):
                with contextlib.suppress(OSError):  # it is then withdrawn
                    if file.kind == m.FILE:
                        self._staging.mkdir(exist_ok=True)
                        clone(versions[key][1], self._staging / str(index), link=True)
        return True

    def _is_due(self, key: Key, entry: FileEntry) -> bool:
        if self._delivered.get(key) == entry.state:
            return False
        patterns = self._plan.options.outputs
        counts = entry.is_the_jobs and (key[0] == MAIN or key == own_key(entry.node, key[1]))
        return key[0] == m.LOCAL or (counts and (not patterns or is_asked_for(key[1], patterns)))

    def _with_base(self, key: Key, file: m.FileState, index: int) -> m.FileState:
        """Of a file that has grown, only the new end need go."""
        earlier = self._delivered.get(key)
        if not (earlier and file.kind == m.FILE and 0 < earlier.size < file.size):
            return file
        with contextlib.suppress(OSError):
            if digests(self._staging / str(index), earlier.size) == [earlier.digest]:
                return replace(file, base=earlier.digest)
        return file
