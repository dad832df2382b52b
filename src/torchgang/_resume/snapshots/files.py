"""A rank's two snapshot files. It writes them in turn, so a crash in mid-write leaves the other whole."""

import contextlib
import errno
import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO

import torch

from torchgang._os import descriptors
from torchgang._os.memory import available
from torchgang._protocol.snapshots import HEADER_SIZE, MIRROR, DamagedSnapshot, Header, Progress, read_header
from torchgang._resume.peers import empty, to_bytes
from torchgang._resume.snapshots.packing import Packer, checksum
from torchgang._spec.sizes import show_size

_SLACK = 1 << 16  # pickles grow a little, and each growth maps the file anew


class SnapshotFile:
    def __init__(self, file: IO[bytes], path: str = "") -> None:
        self.path, self.fd = path, file.fileno()
        self.header: Header | None = None
        self.memory = empty(0)
        self._file = file

    def reserve(self, size: int) -> None:
        if size > len(self.memory):
            size += _SLACK
            descriptors.reserve(self.fd, 0, size)
            self.memory = torch.frombuffer(descriptors.map_whole(self.fd, size), dtype=torch.uint8)

    def set_header(self, header: Header | None) -> None:
        os.pwrite(self.fd, header.encode() if header else bytes(HEADER_SIZE), 0)
        self.header = header


class RankFiles:
    """Those of the node's agent. Where it has none, or the node lacks the memory, they are temporary ones."""

    def __init__(self, paths: Sequence[str], tell: Callable[[str], object]) -> None:
        self.ranks_here, self._tell = 1, tell
        self._files = [SnapshotFile(open(path, "r+b", buffering=0), path) for path in paths]  # noqa: SIM115
        self.newest: SnapshotFile | None = None

    def find_whole(self) -> list[tuple[str, Header]]:
        """The paths and headers of what earlier attempts have left."""
        for file in self._files:
            try:
                file.header = read_header(file.fd)
                if file.header and [*map(checksum, sections(file.path, file.header))] != file.header.sums:
                    raise DamagedSnapshot
            except DamagedSnapshot:
                self._tell("skipping a snapshot in this node's memory, which is damaged")
                file.set_header(None)
        return [(file.path, file.header) for file in self._files if file.header]

    def keep_only(self, progress: Progress | None) -> None:
        for file in self._files:
            if file.header and file.header.progress == progress:
                self.newest = file
            elif file.header:
                file.set_header(None)

    def holding(self, progress: Progress) -> SnapshotFile | None:
        return next((file for file in self._files if file.header and file.header.progress == progress), None)

    def write(self, packers: Sequence[Packer]) -> tuple[SnapshotFile, list[torch.Tensor], list[int]]:
        """Returns the file, its sections and their checksums. It counts after `seal`. Raises OSError."""
        sizes = [packer.finish() for packer in packers]
        file = self._with_room(HEADER_SIZE + sum(sizes))
        file.set_header(None)
        written = list(file.memory[HEADER_SIZE : HEADER_SIZE + sum(sizes)].split(sizes))
        return file, written, list(map(Packer.write, packers, written))

    def seal(self, file: SnapshotFile, header: Header, mirror: torch.Tensor) -> None:
        """Raises OSError."""
        if os.pwrite(file.fd, to_bytes(mirror), header.start(MIRROR)) < len(mirror):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.set_header(header)
        self.newest = file

    def mark_end(self) -> None:
        if self.newest and self.newest.header:
            self.newest.set_header(replace(self.newest.header, ended=True))

    def _with_room(self, size: int) -> SnapshotFile:
        if self._files and (file := self._older()).path:
            growth = size - os.fstat(file.fd).st_size
            # The other half is for training, which may not have reached its peak.
            if growth <= 0 or 2 * growth * self.ranks_here <= available():
                with contextlib.suppress(OSError):
                    file.reserve(size)
                    return file
            self._tell(
                f"this node has no memory to spare for snapshots of {show_size(size)}. They go through "
                f"{tempfile.gettempdir()}, and a restart goes back to the last one that was stored"
            )
            self._files = []
        if not self._files:
            self._files = [SnapshotFile(tempfile.TemporaryFile(buffering=0))]  # noqa: SIM115
        self._files[0].reserve(size)
        return self._files[0]

    @property
    def outlive_worker(self) -> bool:
        return any(file.path for file in self._files)

    def _older(self) -> SnapshotFile:
        return self._files[-1] if self._files[0] is self.newest else self._files[0]


def sections(path: str, header: Header) -> list[torch.Tensor]:
    """Mapped, so only what is read takes memory."""
    with open(path, "rb") as file:
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    return list(memory[HEADER_SIZE : HEADER_SIZE + sum(header.sizes)].split(header.sizes))
