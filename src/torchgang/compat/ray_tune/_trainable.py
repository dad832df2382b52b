"""`DistributedTrainableCreator`, and the class that it returns."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torchgang._spec.errors import UsageError, warn
from torchgang._spec.options import JobOptions
from torchgang.compat.ray_tune._session import takes_checkpoint


class Trainable:
    """`run` takes the class. An instance is one trial on this machine, which `train` steps by hand."""

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[JobOptions]
    _group: ClassVar[tuple[str, float]]  # its backend and its timeout

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        from torchgang.compat.ray_tune._stepping import Stepper

        self._stepper = Stepper(type(self)._function, self._options, self._group, config or {})
        trial = self._stepper.trial
        self.config, self.logdir, self.trial_id = trial.config, trial.logdir, trial.trial_id

    @property
    def iteration(self) -> int:
        return int(self._stepper.trial.last_result.get("training_iteration", 0))

    training_iteration = iteration

    def train(self) -> dict[str, Any]:
        """Run to the next report, and return it. When the function returns, that is the last with `done`."""
        return self._stepper.step()

    def save(self, checkpoint_dir: str | None = None) -> str:
        """The folder of the function's latest checkpoint, or of a copy of it in `checkpoint_dir`."""
        return self._stepper.save(checkpoint_dir)

    def restore(self, checkpoint_path: str) -> None:
        """The next `train` calls the function anew, with this checkpoint."""
        self._stepper.restore(checkpoint_path)

    def stop(self) -> None:
        self._stepper.stop()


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


def with_parameters(trainable: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
    if isinstance(trainable, type) and issubclass(trainable, Trainable):
        bound = functools.partial(trainable._function, **kwargs)
        return type(trainable.__name__, (trainable,), {"_function": staticmethod(bound)})
    return functools.partial(trainable, **kwargs)
