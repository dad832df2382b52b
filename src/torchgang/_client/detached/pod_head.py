"""A head in a pod. It shares no files with attached jobs, so it serves them its record."""

import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from torchgang._client.detached import head, mirror
from torchgang._records.record import Record
from torchgang._runtime.head import read_package

_PACKAGE_TIMEOUT = 600.0
_LAST_LOOK = 2.0  # for attached jobs, when the head is being evicted


def main(args: list[str]) -> None:
    """Run the job that the first connection sends. After its end, stay for those who ask for the record."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))  # a container's first process has no default
    settings = json.loads(os.environ.pop("TORCHGANG_HEAD"))
    listener = socket.create_server(settings["socket"], family=socket.AF_UNIX)
    listener.settimeout(_PACKAGE_TIMEOUT)
    try:
        first = listener.accept()[0]
    except TimeoutError:
        sys.exit("the caller has not sent the job")
    with first, first.makefile("rb") as stream:
        job, inputs = read_package(stream)
        record = Record(Path(settings["socket"]).with_name("jobs") / job.plan.id, job.for_owner.facts)
        record.update()
        first.sendall(b"taken\n")
    listener.settimeout(None)
    threading.Thread(target=mirror.serve, args=(listener, record), daemon=True).start()
    terminated = head.run(job, inputs, record)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    stay = settings["keep" if record.facts["sizes"] else "keep_unstarted"]
    time.sleep(_LAST_LOOK if terminated else stay)
    os._exit(0)
