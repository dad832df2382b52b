"""`TorchDistributor` and `DeepspeedTorchDistributor`, as pyspark has them."""

import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchgang._client import launcher
from torchgang._client.display import console
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._control.plans import LaunchOptions
from torchgang._data.shard import shard
from torchgang._os.devices import visible_gpus
from torchgang._protocol.messages import Program
from torchgang._spec.errors import JobFailed, PlacementError, UsageError
from torchgang._spec.options import JobOptions
from torchgang.engines import Engine, Local, Spark
from torchgang.engines._spark.access import (
    access_advice,
    active_session,
    hides_settings,
    is_connect,
    read_setting,
)
from torchgang.engines._spark.feed import count_partitions

__all__ = ["DeepspeedTorchDistributor", "TorchDistributor"]

# Notebooks set these for the workers by hand. MLflow's own travel with every job.
_TRACKING_VARIABLES = ("DATABRICKS_HOST", "DATABRICKS_TOKEN")
_said_that_executors_idle = False


class TorchDistributor:
    """Runs a function or a script on the driver, or with `local_mode=False` on the executors."""

    def __init__(
        self,
        num_processes: int = 1,
        local_mode: bool = True,
        use_gpu: bool = True,
        _ssl_conf: str = "pytorch.spark.distributor.ignoreSsl",
    ) -> None:
        self.logger = logging.getLogger(type(self).__name__)
        self.num_processes, self.local_mode, self.use_gpu = num_processes, local_mode, use_gpu
        self.ssl_conf = _ssl_conf
        if isinstance(num_processes, bool) or not hasattr(num_processes, "__index__") or num_processes <= 0:
            raise UsageError(f"num_processes={num_processes!r}: give a positive integer.")
        # A program that has not imported pyspark has no session.
        self.spark: Any = active_session() if "pyspark" in sys.modules else None
        if self.spark is None and not local_mode:
            raise PlacementError("local_mode=False needs an active SparkSession. Create one first.")
        self.is_remote = self.spark is not None and is_connect(self.spark)
        self.is_spark_local_master = bool(re.fullmatch(r"local(\[.*\])?", self._setting("spark.master", "")))
        self.num_tasks = self._get_num_tasks()
        self.input_params = {
            name: getattr(self, name) for name in ("num_processes", "local_mode", "use_gpu", "num_tasks")
        }

    def run(self, train_object: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Any:
        """Returns rank 0's value, or None for a script. Any failure raises `JobFailed`, a RuntimeError."""
        return self._launch(self._target(train_object, args, kwargs))

    def _train_on_dataframe(
        self, train_function: Callable[..., Any], spark_dataframe: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The function reads its partition with `_get_spark_partition_data_loader`."""
        if self.local_mode:
            raise UsageError("_train_on_dataframe runs on the executors. Pass local_mode=False.")
        rows = shard(spark_dataframe)
        from torchgang._data.sources.frames import Frame  # needs pyarrow

        if not isinstance(frame := rows._source, Frame) or not callable(train_function):
            raise UsageError("_train_on_dataframe takes a function, and then a Spark DataFrame.")
        frame.keeps_partitions = count_partitions(spark_dataframe) == self.num_tasks
        given = rows, spark_dataframe.schema.json(), args, kwargs
        return self._launch(resolve.wrapped(_run_on_partition, train_function, given))

    def _setting(self, name: str, default: str) -> str:
        if self.spark is None:
            return default
        if self.is_remote:
            return read_setting(self.spark, name) or default
        return str(self.spark.sparkContext.getConf().get(name, default))

    def _get_num_tasks(self) -> int:
        if not self.use_gpu:
            return self.num_processes
        if self.local_mode:
            if self.num_processes > (available := self._count_driver_gpus()):
                self.logger.warning(
                    "num_processes=%d, but the driver has %d GPUs. That many processes will run.",
                    self.num_processes,
                    available,
                )
                self.num_processes = available
            return self.num_processes
        name = "spark.task.resource.gpu.amount"
        amount = self._setting(name, "0")
        if not amount.strip().isdecimal():
            raise UsageError(f"{name} is {amount}: each process needs a whole GPU, so set a whole number.")
        if int(amount) == 0:
            advice = access_advice(self.spark) if self.is_remote else ""
            raise PlacementError(
                f"{name} is unset, so tasks get no GPU. Set it, or pass use_gpu=False{advice}."
            )
        if self.num_processes % int(amount):
            raise PlacementError(
                f"num_processes={self.num_processes} must be a multiple of {name}, {amount}."
            )
        return self.num_processes // int(amount)

    def _count_driver_gpus(self) -> int:
        if self.spark is None or hides_settings(self.spark):
            if count := len(visible_gpus(os.environ)):
                return count
            raise PlacementError("There is no GPU on the driver, this machine. Pass use_gpu=False.")
        name = "spark.driver.resource.gpu.amount"
        resources = self.spark.client._resources() if self.is_remote else self.spark.sparkContext.resources
        if "gpu" not in resources or not int(self._setting(name, "0")):
            raise PlacementError(f"Spark knows of no GPU on the driver. Set {name}, or pass use_gpu=False.")
        return int(self._setting(name, "0"))

    def _check_encryption(self) -> None:
        if self._setting("spark.ssl.enabled", "false").lower() != "true":
            return
        problem = "This cluster has TLS encryption on, but PyTorch sends tensors between nodes in the clear."
        if self._setting(self.ssl_conf, "false").lower() != "true":
            raise PlacementError(f"{problem} To train anyway, set {self.ssl_conf} to true.")
        self.logger.warning("%s Going on, because %s is true.", problem, self.ssl_conf)

    def _launch(self, target: resolve.Target, more_files: tuple[str, ...] = ()) -> Any:
        # As in pyspark, both streams of the workers go to standard output.
        terminal = replace(console.terminal(), merged=True)
        engine: Engine
        if self.local_mode:
            self._say_if_executors_idle()
            engine, options = Local(), self._local_options()
        else:
            self._check_encryption()
            engine, options = Spark(self.spark), self._cluster_options()
        launch = LaunchOptions(returning=1, node_rank_variable=None if self.local_mode else "NODE_RANK")
        job = launcher.start(
            JobRequest(
                engine, options, target, launch, more_files=more_files, lenient=True, terminal=terminal
            )
        )
        try:
            return job.take_result()
        except JobFailed as error:
            if self.local_mode and self.num_processes > 1 and "Lightning needs" in str(error):
                advice = (
                    "With local_mode=True all processes are on one node. For more, pass local_mode=False."
                )
                error.args = (f"{error}\n\n{advice}",)
            raise

    def _target(
        self, train_object: object, args: Sequence[Any], kwargs: Mapping[str, Any], *more_args: str
    ) -> resolve.Target:
        if callable(train_object):
            target = resolve.function(train_object, args, kwargs)
            return replace(
                target, program=replace(target.program, argv=[*target.program.argv[:1], *more_args])
            )
        words = (*map(str, args), *more_args)
        remote = not self.local_mode
        if remote and isinstance(train_object, str) and os.path.isabs(train_object) and not kwargs:
            # It may exist on the executors alone.
            program = Program("script", train_object, resolve.working_folder(), resolve.own_path())
            return resolve.Target(program, words)
        return resolve.resolve(train_object, words, kwargs, JobOptions(), remote)

    def _local_options(self) -> JobOptions:
        options = JobOptions(workers=self.num_processes)
        if not self.use_gpu or self.is_remote:
            return options
        if self.spark is None:
            return replace(options, gpus_per_worker=1)
        gpus = list(self.spark.sparkContext.resources["gpu"].addresses)
        visible = visible_gpus(os.environ) if "CUDA_VISIBLE_DEVICES" in os.environ else ()
        if all(gpu.isdecimal() and int(gpu) < len(visible) for gpu in gpus):
            gpus = [visible[int(gpu)] for gpu in gpus]
        return replace(options, gpus_per_worker=1, env={"CUDA_VISIBLE_DEVICES": ",".join(gpus)})

    def _cluster_options(self) -> JobOptions:
        env = {name: value for name, value in os.environ.items() if name.startswith(_TRACKING_VARIABLES)}
        return JobOptions(
            workers=self.num_processes,
            workers_per_node=self.num_processes // self.num_tasks,
            gpus_per_worker=int(bool(self.use_gpu)),
            env={**env, "PYSPARK_TORCH_DISTRIBUTOR_RDZV_ID": os.urandom(16).hex()},
        )

    def _say_if_executors_idle(self) -> None:
        global _said_that_executors_idle
        if self.spark is None or self.is_spark_local_master or _said_that_executors_idle:
            return
        if self.is_remote or self.spark.sparkContext._jsc.sc().getExecutorIds().size():
            _said_that_executors_idle = True
            self.logger.warning(
                "With local_mode=True only this machine trains, and the cluster's executors sit idle. "
                "Pass local_mode=False to train on them, or use "
                "torchgang.Gang(on=torchgang.engines.Spark(include_driver=True)) for both."
            )


def _get_spark_partition_data_loader(
    num_samples: int, batch_size: int, num_workers: int = 1, prefetch_factor: int = 2
) -> Any:
    """So many rows of this worker's partition, in order and round again. A batch is a list of columns."""
    from torchgang.compat import _partitions

    return _partitions.loader(num_samples, batch_size, num_workers, prefetch_factor)


def _run_on_partition(*args: Any) -> Any:
    from torchgang.compat import _partitions  # needs torch

    return _partitions.run(*args)


class DeepspeedTorchDistributor(TorchDistributor):
    """A `TorchDistributor` that adds `--deepspeed` and `--deepspeed_config` to the workers' arguments."""

    def __init__(
        self,
        numGpus: int = 1,
        nnodes: int = 1,
        localMode: bool = True,
        useGpu: bool = True,
        deepspeedConfig: str | dict[str, Any] | None = None,
    ) -> None:
        super().__init__(numGpus * nnodes, localMode, useGpu, "deepspeed.spark.distributor.ignoreSsl")
        self.deepspeed_config = self.input_params["deepspeed_config"] = deepspeedConfig

    def run(self, train_object: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Any:
        if not self.deepspeed_config and not isinstance(self.deepspeed_config, dict):
            return self._launch(self._target(train_object, args, kwargs, "--deepspeed"))
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            path = file.name
            if isinstance(self.deepspeed_config, dict):
                json.dump(self.deepspeed_config, file)
                file.flush()
            else:
                path = os.fspath(self.deepspeed_config)
            travels = not self.local_mode and os.path.isfile(path)
            named = os.path.relpath(path) if travels else path  # a relative path holds on every node
            target = self._target(train_object, args, kwargs, "--deepspeed", "--deepspeed_config", named)
            return self._launch(target, (path,) if travels else ())
