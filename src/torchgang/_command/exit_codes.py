"""Turning the way that a command ends into its exit code."""

import os
import signal
from collections.abc import Callable

from torchgang._spec.errors import Error, UsageError, say


class Signalled(KeyboardInterrupt):
    """A signal has ended the command. Code that tidies up after Ctrl-C does so after any other too."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def with_exit_code(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except Error as error:
        say(error)
        return 2 if isinstance(error, UsageError) else 1
    except Signalled as stop:
        say(f"stopped by {stop.signal.name}")
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains when it flushes at exit
        return 128 + signal.SIGPIPE
