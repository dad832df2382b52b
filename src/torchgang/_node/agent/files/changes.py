"""Choosing the changes in a job's folder that may go to the caller now. All of it blocks."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from torchgang._node.agent.files.whole import is_whole, open_for_writing
from torchgang._node.agent.workspace import Known, Workspace
from torchgang._protocol.frames import Frame
from torchgang._protocol.messages import CUT, GONE, LINK, LOCAL, Collect, FileState, Sent, Wanted
from torchgang._protocol.offers import Mark, digests, file_frames, mark, weight
from torchgang._spec.patterns import EVERYTHING, area_of, checkpoint_folder, is_asked_for, is_log

_SETTLED = 0.5  # seconds without a write, after which a folder's files are taken to belong together
_MOST_WAITS = 3  # looks for which a file waits for a folder that is never still
_GIVEN_UP = 60.0  # seconds after which a closed file that is not whole holds up no other
_TICK = 0.05  # a second write within this time may leave the same date
_UNSURE = (-1, -1)
_MOST_AREAS = 100  # with more that are too large to share, none is shared

Found = dict[str, os.stat_result]


@dataclass(frozen=True)
class Change:
    state: FileState
    path: str
    mark: Mark = _UNSURE
    held: str = ""  # where its contents stay while they are sent


@dataclass
class Batch:
    changes: list[Change] = field(default_factory=list)
    withdrawn: set[int] = field(default_factory=set)
    abandoned: bool = False


class Changes:
    def __init__(self, workspace: Workspace) -> None:
        self.any = False  # whether there has ever been one
        self.cost = 0.0  # the seconds that the latest look has spent on what was not new
        self.most_bytes = math.inf  # that are shared of the files that `outputs` does not name
        self._workspace = workspace
        self._untold: set[str] = set()  # areas that have become local
        self._writing: dict[str, tuple[int, Mark]] = {}  # the files that were open at the latest look
        self._waits: Counter[str] = Counter()
        self._restless: set[str] = set()  # these were rewritten while they were read
        self._numbers = itertools.count()

    def check(self) -> bool:
        self.any = self.any or any(self._differences())
        return self.any

    def while_running(self) -> Batch:
        began = time.monotonic()
        changed, gone = self._differences()
        was_writing, now = self._writing, time.time()
        flags = open_for_writing(self._workspace.root) if changed else {}
        self._writing = {path: (flags[path], mark(changed[path])) for path in changed if path in flags}
        self.cost = time.monotonic() - began
        logs = {path for path in changed if _grows(path, flags.get(path, 0))}
        others = changed.keys() - logs
        # A file that has been closed just now may have lost its writer, which is not known yet.
        unfinished = {path for path in others if path in flags or path in was_writing}
        malformed = {path for path in others - unfinished if is_whole(path) is False}
        being_saved = {path for path in unfinished if not flags.get(path, 0) & os.O_RDWR}
        being_saved |= {path for path in malformed if now - changed[path].st_mtime < _GIVEN_UP}
        unfinished |= malformed
        fresh = {path for path in changed if abs(now - changed[path].st_mtime) < _SETTLED}
        busy = {self._group(path) for path in (fresh & others) | being_saved}
        waiting = unfinished | self._belonging_to(being_saved, changed)
        for path in others - waiting:
            self._waits[path] += 1
            if self._group(path) in busy and self._waits[path] <= _MOST_WAITS:
                waiting.add(path)
        waiting |= self._belonging_to(waiting - unfinished, changed)
        self._waits = Counter({path: self._waits[path] for path in waiting})
        batch = self._batch({path: changed[path] for path in changed.keys() - waiting}, running=True)
        # A table that is being written anew is no log.
        batch.changes = [
            change
            for change in batch.changes
            if change.state.base
            or change.path not in flags
            or change.path in was_writing
            or change.path not in self._workspace.known
        ]
        missed = changed.keys() - logs - {change.path for change in batch.changes}
        batch.changes += self._removals(gone, missed - (unfinished - being_saved)) + self._news()
        return batch

    def after_attempt(self, order: Collect, sudden: bool, since_ns: int = 0) -> tuple[Batch, list[str]]:
        """All that is left, and the names of what was cut short. `sudden`: a worker may have been killed.

        With `since_ns`, only files that were written since then count, and no removal.
        """
        workspace = self._workspace
        changed, gone = self._differences(since_ns)
        room = math.inf if order.most_bytes is None else order.most_bytes
        for path, found in sorted(changed.items()):
            if found.st_size <= room and is_asked_for(workspace.name(path), order.patterns):
                room -= found.st_size
            else:
                del changed[path]
        cut = set() if order.succeeded else {path for path in changed if self._is_cut(path, changed, sudden)}
        cut |= self._belonging_to(cut, changed)
        batch = self._batch({path: changed[path] for path in changed if order.last or path not in cut}, False)
        batch.changes = [
            replace(change, state=replace(change.state, kind=CUT, base="")) if change.path in cut else change
            for change in batch.changes
            if change.path not in cut or change.state.kind != LINK
        ]
        for path in () if order.last else sorted(cut):
            workspace.set_aside(path)
            batch.changes.append(Change(FileState(workspace.name(path), CUT), path))
        gone = [path for path in gone if not since_ns and is_asked_for(workspace.name(path), order.patterns)]
        batch.changes += self._removals(gone, cut) + ([] if order.last else self._news())
        return batch, sorted(map(workspace.name, cut))

    def contents(self, batch: Batch, wanted: Wanted) -> Iterator[Frame]:
        spoiled = set()
        for index, (change, offset) in enumerate(zip(batch.changes, wanted.offsets or (), strict=True)):
            if offset < 0 or batch.abandoned:
                continue
            size = change.state.size
            try:
                frames = file_frames(wanted, index, change.held, offset, size)
                yield from itertools.takewhile(lambda _: not batch.abandoned, frames)
                is_same = batch.abandoned or mark(os.stat(change.held)) == change.mark
                if is_same or digests(change.held, size) == [change.state.digest]:
                    continue
            except OSError:
                pass
            spoiled.add(change.path)
        self._restless |= spoiled
        spoiled |= self._belonging_to(spoiled, [change.path for change in batch.changes])
        batch.withdrawn = {
            index
            for index, change in enumerate(batch.changes)
            if batch.abandoned or change.path in spoiled or (spoiled and change.state.kind == GONE)
        }
        yield Sent(wanted.job, wanted.attempt, wanted.node, wanted.round, sorted(batch.withdrawn)), b""

    def settle(self, batch: Batch, stored: bool) -> None:
        known = self._workspace.known
        for index, change in enumerate(batch.changes if stored else ()):
            if index in batch.withdrawn:
                continue
            if change.state.kind == GONE:
                known.pop(change.path, None)
            elif change.state.kind == LOCAL:
                self._untold.discard(change.state.name)
            elif change.state.digest:
                known[change.path] = Known(change.mark, change.state.digest, change.state.size)
        shutil.rmtree(self._workspace.held, ignore_errors=True)

    def lift_limit(self) -> None:
        self.most_bytes, self._workspace.local = math.inf, set()

    def forget_writers(self) -> None:
        self._writing = {}

    def _differences(self, since_ns: int = 0) -> tuple[Found, list[str]]:
        known, found = self._workspace.known, dict(self._workspace.files())
        changed = {
            path: it
            for path, it in found.items()
            if (path not in known or known[path].mark != mark(it))
            and (not since_ns or _written(it) >= since_ns)
        }
        if changed and (areas := self._too_large(found, changed)):
            self._workspace.keep_local(areas)
            self.any, self._untold = True, self._untold | areas
            return self._differences(since_ns)
        gone = [
            path for path in known.keys() - found.keys() if os.path.isdir(path) or not os.path.lexists(path)
        ]
        self.any = self.any or bool(changed or gone)
        return changed, sorted(gone)

    def _too_large(self, found: Found, changed: Found) -> set[str]:
        """The largest areas, without which the rest of what was written here is within the limit."""
        workspace, areas = self._workspace, Counter[str]()
        sent = (path for path, it in workspace.known.items() if not (it.is_code or it.is_received))
        weights = {path: weight(found[path].st_size) for path in (*sent, *changed) if path in found}
        for path in weights if sum(weights.values()) > self.most_bytes else ():
            if not is_asked_for(name := workspace.name(path), workspace.named):
                areas[area_of(name)] += weights[path]
        total, chosen = areas.total(), set()
        for area, size in areas.most_common():
            if total > self.most_bytes:
                total -= size
                chosen.add(area)
        return {EVERYTHING} if chosen and len(chosen | workspace.local) > _MOST_AREAS else chosen

    def _news(self) -> list[Change]:
        return [Change(FileState(area, LOCAL), self._workspace.root) for area in sorted(self._untold)]

    def _is_cut(self, path: str, changed: Found, sudden: bool) -> bool:
        """The kernel closes a killed writer's files like any other, so this goes by the signs."""
        found, known = changed[path], self._workspace.known.get(path)
        flags, seen = self._writing.get(path, (0, None))
        if not stat.S_ISREG(found.st_mode):
            return False
        if _grows(path, flags):
            return sudden and not found.st_size and bool(known and known.size)
        if (whole := is_whole(path)) is not None:
            return not whole
        if not sudden or flags & os.O_RDWR:  # a database is always open, and made to survive
            return False
        if seen and (not known or seen == mark(found) or found.st_size < known.size):
            return True
        return bool(known and found.st_size < 0.9 * known.size)

    def _group(self, path: str) -> str:
        """The numbered checkpoint that the file is a part of, or else its folder."""
        name = self._workspace.name(path)
        numbered = checkpoint_folder(name)
        return numbered[0] if numbered else os.path.dirname(name)

    def _belonging_to(self, paths: Collection[str], changed: Collection[str]) -> set[str]:
        """Those that make one checkpoint with any of `paths`: in a numbered folder, or replaced beside it."""

        def is_part(path: str) -> bool:
            is_replaced = path in self._workspace.known and not is_log(path)
            return is_replaced or bool(checkpoint_folder(self._workspace.name(path)))

        groups = {self._group(path) for path in paths if is_part(path)}
        return {path for path in changed if groups and self._group(path) in groups and is_part(path)}

    def _removals(self, gone: list[str], missing: Collection[str]) -> list[Change]:
        """An old checkpoint goes only with, or after, the one that follows it."""

        def area(path: str) -> str:
            numbered = checkpoint_folder(name := self._workspace.name(path))
            return os.path.dirname(numbered[0] if numbered else name)

        areas = {area(path) for path in missing} if gone else set()
        return [
            Change(FileState(self._workspace.name(path), GONE), path)
            for path in gone
            if area(path) not in areas
        ]

    def _batch(self, changed: Found, running: bool) -> Batch:
        changes, missed = [], set()
        for path, found in sorted(changed.items()):
            try:
                changes += self._read(path, found, running)
            except OSError:
                missed.add(path)
        if running:
            missed = self._belonging_to(missed, changed)
        return Batch([change for change in changes if change.path not in missed])

    def _read(self, path: str, found: os.stat_result, running: bool) -> list[Change]:
        workspace, size = self._workspace, found.st_size
        name, known = workspace.name(path), workspace.known.get(path)
        if stat.S_ISLNK(found.st_mode):
            target = os.path.relpath(os.path.realpath(path), os.path.realpath(os.path.dirname(path)))
            leads_down = os.path.isdir(path) and target.split("/")[0] not in (".", "..")
            return [Change(FileState(name, LINK, target), path, mark(found))] if leads_down else []
        grows = _grows(path, self._writing.get(path, (0,))[0])
        rewritten = path in self._restless or (known is not None and not grows)
        is_racy = running and time.time() - found.st_mtime < _TICK
        held = self._hold(path, found, copy=rewritten) if running else path
        began, earlier = time.monotonic(), known.size if known and known.size <= size else 0
        beginning, digest = digests(held, earlier, size)
        if not digest or (running and not grows and mark(os.stat(path)) != mark(found)):
            self._restless.add(path)
            raise OSError(f"{path} has changed")
        base = beginning if known and beginning == known.digest else ""
        if base:
            self.cost += time.monotonic() - began
        seen = _UNSURE if is_racy else mark(found)
        if known and known.digest == digest:
            workspace.known[path] = known._replace(mark=seen)
            return []
        state = FileState(name, digest=digest, size=size, mode=found.st_mode & 0o777, base=base)
        return [Change(replace(state, mtime_ns=found.st_mtime_ns), path, seen, held)]

    def _hold(self, path: str, found: os.stat_result, copy: bool) -> str:
        """Keep the contents from the job, which may delete or rewrite them faster than a link takes them."""
        folder = self._workspace.held
        held = f"{folder}/{next(self._numbers)}"
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            if copy and shutil.disk_usage(folder).free > 4 * found.st_size:
                shutil.copyfile(path, held)
                os.utime(held, ns=(found.st_mtime_ns, found.st_mtime_ns))
            else:
                os.link(os.path.realpath(path), held)
            return held
        return path


def _grows(path: str, flags: int) -> bool:
    return is_log(path) or bool(flags & os.O_APPEND)


def _written(found: os.stat_result) -> int:
    return min(found.st_mtime_ns, found.st_ctime_ns)
