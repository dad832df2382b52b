"""Sending a job to a gateway. Files go by digest, so one that it has is not sent again."""

import os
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
    """What a job's package needs beside it. The bulk has `enclosed`, and then the package."""

    contents: Contents
    enclosed: Contents
    folders: CallersFolders


def send(
    session: Session, plan: JobPlan, inputs: JobInputs, for_owner: Any, tell: Callable[[str], object]
) -> tuple[Parcel, Iterator[bytes]]:
    """Return an argument and the bulk for the call that takes the job."""
    code = {digest: size for digest, (_, size) in inputs.places.items()}
    contents = Contents(code, {digest: os.path.getsize(path) for digest, path in inputs.paths.items()})
    enclosed = Contents(
        {key: size for key, size in code.items() if key not in session.stored}, contents.large
    )
    if enclosed.large or sum(enclosed.code.values()) > _UNASKED:
        enclosed = Contents(*session.calls.ask("missing", contents))
    files = (*inputs.payloads, *(table.file for table in inputs.tables))
    size = sum(os.fstat(file.fileno()).st_size for file in files if file)
    if (size := size + sum(enclosed.code.values()) + sum(enclosed.large.values())) > _WORTH_A_WORD:
        tell(f"sending {show_size(size)} to {session.login.destination}")

    def bulk() -> Iterator[bytes]:
        digests = (*enclosed.code, *enclosed.large)
        yield from joined(piece for digest in digests for piece in inputs.content(digest))
        package = head.JobPackage(replace(plan, code=None), head.Site(), for_owner)  # the manifest has that
        yield from head.write_package(package, replace(inputs, contents=None, places={}, paths={}))

    folders = CallersFolders(str(home()), os.path.expanduser("~"), plan.cwd)
    return Parcel(contents, enclosed, folders), bulk()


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
