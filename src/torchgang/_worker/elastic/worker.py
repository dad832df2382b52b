"""The entry of a worker that torch's own elastic agent starts: `REPORTS KIND NAME ARGS...`."""

import contextlib
import faulthandler
import io
import os
import sys
import time

from torchgang._protocol.messages import Failed, encode
from torchgang._worker import auto_resume, failures, shutdown
from torchgang._worker.checkpoints import requests
from torchgang._worker.elastic.link import RelayLink
from torchgang._worker.patches import pytorch
from torchgang._worker.targets import scripts


def main(args: list[str]) -> None:
    reports, kind, name, *script_args = args
    pid, rank = os.getpid(), int(os.environ["RANK"])
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    shutdown.mark_start()
    requests.relay = RelayLink(reports, rank, attempt, requests.handle)
    faulthandler.enable(file=2)
    pytorch.install(store_port=os.environ["MASTER_PORT"])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # These ranks share their descriptors, so only whole lines keep them apart.
            stream.reconfigure(write_through=False, line_buffering=True)
    try:
        scripts.prepare(kind, name, script_args)
        with auto_resume.if_wanted():
            scripts.run(kind, name)
        shutdown.check_end()
    except BaseException as error:
        if failures.exit_code(error) == 0:
            return
        if os.getpid() != pid:
            failures.print_as_python_would(error)
            shutdown.leave(failures.exit_code(error))
        report = Failed("", attempt, failures.describe(error, rank))
        with contextlib.suppress(OSError), open(f"{reports}/{time.monotonic_ns():020}-{rank}", "wb") as file:
            file.write(encode(report))
        failures.call_users_hook(error)
        shutdown.leave(failures.exit_code(error))
