"""Python's own pdb, with its input and output on a pause's link."""

import contextlib
import functools
import io
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchgang._protocol.debugging import LONGEST_TEXT, Reply
from torchgang._protocol.messages import Failure
from torchgang._worker.debugging import debuggee
from torchgang._worker.debugging.link import PauseLink
from torchgang._worker.failures import is_launchers

_own = threading.local()  # `link` outlasts a debugger, as a step may meet another breakpoint()
_PLACE = r"""(?=/[^\n"]*(\(\d+\)|:\d+|", line \d+))"""  # a path with a line, as pdb and tracebacks write it


class _Leave(BaseException):
    """Ends pdb's loop, whatever it is reading for."""


def connect(debugger: Any) -> None:
    debugger.stdin = debugger.stdout = console = _PdbConsole(debugger)
    debugger.use_rawinput = debugger.colorize = False
    debugger.nosigint = True
    debugger.interaction = functools.partial(console.interact, debugger.interaction)
    debugger.get_stack = functools.partial(_without_launcher, debugger.get_stack)
    for name in ("do_interact", "do_clear", "do_cl"):  # they use the standard streams
        command = getattr(debugger, name)
        setattr(debugger, name, functools.wraps(command)(functools.partial(console.redirected, command)))
    if debuggee.root:  # the user names the caller's files, and so does code that came by value
        canonic, look_up = debugger.canonic, debugger.lookupmodule
        debugger.canonic = functools.cache(lambda path: canonic(_on_node(path)))
        debugger.lookupmodule = lambda path: look_up(_on_node(path))
    if hasattr(debugger, "pt_init"):  # IPython's would want a terminal
        import cmd

        debugger.cmdloop = functools.partial(cmd.Cmd.cmdloop, debugger)


@contextlib.contextmanager
def post_mortem(error: BaseException, failure: Failure) -> Iterator[None]:
    """The block reports the failure. Then this waits: a debugger comes only to the root cause."""
    if isinstance(error, SystemExit):  # Hydra and its like catch the exception, and exit
        error = error.__cause__ or error.__context__ or error
    frames = list(traceback.walk_tb(error.__traceback__))
    is_own = not failure.secondary and failure.kind != "breakpoint" and isinstance(error, Exception)
    if not is_own or all(is_launchers(frame) for frame, _ in frames):
        yield
        return
    link = _own.link = PauseLink(frames, after_failure=True)
    yield
    with (
        contextlib.closing(link),
        contextlib.suppress(BaseException),
    ):  # the worker must still end as it would
        import pdb

        debugger: Any = pdb.Pdb()
        debugger.message(failure.traceback.rstrip())
        debugger.reset()
        debugger.stdin.error = error
        debugger.interaction(None, error if sys.version_info >= (3, 13) else error.__traceback__)


def _on_node(path: str) -> str:
    return debuggee.root + path if os.path.isabs(path) and os.path.isfile(debuggee.root + path) else path


def _without_launcher(get_stack: Callable[..., Any], *args: Any) -> tuple[list[Any], int]:
    stack, index = get_stack(*args)
    first = next((at for at, (frame, _) in enumerate(stack[:index]) if not is_launchers(frame)), index)
    return stack[first:], index - first


