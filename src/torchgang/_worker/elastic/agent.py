"""Runs torch's own elastic agent, as the only worker of a job, whose supervisor cleans up after it."""

import contextlib
import os
import sys
import tempfile
import threading
from dataclasses import replace
from typing import Any

from torchgang._os import descriptors
from torchgang._os.processes import BOOT, describe_exit
from torchgang._protocol.messages import Failed, Failure, ProtocolError, decode
from torchgang._worker.elastic import link

_SPEAK_AFTER = 1.5


def run_agent(
    flags: dict[str, Any], kind: str, name: str, args: list[str], waiting: str | None, relay: Any
) -> list[Failure]:
    """Returns the failures of this node's workers, in the order in which they happened.

    `relay` serves their checkpoints.
    """
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = run.parse_args(["script"])
    vars(options).update(flags)
    with tempfile.TemporaryDirectory(prefix="torchgang-", dir=descriptors.place_for_sockets()) as reports:
        if kind == "executable":
            command = [name, *args]
        else:
            options.module = options.run_path = options.no_python = False
            command = [BOOT, "elastic-worker", reports, kind, name, *args]
        options.training_script, *options.training_script_args = command
        _watch_starts(reports, waiting, relay)
        try:
            run.run(options)
            relay.close(succeeded=True)
        except ChildFailedError as error:
            return _failures(reports, {rank: failure.exitcode for rank, failure in error.failures.items()})
        finally:
            relay.close()
    return []


def _watch_starts(reports: str, waiting: str | None, relay: Any) -> None:
    """Say what the node waits for if no worker starts soon, and forget earlier attempts when one does."""
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

    notice = threading.Timer(_SPEAK_AFTER, print, [waiting], {"file": sys.stderr})
    notice.daemon = True
    if waiting:
        notice.start()
    original = LocalElasticAgent._start_workers

    def start_workers(agent: Any, worker_group: Any) -> Any:
        notice.cancel()
        for name in os.listdir(reports):
            os.unlink(os.path.join(reports, name))
        workers = worker_group.workers[0].world_size
        # Only the static back end keeps its store, and only there do all nodes count alike.
        spec, restarts = worker_group.spec, 0
        if spec.rdzv_handler.get_backend() == "static":
            restarts = spec.max_restarts - agent._remaining_restarts
        relay.begin(link.address(reports), worker_group.store, worker_group.group_rank, workers, restarts)
        return original(agent, worker_group)

    LocalElasticAgent._start_workers = start_workers


def _failures(reports: str, exit_codes: dict[int, int]) -> list[Failure]:
    found: dict[int | None, Failure] = {}
    for name in sorted(os.listdir(reports)):
        with contextlib.suppress(ProtocolError, OSError), open(os.path.join(reports, name), "rb") as file:
            if isinstance(report := decode(file.read()), Failed):
                found[report.failure.rank] = report.failure
    for rank, code in exit_codes.items():
        failure = Failure("signal" if code < 0 else "exit", describe_exit(code), rank, exit_code=code)
        # Torch's agent ends the other ranks with SIGTERM, and lists them too.
        found.setdefault(rank, replace(failure, secondary=code == -15 and len(exit_codes) > 1))
    return list(found.values())
