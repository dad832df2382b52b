"""A worker's life: run the target, say how it went, leave."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from torchgang._protocol.messages import EXCEPTION, Assignment, Failed, Finished, UsesCuda
from torchgang._worker import checkpoints, failures, gpu, group, imports, shutdown, stops, watch
from torchgang._worker.channel import Channel, receive_assignment
from torchgang._worker.patches import pytorch
from torchgang._worker.targets import links, scripts, warm

# A rank that leaves at once closes sockets that its peers may still be setting up or reading.
# A fresh interpreter hides that behind its slow shutdown. The wait is bounded, so that a peer
# that waits for this rank in vain gets its error.
_LINGER = 1.0


def main(args: list[str]) -> None:
    fd = int(args[0])
    _run(channel := Channel(fd, receive_assignment(fd)))
    _keep_serving(channel)
    # A thread of gloo's that frees a tensor while Python shuts down aborts the process.
    if channel.assignment.program.kind == "function" and _in_a_group():
        _leave(channel)


def run_warm(assignment: Assignment, fd: int, env: Mapping[str, str]) -> NoReturn:
    warm.freshen(env)
    channel = Channel(fd, assignment)
    _run(channel)
    _keep_serving(channel)
    _leave(channel)


def _leave(channel: Channel) -> NoReturn:
    shutdown.wind_down(wait_for_threads=True)
    if channel.mine:
        channel.send(Finished(*channel.key, channel.rank))
        if _in_a_group():
            channel.wait_for_release(_LINGER)
    os._exit(0)


def _in_a_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _keep_serving(channel: Channel) -> None:
    """With RPC, others may call a worker whose target has returned, until they have finished too."""
    if channel.mine and channel.assignment.program.backend == "rpc":
        channel.send(Finished(*channel.key, channel.rank))
        channel.wait_for_release(None)
        shutdown.wind_down(wait_for_threads=False)
        os._exit(0)


def _set_up_torch(channel: Channel) -> None:
    def tell_supervisor() -> None:
        if channel.mine:
            channel.send(UsesCuda(*channel.key))

    group.set_defaults(channel.assignment.worker.group_timeout)
    gpu.when_started(tell_supervisor)


def _run_target(channel: Channel) -> None:
    assignment, program = channel.assignment, channel.assignment.program
    if program.linked:
        links.guard(program)
    if program.kind == "function":
        imports.use_path([*program.sys_path, *sys.path])
        from torchgang._worker.targets import functions  # needs cloudpickle, which the path may supply

        functions.run(channel)
        return
    os.close(assignment.payload_fd)
    scripts.prepare(program.kind, program.name, assignment.worker.args, program.sys_path)
    if program.backend:
        group.join_group(program.backend)
    scripts.run(program.kind, program.name)
    gpu.synchronize()


def _run(channel: Channel) -> None:
    """Returns only if the target has ended well."""
    assignment = channel.assignment
    shutdown.mark_start()
    faulthandler.enable(file=2)
    channel.listen([stops.hear, checkpoints.hear, watch.Watcher(channel).hear])
    pytorch.install(store_port=os.environ.get("MASTER_PORT") if "RANK" in assignment.worker.env else None)
    imports.when_imported("torch", lambda: _set_up_torch(channel))
    try:
        try:
            _run_target(channel)
        except SystemExit as error:
            if failures.exit_code(error) == 0 and channel.mine:
                gpu.synchronize()
            raise
        stops.tell_count(returned=True)
        return
    except BaseException as error:
        if channel.mine:
            stops.ignore_further_notices()
        if failures.exit_code(error) == 0:
            stops.tell_count(returned=False)
            return
        if not channel.mine:
            failures.leave_as_python_would(error)
        code = failures.exit_code(error)
        # First of all, because peers fail as soon as this process lets go of its sockets.
        with contextlib.suppress(OSError):
            channel.send(
                Failed(assignment.job, assignment.attempt, failures.describe(error, assignment.worker.rank))
            )
            failures.send_exception(error, channel.writer(EXCEPTION))
        failures.call_users_hook(error)
    shutdown.wind_down(wait_for_threads=False)
    os._exit(code)
