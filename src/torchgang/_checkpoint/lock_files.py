"""A lease's entries, as files in a storage that has no locks."""

from __future__ import annotations

import contextlib
import json
from typing import IO, Protocol

from torchgang._os.lease import Entry


class Files(Protocol):
    def names(self) -> list[str]: ...
    def open(self, name: str) -> IO[bytes]: ...
    def path(self, name: str) -> str: ...
    def write(self, name: str, pieces: list[bytes]) -> None: ...
    def remove(self, name: str) -> None: ...


class LockFiles:
    """An entry is the file `PREFIXTOKEN`.

    In a folder it is never rewritten, and each renewal is a file `PREFIXTOKEN.TIME`: a mount may refuse to
    overwrite, or show a file's old content for a minute.
    """

    def __init__(self, storage: Files, prefix: str) -> None:
        self._storage, self._prefix = storage, prefix

    def read(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for token, suffixes in self._list().items():
            try:
                with self._storage.open(self._prefix + token) as file:
                    entry = json.load(file)
            except FileNotFoundError:
                continue  # it has just been released
            except ValueError:
                entry = {}  # its holder is writing it, or died doing so
            if renewals := [int(suffix[1:]) for suffix in suffixes if suffix[1:].isdecimal()]:
                entry["renewed"] = max(renewals) / 1000
            entries[token] = entry
        return entries

    def write(self, token: str, entry: Entry | None) -> None:
        name = self._prefix + token
        suffixes = self._list().get(token, []) if self._storage.path("") else [""]
        if entry is not None:
            renewal = f".{int(entry['renewed'] * 1000)}" if self._storage.path("") and "" in suffixes else ""
            self._storage.write(name + renewal, [json.dumps(entry).encode()])
            suffixes = [suffix for suffix in suffixes if suffix not in ("", renewal)]
        for suffix in suffixes:
            with contextlib.suppress(FileNotFoundError):
                self._storage.remove(name + suffix)

    def _list(self) -> dict[str, list[str]]:
        """Return what follows each token in the names of its files."""
        found: dict[str, list[str]] = {}
        with contextlib.suppress(FileNotFoundError):
            for name in self._storage.names():
                if name.startswith(self._prefix):
                    token, dot, rest = name.removeprefix(self._prefix).partition(".")
                    found.setdefault(token, []).append(dot + rest)
        return found
