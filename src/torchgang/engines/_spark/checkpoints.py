"""Checkpoints of a controller in the cluster that has no `checkpoint_dir`, and cannot reach the job's record.

They stay on its host, where the next stage's controller finds them. The newest of each series goes back.
"""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from torchgang._checkpoint.store import Checkpoints
from torchgang._protocol.events import CheckpointFile, Notice
from torchgang._protocol.frames import pieces
from torchgang._protocol.messages import KEPT_DAYS
from torchgang._protocol.series import is_internal
from torchgang._runtime.event_log import EventLog

_MOST_SENT = 256 << 20  # they must not cost the job its result


def name_for(job: str) -> str:
    """Name a job's folder, which lies in the temporary one."""
    return f"torchgang-checkpoints-{job}"


def prepare(job: str) -> str:
    """Return the folder, which the first save makes. What earlier jobs have left goes when it is old."""
    os.umask(0o077)
    for old in Path(tempfile.gettempdir()).glob(name_for("*")):
        with contextlib.suppress(OSError):
            if time.time() - old.lstat().st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(old)
    folder = os.path.join(tempfile.gettempdir(), name_for(job))
    if os.path.lexists(folder) and os.lstat(folder).st_uid != os.getuid():
        return tempfile.mkdtemp(prefix=name_for(job))  # loading runs pickle
    return folder


def send_back(job: str, checkpoints: Checkpoints, log: EventLog, is_last_stage: bool) -> None:
    def tell(text: str) -> None:
        log.publish(Notice(job, text))

    folder = Path(checkpoints.policy.location)
    room, stays = _MOST_SENT, False
    users_first = sorted(checkpoints.series(), key=is_internal)
    for found in filter(None, (checkpoints.newest(tell, series) for series in users_first)):
        files = sorted((folder / found.name).iterdir(), reverse=True)  # the manifest comes last
        if (size := sum(path.stat().st_size for path in files)) > room:
            stays = True
            continue
        room -= size
        for path in files:
            with path.open("rb") as file:
                for piece in pieces(file):
                    log.publish(CheckpointFile(job, f"{found.name}/{path.name}"), piece)
    if stays:
        tell(
            f"the job's checkpoints are too large to come back, and stay for {KEPT_DAYS} days on "
            f"{os.uname().nodename} in {folder}. Give a checkpoint_dir that the executors can reach"
        )
    elif is_last_stage:
        shutil.rmtree(folder, ignore_errors=True)
