"""Copy-on-write in a trial's own folder, where a link to the same path outside stands for a large file."""

import contextlib
import fcntl
import os
import shutil
import sys
import threading
from collections.abc import Callable
from typing import Any

from torchgang._protocol.messages import Program
from torchgang._worker.imports import when_imported

# The argument of each of these audit events that names an entry which is made, replaced or removed.
_ENTRIES = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"), 0),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 1),
}
_replacing = threading.local()  # what is done for that raises audit events too


def guard(program: Program) -> None:
    """Keep this process's writes, and its imports of the user's code, inside the folder."""
    root = program.root
    for index, entry in enumerate(sys.path):
        if (inside := root + os.path.realpath(entry)) in program.sys_path:
            sys.path[index] = inside

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR):
                _make_own(root, args[0], content=not args[2] & os.O_TRUNC)
        elif event in _ENTRIES:
            if event == "os.rename":  # under another name, a link would no longer be known for ours
                _make_own(root, args[0], content=True)
            _make_own(root, args[_ENTRIES[event]], content=None)
        elif event == "sqlite3.connect":
            _make_own(root, args[0], content=True)

    def guard_torch_save() -> None:
        """It opens its file in C++."""
        serialization = sys.modules["torch"].serialization
        original = serialization._open_zipfile_writer

        def open_writer(name: Any, *args: Any, **kwargs: Any) -> Any:
            _make_own(root, name, content=False)
            return original(name, *args, **kwargs)

        serialization._open_zipfile_writer = open_writer

    sys.addaudithook(audit)
    when_imported("torch", guard_torch_save)


def _make_own(root: str, name: object, content: bool | None) -> None:
    """Replace the links on the way to `name`. `content`: whether a file keeps it, or None if not opened."""
    if not isinstance(name, str | bytes | os.PathLike) or getattr(_replacing, "now", False):
        return
    try:
        path = os.path.abspath(os.fsdecode(name))
    except OSError:
        return  # the working folder is gone
    if not path.startswith(root + "/") or "/__pycache__" in path:
        return
    place = root
    for part in path[len(root) + 1 :].split("/"):
        place += "/" + part
        original = place[len(root) :]
        # What is missing may be a link that another rank is replacing.
        if not _leads_to(place, original) and os.path.lexists(place):
            continue
        if os.path.isdir(original):
            _replace(root, place, original, _link_entries)
        elif place == path and content is not None and os.path.isfile(original):
            _replace(root, place, original, shutil.copy2 if content else _leave_empty)


def _leads_to(link: str, original: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.readlink(link) == original
    return False


def _replace(root: str, link: str, original: str, make: Callable[[str, str], object]) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, turn := os.open(root, os.O_RDONLY))
        with contextlib.suppress(OSError):
            fcntl.flock(turn, fcntl.LOCK_EX)  # other ranks write too
        if _leads_to(link, original):
            _replacing.now = True
            stack.callback(setattr, _replacing, "now", False)
            make(original, draft := f"{root}/.draft-{os.urandom(4).hex()}")
            if os.path.isdir(draft):
                os.unlink(link)
            os.rename(draft, link)


def _link_entries(original: str, folder: str) -> None:
    os.mkdir(folder)
    for name in os.listdir(original):
        os.symlink(os.path.join(original, name), os.path.join(folder, name))


def _leave_empty(original: str, path: str) -> None:
    open(path, "wb").close()
