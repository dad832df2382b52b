"""Sending a job to a gateway. Files go by digest, so one that it has is not sent again."""

import hashlib
import itertools
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchgang._control.plans import JobPlan
from torchgang._protocol.manifests import File, FileTree
from torchgang._protocol.messages import FILE, LINK, FileState
from torchgang._protocol.startup import sized
from torchgang._runtime import head
from torchgang._runtime.placement import JobInputs
from torchgang._spec.settings import home
from torchgang._spec.sizes import show_size
from torchgang.engines._login.session import GatewaySession

_UNASKED = 256 << 10  # sending so much is quicker than asking whether it is needed
_TRUSTED = 1800.0  # a cache keeps for an hour whatever was asked for
_WORTH_A_WORD = 20 << 20

Sizes = dict[str, int]  # by digest


@dataclass(frozen=True)
class Contents:
    code: Sizes
    large: Sizes


@dataclass(frozen=True)
class CallersFolders:
    """Those that have a counterpart on the cluster."""

    records: str
    home: str
    working: str


@dataclass(frozen=True)
class TreeChanges:
    """The list of a job's files, less what an earlier job's has too."""

    key: str
    base: str  # that one's key, if there is one
    changed: FileTree
    removed: list[str]


@dataclass(frozen=True)
class Parcel:
    """What goes with a call's bulk. That begins with the enclosed contents, of which code is compressed."""

    enclosed: Contents
    large: Sizes
    large_key: str  # names `large`, which is left empty if the gateway has just had the same
    folders: CallersFolders
    tree: TreeChanges | None = None
    unlisted: Sizes = field(default_factory=dict)  # small contents that are no file of the tree


def send(
    session: GatewaySession, plan: JobPlan, inputs: JobInputs, for_owner: Any, tell: Callable[[str], object]
) -> tuple[Parcel, Iterator[bytes]]:
    """Return an argument and the bulk for the call that takes a job."""
    code = {digest: size for digest, (_, size) in inputs.places.items()}
    contents = Contents(dict(code), {digest: os.path.getsize(path) for digest, path in inputs.paths.items()})
    parcel, bulk = send_contents(session, contents, inputs, plan.cwd)
    files, enclosed = (*inputs.payloads, *(table.file for table in inputs.tables)), parcel.enclosed
    size = sum(os.fstat(file.fileno()).st_size for file in files if file)
    if (size := size + sum(enclosed.code.values()) + sum(enclosed.large.values())) > _WORTH_A_WORD:
        tell(f"sending {show_size(size)} to {session.login.destination}")
    package = head.JobPackage(replace(plan, code=None, manifest=""), head.Site(), for_owner)
    rest = head.write_package(package, replace(inputs, contents=None, places={}, paths={}))
    tree = _changes(session, plan.code) if plan.code else None
    for file in plan.code.files.values() if plan.code else ():
        code.pop(file.digest, None)
    return replace(parcel, tree=tree, unlisted=code), itertools.chain(bulk, rest)


def send_contents(
    session: GatewaySession, contents: Contents, inputs: JobInputs, cwd: str
) -> tuple[Parcel, Iterator[bytes]]:
    key = hashlib.sha256("".join(sorted(contents.large)).encode()).hexdigest()
    is_known = time.time() - session.stored.get(key, 0) < _TRUSTED  # a data set's list may take megabytes
    unknown = {digest: size for digest, size in contents.code.items() if digest not in session.stored}
    enclosed = Contents(unknown, large := {} if is_known else contents.large)
    if large or sum(unknown.values()) > _UNASKED:
        enclosed = Contents(*session.calls.ask("missing", enclosed))
    code = (sized(zlib.compress(b"".join(inputs.content(digest)), 1)) for digest in enclosed.code)
    rest = (piece for digest in enclosed.large for piece in inputs.content(digest))
    folders = CallersFolders(str(home()), os.path.expanduser("~"), cwd)
    return Parcel(enclosed, large, key, folders), joined(itertools.chain(code, rest))


def note_arrival(session: GatewaySession, parcel: Parcel, plan: JobPlan, inputs: JobInputs) -> None:
    keys = [*inputs.places, *([parcel.large_key] if parcel.large else [])]
    session.stored.update(dict.fromkeys(keys, time.time()))
    if parcel.tree and plan.code:
        session.tree = parcel.tree.key, plan.code


def _changes(session: GatewaySession, code: FileTree) -> TreeChanges:
    base, earlier = session.tree or ("", FileTree({}, [], {}))
    changed = {path: file for path, file in code.files.items() if earlier.files.get(path) != file}
    removed = [path for path in earlier.files if path not in code.files]
    return TreeChanges(os.urandom(8).hex(), base, replace(code, files=changed), removed)


def with_earlier_outputs(
    plan: JobPlan, inputs: JobInputs, earlier: Sequence[tuple[FileState, str]]
) -> JobPlan:
    """Let them travel as the code does, since the gateway has no working folder to take them from."""
    if not plan.code or not earlier:
        return plan
    files, folders, links = dict(plan.code.files), set(plan.code.folders), dict(plan.code.links)
    for file, source in earlier:
        path = os.path.normpath(os.path.join(plan.cwd, file.name))
        folders.add(os.path.dirname(path))
        if file.kind == FILE:
            files[path], inputs.paths[file.digest] = (
                File(file.digest, file.size, file.mode, file.mtime_ns),
                source,
            )
        elif file.kind == LINK:
            links[path] = os.path.normpath(os.path.join(os.path.dirname(path), file.digest))
    code = replace(plan.code, files=files, folders=sorted(folders), links=links)
    return replace(plan, code=code)


def joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Only a few pieces are on their way at a time, so small ones would each wait for the link's delay."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= 1 << 19:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)
