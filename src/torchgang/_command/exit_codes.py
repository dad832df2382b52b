"""Turning a command's errors into its exit code."""

import os
import signal
from collections.abc import Callable

from torchgang._spec.errors import Error, UsageError, say


def with_exit_code(command: Callable[[], int]) -> int:
    try:
        return command()
    except Error as error:
        say(error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains when it flushes at exit
        return 128 + signal.SIGPIPE
