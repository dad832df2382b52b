"""Putting a job's `data` into its folder, as hard links to the contents that the node keeps."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path

from torchgang._node.agent.cache import Cache, of_data
from torchgang._node.agent.supplies.supply import Supply, Unavailable
from torchgang._node.agent.workspace import Workspace
from torchgang._os.files import replacing
from torchgang._protocol.manifests import FileTree, unpack
from torchgang._protocol.messages import DataPlan
from torchgang._protocol.offers import mark
from torchgang._spec.sizes import show_size

_WORTH_A_WORD = 64 << 20
_SPARE = 1 << 30  # older data makes way for this too, which the job may write
_CURE = "Free some, name a larger folder with the engine's `scratch` option, or map `data` to a path there"


def provide(supply: Supply, scratch: str, workspace: Workspace, plan: DataPlan) -> None:
    for path, target in plan.mapped.items():
        if not os.path.exists(os.path.expanduser(target)):
            raise Unavailable(
                f"`data` maps {workspace.name(workspace.root + path)!r} to {target}, which does not exist "
                "there. Correct the path, or mount it on every node"
            )
    try:
        if plan.listing:
            with supply.turn(scratch, plan.listing, "waiting for data that is on its way to the nodes"):
                tree = _fetch(supply, of_data(scratch), workspace, plan)
            _lay_out(supply, of_data(scratch), workspace, tree)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Unavailable(f"there is no room for `data` in {scratch} ({error.strerror}). {_CURE}") from None
    for path, target in plan.mapped.items():
        os.makedirs(os.path.dirname(link := workspace.root + path), exist_ok=True)
        if not os.path.lexists(link):
            os.symlink(os.path.expanduser(target), link)
        workspace.inputs[link] = mark(os.lstat(link))


def _fetch(supply: Supply, cache: Cache, workspace: Workspace, plan: DataPlan) -> FileTree:
    def name_of(digest: str) -> str:
        path = next(path for path, file in tree.files.items() if file.digest == digest)
        return workspace.name(workspace.root + path)

    def progress() -> str:
        done = supply.received - before
        return f"sending data to the nodes: {f'{show_size(done)} of ' if done else ''}{show_size(size)}"

    supply.fetch(cache, cache.missing({plan.listing: plan.listing_size}), lambda _: "the list of the data")
    tree = unpack(Path(cache.path(plan.listing)).read_text())
    sizes = {file.digest: file.size for file in tree.files.values()}
    if missing := cache.missing(sizes):
        size, before = sum(map(sizes.__getitem__, missing)), supply.received
        if (
            shutil.disk_usage(cache.folder).free < size + _SPARE
            and (free := cache.tidy(size + _SPARE)) < size
        ):
            raise Unavailable(
                f"`data` needs {show_size(size)} more in {os.path.dirname(cache.folder)}, and its disk has "
                f"room for {show_size(free)}. {_CURE}"
            )
        if size >= _WORTH_A_WORD or len(missing) > 10_000:
            supply.show("data", progress)
        supply.fetch(cache, missing, name_of)
    return tree


def _lay_out(supply: Supply, cache: Cache, workspace: Workspace, tree: FileTree) -> None:
    """The folders are the job's own, so what it adds, renames or removes there concerns no other."""
    for folder in tree.folders:
        os.makedirs(workspace.root + folder, exist_ok=True)
    for name, file in tree.files.items():
        supply.check()
        workspace.inputs[path := workspace.root + name] = mark(os.stat(cache.path(file.digest)))
        try:
            os.link(cache.path(file.digest), path)
        except FileExistsError:
            pass  # an earlier agent of the job has had this folder
        except OSError:  # the file system has no hard links, or no more for this content
            with replacing(path) as draft:
                shutil.copy2(cache.path(file.digest), draft)
