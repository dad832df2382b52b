"""What a trial's workers run, and the calls that its function may make."""

import contextlib
import datetime
import inspect
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torchgang._spec.checks import refuse
from torchgang._worker import metrics
from torchgang._worker.checkpoints import api
from torchgang._worker.context import context
from torchgang.compat.ray_tune._analysis import number_in

CHECKPOINT = "_checkpoint"  # in a report: the name of the checkpoint that was saved since the last one
UNNAMED = "_metric"
_METADATA = ".tune_metadata"  # in a checkpoint: how far the trial had come
Files = dict[str, bytes]


def takes_checkpoint(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind({}, checkpoint_dir=None)
    except TypeError:
        return False
    return True


@dataclass
class Session:
    group: tuple[str, float] | None  # its backend and its timeout
    restore: Files | None = field(default=None, repr=False)
    limits: Mapping[str, float] = field(default_factory=dict)  # the caller stops a trial that reaches one
    gates: str | None = None  # a folder with a named pipe for each rank, which lets it past a report
    trial_id: str = ""
    name: str = ""
    folder: str = ""
    iteration: int = 0
    seconds: float = 0.0
    unreported: str | None = None


_session: Session | None = None
_latest = 0.0


def work(function: Callable[..., Any], config: dict[str, Any], session: Session) -> None:
    global _session, _latest
    me = context()
    session.folder = os.path.abspath(session.folder)
    own = os.path.join(session.folder, f"worker_{me.rank}" if session.group else "")
    os.makedirs(own, exist_ok=True)
    os.chdir(own)
    if session.group:
        _join(*session.group)
    if saved := me.attempt and api.load_checkpoint():
        session.restore = saved["files"]
    with contextlib.suppress(KeyError, ValueError):  # a folder from elsewhere has none of ours
        reached = json.loads((session.restore or {})[_METADATA])
        session.iteration, session.seconds = reached["iteration"], reached["seconds"]
    _session, _latest = session, time.monotonic()
    with contextlib.ExitStack() as stack:
        restored = None
        if session.restore is not None:
            unpack(session.restore, Path(restored := stack.enter_context(tempfile.TemporaryDirectory())))
        value = function(config, checkpoint_dir=restored) if takes_checkpoint(function) else function(config)
        if not inspect.isgenerator(value):
            value = [] if value is None else [value]
        for result in value:
            if isinstance(result, dict):
                report(**result)
            else:
                report(result)
    if session.unreported:
        metrics.send({CHECKPOINT: session.unreported}, returned=True)


def _join(backend: str, timeout: float) -> None:
    """Join the process group. As in Ray, a worker sees its own GPUs alone."""
    import torch.distributed as dist

    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        visible, me = gpus.split(","), context()
        first, count = int(me.device.partition(":")[2]), max(1, len(visible) // me.local_world_size)
        os.environ.update(
            CUDA_VISIBLE_DEVICES=",".join(visible[first : first + count]), TORCHGANG_DEVICE="cuda:0"
        )
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))


def report(_metric: Any = None, **kwargs: Any) -> None:
    """Send rank 0's values. No rank waits for another, but the trial goes no further than its `stop`."""
    global _latest
    if _session is None:
        return
    took, _latest = time.monotonic() - _latest, time.monotonic()
    _session.iteration += 1
    _session.seconds += took
    values = {**kwargs, **({} if _metric is None else {UNNAMED: _metric})}
    own = {
        "training_iteration": _session.iteration,
        "time_this_iter_s": took,
        "time_total_s": _session.seconds,
    }
    saved, _session.unreported = {CHECKPOINT: _session.unreported} if _session.unreported else {}, None
    if context().rank == 0:
        result = json.loads(json.dumps({**own, **values, **saved}, default=_plain, skipkeys=True))
        reached = ((number_in(result, name), limit) for name, limit in _session.limits.items())
        last = not _session.gates and (
            result.get("done") or any(value is not None and value >= limit for value, limit in reached)
        )
        with _unwinding_at_a_stop(last):
            metrics.send(result)
            if last:
                threading.Event().wait()  # or later steps would overwrite the files of the last result
    if _session.gates:
        with _unwinding_at_a_stop(True), open(f"{_session.gates}/{context().rank}", "r+b", 0) as gate:
            gate.read(1)
        _latest = time.monotonic()


@contextlib.contextmanager
def _unwinding_at_a_stop(waits: bool) -> Iterator[None]:
    """As in Ray, a function that is stopped in its report leaves through its `finally` blocks."""

    def leave(*_: object) -> NoReturn:
        sys.exit(0)

    if not waits or threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


@contextlib.contextmanager
def distributed_checkpoint_dir(step: int, disable: bool = False) -> Iterator[str]:
    """What rank 0 writes into the folder is the checkpoint. The other ranks' folders are thrown away."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder
        if _session is not None and not disable and context().rank == 0:
            name = (
                f"checkpoint_{step:06}" if isinstance(step, int) else f"checkpoint_{step}".replace("/", "_")
            )
            reached = {"iteration": _session.iteration + 1, "seconds": _session.seconds}
            files = {**pack(Path(folder)), _METADATA: json.dumps(reached).encode()}
            if api.save_checkpoint({"name": name, "files": files}):
                _session.unreported = name


def checkpoint_dir(step: int) -> contextlib.AbstractContextManager[str]:
    return distributed_checkpoint_dir(step)


def pack(folder: Path) -> Files:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_checkpoint(path: str) -> Files | None:
    """From its folder, or a file in that. None if it is empty."""
    if not os.path.exists(path):
        refuse("restore", path, "there is no such checkpoint")
    return pack(Path(path) if os.path.isdir(path) else Path(path).parent) or None


def unpack(files: Files, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def is_distributed_trainable() -> bool:
    return _session is not None and _session.group is not None


def get_trial_dir() -> str | None:
    return None if _session is None else _session.folder + os.sep


def get_trial_id() -> str | None:
    return None if _session is None else _session.trial_id


def get_trial_name() -> str | None:
    return None if _session is None else _session.name
