"""Sending a job to a gateway. Files go by digest, so one that it has is not sent again."""

import hashlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchgang._control.plans import JobPlan
from torchgang._protocol.manifests import File, pack
from torchgang._protocol.messages import FILE, LINK, FileState
from torchgang._runtime import head
from torchgang._runtime.placement import JobInputs
from torchgang._spec.settings import home
from torchgang._spec.sizes import show_size
from torchgang.engines._login.session import Session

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
class Parcel:
    """What goes with a call's bulk, which begins with the `enclosed` contents."""

    contents: Contents
    enclosed: Contents
    large_key: str  # names `contents.large`, which is left empty if the gateway has just had the same
    folders: CallersFolders


def send(
    session: Session, plan: JobPlan, inputs: JobInputs, for_owner: Any, tell: Callable[[str], object]
) -> tuple[Parcel, Iterator[bytes]]:
    """Return an argument and the bulk for the call that takes a job."""
    code = {digest: size for digest, (_, size) in inputs.places.items()}
    contents = Contents(code, {digest: os.path.getsize(path) for digest, path in inputs.paths.items()})
    parcel, bulk = send_contents(session, contents, inputs, plan.cwd)
    files = (*inputs.payloads, *(table.file for table in inputs.tables))
    size = sum(os.fstat(file.fileno()).st_size for file in files if file)
    if (
        size := size + sum(parcel.enclosed.code.values()) + sum(parcel.enclosed.large.values())
    ) > _WORTH_A_WORD:
        tell(f"sending {show_size(size)} to {session.login.destination}")
    package = head.JobPackage(replace(plan, code=None), head.Site(), for_owner)  # the manifest has that
    rest = head.write_package(package, replace(inputs, contents=None, places={}, paths={}))
    return parcel, itertools.chain(bulk, rest)


def send_contents(
    session: Session, contents: Contents, inputs: JobInputs, cwd: str
) -> tuple[Parcel, Iterator[bytes]]:
    key = hashlib.sha256("".join(sorted(contents.large)).encode()).hexdigest()
    if time.time() - session.stored.get(key, 0) < _TRUSTED:  # a data set's list alone may take megabytes
        contents = replace(contents, large={})
    unknown = {digest: size for digest, size in contents.code.items() if digest not in session.stored}
    enclosed = Contents(unknown, {})
    if contents.large or sum(unknown.values()) > _UNASKED:
        enclosed = Contents(*session.calls.ask("missing", contents))
    bulk = joined(piece for digest in (*enclosed.code, *enclosed.large) for piece in inputs.content(digest))
    folders = CallersFolders(str(home()), os.path.expanduser("~"), cwd)
    return Parcel(contents, enclosed, key, folders), bulk


def note_arrival(session: Session, parcel: Parcel) -> None:
    keys = [*parcel.contents.code, *([parcel.large_key] if parcel.contents.large else [])]
    session.stored.update(dict.fromkeys(keys, time.time()))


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
    return replace(plan, code=code, manifest=pack(code))


def joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Only a few pieces are on their way at a time, so small ones would each wait for the link's delay."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= 1 << 19:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)
