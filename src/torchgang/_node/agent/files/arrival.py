"""Making a node's folder hold what the caller offers, before an attempt. All of it blocks."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path

from torchgang._node.agent.workspace import Known, Workspace
from torchgang._os.files import write_at
from torchgang._protocol.messages import FILE, GONE, LINK, LOCAL, FileState, Output
from torchgang._protocol.offers import date_checkpoints, digests, mark


class Arrival:
    def __init__(self, workspace: Workspace, files: list[FileState], spares_unsent: bool) -> None:
        """`spares_unsent`: the caller could not store the latest changes, so they stay as they are."""
        self._workspace, self._files, self._spares_unsent = workspace, files, spares_unsent
        self._due: list[int] = []
        self._unwanted: list[str] = []
        self._found: dict[str, os.stat_result] = {}

    def wanted(self) -> list[int]:
        workspace, offsets = self._workspace, [-1] * len(self._files)
        shutil.rmtree(workspace.arriving, ignore_errors=True)
        os.makedirs(workspace.arriving)
        workspace.keep_local([file.name for file in self._files if file.kind == LOCAL])
        self._found = dict(workspace.files())
        links = (path for path, found in self._found.items() if stat.S_ISLNK(found.st_mode))
        elsewhere = tuple(f"{path}/" for path in links if self._stays(path))  # the job's links out of here
        here = {known.digest: path for path, known in workspace.known.items() if self._is_as_known(path)}
        listed = set()
        for index, file in enumerate(self._files):
            path = workspace.path(file.name)
            if file.kind == GONE:
                workspace.removed.add(path)
                continue
            if file.kind == LOCAL or workspace.is_local(path) or path.startswith(elsewhere):
                continue
            listed.add(path)
            if self._stays(path) or workspace.is_shared(path) or self._has(path, file):
                continue
            self._due.append(index)
            if file.kind == LINK:
                os.symlink(file.digest, self._draft(index))
            elif file.digest in here:
                shutil.copyfile(here[file.digest], self._draft(index))
            elif (
                (known := workspace.known.get(path)) and self._is_as_known(path) and known.digest == file.base
            ):
                shutil.copyfile(path, self._draft(index))
                offsets[index] = known.size
            else:
                self._draft(index).touch()
                offsets[index] = 0
        for path in (self._found.keys() | workspace.known.keys()) - listed:
            if not self._stays(path) and (path in workspace.removed or not workspace.is_code(path)):
                self._unwanted.append(path)
        return offsets

    def receive(self, piece: Output, data: bytes) -> None:
        write_at(self._draft(piece.index), piece.offset, data)

    def finish(self) -> str | None:
        """If a file has changed at the caller meanwhile, do nothing and return its name."""
        workspace = self._workspace
        for index in self._due:
            file = self._files[index]
            if file.kind == FILE and digests(self._draft(index), file.size) != [file.digest]:
                return file.name
        for path in self._unwanted:
            self._remove(path)
            workspace.prune(path)
        for index in self._due:
            file, draft = self._files[index], self._draft(index)
            self._remove(path := workspace.path(file.name))
            if file.kind == FILE:
                draft.chmod(file.mode & 0o777 | stat.S_IRUSR)
                os.utime(draft, ns=(file.mtime_ns, file.mtime_ns))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.isdir(path):
                shutil.rmtree(path)
            draft.replace(path)
            workspace.known[path] = Known(mark(os.lstat(path)), file.digest, file.size, is_received=True)
        workspace.remove_empty_checkpoints()
        workspace.restore_code()
        date_checkpoints((file, workspace.path(file.name)) for file in self._files)
        return None

    def _draft(self, index: int) -> Path:
        return Path(self._workspace.arriving, str(index))

    def _is_as_known(self, path: str) -> bool:
        known, found = self._workspace.known.get(path), self._found.get(path)
        return bool(known and found and known.mark == mark(found))

    def _stays(self, path: str) -> bool:
        if not (found := self._found.get(path)) or self._is_as_known(path):
            return False
        return self._spares_unsent or (stat.S_ISLNK(found.st_mode) and not self._workspace.taken_over)

    def _has(self, path: str, file: FileState) -> bool:
        if self._is_as_known(path):
            return self._workspace.known[path].digest == file.digest
        found = self._found.get(path)  # an earlier agent may have had it
        if not found or file.kind != FILE or not stat.S_ISREG(found.st_mode) or found.st_size != file.size:
            return False
        if is_same := digests(path, file.size) == [file.digest]:
            self._workspace.known[path] = Known(mark(found), file.digest, file.size, is_received=True)
        return is_same

    def _remove(self, path: str) -> None:
        if self._is_as_known(path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        elif path in self._found:
            self._workspace.set_aside(path)  # the caller has never had it
        self._workspace.known.pop(path, None)
