"""The first code on a node, sent as text: `python -c TEXT ROLE SCRATCH DIGEST SIZE [INPUT]`.

It says READY, reads a zip of torchgang from its input or from that file, and becomes ROLE. An old
Python must get as far as the version check, so the syntax here is that of 3.6.
"""

import io
import os
import stat
import sys

READY = b"\ntorchgang is ready for its bundle\n"


def read_exactly(fd: int, size: int) -> bytes:
    """Unbuffered, because what follows is for the next reader."""
    data = bytearray()
    while len(data) < size:
        piece = os.read(fd, size - len(data))
        if not piece:
            sys.exit("the caller has gone away")
        data += piece
    return bytes(data)


def private_folder(scratch: str) -> str:
    import tempfile

    parent = os.path.abspath(os.path.expanduser(scratch)) if scratch else tempfile.gettempdir()
    folder = os.path.join(parent, f"torchgang-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    found = os.lstat(folder)
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
        return folder
    return tempfile.mkdtemp(prefix="torchgang-", dir=parent)  # someone else has taken the name


def _unpack(bundle: bytes, folder: str) -> None:
    """File by file: agents start side by side, and cleaners of /tmp remove single files."""
    import zipfile

    archive = zipfile.ZipFile(io.BytesIO(bundle))
    for member in archive.infolist():
        path = os.path.join(folder, member.filename)
        if not os.path.isfile(path) or os.path.getsize(path) != member.file_size:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            draft = f"{path}.{os.urandom(4).hex()}"
            with open(draft, "wb") as file:
                file.write(archive.read(member))
            os.rename(draft, path)
    os.utime(folder)


def _main(role: str, scratch: str, digest: str, size: str, source: str = "") -> None:
    if sys.path[0] == "":
        del sys.path[0]  # a random.py in the home folder must not stand in for Python's
    if tuple(sys.version_info) < (3, 10):
        sys.exit(
            f"{sys.executable} is Python {sys.version.split()[0]}, and torchgang needs 3.10 or newer. "
            "Name another interpreter with the engine's `python` option"
        )
    if source:
        os.dup2(os.open(source, os.O_RDONLY), 0)
    else:
        os.write(1, READY)
    bundle = read_exactly(0, int(size))
    try:
        folder = os.path.join(private_folder(scratch), f"torchgang-bundle-{digest}")
        _unpack(bundle, folder)
    except OSError as error:
        sys.exit(f"its scratch folder cannot be written ({error}). Name another with the `scratch` option")
    os.execv(sys.executable, [sys.executable, "-u", os.path.join(folder, "torchgang", "_boot.py"), role])


if __name__ == "__main__":
    _main(*sys.argv[1:])
