"""The head of a job over Spark Connect, which its first task starts.

That task writes the job's package to its input, and a line with a node's number and the reason if its
own agent cannot start. The end of the input ends it. It prints a line of JSON that says where agents
can dial, and then the job's event log.
"""

import contextlib
import io
import json
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchgang._control.restarts import DISRUPTIONS
from torchgang._os import network
from torchgang._protocol.tls_listener import TlsListener
from torchgang._runtime import head
from torchgang._runtime.event_log import EventLog
from torchgang._runtime.loop import ControlLoop
from torchgang._runtime.placement import Timeouts
from torchgang._spec.errors import UsageError
from torchgang.engines import NodeRequest, Pool, Release
from torchgang.engines._spark import checkpoints


@dataclass(frozen=True)
class InTask(head.Site):
    identity: str = field(repr=False)
    ports: Sequence[int] | None
    timeouts: Timeouts
    requests: list[NodeRequest] = field(default_factory=list)

    def sees(self, path: str) -> bool:
        return False

    def open(self) -> Pool:
        return ControlLoop(self._place, self.timeouts)

    def _place(self, requests: Sequence[NodeRequest]) -> list[Release]:
        if self.requests:
            raise OSError("one was lost, and this engine cannot replace it")
        self.requests.extend(requests)
        try:
            listener = TlsListener(self.identity, self.ports, [request.fill for request in requests])
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        # Past the log's buffer, which holds no more than a notice so far.
        os.write(
            1, json.dumps({"hosts": list(network.own_addresses()), "port": listener.port}).encode() + b"\n"
        )
        return [lambda lost: "its agent ended"] * len(requests)


def main(args: list[str]) -> None:
    package, inputs = head.read_package(sys.stdin.buffer)
    plan, site, output = package.plan, package.site, io.BufferedWriter(io.FileIO(1, "w"), 1 << 16)
    assert isinstance(site, InTask)
    pool, log = site.open(), EventLog(output)

    def follow_task() -> None:
        for line in sys.stdin.buffer:
            number, _, reason = line.decode().strip().partition(" ")
            site.requests[int(number)].give_up(reason)
        inputs.checkpoints.release()
        os._exit(1)

    try:
        head.start(plan, inputs, pool, log, plan.options.checkpoint_dir or checkpoints.prepare(plan.id))
    except UsageError as error:
        sys.exit(str(error).rstrip("."))
    threading.Thread(target=follow_task, daemon=True).start()
    pool.retire().wait()
    if not plan.options.checkpoint_dir:
        disrupted = log.outcome and log.outcome.reports and log.outcome.reports[0].failure.kind in DISRUPTIONS
        with contextlib.suppress(OSError):
            checkpoints.send_back(plan.id, inputs.checkpoints, log, is_last_stage=not disrupted)
        output.flush()
    os._exit(0)
