"""Noticing that a debugger is made. Every worker loads this, and the rest only when that happens.

All ways into pdb make a `Pdb`: `breakpoint()`, `pdb.set_trace()`, torch's, IPython's and users' own classes.
"""

import functools
import os
import sys
from typing import Any

from torchgang._worker.debugging import debuggee
from torchgang._worker.imports import when_imported

# A spawned child runs this before it has the parent's `sys.path`.
_IN_CHILD = """
import os, sys
os.set_inheritable(fd := passed.detach(), False)
sys.path.insert(0, folder)
try:
    from torchgang._worker.debugging import hooks
    hooks.install(fd, *rest, is_child=True)
except Exception:  # it may be another Python
    pass
finally:
    sys.path.remove(folder)
"""


def install(fd: int, job: str, attempt: int, rank: int, root: str, is_child: bool = False) -> None:
    debuggee.fd, debuggee.job, debuggee.attempt, debuggee.rank = fd, job, attempt, rank
    debuggee.root, debuggee.pid = root, 0 if is_child else os.getpid()
    debuggee.inode = os.fstat(fd).st_ino
    when_imported("pdb", _patch_pdb)
    when_imported("multiprocessing.spawn", _patch_spawn)


def _patch_pdb() -> None:
    if (kind := getattr(sys.modules["pdb"], "Pdb", None)) is None or not hasattr(kind, "interaction"):
        return  # a module of the user's, about proteins perhaps
    original = kind.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **options: Any) -> None:
        if any(args[1:3]) or options.get("stdin") or options.get("stdout"):
            original(self, *args, **options)  # it has a user of its own
            return
        # With these, Python 3.14 would read the real stdin, and let only one thread be debugged.
        original(self, *args, **{name: options[name] for name in options.keys() - {"mode", "backend"}})
        from torchgang._worker.debugging import pdbs

        pdbs.connect(self)

    kind.__init__ = init


def _patch_spawn() -> None:
    spawn: Any = sys.modules["multiprocessing.spawn"]
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**original(name), "torchgang debugger": _InstallInChild()}

    spawn.get_preparation_data = get_preparation_data


class _InstallInChild:
    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing import context, reduction

        if not context.get_spawning_popen() or not debuggee.has_socket():
            return int, ()
        folder = os.path.dirname(sys.modules["torchgang"].__path__[0])
        rest = debuggee.job, debuggee.attempt, debuggee.rank, debuggee.root
        return exec, (_IN_CHILD, {"passed": reduction.DupFd(debuggee.fd), "folder": folder, "rest": rest})
