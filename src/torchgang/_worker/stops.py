"""`tg.should_stop()`.

Ranks exchange nothing until a notice comes. Then each says how many calls it has made, and holds
its next one until the controller has named a call that no rank has passed.
"""

import contextlib
import ctypes
import os
import signal
import threading

from torchgang._os.system import WINDOWS
from torchgang._protocol.messages import Counted, CountStops, Message, Preemption, Stop, StopAt
from torchgang._worker.channel import current

NOTICES = () if WINDOWS else (signal.SIGTERM, signal.SIGUSR1)

_lock = threading.RLock()
_calls = 0
_counted = False
_stop_at = 0
_decided = threading.Event()


def should_stop() -> bool:
    """Whether to save and return now, because a node is being taken away or added.

    It turns true on every rank at the same call, so all ranks must call it equally often, such as
    once a step. Outside torchgang it is always false.
    """
    global _calls
    if current() is None:
        return False
    with _lock:
        _calls += 1
        call, counted = _calls, _counted
    if call == 1:
        _catch_notices()
    return counted and _decided.wait() and call >= _stop_at


def tell_count(returned: bool) -> None:
    """Report the calls at the target's end. A handler of the user's own may have made it return early."""
    if _calls and (channel := current()):
        handled = any(signal.getsignal(number) not in (_pass_on, signal.SIG_DFL) for number in NOTICES)
        undisturbed = returned and not handled and not 0 < _stop_at <= _calls
        with contextlib.suppress(OSError):
            channel.send(Counted(*channel.key, channel.rank, _calls, undisturbed))


def ignore_further_notices() -> None:
    """Let a worker leave undisturbed. The scheduler's signal is often followed by torchgang's."""
    for number in NOTICES:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)


def handle(message: Message | None) -> None:
    global _counted, _stop_at
    if isinstance(message, CountStops) and (channel := current()):
        with _lock:
            _counted, calls = True, _calls
        channel.send(Counted(*channel.key, channel.rank, calls))
    elif isinstance(message, StopAt):
        _stop_at = message.call
        _decided.set()
    elif isinstance(message, Stop) or message is None:
        if message and message.signal == "SIGTERM" and signal.getsignal(signal.SIGTERM) is _pass_on:
            # This SIGTERM is an order, not a notice. Only the main thread may call signal.signal.
            ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(0))
            os.kill(os.getpid(), signal.SIGTERM)
        _decided.set()


def _catch_notices() -> None:
    """Schedulers signal every process of a node. A handler of the user's own stays."""
    for number in NOTICES:
        if signal.getsignal(number) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # not on the main thread
                signal.signal(number, _pass_on)
    os.register_at_fork(after_in_child=_release_notices)


def _release_notices() -> None:
    for number in NOTICES:
        if signal.getsignal(number) is _pass_on:
            signal.signal(number, signal.SIG_DFL)


def _pass_on(number: int, frame: object) -> None:
    if channel := current():
        with contextlib.suppress(OSError):
            channel.send(Preemption(*channel.key, signal.Signals(number).name))
