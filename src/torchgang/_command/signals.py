"""What signals do to a command's job."""

import _thread
import contextlib
import os
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from torchgang._client.handle import JobHandle
from torchgang._command.exit_codes import Signalled
from torchgang._os.sync import SafeEvent
from torchgang._records import results
from torchgang._spec.options import STOP_SIGNALS


def supervise(names: str, start: Callable[[], JobHandle]) -> JobHandle:
    """Start a job and wait for its success. Raises `Signalled` after one of the named signals.

    A signal interrupts the start, which may take long. Later it is passed on, and a second Ctrl-C kills.
    """
    numbers, received, started = _parse(names), list[signal.Signals](), SafeEvent()

    def interrupt_start(number: int, frame: object) -> None:
        received.append(signal.Signals(number))
        if len(received) == 1 or number == signal.SIGINT:  # only Ctrl-C cuts the tidying up short
            raise _until_it_lands(Signalled(received[0]), number, received, started)

    def pass_on(number: int, frame: object) -> None:
        again = number == signal.SIGINT and signal.SIGINT in received
        received.append(signal.Signals(number))
        job.stop("SIGKILL" if again else received[0].name)

    with _handling(numbers, interrupt_start):
        try:
            job = start()
        except Exception as error:
            if received:  # a library has made an error of its own of the interrupt
                raise Signalled(received[0]) from error
            raise
        finally:
            started.set()
        for number in numbers:  # this also replaces the handler that pyspark sets as it starts
            signal.signal(number, pass_on)
        if received:  # a library has swallowed the interrupt
            job.stop(received[0].name)
        job.wait()
    if received:
        raise Signalled(received[0])
    results.raise_unless_succeeded(job.record, load_cause=False)
    return job


def _until_it_lands(
    interrupt: Signalled, number: int, received: list[signal.Signals], over: SafeEvent
) -> Signalled:
    """Python drops an error that is raised in a fork's hook or a finalizer. Then the signal is sent again."""
    alive = weakref.ref(interrupt)

    def watch() -> None:
        while not over.wait(0.2):
            if alive() is None:
                received.clear()
                os.kill(os.getpid(), number)
                return

    _thread.start_new_thread(watch, ())  # `threading` takes locks that the interrupted code may hold
    return interrupt


def interrupting() -> contextlib.AbstractContextManager[None]:
    """Make each stop signal act as Ctrl-C does, unless it is ignored, as under nohup."""

    def interrupt(number: int, frame: object) -> NoReturn:
        raise Signalled(number)

    heeded = [number for number in _parse(STOP_SIGNALS) if signal.getsignal(number) != signal.SIG_IGN]
    return _handling(heeded, interrupt)


def _parse(names: str) -> list[signal.Signals]:
    return [signal.Signals[name] for name in map(str.strip, names.split(",")) if name]


@contextlib.contextmanager
def _handling(numbers: Iterable[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)
