"""The list of the files that travel. It is packed once, however many nodes and attempts it goes to."""

import base64
import json
import zlib

from torchgang._spec.frozen import frozen


@frozen
class File:
    digest: str
    size: int
    mode: int
    mtime_ns: int


@frozen
class FileTree:
    """The files that travel, by their absolute paths on the caller's machine."""

    files: dict[str, File]
    folders: list[str]
    links: dict[str, str]


def pack(code: FileTree) -> str:
    files = {path: [*vars(file).values()] for path, file in code.files.items()}
    return base64.b64encode(zlib.compress(json.dumps([files, code.folders, code.links]).encode())).decode()


def unpack(manifest: str) -> FileTree:
    files, folders, links = json.loads(zlib.decompress(base64.b64decode(manifest)))
    return FileTree({path: File(*facts) for path, facts in files.items()}, folders, links)
