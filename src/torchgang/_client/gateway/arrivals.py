"""What a job brings to the login node, and what it leaves there."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from torchgang._checkpoint.store import Checkpoints
from torchgang._node.agent import cache
from torchgang._node.bootstrap import private_folder
from torchgang._protocol.frames import MAX_BODY
from torchgang._protocol.manifests import File, FileTree, pack
from torchgang._protocol.startup import read_sized
from torchgang._records.record import Record
from torchgang._runtime import head
from torchgang._runtime.placement import JobInputs
from torchgang._spec.errors import PlacementError
from torchgang._spec.settings import home
from torchgang.engines._login.sending import CallersFolders, Contents, Parcel, Sizes, TreeChanges

_WORTH_TIDYING = 1 << 20
_TREES_KEPT = 64  # jobs that are sent at once all build on the same
_FORGOTTEN = "the login node has removed files that were sent before. Run the job again."
_trees: dict[str, dict[str, File]] = {}  # by `TreeChanges.key`
_large: dict[str, Sizes] = {}  # by `Parcel.large_key`


def missing(contents: Contents) -> list[Sizes]:
    """Return those of each kind that are not here."""
    return [
        {digest: sizes[digest] for digest in store.missing(sizes)} for store, sizes in _by_cache(contents)
    ]


def _by_cache(contents: Contents) -> list[tuple[cache.Cache, Sizes]]:
    """Many small files are slow on a shared file system, and large ones do not fit into /tmp."""
    return [(cache.of_code(private_folder("")), contents.code), (cache.of_data(str(home())), contents.large)]


def store_contents(parcel: Parcel, bulk: IO[bytes]) -> dict[str, str]:
    """Return the paths of the large ones."""
    (code, code_sizes), (large, large_sizes) = _by_cache(parcel.enclosed)
    with _storing(code):
        for digest in code_sizes:
            code.add(digest, [zlib.decompress(read_sized(bulk.read))])
    with _storing(large):
        if sum(large_sizes.values()) > _WORTH_TIDYING:
            large.tidy(room=sum(large_sizes.values()))
        for digest, size in large_sizes.items():
            large.add(digest, (bulk.read(min(MAX_BODY, size - at)) for at in range(0, size, MAX_BODY)))
    return {digest: large.path(digest) for digest in _large.setdefault(parcel.large_key, parcel.large)}


@contextlib.contextmanager
def _storing(store: cache.Cache) -> Iterator[None]:
    try:
        yield
    except cache.WrongContent as error:
        raise PlacementError(f"{error}. Run the job again.") from None
    except OSError as error:
        raise _unwritable(store.folder, error) from None


def receive(parcel: Parcel, bulk: IO[bytes]) -> tuple[head.JobPackage, JobInputs]:
    paths = store_contents(parcel, bulk)
    package, inputs = head.read_package(bulk)
    plan, inputs.paths = package.plan, paths
    store, sizes = cache.of_code(private_folder("")), dict(parcel.unlisted)
    if parcel.tree:
        code = _whole_tree(parcel.tree)
        sizes.update((file.digest, file.size) for file in code.files.values() if file.digest not in paths)
        plan = replace(plan, code=code, manifest=pack(code))
    if store.missing(sizes):
        raise PlacementError(_FORGOTTEN)
    paths.update((digest, store.path(digest)) for digest in sizes)
    if plan.options.checkpoint_dir:
        location = counterpart(plan.options.checkpoint_dir, parcel.folders)
        plan = replace(plan, options=replace(plan.options, checkpoint_dir=location))
        inputs.checkpoints = Checkpoints(replace(inputs.checkpoints.policy, location=location))
    return replace(package, plan=plan), inputs


def _whole_tree(changes: TreeChanges) -> FileTree:
    if (base := _trees.get(changes.base) if changes.base else {}) is None:
        raise PlacementError(_FORGOTTEN)
    files = _trees[changes.key] = {**base, **changes.changed.files}
    for path in changes.removed:
        del files[path]
    for key in list(_trees)[:-_TREES_KEPT]:
        _trees.pop(key, None)
    return replace(changes.changed, files=files)


def counterpart(location: str, callers: CallersFolders) -> str:
    """Map a folder of the caller's own machine to one here. Any other path is meant for the cluster."""
    path = Path(location)
    for theirs, ours in (
        (callers.records, home()),
        (callers.home, Path.home()),
        (callers.working, home() / "folders" / callers.working.lstrip("/")),
    ):
        if theirs != "/" and path.is_relative_to(theirs):
            return str(ours / path.relative_to(theirs))
    return location


def private(folder: Path) -> Path:
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return folder


def remove_record(record: Record, kept: Collection[Path] = ()) -> None:
    """Its checkpoints stay, and the folders with these files."""
    with contextlib.suppress(OSError):
        for path in record.folder.iterdir():
            if path.is_file():
                path.unlink()
            elif path != record.checkpoints and not any(file.is_relative_to(path) for file in kept):
                shutil.rmtree(path)
        os.rmdir(record.folder)


def _unwritable(folder: object, error: OSError) -> PlacementError:
    return PlacementError(
        f"{folder} cannot be written on the login node ({error.strerror}). "
        "Set TORCHGANG_HOME, in your profile there, to a folder with room that the nodes share."
    )
