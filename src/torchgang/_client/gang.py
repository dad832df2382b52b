"""`Gang`: what to run on, and how."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, ParamSpec, TypedDict, TypeVar, overload

from torchgang._client import config, launcher, planning
from torchgang._client.handle import JobHandle
from torchgang._client.job import Job
from torchgang._client.request import Held, JobRequest
from torchgang._client.targets import resolve
from torchgang._control.plans import LaunchOptions
from torchgang._spec.checks import Device
from torchgang._spec.errors import UsageError
from torchgang._spec.options import OPTIONS, Module
from torchgang._spec.status import State
from torchgang.engines import Engine

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from torchgang._tuning.results import Study

P = ParamSpec("P")
R = TypeVar("R")

Backend = Literal["gloo", "nccl", "auto", "rpc"]
Script = str | os.PathLike[str] | Module
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Argument = str | float | os.PathLike[str]


class JobWideOptions(TypedDict, total=False):
    backend: Backend | None
    max_restarts: int
    timeout: float | None
    grace_period: float
    env: Mapping[str, Argument] | None
    warm: bool | None
    code: Paths | Literal[False] | None
    outputs: Paths | None
    max_disruptions: int | None
    hang_timeout: float | None
    checkpoint_dir: str | os.PathLike[str] | None
    keep_checkpoints: int
    force_resume: bool
    detach: bool
    log_to: str | Sequence[str] | None
    map_location: Device | None


class _Options(JobWideOptions, total=False):
    workers: int | tuple[int, int]
    workers_per_node: int | None
    cpus_per_worker: float | None
    gpus_per_worker: float | None
    memory_per_worker: int | str | None


class _Default:
    """Tells an option that was left out, which a config file may set, from one that was given."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return repr(self._value)


_default: Callable[[object], Any] = _Default
_NONE, _NO, _ZERO, _ONE, _THREE, _THIRTY = map(_default, (None, False, 0, 1, 3, 30.0))


class _Blocks:
    """The open `with` blocks of a gang and its variants, and the jobs started in them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.depth = 0
        self.held: Held | None = None
        self.jobs: list[JobHandle] = []

    @contextlib.contextmanager
    def held_pool(self, engine: Engine) -> Iterator[Held | None]:
        """The blocks' own pool, if they have one. No block ends while it is in use."""
        with self.lock:
            if self.held is not None and not engine.shares_pool:
                yield self.held
                return
        yield None


