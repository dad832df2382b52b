"""Turning a fork of the supervisor into a worker, warm or fresh."""

from __future__ import annotations

import contextlib
import os
import signal
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from torchgang._os import process_tree
from torchgang._os.processes import command
from torchgang._protocol.messages import Assignment
from torchgang._worker import entry, inherited

_MOST_SHOWN = 512  # arguments, and letters of each


@dataclass(frozen=True)
class Launch:
    assignment: Assignment
    env: Mapping[str, str]
    stdout: int
    stderr: int
    channel: int
    library_fds: set[int]  # opened by the fork server's imports, and so to be kept
    warm: bool


def start_worker(launch: Launch) -> int:
    supervisor = os.getpid()
    # Until it has reset them, the child must not run the supervisor's signal handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if pid := os.fork():
            return pid
        try:
            _become_worker(launch, supervisor)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _become_worker(launch: Launch, supervisor: int) -> NoReturn:
    program, worker = launch.assignment.program, launch.assignment.worker
    os.setsid()
    process_tree.die_with(supervisor)
    os.dup2(launch.stdout, 1)
    os.dup2(launch.stderr, 2)
    own = {
        launch.channel,
        launch.assignment.payload_fd,
        launch.assignment.pulse_fd,
        launch.assignment.dump_fd,
    }
    if program.kind == "executable":
        own = set()
    signal.set_wakeup_fd(-1)
    for fd in process_tree.open_descriptors() - launch.library_fds - own - {0, 1, 2}:
        os.close(fd)
    for number in (
        signal.SIGCHLD,
        signal.SIGTERM,
        signal.SIGHUP,
        signal.SIGQUIT,
        signal.SIGINT,
        signal.SIGUSR1,
    ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.chdir(program.cwd)
    inherited.apply(program)
    if error_file := worker.env.get("TORCHELASTIC_ERROR_FILE"):
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(error_file), exist_ok=True)
    if launch.warm:
        entry.run_warm(launch.assignment, launch.channel, launch.env)

    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    for fd in own:
        os.set_inheritable(fd, True)
    arguments = [program.name, *worker.args]
    if program.kind != "executable":
        # The entry takes its orders from the channel. The rest is there for `ps` and `pgrep`.
        shown = (text[:_MOST_SHOWN] for text in arguments[:_MOST_SHOWN])
        arguments = command("worker", launch.channel, *shown, python=program.python)
    try:
        os.execvpe(arguments[0], arguments, launch.env)
    except OSError as error:
        os.write(2, os.fsencode(f"torchgang: cannot run {arguments[0]}: {error.strerror}\n"))
        os._exit(127)
