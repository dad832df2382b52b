"""A node's scratch folder: file contents by digest, and what is left of old jobs and bundles."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from typing import IO

from torchgang._os.files import replacing
from torchgang._protocol.manifests import File
from torchgang._protocol.messages import KEPT_DAYS

_MOST_BYTES = 1 << 30
_IN_USE = 3600.0  # another agent may be about to read a content that was wanted so lately


class Cache:
    def __init__(self, scratch: str) -> None:
        self._folder = os.path.join(scratch, "contents")

    def path(self, file: File) -> str:
        return os.path.join(self._folder, file.digest)

    def missing(self, files: Iterable[File]) -> list[File]:
        return [file for file in {file.digest: file for file in files}.values() if not self._renew(file)]

    def add(self, file: File, source: IO[bytes]) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with replacing(self.path(file)) as draft, open(draft, "wb") as target:
            for start in range(0, file.size, 1 << 20):
                target.write(source.read(min(1 << 20, file.size - start)))

    def _renew(self, file: File) -> bool:
        with contextlib.suppress(OSError):
            os.utime(self.path(file))
            return os.path.getsize(self.path(file)) == file.size
        return False


def tidy(scratch: str) -> None:
    """Agents renew the date of whatever they use, so what is old is not in use."""
    now, size = time.time(), 0
    for changed, path, length in _newest_first(os.path.join(scratch, "contents")):
        size += length
        if now - changed > (_IN_USE if size > _MOST_BYTES else KEPT_DAYS * 86400):
            with contextlib.suppress(OSError):
                os.unlink(path)
    for changed, path, _ in _newest_first(scratch):
        ours = os.path.basename(path).startswith(("job-", "torchgang-bundle-"))
        if ours and now - changed > KEPT_DAYS * 86400:
            shutil.rmtree(path, ignore_errors=True)


def _newest_first(folder: str) -> list[tuple[float, str, int]]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                found.append((entry.stat().st_mtime, entry.path, entry.stat().st_size))
    return sorted(found, reverse=True)
