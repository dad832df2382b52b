"""The caller's keyboard, in a terminal or a notebook."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

from torchgang._client.display.status_line import notebook_display

_in_use = threading.Lock()


def is_notebook() -> bool:
    return notebook_display() is not None


def _has_user() -> bool:
    """A pipe does not count. It may stay open for ever with no one behind it."""
    if is_notebook():
        kernel = sys.modules["IPython"].get_ipython().kernel
        return threading.current_thread() is threading.main_thread() and getattr(kernel, "_allow_stdin", True)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


@contextlib.contextmanager
def taken() -> Iterator[bool]:
    """Whether there is someone to ask, whom no other job is asking."""
    is_ours = _has_user() and _in_use.acquire(blocking=False)
    try:
        yield is_ours
    finally:
        if is_ours:
            _in_use.release()


@contextlib.contextmanager
def prompting() -> Iterator[bool]:
    """Give lines a history, and let Ctrl-C only raise, as at pdb's own prompt. Yields whether it does."""
    if is_notebook() or threading.current_thread() is not threading.main_thread():
        yield False
        return
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield True
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL if before is None else before)


def interrupt_input() -> None:
    """For another thread, while the main one is `prompting`."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
