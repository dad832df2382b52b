"""Replaces `torch.multiprocessing`. Its `spawn` works in a notebook, also after CUDA has been used.

    import torchgang.compat.multiprocessing as mp

    mp.spawn(train, args=(world_size,), nprocs=world_size)   # calls train(rank, world_size)

Every other name is torch's own. Queues and locks come from the "spawn" context, since those of the
"fork" context cannot be passed to a new process.
"""

import importlib
import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torchgang._client import launcher
from torchgang._client.request import JobRequest
from torchgang._control.plans import LaunchOptions
from torchgang._spec.errors import UsageError
from torchgang._spec.options import JobOptions
from torchgang.compat._children import ProcessContext
from torchgang.compat._sharing import spawn_target
from torchgang.engines._local import Local

__all__ = ["ProcessContext", "spawn", "start_processes"]

_SHARED = (
    *("Queue", "SimpleQueue", "JoinableQueue", "Value", "Array"),
    *("Lock", "RLock", "Condition", "Semaphore", "BoundedSemaphore", "Event", "Barrier"),
)


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str | None = "spawn",
) -> ProcessContext | None:
    """Call `fn(rank, *args)` in `nprocs` processes. No start method forks the caller."""
    if start_method is None:  # asked in a way that leaves the default free to be set
        default = multiprocessing.get_all_start_methods()[0]
        start_method = multiprocessing.get_start_method(allow_none=True) or default
    if start_method not in ("spawn", "fork", "forkserver"):
        raise UsageError(f"start_method={start_method!r}: give 'spawn', 'fork' or 'forkserver'.")
    if isinstance(nprocs, bool) or not hasattr(nprocs, "__index__") or nprocs < 1:
        raise UsageError(f"nprocs={nprocs!r}: give a whole number, 1 or more.")
    target = spawn_target(fn, tuple(args), nprocs, start_method)
    launch = LaunchOptions(ranked=False, caller_stops=not join)
    job = launcher.start(JobRequest(Local(), JobOptions(workers=nprocs), target, launch))
    context = ProcessContext(job, daemon or join)
    if not join:
        return context
    context.join()
    return None


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str | None = "spawn",
) -> ProcessContext | None:
    """Like `start_processes`. As with torch's, any other start method gives a warning, and is no error."""
    if start_method != "spawn":
        warnings.warn(
            f"For start_method={start_method!r}, call start_processes.", FutureWarning, stacklevel=2
        )
    return start_processes(fn, args, nprocs, join, daemon, "fork" if start_method == "fork" else "spawn")


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    torchs = importlib.import_module("torch.multiprocessing")  # also teaches queues to share tensors
    return getattr(multiprocessing.get_context("spawn") if name in _SHARED else torchs, name)
