"""The errors that users catch, and warnings."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any


class Error(Exception):
    """The base of every torchgang error."""

    __module__ = "torchgang"


class UsageError(Error, ValueError):
    """The request is wrong. Nothing has started."""

    __module__ = "torchgang"


class PlacementError(Error, RuntimeError):
    """The engine cannot supply what the job needs."""

    __module__ = "torchgang"


class JobFailed(Error, RuntimeError):
    """The job ran and failed. A worker's own exception is the `__cause__`.

    Attributes:
        kind: `exception`, `exit`, `signal`, `out_of_memory`, `hang`, `node_lost`, `preempted`,
            `timeout`, `breakpoint`, or `internal` if torchgang itself, or the disk of the job's record, has
            failed. More kinds may be added.
        rank: The rank that failed first, or None when no single rank is to blame.
        role: That rank's role.
        host: The machine where it happened.
        exit_code: The process's exit code, or minus the number of the signal that ended it.
        job_id: The job's id.
    """

    __module__ = "torchgang"

    def __init__(
        self,
        message: str,
        *,
        kind: str = "exception",
        rank: int | None = None,
        role: str | None = None,
        host: str | None = None,
        exit_code: int | None = None,
        job_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.rank = rank
        self.role = role
        self.host = host
        self.exit_code = exit_code
        self.job_id = job_id


class CallFailed(Error, RuntimeError):
    """A call of a session has failed. The rank's own exception is the `__cause__`.

    Attributes:
        kind: `exception`, `out_of_memory` or `exit`; `hang` if ranks waited for one that could not come; or
            `restart` if all ranks have started again, without their variables. More kinds may be added.
        rank: The rank that failed first, or None when no single rank is to blame.
        host: The machine where it happened.
    """

    __module__ = "torchgang"

    def __init__(
        self, message: str, *, kind: str = "exception", rank: int | None = None, host: str | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.rank = rank
        self.host = host

    def _render_traceback_(self) -> list[str]:
        """For IPython. The frames that matter are the rank's, which the text has."""
        return f"CallFailed: {self}".split("\n")


class JobCancelled(Error):
    """The result of a cancelled job was asked for."""

    __module__ = "torchgang"


def require(module: str, user: str, extra: str) -> Any:
    """Import what an extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"{user} needs {error.name}. Install it: pip install 'torchgang[{extra}]'") from None


def warn(text: str) -> None:
    """At the user's own line, however deep in torchgang this is called."""
    frame, level, own = sys._getframe(), 1, os.path.dirname(os.path.dirname(__file__)) + os.sep
    while frame.f_back and frame.f_code.co_filename.startswith(own):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RuntimeWarning, stacklevel=level)


def say(text: object) -> None:
    """Give the user a line of torchgang's own."""
    print(f"torchgang: {text}", file=sys.stderr, flush=True)


def log_error(action: str) -> None:
    """Log the exception that is being handled, for whoever debugs torchgang."""
    import logging  # slow to import, and seldom needed

    logging.getLogger("torchgang").debug("Could not %s", action, exc_info=True)


@contextlib.contextmanager
def logged(action: str) -> Iterator[None]:
    """Survive any error of code that is not ours, and log it."""
    try:
        yield
    except Exception:
        log_error(action)