class Gang:
    """Runs a function or a script as a gang of processes.

    Args:
        workers: The number of processes, or (fewest, most) for a job that goes on when nodes come and go.
        on: An engine, or its name. Default: "local".
        workers_per_node: How workers are grouped into nodes. Default: as the engine sees fit.
        cpus_per_worker: Sets each worker's thread count. Fractions are allowed.
        gpus_per_worker: A whole number, or a fraction to share a GPU. Default: nothing is assigned.
        memory_per_worker: Bytes, or a size such as "4GiB". Only schedulers and Docker enforce it.
        backend: If given, the process group, or with "rpc" the RPC agent, exists before the target starts.
        max_restarts: How often all workers start again after a failure.
        timeout: Seconds for the whole job.
        grace_period: Seconds from a stop or a preemption notice to SIGKILL.
        env: Variables for the workers. Their values are never logged or recorded.
        warm: Fork workers from a process that has imported torch. Default: for functions only.
        code: The files and folders that travel to other machines, or False for none. Default: the
            project and the caller's own modules, less what git ignores.
        outputs: New files on other machines that come back to the working folder, by path or pattern.
            Default: all of rank 0's node come back to the job's record.
        max_disruptions: How often the job starts again after a lost or preempted node. Default: 20 with
            `max_restarts`, `checkpoint_dir` or a range of workers, else 0.
        hang_timeout: Seconds that ranks may wait in a collective before the attempt fails.
        checkpoint_dir: A folder or an fsspec URL for `save_checkpoint`. A job that finds its own
            checkpoints there resumes. Default: with the job's record.
        keep_checkpoints: So many of the newest are kept.
        force_resume: Resume even if the checkpoints are those of another target or other arguments.
        detach: A submitted job outlives the caller. `tg.attach` finds it again.
        log_to: Where reports, plain arguments and the outcome go too: "mlflow", "mlflow:EXPERIMENT",
            "tensorboard" (the folder `runs`), "tensorboard:FOLDER", or a list of those.
        map_location: The device for the tensors of a result, such as "cpu". Default: the GPU that they
            were on if the caller has it, else the CPU.
        profile: A named set of these options in a config file. That may hold other defaults too.
    """

    __module__ = "torchgang"

    def __init__(
        self,
        workers: int | tuple[int, int] = _ONE,
        *,
        on: str | Engine | None = None,
        workers_per_node: int | None = _NONE,
        cpus_per_worker: float | None = _NONE,
        gpus_per_worker: float | None = _NONE,
        memory_per_worker: int | str | None = _NONE,
        backend: Backend | None = _NONE,
        max_restarts: int = _ZERO,
        timeout: float | None = _NONE,
        grace_period: float = _THIRTY,
        env: Mapping[str, Argument] | None = _NONE,
        warm: bool | None = _NONE,
        code: Paths | Literal[False] | None = _NONE,
        outputs: Paths | None = _NONE,
        max_disruptions: int | None = _NONE,
        hang_timeout: float | None = _NONE,
        checkpoint_dir: str | os.PathLike[str] | None = _NONE,
        keep_checkpoints: int = _THREE,
        force_resume: bool = _NO,
        detach: bool = _NO,
        log_to: str | Sequence[str] | None = _NONE,
        map_location: Device | None = _NONE,
        profile: str | None = None,
        **unknown: NoReturn,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in OPTIONS}
        given = {name: value for name, value in given.items() if not isinstance(value, _Default)}
        settings = config.load(profile)
        self._options = settings.job_options({**given, **unknown})
        self._engine = settings.engine(on)
        self._blocks = _Blocks()

    def __repr__(self) -> str:
        return f"<Gang of {self._options.workers} on {self._engine!r}>"

    def options(self, **changes: Unpack[_Options]) -> Gang:
        """A gang on the same machines, with these options in the place of this gang's."""
        if "on" in changes:
            raise UsageError("options() keeps the machines, so it takes no `on`. Make a new Gang.")
        variant = copy.copy(self)
        variant._options = self._options.updated(changes)
        return variant

    @overload
    def run(self, target: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def run(self, target: Script, /, *args: Argument) -> None: ...
    def run(self, target: object, /, *args: Any, **kwargs: Any) -> Any:
        """Run the target on every worker, and return rank 0's value. All arguments are the target's."""
        if self._options.detach:
            raise UsageError("run() waits for its job, so it does not go with detach=True. Use submit().")
        return self._launch(target, args, kwargs, returning=1).take_result()

    @overload
    def submit(self, target: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Job[R]: ...
    @overload
    def submit(self, target: Script, /, *args: Argument) -> Job[None]: ...
    def submit(self, target: object, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Start the target and return at once. The job keeps every rank's value."""
        job = self._launch(target, args, kwargs, returning=self._options.workers)
        with self._blocks.lock:
            if self._blocks.depth and not self._options.detach:
                self._blocks.jobs = [*filter(_is_unfinished, self._blocks.jobs), job]
        return Job(job)

    def tune(
        self,
        target: Callable[..., Any] | Script,
        space: Mapping[str, Any],
        /,
        *,
        minimize: str | Literal[True] | None = None,
        maximize: str | Literal[True] | None = None,
        trials: int | None = None,
        timeout: float | None = None,
        parallel: int | None = None,
        sampler: Literal["tpe", "random", "grid"] | Any = "tpe",
        pruner: Literal["median", "asha", "hyperband"] | Any = None,
        seed: int | None = None,
        fixed: Mapping[str, Any] | None = None,
        args: Sequence[Argument] = (),
        pattern: str | None = None,
        local_rank_flag: Literal["--local-rank", "--local_rank"] | None = None,
        storage: str | os.PathLike[str] | Any = None,
        name: str | None = None,
        show: Literal["table", "output", "nothing"] = "table",
    ) -> Study:
        """Search for the best parameters. Every trial is a job with this gang's options.

        Args:
            target: A function, which gets the parameters by keyword, or a script.
            space: For each parameter, a list, a range, `tg.uniform` and its like, or an Optuna distribution.
            minimize: The metric's name: a key of the returned dict, a name in `tg.report`, or one that a
                script prints. A returned number is always the metric, and True will do for that.
            maximize: The same, where more is better.
            trials: How many, with those in `storage`. Default: all of a grid, or until `timeout`.
            timeout: Seconds for the whole search. The gang's own `timeout` is for each trial.
            parallel: The most trials at a time. Default: as many as fit.
            sampler: "tpe", "random", "grid", or an Optuna sampler.
            pruner: What stops poor trials early: "median", "asha", "hyperband", or an Optuna pruner.
            seed: For the sampler.
            fixed: The target's other arguments.
            args: A script's arguments, in which `{name}` stands for a parameter.
            pattern: A regular expression whose group is the metric, for a script's output.
            local_rank_flag: Passed to a script that was written for `torch.distributed.launch`.
            storage: A folder, or an Optuna storage or its URL. A search that is found there goes on.
            name: The study's name in that storage.
            show: A live table, the workers' output, or nothing.
        """
        given = {key: value for key, value in locals().items() if key != "self"}
        from torchgang._tuning import search

        return search.run(self._engine, self._options, self._blocks.held, search.Request(**given))

    def dry_run(self) -> str:
        """The batch script, manifest or commands that a job would be started with, without secrets."""
        return launcher.describe(self._engine, self._options)

    def __enter__(self) -> Gang:
        """Hold the machines, and their fork servers, however long they are idle."""
        nodes = planning.find_nodes(self._engine, self._options)
        blocks = self._blocks
        with blocks.lock:
            if not blocks.depth:
                blocks.held = Held(launcher.borrow(self._engine), nodes)
                blocks.held.pool.hold(+1)
            blocks.depth += 1
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Wait for the jobs that were submitted in the block or, after an exception, cancel them."""
        blocks = self._blocks
        with blocks.lock:
            blocks.depth -= 1
            if blocks.depth or blocks.held is None:
                return
            held, jobs, blocks.jobs, blocks.held = blocks.held.pool, blocks.jobs, [], None
        # The pool itself stays until the jobs on it are done.
        held.hold(-1)
        freed = None if self._engine.shares_pool else held.retire()
        try:
            for job in jobs if error is None else ():
                job.wait()
        finally:
            for job in jobs:
                job.stop()
            for job in jobs:
                job.cancel()
            if freed:
                freed.wait(10)  # not for ever: another thread's `run` may still use it

    def _launch(
        self, target: object, args: tuple[Any, ...], kwargs: dict[str, Any], returning: int
    ) -> JobHandle:
        resolved = resolve.resolve(target, args, kwargs, self._options, self._engine.remote)
        with self._blocks.held_pool(self._engine) as held:
            request = JobRequest(self._engine, self._options, resolved, LaunchOptions(returning), held=held)
            return launcher.submit(request)


def _is_unfinished(job: JobHandle) -> bool:
    return job.status().state in (State.PENDING, State.RUNNING)
