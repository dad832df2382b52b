"""Whether a file has been written to its end."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
from typing import IO, Any

from torchgang._os import process_tree

_LARGEST_INDEX = 16 << 20
_TORCHS_OWN = {"version", "byteorder", ".data/version", ".data/serialization_id"}  # in any of its archives


def open_for_writing(root: str) -> dict[str, int]:
    """The files below `root` that the agent's descendants may yet write to, with the flags of each."""
    found: dict[str, int] = {}
    real = os.path.realpath(root)
    for pid in process_tree.descendants():
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError, IndexError, ValueError):
                    if (path := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith(real + "/"):
                        with open(f"/proc/{pid}/fdinfo/{fd}") as info:
                            flags = int(info.read().partition("flags:")[2].split()[0], 8)
                        if flags & os.O_ACCMODE:
                            found[root + path[len(real) :]] = flags
    return found


def is_whole(path: str) -> bool | None:
    """What the file's own format says, or None if it has none that tells."""
    try:
        with open(path, "rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(16)
            file.seek(max(0, size - 64))
            end = file.read()
            if start.startswith(b"PK\x03\x04"):
                return _is_whole_archive(file)
            if path.endswith(".safetensors"):
                return _is_whole_safetensors(file, size)
    except OSError:
        return None
    if path.endswith((".pkl", ".pickle")) and start.startswith(b"\x80") and not _is_torchs(start):
        return end.endswith(b".")
    if path.endswith(".json") and start.lstrip()[:1] in (b"{", b"["):
        return None if end.rstrip()[-1:] in (b"}", b"]") else False
    return False if not size and path.endswith((".pt", ".pth", ".ckpt", ".pkl", ".json")) else None


def _is_torchs(start: bytes) -> bool:
    """Torch's old format begins as a pickle, and ends in raw data."""
    return b"\x6c\xfc\x9c\x46\xf9\x20" in start


def _is_whole_safetensors(file: IO[bytes], size: int) -> bool:
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, size)))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
        return bool(size >= 8 + length + max(ends, default=0))
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


def _is_whole_archive(file: IO[bytes]) -> bool:
    """An exception inside `torch.save` closes the archive well, but without some of its tensors."""
    import zipfile

    try:
        archive = zipfile.ZipFile(file)
    except Exception:
        return False
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        return not members or not members.keys() <= _TORCHS_OWN
    if members["data.pkl"].file_size > _LARGEST_INDEX:
        return True
    keys: set[str] = set()
    with contextlib.suppress(Exception):  # what it has found until then still counts
        _Storages(archive.open(members["data.pkl"]), keys).load()
    return all(f"data/{key}" in members for key in keys)


class _Anything:
    def __new__(cls, *args: object, **named: object) -> _Anything:
        return super().__new__(cls)

    def __call__(self, *args: object, **named: object) -> _Anything:
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Storages(pickle.Unpickler):
    """Lists the storages that a pickle of torch's names. It imports nothing, and calls nothing of it."""

    def __init__(self, file: IO[bytes], keys: set[str]) -> None:
        super().__init__(file)
        self._keys = keys

    def find_class(self, module: str, name: str) -> type:
        return _Anything

    def persistent_load(self, pid: Any) -> _Anything:
        if pid[0] == "storage":
            self._keys.add(pid[2])
        return _Anything()