def _is_users(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__")).partition(".")[0]
    return not is_launchers(frame) and module not in ("threading", "multiprocessing")


class _PdbConsole(io.TextIOBase):
    """A debugger's input and output."""

    def __init__(self, debugger: Any) -> None:
        self.error: BaseException | None = None  # of a post-mortem
        self._debugger, self._thread = debugger, threading.get_ident()
        self._link: PauseLink | None = None  # while pdb has control
        self._unsent = ""

    def interact(self, interaction: Callable[..., object], frame: FrameType | None, raised: Any) -> None:
        """Take the place of `Pdb.interaction`, which is called at each stop."""
        debugger, link = self._debugger, getattr(_own, "link", None)
        if getattr(pdb := sys.modules["pdb"].Pdb, "_last_pdb_instance", None):
            pdb._last_pdb_instance = None  # or Python 3.14 gives this one to other threads too
        stack = list(traceback.walk_stack(frame))[::-1] if frame else []
        if link and link.pid == os.getpid() and link.editor:
            link.editor.wait_until_attached()  # it may be leaving
        if link and (link.pid != os.getpid() or (link.is_closed and not link.has_quit)):
            link = None
        if frame and not any(_is_users(each) for each, _ in stack):  # a step has left the user's code
            _own.link, self._unsent = None, ""
            debugger.set_continue()
            if link:
                link.close()
            return
        innermost = getattr(raised, "__traceback__", raised)
        link = link or PauseLink(stack or traceback.walk_tb(innermost), after_failure=False)
        is_nested, link.is_in_command, link.is_stepping = link.is_in_command, False, False
        self._link, _own.link, self._thread = link, link, threading.get_ident()
        try:
            if not link.editor and not link.has_quit:
                interaction(frame, raised)
        except _Leave:
            debugger.forget()
        finally:
            self._send("")
            self._link, link.is_in_command, link.is_stepping = None, is_nested, not is_nested
        if link.editor and not link.has_quit:
            link.editor.take_over(debugger, frame, innermost, self.error)
        goes_on = debugger.stoplineno == -1 and debugger.stopframe is debugger.botframe
        if link.has_quit:
            debugger.set_quit()
        if not is_nested and (debugger.quitting or not frame or (goes_on and not link.editor)):
            _own.link = None
            link.close()

    def redirected(self, command: Callable[[str], object], argument: str) -> object:
        if not self._link:  # pdb clears a temporary breakpoint before it stops there
            return command(argument)
        before = sys.stdin, sys.stdout, sys.stderr
        sys.stdin = sys.stdout = sys.stderr = self
        try:
            return command(argument)
        finally:
            sys.stdin, sys.stdout, sys.stderr = before

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        # This is sys.stdout during a command, and stays so if the commands of two threads have overlapped.
        is_left_over = sys.stdout is self and not self._link
        if (is_left_over or threading.get_ident() != self._thread) and sys.__stdout__:
            return sys.__stdout__.write(text)
        self._unsent += re.sub(re.escape(debuggee.root) + _PLACE, "", text) if debuggee.root else text
        if "\n" in text or len(self._unsent) > LONGEST_TEXT:
            self._send(self._unsent.rpartition("\n")[2] if "\n" in text else "")
        return len(text)

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        if (link := self._link) is None or threading.get_ident() != self._thread:
            return ""
        link.is_in_command = False
        lines, newline, prompt = self._unsent.rpartition("\n")
        self._unsent, nested = lines + newline, prompt != self._debugger.prompt
        while not link.is_closed and not link.editor:
            was_watched = bool(link.tag)
            if was_watched:
                link.send(Reply(tag=link.tag, text=self._unsent, prompt=prompt, nested=nested))
                self._unsent = ""
            order = link.orders.get()
            link.tag = order.get("tag", "")
            if order["do"] == "line":
                self._unsent, link.is_in_command = "", True
                return order["text"] + "\n" if "text" in order else ""
            if order["do"] == "attach":
                self._attach(link)
            elif order["do"] == "show" and was_watched:
                self._debugger.print_stack_entry(self._debugger.stack[self._debugger.curindex])
        raise _Leave

    def _attach(self, link: PauseLink) -> None:
        try:
            from torchgang._worker.debugging.editor import Editor

            link.editor = Editor(link)
            link.send(Reply(tag=link.tag))
        except Exception as error:
            fix = "Install debugpy for the workers' Python, as with packages=['debugpy']"
            link.send(Reply(tag=link.tag, error=f"debugpy cannot start there: {error}. {fix}"))
        link.tag = ""

    def _send(self, rest: str) -> None:
        """Send all but `rest`, once someone has asked."""
        if self._link and self._link.tag and (text := self._unsent.removesuffix(rest)):
            self._unsent = rest
            self._link.send(Reply(tag=self._link.tag, text=text))
