"""The job's one folder at the caller: where each file lies, and which version counts.

A named output lies in the caller's working folder, and any other file in the record. A later attempt's
version replaces an earlier one's. Where nodes write different files of one name, the lowest node's is the
main one, and each of the others has its own.
"""

import contextlib
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torchgang._control.plans import JobPlan
from torchgang._os.files import replacing, retried, write_at
from torchgang._protocol.frames import pieces
from torchgang._protocol.messages import CUT, FILE, GONE, LINK, FileState
from torchgang._protocol.offers import Mark, digests, is_plain, mark, weight
from torchgang._records.outputs.index import EARLIER, EDITED, MAIN, FileEntry, FileIndex, Key
from torchgang._records.record import Record
from torchgang._spec.patterns import checkpoint_folder, is_asked_for, is_log

UNFINISHED = "outputs-unfinished"
FindEarlier = Callable[[str, Iterable[str]], Iterable[str]]


class JobFolder:
    def __init__(self, plan: JobPlan, record: Record, delivers: bool) -> None:
        self.index = FileIndex(record.logs / "files.index", resumes=plan.first_attempt > 0)
        self.delivers = delivers
        self.replaced: dict[Path, tuple[str, bool]] = {}  # kept files of the user's, and if the job saw them
        self.too_large: list[str] = []  # the patterns whose earlier files do not go to the nodes
        self._plan, self._record = plan, record
        self._disputed: set[str] = set()  # the names of which a node has had its own version
        self.path = functools.lru_cache(1 << 16)(self._path)  # a data set has many files

    def is_named(self, name: str) -> bool:
        return is_asked_for(name, self._plan.options.outputs or ())

    def _path(self, key: Key) -> Path:
        place, name = key
        if place == MAIN and self.delivers and self.is_named(name):
            return Path(os.path.normpath(os.path.join(self._plan.cwd, name)))
        return (self._record.folder / place if place else self._record.outputs(0)) / _inside(name)

    def accepts(self, file: FileState) -> bool:
        """Whatever a node says, nothing is written outside. So a link may only lead down, to an output."""
        if not is_plain(file):
            return False
        if file.kind != LINK:
            return file.kind in (FILE, GONE, CUT)
        target = replace(file, name=file.digest)
        beside = os.path.join(os.path.dirname(file.name), target.name)
        leads_down = is_plain(target) and not target.name.startswith("../")
        return leads_down and self.is_named(file.name) == self.is_named(beside)

    def is_intact(self, key: Key) -> bool:
        entry = self.index.entries.get(key)
        return bool(entry and _mark(self.path(key), entry.state.kind) == entry.mark)

    def find(self, digest: str) -> Key | None:
        files = (key for key in self.index.holding(digest) if self.index.entries[key].state.kind != LINK)
        return next(filter(self.is_intact, files), None)

    def catch_up(self, find_earlier: FindEarlier) -> None:
        """Take note of the named outputs that were there before the job, and of what the user has changed."""
        for name, entry in self.index.main().items():
            if entry.state.kind != GONE and not self.is_intact((MAIN, name)):
                self._adopt(name, EDITED)
        for pattern in self._plan.options.outputs or ():
            if self.delivers and pattern not in self.too_large:
                self._adopt_earlier(pattern, find_earlier(self._plan.cwd, [pattern]))

    def own_versions(self) -> list[Key]:
        """Those that their nodes have in the next attempt too. The rest are put away."""
        keys = []
        for key, entry in list(self.index.entries.items()):
            if key != own_key(entry.node, key[1]):
                continue
            if self.is_intact(key) and self._is_still_own(entry):
                keys.append(key)
            else:
                with contextlib.suppress(OSError):
                    self.move(key, f"{key[0]}-attempt-{entry.attempt}")
        self._disputed = {name for _, name in keys}
        return keys

    def is_taken(self, name: str, attempt: int, node: int) -> bool:
        """Whether the node's version, or its removal, leaves the main one as it is."""
        holder = self.index.entries.get((MAIN, name))
        if node and own_key(node, name) in self.index.entries:
            return True
        if not holder or not holder.is_the_jobs:
            return False
        if name in self._disputed:
            return holder.node < node
        return (holder.attempt, -holder.node) > (attempt, -node)

    def place_for(self, file: FileState, attempt: int, node: int) -> Key:
        if file.kind == CUT:
            return UNFINISHED, file.name
        if self.is_taken(file.name, attempt, node) or self._clashes(file.name):
            return own_key(node, file.name)
        return MAIN, file.name

    def stage(self, key: Key, draft: Path) -> Path:
        """Bring a draft to the file system of its place, where it can be renamed."""
        folder = next(filter(os.path.isdir, self._target(key, draft).parents))
        if draft.is_symlink() or folder.stat().st_dev == draft.stat().st_dev:
            return draft
        with replacing(near := folder / f".draft-{os.urandom(6).hex()}") as copy:
            _copy(draft, copy)
        draft.unlink()
        return near

    def store(self, key: Key, entry: FileEntry, draft: Path) -> None:
        place, name = key
        if place != MAIN and entry.state.kind == LINK:
            return
        main, holder = self.index.entries.get((MAIN, name)), self.index.entries.get(key)
        if place not in (MAIN, UNFINISHED):
            if main and main.state.digest == entry.state.digest:
                self.remove(key)
                self.index.put((MAIN, name), _alike(main, entry.node))
                return
            self._disputed.add(name)
        if holder and holder.is_the_jobs and holder.state.kind == FILE and self.is_intact(key):
            entry = replace(entry, alike=holder.alike)
            if place == UNFINISHED and holder.attempt != entry.attempt:
                self.move(key, f"{place}-attempt-{holder.attempt}")
            is_rival = holder.node != entry.node and (
                holder.attempt == entry.attempt or name in self._disputed
            )
            if place == MAIN and is_rival and holder.state.digest == entry.state.digest:
                entry = _alike(entry, holder.node)
            elif place == MAIN and is_rival:
                self.move(key, own_key(holder.node, name)[0])
                self._disputed.add(name)
        elif place == MAIN:
            self._keep_users(name, entry.state)
        target = self._target(key, draft)
        retried(lambda: target.parent.mkdir(parents=True, exist_ok=True))
        if entry.state.kind == LINK:
            with contextlib.suppress(OSError), replacing(target) as link:  # not every file system has links
                link.symlink_to(entry.state.digest)
        else:
            _move(draft, target)
        self._note(key, entry)

    def append(self, key: Key, entry: FileEntry, tail: Path) -> None:
        """In place, for those who follow the file."""
        path, end = self.path(key), self.index.entries[key].state.size
        try:
            with tail.open("rb") as file:
                for data in pieces(file):
                    write_at(path, end, data)
                    end += len(data)
        except OSError:
            os.truncate(path, self.index.entries[key].state.size)
            self._note(key, self.index.entries[key])
            raise
        self._note(key, entry)

    def drop_copies(self, name: str) -> None:
        """Other nodes' versions that the one that counts has caught up with."""
        main = self.index.entries.get((MAIN, name))
        if main and main.state.size and name in self._disputed:
            for key in list(self.index.holding(main.state.digest)):
                if key == own_key(node := self.index.entries[key].node, name):
                    self.remove(key)
                    self.index.put((MAIN, name), main := _alike(main, node))

    def remove(self, key: Key) -> None:
        """A file that the job has not written is only hidden from its later attempts."""
        entry, path = self.index.entries.get(key), self.path(key)
        if entry and entry.is_the_jobs and self.is_intact(key):
            retried(path.unlink)
            self._prune(key)
        code, original = self._plan.code, os.path.normpath(os.path.join(self._plan.cwd, key[1]))
        is_code = code is not None and (original in code.files or original in code.links)
        is_hidden = key[0] == MAIN and (is_code or os.path.lexists(path))
        self.index.put(key, FileEntry(FileState(key[1], GONE), (0, 0), EARLIER) if is_hidden else None)

    def move(self, key: Key, place: str) -> None:
        entry, new = self.index.entries[key], (place, key[1])
        if (
            (holder := self.index.entries.get(new))
            and holder.attempt != entry.attempt
            and self.is_intact(new)
        ):
            self.move(new, f"{place}-attempt-{holder.attempt}")
        self.path(new).parent.mkdir(parents=True, exist_ok=True)
        _move(self.path(key), self.path(new))
        self.index.put(key, None)
        self._note(new, entry)
        if place == UNFINISHED:
            self._prune(key)

    def _target(self, key: Key, draft: Path) -> Path:
        """A file goes through a link of the user's, as it would locally."""
        entry, path = self.index.entries.get(key), self.path(key)
        is_link = draft.is_symlink() or (entry and entry.state.kind == LINK)
        return path if is_link or not path.is_symlink() else Path(os.path.realpath(path))

    def _clashes(self, name: str) -> bool:
        """Whether a folder is in the file's way, or a file or a link of the job's in that of its folder."""
        path = self.path((MAIN, name))
        above = (self.index.entries.get((MAIN, folder)) for folder in folders_above(name))
        if any(entry and entry.state.kind != GONE for entry in above):
            return True
        nearest = next(filter(os.path.lexists, folders_above(str(path))), "/")
        return not os.path.isdir(nearest) or (os.path.isdir(path) and not os.path.islink(path))

    def _note(self, key: Key, entry: FileEntry) -> None:
        self.index.put(key, replace(entry, mark=_mark(self.path(key), entry.state.kind) or (0, 0)))

    def _is_still_own(self, entry: FileEntry) -> bool:
        """Not if it is only a copy that is a step ahead or behind, or the job has gone on without it."""
        name = entry.state.name
        main = self.index.entries.get((MAIN, name))
        if not main or main.state.kind == GONE:
            return entry.node > 0 and not checkpoint_folder(name) and not self._clashes(name)
        return (
            0 <= main.node < entry.node and main.workers == entry.workers and not main.alike >> entry.node & 1
        )

    def _adopt_earlier(self, pattern: str, names: Iterable[str]) -> None:
        """All of them or none."""
        earlier = (entry for entry in self.index.main().values() if entry.node == EARLIER)
        room, new = self._plan.most_shared_bytes - sum(weight(entry.state.size) for entry in earlier), []
        for name in names:
            if (MAIN, name) not in self.index.entries and not self._is_as_sent(name):
                new.append(name)
                room -= weight((_mark(self.path((MAIN, name)), FILE) or (0, 0))[0])
                if room < 0:
                    self.too_large.append(pattern)
                    return
        for name in new:
            self._adopt(name, EARLIER)

    def _adopt(self, name: str, node: int) -> None:
        path, entry = self.path((MAIN, name)), None
        with contextlib.suppress(OSError):
            if path.is_symlink() and path.is_dir():
                state = FileState(name, LINK, os.readlink(path))
                entry = FileEntry(state, mark(path.lstat()), node) if self.accepts(state) else None
            elif stat.S_ISREG((found := path.stat()).st_mode):
                (digest,) = digests(path, found.st_size)
                state = FileState(name, FILE, digest, found.st_size, found.st_mode & 0o777, found.st_mtime_ns)
                entry = FileEntry(state, mark(found), node)
        self.index.put((MAIN, name), entry)

    def _is_as_sent(self, name: str) -> bool:
        path = self.path((MAIN, name))
        sent = self._plan.code and self._plan.code.files.get(str(path))
        return bool(sent and (sent.size, sent.mtime_ns) == _mark(path, FILE))

    def _keep_users(self, name: str, new: FileState) -> None:
        path, entry = self.path((MAIN, name)), self.index.entries.get((MAIN, name))
        if not path.is_file():
            return
        is_known = bool(entry and self.is_intact((MAIN, name)))
        if entry and is_known and entry.state.digest in (new.base, new.digest):
            return  # all of it is in the new one
        kept = first = self._record.replaced / _inside(name)
        number = 1
        while os.path.lexists(kept):
            kept = first.with_name(f"{first.name}.{(number := number + 1)}")
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path.resolve(), kept)
        except OSError:
            with replacing(kept) as copy:
                _copy(path, copy)
        self.replaced[kept] = (
            name,
            bool(entry and is_known and entry.node == EARLIER) or self._is_as_sent(name),
        )

    def _prune(self, key: Key) -> None:
        """Folders that are left empty go, but not those that the user has named."""
        with contextlib.suppress(OSError):
            for folder, name in zip(self.path(key).parents, Path(key[1]).parents, strict=False):
                if name.name in ("", "..") or str(name) in (self._plan.options.outputs or ()):
                    return
                folder.rmdir()


def own_key(node: int, name: str) -> Key:
    return f"outputs-node-{node}", name


def _alike(main: FileEntry, node: int) -> FileEntry:
    """Note that the node has written the same. Of a log's beginning, or an empty file, that says nothing."""
    tells = main.state.size and not is_log(main.state.name)
    return replace(main, alike=main.alike | 1 << node) if tells else main


def folders_above(name: str) -> Iterator[str]:
    """The nearest first."""
    while name := name.rpartition("/")[0]:
        yield name


def _inside(name: str) -> Path:
    return Path(*("__up__" if part == ".." else part for part in name.split("/")))


def _mark(path: Path, kind: str) -> Mark | None:
    try:
        return mark(retried(path.lstat if kind == LINK else path.stat))
    except OSError:
        return None


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with contextlib.suppress(OSError):  # a mount of an object store has no modes
        shutil.copystat(source, target)


def _move(source: Path, target: Path) -> None:
    """Move a file so that the target is either the old one or all of the new."""
    try:
        retried(lambda: source.replace(target))
    except OSError:
        with replacing(target) as draft:
            _copy(source, draft)
        source.unlink()
