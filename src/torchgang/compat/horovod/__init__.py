"""`horovod.run`, and `HorovodRunner` as Databricks had it. Its `torch` stands for `horovod.torch`."""

import importlib
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchgang._client import launcher
from torchgang._client.display import console
from torchgang._client.job import Job
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._control.plans import LaunchOptions
from torchgang._os.devices import visible_gpus
from torchgang._protocol.messages import STDOUT
from torchgang._records.feed import NOTICE, Piece
from torchgang._spec.checks import refuse, whole
from torchgang._spec.errors import PlacementError, UsageError
from torchgang._spec.options import JobOptions
from torchgang._worker import channel
from torchgang._worker.patches.horovod import stand_in
from torchgang.compat.horovod._hosts import engine_for
from torchgang.engines import Engine, Local, Spark
from torchgang.engines._spark.access import active_session, read_setting

__all__ = ["HorovodRunner", "log_to_driver", "run"]

_TO_DRIVER = "driver"  # a stream beside the standard ones
# These concern Horovod's own launcher.
_IGNORED = ("use_gloo", "use_mpi", "mpi_args", "disable_cache", "verbose")

stand_in()


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    ssh_port: int | None = None,
    start_timeout: float | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    **others: Any,
) -> list[Any]:
    """Returns every rank's value. Without `hosts` or `hostfile`, the processes run on this machine."""
    for name, value in others.items():
        if value and name not in _IGNORED:
            raise UsageError(f"horovod.run({name}=...) is not supported here. See torchgang.Gang's options.")
    workers = whole("num_proc", num_proc if np is None else np)
    interface = network_interface or ",".join(network_interfaces or ())
    for_ssh = {"start_timeout": start_timeout, "interface": interface, "python": executable}
    engine = engine_for(workers, hosts, hostfile, ssh_port, for_ssh)
    target = _target(func, args, kwargs or {})
    options = JobOptions(workers) if engine.remote else _local_options(workers)
    request = JobRequest(engine, options, target, LaunchOptions(returning=workers), lenient=True)
    return Job[Any](launcher.start(request)).results()


class HorovodRunner:
    """Runs a function in `np` tasks of the active Spark session, or in `-np` processes on this machine.

    Args:
        driver_log_verbosity: With "log_callback_only", of the tasks' output only what `log_to_driver` is
            given is shown. With "all", all of it.
    """

    def __init__(self, *, np: int, driver_log_verbosity: str = "log_callback_only") -> None:
        if isinstance(np, bool) or not hasattr(np, "__index__") or not np:
            refuse("np", np, "give the number of Spark tasks, or minus the number of local processes")
        if driver_log_verbosity not in ("log_callback_only", "all"):
            refuse("driver_log_verbosity", driver_log_verbosity, "give 'log_callback_only' or 'all'")
        self.num_processor, self.driver_log_verbosity = int(np), driver_log_verbosity

    def run(self, main: Callable[..., Any], **kwargs: Any) -> Any:
        """Returns rank 0's value."""
        target, (engine, options) = _target(main, (), kwargs), self._placement()
        quiet = self.num_processor > 0 and self.driver_log_verbosity != "all"
        display = _DriverLog(options.workers, quiet)
        request = JobRequest(
            engine, options, target, LaunchOptions(returning=1), lenient=True, display=display
        )
        return launcher.start(request).take_result()

    def _placement(self) -> tuple[Engine, JobOptions]:
        workers = abs(self.num_processor)
        if self.num_processor < 0:
            return Local(), _local_options(workers)
        if (session := active_session() if "pyspark" in sys.modules else None) is None:
            raise PlacementError(
                f"np={workers} needs an active SparkSession. Create one, or pass np=-{workers} to run here."
            )
        has_gpus = float(read_setting(session, "spark.task.resource.gpu.amount") or 0) >= 1
        return Spark(session), JobOptions(workers, gpus_per_worker=1 if has_gpus else None)


def _target(main: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> resolve.Target:
    if not callable(main):
        raise UsageError(f"Horovod runs a function, and was given a {type(main).__name__}.")
    resolve.name_arguments(main, resolve.function_program(main).name, args, kwargs)
    return resolve.wrapped(_run, main, [args, kwargs])


def _local_options(workers: int) -> JobOptions:
    return JobOptions(workers, gpus_per_worker=1 if len(visible_gpus(os.environ)) >= workers else None)


def log_to_driver(message: str) -> None:
    """Show a line in the caller, whatever `driver_log_verbosity` is."""
    if own := channel.current():
        own.writer(_TO_DRIVER)(memoryview(f"{message}\n".encode(errors="replace")))
    else:
        print(message)


class _DriverLog(console.Console):
    def __init__(self, workers: int, quiet: bool) -> None:
        super().__init__(workers)
        self._quiet = quiet

    def show(self, pieces: list[Piece]) -> float | None:
        wanted = (each for each in pieces if not self._quiet or each.stream in (_TO_DRIVER, NOTICE))
        return super().show(
            [each._replace(stream=STDOUT) if each.stream == _TO_DRIVER else each for each in wanted]
        )


def _run(main: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Notebooks often import Horovod inside the function. Those lines need no change."""
    own = sys.modules[__name__]
    sparkdl = types.ModuleType("sparkdl")
    vars(sparkdl).update(horovod=own, HorovodRunner=HorovodRunner, __path__=[])
    sys.modules.update({"horovod": own, "horovod.torch": importlib.import_module(f"{__name__}.torch")})
    sys.modules.update({"sparkdl": sparkdl, "sparkdl.horovod": own})
    return main(*args, **kwargs)
