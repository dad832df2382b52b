"""The stored form of checkpoints. docs/checkpoints.md describes the format.

A checkpoint exists once its manifest does. That is written last, and removed first.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from torchgang._checkpoint.storage import Storage, storage_at
from torchgang._protocol import series as names
from torchgang._protocol.frames import pieces
from torchgang._protocol.messages import Save
from torchgang._spec.errors import UsageError, logged
from torchgang._spec.paths import without_secrets

FORMAT = 2
WHOLE, SETTING = "whole: ", "the global "  # how keys of a fingerprint begin
_NAME = re.compile(r"torchgang-(\d{6,})")
_MANIFEST = "manifest.json"
_OURS = re.compile(r"(rank-\d+\.pt|manifest\.json)(\.part)?")

PartFile = tuple[IO[bytes], str]  # a file, and its digest


class _Unusable(Exception):
    """The text is for the user."""


class _Damaged(Exception):
    pass


@dataclass(frozen=True)
class Policy:
    location: str
    fingerprint: dict[str, str]  # the target's name, and a digest of each argument
    keep: int
    force: bool


@dataclass(frozen=True)
class Found:
    name: str
    parts: list[PartFile]
    per_rank: bool
    carried: list[Any]  # torchgang's own state, for each part
    label: str = ""


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Between two fingerprints, for the user. Whole values count if both have them, and else samples."""
    if ours.get("target") != theirs.get("target"):
        return f"its target ({theirs.get('target')})"
    whole = all(any(key.startswith(WHOLE) for key in each) for each in (ours, theirs))
    keys = {
        key for key in {*ours, *theirs} if key.startswith(WHOLE) == whole and ours.get(key) != theirs.get(key)
    }
    # Code may be edited between two runs, and then read other settings.
    keys = {key for key in keys if not key.startswith(WHOLE + SETTING) or (key in ours and key in theirs)}
    return ", ".join(sorted(key.removeprefix(WHOLE) for key in keys))


