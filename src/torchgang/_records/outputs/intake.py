"""One offer of a node on its way in. Nothing of it shows until all has arrived."""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from torchgang._os.files import can_append, retried, write_at
from torchgang._protocol.messages import CUT, FILE, GONE, LINK, FileState, Offer, Output
from torchgang._protocol.offers import date_checkpoints
from torchgang._records.outputs.folder import JobFolder, folders_above
from torchgang._records.outputs.index import MAIN, FileEntry, Key
from torchgang._spec.patterns import is_log


class Intake:
    """Its methods raise `OSError` where the disk refuses."""

    def __init__(self, offer: Offer, folder: JobFolder, drafts: Path) -> None:
        self.offer, self.files = offer, list(offer.files)
        self.asked: set[str] = set()  # the digests that are to cross the link
        self._folder, self._drafts = folder, drafts
        self._taken: set[int] = set()
        self._tails: dict[int, int] = {}  # where the draft has only the new end: the offset of that
        self._staged: list[Path] = []

    def begin(self) -> list[int]:
        """Fill the drafts with what is here already. Return from where each file is needed."""
        self.discard()
        retried(lambda: self._drafts.mkdir(parents=True))
        leaving = {file.name for file in self.files if file.kind == GONE}
        offsets = [self._begin(index, leaving) for index in range(len(self.files))]
        needed = sum(file.size - at for file, at in zip(self.files, offsets, strict=True) if at >= 0)
        if needed and needed > (usage := shutil.disk_usage(self._drafts)).free and usage.total:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return offsets

    def receive(self, piece: Output, data: bytes) -> None:
        if piece.index in self._taken:
            offset = piece.offset - self._tails.get(piece.index, 0)
            retried(lambda: write_at(self._draft(piece.index), offset, data))

    def commit(self, withdrawn: Collection[int], workers: int) -> list[str] | None:
        """Return the names that the node has removed, or None if it has to offer it all again."""
        folder, attempt, node = self._folder, self.offer.attempt, self.offer.node
        files = {index: self.files[index] for index in sorted(self._taken - set(withdrawn))}
        gone = [files.pop(index).name for index, file in list(files.items()) if file.kind == GONE]
        for name in _in_the_way(gone, [file.name for file in files.values()]):
            folder.remove((MAIN, name))
        steps: list[tuple[int, Key, Path]] = []
        for index, file in files.items():
            key, draft = folder.place_for(file, attempt, node), self._draft(index)
            if file.kind != LINK and draft.stat().st_size != file.size - self._tails.get(index, 0):
                return None
            if index in self._tails:
                if not self._can_extend(key, file):
                    return None
            elif file.kind != LINK:
                with contextlib.suppress(OSError):
                    draft.chmod(file.mode & 0o777 | 0o600)
                    os.utime(draft, ns=(file.mtime_ns, file.mtime_ns))
                self._staged.append(draft := folder.stage(key, draft))
            steps.append((index, key, draft))
        is_late = not self.offer.can_wait
        for index, key, draft in steps:
            if index not in self._tails:  # a link of this very offer may be in its way by now
                key = folder.place_for(files[index], attempt, node)
            entry = FileEntry(self._as_listed(key, files[index]), (0, 0), node, attempt, workers, is_late)
            (folder.append if index in self._tails else folder.store)(key, entry, draft)
        date_checkpoints((file, str(folder.path((MAIN, file.name)))) for file in files.values())
        return gone

    def discard(self) -> None:
        shutil.rmtree(self._drafts, ignore_errors=True)
        for path in self._staged:
            with contextlib.suppress(OSError):
                path.unlink()

    def _draft(self, index: int) -> Path:
        return self._drafts / str(index)

    def _begin(self, index: int, leaving: set[str]) -> int:
        folder, file, draft = self._folder, self.files[index], self._draft(index)
        if not folder.accepts(file) or (file.kind == CUT and not file.digest):
            return -1
        self._taken.add(index)
        if file.kind == LINK:
            draft.symlink_to("link")
        if file.kind in (LINK, GONE):
            return -1
        if self.offer.doubtful and self._has_shrunk(file):
            file = self.files[index] = replace(file, kind=CUT)
        if source := folder.find(file.digest):
            entry = folder.index.entries[source]
            is_renamed = source[1] in leaving and entry.is_the_jobs and entry.mark[1] == file.mtime_ns
            clone(folder.path(source), draft, link=is_renamed and not is_log(source[1]))
            return -1
        self.asked.add(file.digest)
        key = folder.place_for(file, self.offer.attempt, self.offer.node)
        if self._can_extend(key, file) and can_append(folder.path(key).parent):
            self._tails[index] = folder.index.entries[key].state.size
        elif source := folder.find(file.base):
            clone(folder.path(source), draft, link=False)
            return folder.index.entries[source].state.size
        draft.touch()
        return self._tails.get(index, 0)

    def _has_shrunk(self, file: FileState) -> bool:
        earlier = self._folder.index.entries.get((MAIN, file.name))
        return bool(earlier and not is_log(file.name) and file.size < 0.9 * earlier.state.size)

    def _can_extend(self, key: Key, file: FileState) -> bool:
        entry = self._folder.index.entries.get(key)
        if not entry or (entry.attempt, entry.node) != (self.offer.attempt, self.offer.node):
            return False
        is_next = file.kind == entry.state.kind == FILE and entry.state.digest == file.base
        return is_next and self._folder.is_intact(key) and self._folder.path(key).stat().st_nlink == 1

    def _as_listed(self, key: Key, file: FileState) -> FileState:
        """Its base becomes the version that the nodes had as the attempt began."""
        earlier = self._folder.index.entries.get(key)
        if earlier and earlier.attempt == self.offer.attempt and earlier.state.digest == file.base:
            return replace(file, base=earlier.state.base)
        return file


def _in_the_way(gone: list[str], coming: list[str]) -> list[str]:
    """Removals that cannot wait: a file becomes a folder, or a folder a file."""
    names, folders = set(coming), {above for name in coming for above in folders_above(name)}
    return [name for name in gone if name in folders or names.intersection(folders_above(name))]


def clone(source: Path, target: Path, link: bool) -> None:
    with contextlib.suppress(OSError):
        if link:
            os.link(source, target)
            return
    shutil.copyfile(source, target)
