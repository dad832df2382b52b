"""The files that `data` names, and their digests. A file is read again only if it has changed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchgang._client.code import credentials
from torchgang._client.code.ignores import CLUTTER, is_shared
from torchgang._os.files import write_whole
from torchgang._protocol.frames import pieces
from torchgang._protocol.manifests import File, FileTree, pack
from torchgang._protocol.messages import DataPlan
from torchgang._spec.errors import UsageError, say
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import home
from torchgang._spec.sizes import show_size

MOST_FILES = 200_000
_WORTH_A_WORD = 1 << 30
_KEPT = 30 * 86400  # seconds for which the digests of a path outlive its last use

Found = dict[str, os.stat_result]


@dataclass(frozen=True)
class DataFiles:
    plan: DataPlan
    listing: bytes = b""
    paths: dict[str, str] = field(default_factory=dict)  # by digest
    withheld: list[str] = field(default_factory=list)


def places(options: JobOptions, cwd: str) -> dict[str, str | None]:
    """The whole paths that `data` names, each with the nodes' own path if it is mapped."""
    found = {_whole(name, cwd): target for name, target in (options.data or {}).items()}
    for (path, target), name in zip(found.items(), options.data or {}, strict=False):
        if is_within(cwd, path) or is_shared(path):
            raise UsageError(f"data names {name!r}, which is all of {path}. Name the data in it.")
        if target is None and not os.path.exists(path):
            raise UsageError(
                f"data names {name!r}, which does not exist in {cwd}. Check the path, or give the one that "
                f"the nodes have: data={{{name!r}: '/their/path'}}."
            )
        if any(other != path and found[other] and is_within(path, other) for other in found):
            raise UsageError(f"data names {name!r}, and maps a folder above it. Leave out one of them.")
        for output in options.outputs or ():
            if is_within(_whole(output, cwd), path):
                raise UsageError(
                    f"outputs names {output!r}, but nothing in the data {name!r} comes back. "
                    "Have the job write it elsewhere."
                )
    return found


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def use_here(options: JobOptions, cwd: str) -> None:
    """For a job that runs in the caller's own folder, where only a mapped path needs anything."""
    for path, target in places(options, cwd).items():
        if target is None:
            continue
        name, own = os.path.relpath(path, cwd), os.path.expanduser(target)
        if os.path.exists(own) and os.path.exists(path) and os.path.samefile(path, own):
            continue
        if os.path.exists(own) and os.path.islink(path):  # an earlier job's, which may still be running
            raise UsageError(
                f"data maps {name!r} to {target}, but this job runs in the working folder, where {name} is a "
                f"link to {os.readlink(path)}. Remove that link."
            )
        if os.path.exists(path):
            say(f"this job runs in the working folder, so it reads {name} there, and not {target}")
        elif not os.path.exists(own):
            raise UsageError(
                f"data maps {name!r} to {target}, and {socket.gethostname()} has neither. Check the path."
            )
        else:
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(own, path)
                say(f"made {name} a link to {target}, as this job runs in the working folder")
            except OSError as error:
                if not os.path.exists(path):  # or another job has been quicker
                    raise UsageError(f"{name} cannot be made a link to {target}: {error.strerror}.") from None


def read(named: dict[str, str | None]) -> DataFiles:
    """`named` is from `places`."""
    mapped = {path: target for path, target in named.items() if target}
    sent = [path for path in named if path not in mapped]
    if not sent:
        return DataFiles(DataPlan([], mapped))
    files: dict[str, File] = {}
    walk = _Walk({*named, str(home())})
    try:
        for top in sent:
            files.update(_digests(top, walk.below(top)))
    except OSError as error:
        raise UsageError(f"The data {error.filename or top} cannot be read: {error.strerror}.") from None
    if walk.broken:
        first = os.path.relpath(walk.broken[0])
        say(f"the data goes without links that lead nowhere ({len(walk.broken):,}), such as {first}")
    listing = pack(FileTree(files, walk.folders, {})).encode()
    plan = DataPlan(sent, mapped, hashlib.sha256(listing).hexdigest(), len(listing))
    return DataFiles(plan, listing, {file.digest: path for path, file in files.items()}, walk.withheld)


def digests_of(top: str) -> dict[str, File]:
    return _digests(top, _Walk(set()).below(top))


def _whole(name: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, os.path.expanduser(name)))


class _Walk:
    """It follows links, as a model's folder in Hugging Face's cache holds nothing else."""

    def __init__(self, skipped: set[str]) -> None:
        self.folders: list[str] = []
        self.withheld: list[str] = []
        self.broken: list[str] = []
        self._skipped, self._count = skipped, 0

    def below(self, top: str) -> Found:
        self.folders.append(os.path.dirname(top))
        return dict(self._files(top, os.stat(top), ()))

    def _files(
        self, path: str, found: os.stat_result, above: tuple[tuple[int, int], ...]
    ) -> Iterator[tuple[str, os.stat_result]]:
        if stat.S_ISREG(found.st_mode):
            self._count += 1
            if self._count > MOST_FILES:
                raise UsageError(
                    f"data has more than {MOST_FILES:,} files, as in {os.path.dirname(path)}. Pack them "
                    "into archives, or put them on the nodes and give their path: data={'NAME': '/path'}."
                )
            yield path, found
        elif stat.S_ISDIR(found.st_mode) and (identity := (found.st_dev, found.st_ino)) not in above:
            self.folders.append(path)
            with os.scandir(path) as listed:
                entries = sorted(listed, key=lambda entry: entry.name)
            for entry in entries:
                if entry.name in CLUTTER or entry.path in self._skipped:
                    continue
                if credentials.has_secret_name(entry.name, entry.is_dir()):
                    self.withheld.append(entry.path)
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    self.broken.append(entry.path)
                else:
                    yield from self._files(entry.path, entry.stat(), (*above, identity))


def _digests(top: str, found: Found) -> dict[str, File]:
    store = home() / "digests" / hashlib.sha256(os.fsencode(top)).hexdigest()[:32]
    known: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, ValueError):
        known = dict(json.loads(store.read_bytes()))
        os.utime(store)
    kept = {path: known[path] for path in found if path in known and known[path][0] == _mark(found[path])}
    files = {path: File(digest, found[path].st_size, 0, 0) for path, (_, digest) in kept.items()}
    unread = [path for path in found if path not in kept]
    if (size := sum(found[path].st_size for path in unread)) >= _WORTH_A_WORD:
        say(f"reading {show_size(size)} of {os.path.relpath(top)}. Later runs read only what has changed")
    try:
        for path in unread:
            began, digest, length = time.time(), hashlib.sha256(), 0
            with open(path, "rb", buffering=0) as file:
                for piece in pieces(file):
                    digest.update(piece)
                    length += len(piece)
            files[path] = File(digest.hexdigest(), length, 0, 0)
            # A write within the same tick of the file system's clock would leave the same dates.
            if began - found[path].st_ctime > (0.05 if found[path].st_ctime_ns % 10**9 else 2.0):
                kept[path] = [_mark(found[path]), digest.hexdigest()]
    finally:  # an interrupt loses nothing of a long read
        if kept != known:
            with contextlib.suppress(OSError):
                write_whole(store, json.dumps(kept).encode())
                for other in store.parent.iterdir():
                    if time.time() - other.stat().st_mtime > _KEPT:
                        other.unlink()
    return {path: files[path] for path in found}


def _mark(found: os.stat_result) -> str:
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