class Checkpoints:
    def __init__(self, policy: Policy) -> None:
        self.where = without_secrets(policy.location)
        self.policy = policy
        self.pieces_moved = 0  # shows that slow storage is still at work
        self._damaged: set[str] = set()

    @functools.cached_property
    def _storage(self) -> Storage:
        return storage_at(self.policy.location)

    def claim(self) -> str | None:
        """Before a job starts. Returns what to announce, if it will resume."""
        option = f"checkpoint_dir={self.where!r}"
        try:
            if not self._storage.lock():
                raise _Unusable("a job that still runs is using it. Give each job a folder of its own")
            newest = []
            for series in self.series():
                for name in self._names(series):
                    with contextlib.suppress(_Damaged):
                        manifest = self._manifest(name)
                        if changed := self._differences(manifest):
                            raise _Unusable(
                                f"it holds checkpoints of job {manifest['job']}, which differed in "
                                f"{changed}. Give another folder, or force_resume=True (--force-resume)"
                            )
                        newest.append(f"resuming from {self.where}/{name}, which job {manifest['job']} saved")
                        break
        except Exception as error:
            self.release()
            raise UsageError(f"{option}: {self.reason(error)}.") from None
        return newest[0] if newest else None

    def series(self) -> list[str]:
        """The default one first."""
        try:
            return ["", *sorted(filter(None, map(names.in_folder, self._storage.names())))]
        except FileNotFoundError:
            return []

    def drop_internal(self) -> None:
        with logged("remove torchgang's own checkpoints"):
            for series in filter(names.is_internal, self.series()):
                self._storage.remove(names.folder(series))
            if not self._storage.names():
                self._storage.remove("")

    @property
    def is_open(self) -> bool:
        return "_storage" in vars(self)

    def release(self) -> None:
        if self.is_open:
            self._storage.unlock()

    def reason(self, error: Exception) -> str:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return without_secrets(self.policy.location, text).rstrip(".")

    def commit(self, parts: Sequence[PartFile], save: Save, carried: Sequence[Any]) -> None:
        if self._storage.is_lost():
            raise _Unusable("another job has taken the folder over, while this one was silent")
        earlier = self._names(save.series)
        name = f"{names.folder(save.series)}/torchgang-{_number(earlier[0]) + 1 if earlier else 1:06}"
        name = name.lstrip("/")
        manifest = {
            "format": FORMAT,
            "job": save.job,
            "attempt": save.attempt,
            "saved": time.time(),
            "fingerprint": self.policy.fingerprint,
            "per_rank": save.per_rank,
            "label": save.label,
            "sha256": [digest for _, digest in parts],
            "carried": list(carried),
        }
        try:
            for rank, part in enumerate(parts):
                self._storage.write(f"{name}/rank-{rank}.pt", self._checked(part))
            self._storage.write(f"{name}/{_MANIFEST}", [json.dumps(manifest, indent=1).encode()])
        except Exception:
            self._remove(name)
            raise
        with logged("remove old checkpoints"):  # the next commit tries again
            self._prune(earlier, 2 if names.is_internal(save.series) else self.policy.keep)

    def adopt(self, name: str, pieces: Iterable[bytes]) -> None:
        """A file of a checkpoint that a controller in the cluster has committed."""
        folder, _, file = name.partition("/")
        if _NAME.fullmatch(folder) and _OURS.fullmatch(file):
            self._storage.write(name, pieces)

    def newest(self, tell: Callable[[str], object], series: str = "") -> Found | None:
        """Storage that cannot be reached raises, or the job would start over and prune what is there."""
        for name in self._names(series):
            if name in self._damaged:
                continue
            try:
                manifest = self._manifest(name)
                if not self._differences(manifest):
                    parts = self._open_parts(name, manifest["sha256"])
                    label = manifest.get("label", "")
                    return Found(name, parts, manifest["per_rank"], manifest["carried"], label)
            except _Damaged as damage:
                self._damaged.add(name)
                tell(f"skipping the checkpoint {self.where}/{name}: {damage}")
        if self._damaged:
            tell("no whole checkpoint is left, so the job starts from the beginning")
        return None

    def _names(self, series: str) -> list[str]:
        """The newest first."""
        try:
            found = filter(_NAME.fullmatch, self._storage.names(folder := names.folder(series)))
            return [f"{folder}/{name}".lstrip("/") for name in sorted(found, key=_number, reverse=True)]
        except FileNotFoundError:
            return []

    def _manifest(self, name: str) -> dict[str, Any]:
        try:
            with self._storage.open(f"{name}/{_MANIFEST}") as file:
                manifest: dict[str, Any] = json.load(file)
            if manifest["format"] not in range(1, FORMAT + 1):
                raise _Unusable(f"{name} has format {manifest['format']}. Upgrade torchgang to open it")
            manifest.setdefault("carried", [{} for _ in manifest["sha256"]])
            kinds = {"job": str, "fingerprint": dict, "per_rank": bool, "sha256": list, "carried": list}
            if (
                not all(isinstance(manifest[key], kind) for key, kind in kinds.items())
                or not manifest["sha256"]
                or [type(state) for state in manifest["carried"]] != [dict] * len(manifest["sha256"])
            ):
                raise ValueError
        except (FileNotFoundError, NotADirectoryError):
            raise _Damaged("its writing was cut short") from None
        except (ValueError, KeyError, TypeError):
            raise _Damaged("its manifest is damaged") from None
        return manifest

    def _differences(self, manifest: dict[str, Any]) -> str:
        return "" if self.policy.force else differences(self.policy.fingerprint, manifest["fingerprint"])

    def _open_parts(self, name: str, digests: list[str]) -> list[PartFile]:
        parts = []
        with contextlib.ExitStack() as failed:
            for rank, digest in enumerate(digests):
                try:
                    parts.append((failed.enter_context(self._storage.open(f"{name}/rank-{rank}.pt")), digest))
                    for _ in self._checked(parts[-1]):
                        pass
                except (FileNotFoundError, _Damaged):
                    raise _Damaged(f"rank-{rank}.pt is damaged or missing") from None
            failed.pop_all()
        return parts

    def _prune(self, earlier: list[str], keep: int) -> None:
        kept = 1
        for name in earlier:
            try:
                if self._differences(self._manifest(name)):
                    continue  # another job's
            except _Damaged:
                self._damaged.add(name)
            if kept >= keep:
                self._remove(name)
            elif name not in self._damaged:
                kept += 1

    def _remove(self, name: str) -> None:
        """A file that the user has put beside ours stays."""
        with logged("remove a manifest"):
            self._storage.remove(f"{name}/{_MANIFEST}")
        with logged("remove a checkpoint"):
            files = self._storage.names(name)
            ours = list(filter(_OURS.fullmatch, files))
            for part in [name] if ours == files else [f"{name}/{file}" for file in ours]:
                self._storage.remove(part)

    def _checked(self, part: PartFile) -> Iterator[bytes]:
        file, digest = part
        found = hashlib.sha256()
        for piece in pieces(file):
            found.update(piece)
            self.pieces_moved += 1
            yield piece
        if found.hexdigest() != digest:
            raise _Damaged("it was damaged on its way")


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])
