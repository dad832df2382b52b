"""What a trial runs, and the calls that its function may make."""

from __future__ import annotations

import contextlib
import datetime
import functools
import inspect
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torchgang._errors import UsageError, warn
from torchgang._spec import JobOptions
from torchgang._worker import checkpoints, metrics
from torchgang._worker.context import context

CHECKPOINT = "_checkpoint"  # in a report: the name of the checkpoint that was saved since the last one
UNNAMED = "_metric"
Files = dict[str, bytes]


class Trainable:
    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[JobOptions]
    _group: ClassVar[tuple[str, float]]  # its backend and its timeout


def DistributedTrainableCreator(
    func: Callable[..., Any],
    num_workers: int = 1,
    num_cpus_per_worker: float = 1,
    num_gpus_per_worker: float = 0,
    num_workers_per_host: int | None = None,
    backend: str = "gloo",
    timeout_s: float = 1800,
    use_gpu: bool | None = None,
) -> type[Trainable]:
    """For `run`: each trial is `num_workers` processes, whose process group exists before `func` starts."""
    if use_gpu:
        raise DeprecationWarning("use_gpu is no longer taken. Give num_gpus_per_worker=1.")
    if not callable(func) or not takes_checkpoint(func):
        raise UsageError("The training function must look like `def train(config, checkpoint_dir=None)`.")
    options = JobOptions(num_workers, num_workers_per_host, num_cpus_per_worker or None, num_gpus_per_worker)
    if num_workers % (num_workers_per_host or 1):
        raise UsageError(
            f"num_workers={num_workers} is no multiple of num_workers_per_host={num_workers_per_host}."
        )
    if num_gpus_per_worker > 1:
        warn(advice_on_gpus(options))
    members = {"_function": staticmethod(func), "_options": options, "_group": (backend, timeout_s)}
    return type("WrappedDistributedTorchTrainable", (Trainable,), members)


def advice_on_gpus(options: JobOptions) -> str:
    workers, each = options.workers, int(options.gpus_per_worker or 0)
    return (
        f"num_workers={workers} with num_gpus_per_worker={each} asks for {workers * each} GPUs in each "
        "trial. One worker is one process, and DDP wants one process a GPU. "
        f"For {each} GPUs, write num_workers={each}, num_gpus_per_worker=1."
    )


def takes_checkpoint(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind({}, checkpoint_dir=None)
    except TypeError:
        return False
    return True


def with_parameters(trainable: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
    if isinstance(trainable, type) and issubclass(trainable, Trainable):
        bound = functools.partial(trainable._function, **kwargs)
        return type(trainable.__name__, (trainable,), {"_function": staticmethod(bound)})
    return functools.partial(trainable, **kwargs)


@dataclass
class Session:
    trial_id: str
    name: str
    folder: str
    group: tuple[str, float] | None
    restore: Files | None = field(default=None, repr=False)
    iteration: int = 0
    seconds: float = 0.0
    unreported: str | None = None


_session: Session | None = None
_latest = 0.0


def work(function: Callable[..., Any], config: dict[str, Any], session: Session) -> None:
    global _session, _latest
    me = context()
    session.folder = os.path.abspath(session.folder)
    os.makedirs(
        own := os.path.join(session.folder, f"worker_{me.rank}" if session.group else ""), exist_ok=True
    )
    os.chdir(own)
    if session.group:
        _join(*session.group)
    if saved := me.attempt and checkpoints.load_checkpoint():
        session.restore, session.iteration, session.seconds = (
            saved["files"],
            saved["iteration"],
            saved["seconds"],
        )
    _session, _latest = session, time.monotonic()
    with contextlib.ExitStack() as stack:
        restored = None
        if session.restore is not None:
            unpack(session.restore, Path(restored := stack.enter_context(tempfile.TemporaryDirectory())))
        value = function(config, checkpoint_dir=restored) if takes_checkpoint(function) else function(config)
        for result in value if inspect.isgenerator(value) else () if value is None else [value]:
            report(**result) if isinstance(result, dict) else report(result)
    if session.unreported:
        metrics.send({CHECKPOINT: session.unreported}, returned=True)


def _join(backend: str, timeout: float) -> None:
    """As in Ray, a worker sees its own GPUs alone."""
    import torch.distributed as dist

    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        visible, me = gpus.split(","), context()
        first, count = int(me.device.partition(":")[2]), max(1, len(visible) // me.local_world_size)
        os.environ.update(
            CUDA_VISIBLE_DEVICES=",".join(visible[first : first + count]), TORCHGANG_DEVICE="cuda:0"
        )
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))


def report(_metric: Any = None, **kwargs: Any) -> None:
    """Rank 0's count. No rank waits for another."""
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
        metrics.send(json.loads(json.dumps({**own, **values, **saved}, default=_plain, skipkeys=True)))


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
            state = {"name": name, "iteration": _session.iteration + 1, "seconds": _session.seconds}
            if checkpoints.save_checkpoint({**state, "files": pack(Path(folder))}):
                _session.unreported = name


def checkpoint_dir(step: int) -> contextlib.AbstractContextManager[str]:
    return distributed_checkpoint_dir(step)


def pack(folder: Path) -> Files:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
