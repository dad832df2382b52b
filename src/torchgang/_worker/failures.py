"""Describing the exception that ended a worker."""

import contextlib
import io
import os
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType

from torchgang._os.processes import BOOT, own_peak
from torchgang._protocol.messages import Failure
from torchgang._spec.errors import logged
from torchgang._spec.sizes import show_size
from torchgang._worker.patches import frameworks

OWN_CODE = (os.path.join(os.path.dirname(BOOT), "_"), "<frozen runpy>")
_LONGEST_TRACEBACK = 1 << 20
# How gloo, NCCL and the store say that another rank has gone away or never came.
_PEER_GONE = re.compile(
    r"(?s)gloo.*(Connection (closed|reset|refused)|Broken pipe|timed out|Socket closed)"
    r"|connectFullMesh failed|Connection (closed|reset) by peer \["
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile(
    r"(CUDA|HIP) (error: )?out of memory|Cuda failure.*out of memory|Failed to CUDA (host )?c?alloc"
    r"|CU[A-Z]+_(STATUS_)?ALLOC_FAILED|CUDNN_STATUS_\w*ALLOCATION_FAILED|DefaultCPUAllocator: can't allocate"
)
_SHARED_GPU = (
    "NCCL needs a GPU for each rank. Use gpus_per_worker=1, or backend='auto', which lets ranks share one."
)


def exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def is_launchers(frame: FrameType) -> bool:
    """Whether it is of the code that calls the user's."""
    return frame.f_code.co_filename.startswith(OWN_CODE) or frame.f_globals.get("__name__") == "runpy"


def describe(error: BaseException, rank: int | None) -> Failure:
    code = exit_code(error)
    if any(type(each).__name__ == "BdbQuit" for each in _chain(error)):
        return Failure("breakpoint", "was ended from the debugger", rank, "", code)
    frames = error.__traceback__
    while frames and is_launchers(frames.tb_frame):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    if len(text) > _LONGEST_TRACEBACK:
        text = f"{text[: _LONGEST_TRACEBACK // 2]} ... {text[-_LONGEST_TRACEBACK // 2 :]}"
    if isinstance(error, SystemExit):
        # Hydra and its like catch the exception, print it, and exit.
        caught = error.__cause__ or error.__context__
        after = f" after it raised {_headline(caught)}" if isinstance(caught, Exception) else ""
        return Failure("exit", f"exited with code {code}{after}", rank, text, code, _is_secondary(error))
    summary = f"raised {_headline(error)}"
    # NCCL gives its reason on a later line.
    if (
        type(error).__name__ == "OutOfMemoryError"
        or isinstance(error, MemoryError)
        or _NO_MEMORY.search(_message(error)[:4000])
    ):
        return Failure("out_of_memory", summary, rank, text, code, note=_peak())
    note = _SHARED_GPU if "Duplicate GPU detected" in text else frameworks.advice(text)
    return Failure("exception", summary, rank, text, code, _is_secondary(error), note=note)


def _headline(error: BaseException) -> str:
    first_line = _message(error).strip().partition("\n")[0][:200]
    return type(error).__qualname__ + (f": {first_line}" if first_line else "")


def _peak() -> str:
    peak = f"Its peak was {show_size(own_peak())} of main memory"
    with logged("read the GPU's peak memory"):
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            peak += f" and {show_size(cuda.max_memory_allocated())} on its GPU"
    return f"{peak}."


def _message(error: BaseException) -> str:
    with logged("read an exception's message"):
        return str(error)
    return ""


def _chain(error: BaseException) -> list[BaseException]:
    """It and the exceptions that led to it, the earliest last."""
    chain = {id(error): error}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in chain:
        chain[id(earlier)] = error = earlier
    return list(chain.values())


def _is_secondary(error: BaseException) -> bool:
    """Whether it all began with a lost peer. An error of the rank's own, earlier in the chain, wins."""
    error = _chain(error)[-1]
    return type(error).__name__ in ("DistNetworkError", "DistStoreError") or (
        isinstance(error, RuntimeError) and bool(_PEER_GONE.search(_message(error)[:4000]))
    )


def send_exception(error: BaseException, write: Callable[[memoryview], object]) -> None:
    """Pickle it if that can be done. The caller has the traceback's text in any case."""
    if isinstance(error, SystemExit):
        return
    with logged("pickle the worker's exception"):
        from torchgang._serialize import values

        # Better the right type, with a text in the place of what cannot travel, than nothing.
        pickler = values.Pickler(write)
        pickler.salvage(error)
        pickler.write_value(error, {})


def call_users_hook(error: BaseException) -> None:
    """Let error trackers see it. What a hook prints is dropped: the caller shows the root cause, once."""
    if not isinstance(error, SystemExit) and sys.excepthook is not sys.__excepthook__:
        with contextlib.suppress(BaseException), contextlib.redirect_stderr(io.StringIO()):
            sys.excepthook(type(error), error, error.__traceback__)


def print_as_python_would(error: BaseException) -> None:
    """For a process that the user's code has forked."""
    if not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
    elif not isinstance(error.code, int):
        print(error.code, file=sys.stderr)
