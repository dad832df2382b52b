"""Handing a paused thread from pdb to debugpy, whose link to the editor is the pause's own.

debugpy's public calls all open a port. So this starts its engine, pydevd, on a socket pair.
"""

import _thread
import contextlib
import linecache
import os
import socket
import sys
import threading
import time
import traceback
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from torchgang._protocol.debugging import LONGEST_TEXT, Order, Reply
from torchgang._worker.debugging import debuggee
from torchgang._worker.failures import OWN_CODE

if TYPE_CHECKING:
    from torchgang._worker.debugging.link import PauseLink

_LOOK_EVERY, _EXIT_TIME = 0.05, 5.0
# No warning of frozen modules. And sys.monitoring would stop our own threads with the user's.
_SETTINGS = {"PYDEVD_DISABLE_FILE_VALIDATION": "1", "PYDEVD_USE_SYS_MONITORING": "0"}
_in_use = threading.Lock()  # a process has one pydevd


class Editor:
    def __init__(self, link: "PauseLink") -> None:
        self._pydevd = _load()
        if not _in_use.acquire(timeout=2 * _EXIT_TIME):
            raise RuntimeError("another thread of that process has it")
        self._link, self._tag = link, link.tag
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(True)
        self._theirs.setblocking(True)
        self._engine: Any = None
        self._has_ended = threading.Event()
        _thread.start_new_thread(self._pass_on, ())

    @property
    def has_stopped(self) -> bool:
        if not (self._engine and self._engine.is_attached()):
            return True
        return bool(vars(self._link.thread)["additional_info"].pydev_state == self._pydevd.STATE_SUSPEND)

    def take(self, order: Order) -> None:
        """For the link's listening thread."""
        _hide_this_thread()
        if order["do"] == "dap":
            self._ours.sendall(order["text"].encode("latin-1"))
        elif order["do"] == "detach":
            self._link.close()
        elif order["do"] == "attach":  # the last editor has gone without a word
            self._tag = order["tag"]
            self._link.send(Reply(tag=self._tag))
            if self._engine:
                self._engine.on_disconnect()
                _thread.start_new_thread(self._announce_again, ())
        elif order["do"] != "interrupt":
            text = "An editor has it. `torchgang debug --port` attaches another, and `q` ends it.\n"
            self._link.send(Reply(tag=order["tag"], text=text, prompt="(editor) "))

    def take_over(
        self, pdb: Any, frame: FrameType | None, raised: TracebackType, error: BaseException | None
    ) -> None:
        """Stand at the frame, or else at the exception, until the editor lets the thread go on."""
        _mute(pdb)
        self._pydevd.start_client = lambda host, port: self._theirs
        self._pydevd.settrace(
            "torchgang",
            port=1,
            suspend=False,
            trace_only_current_thread=True,
            wait_for_ready_to_run=False,
            dont_trace_start_patterns=OWN_CODE,
            notify_stdin=False,
        )
        self._engine = engine = self._pydevd.get_global_debugger()
        engine.multi_threads_single_notification = True  # as debugpy has it
        if not self.wait_until_attached():
            return
        if frame:
            engine.set_suspend(thread := threading.current_thread(), self._pydevd.CMD_SET_BREAK)
            engine.do_wait_suspend(thread, frame, "line", None)
            return
        error = error or sys.exc_info()[1]
        _stop_at_exception(engine, (type(error), error, raised))
        engine.dispose_and_kill_all_pydevd_threads()  # the pause ends now, so its last words must be out
        self._theirs.close()
        self._has_ended.wait(_EXIT_TIME)

    def close(self) -> None:
        """pydevd lets all threads go when its input ends."""
        with contextlib.suppress(OSError):
            self._ours.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + _EXIT_TIME
        while self._pydevd.get_global_debugger() and time.monotonic() < deadline:
            time.sleep(_LOOK_EVERY)
        _in_use.release()

    def wait_until_attached(self) -> bool:
        while not self._engine.is_attached() and not self._link.is_closed:
            time.sleep(_LOOK_EVERY)
        return not self._link.is_closed

    def _announce_again(self) -> None:
        _hide_this_thread()
        if self.wait_until_attached():
            self._pydevd.PyDevdAPI().request_suspend_thread(self._engine)

    def _pass_on(self) -> None:
        _hide_this_thread()
        with self._ours, contextlib.suppress(OSError):
            while data := self._ours.recv(LONGEST_TEXT):
                self._link.send(Reply(tag=self._tag, text=data.decode("latin-1")))
        self._has_ended.set()


def _stop_at_exception(engine: Any, raised: tuple[Any, ...]) -> None:
    if hasattr(engine, "trigger_exception_handler"):  # only newer releases have it
        engine.trigger_exception_handler(raised, as_uncaught=False)
        return
    frames = [frame for frame, _ in traceback.walk_tb(raised[2])]
    state = engine.set_additional_thread_info(thread := threading.current_thread())
    state.is_tracing += 1
    engine.do_stop_on_unhandled_exception(thread, frames[-1], {id(each): each for each in frames}, raised)
    state.is_tracing -= 1


def _mute(pdb: Any) -> None:
    """pdb's trace function returns itself, which would replace pydevd's. Its next `set_trace` undoes this."""

    def reset() -> None:
        del pdb.trace_dispatch, pdb.reset
        pdb.reset()

    pdb.clear_all_breaks()
    pdb.set_continue()
    pdb.trace_dispatch, pdb.reset = None, reset


def _hide_this_thread() -> None:
    """Or pydevd would stop it with the user's."""
    vars(threading.current_thread()).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)


def _load() -> Any:
    os.environ.update(_SETTINGS)
    hook = sys.breakpointhook
    __import__("debugpy.server")
    sys.breakpointhook, vars(sys)["__breakpointhook__"] = hook, hook  # its own does nothing without an editor
    sys.modules["pydevd_tracing"].TracingFunctionHolder._warn = False  # of pdb, at the next breakpoint()
    if root := debuggee.root:
        paths = sys.modules["pydevd_file_utils"]
        paths.setup_client_server_paths([(f"/{name}", f"{root}/{name}") for name in os.listdir(root)])
        # Code that was pickled by value names the caller's file, which is to count as the node's copy.
        for path in [path for path in list(linecache.cache) if os.path.isfile(root + path)]:
            paths.NORM_PATHS_AND_BASE_CONTAINER[path] = paths.get_abs_path_real_path_and_base_from_file(
                root + path
            )
    return sys.modules["pydevd"]
