"""Training as a Spark ML estimator."""

from dataclasses import replace
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.ml.param.shared import HasLabelCol

from torchgang._client import launcher, planning
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._control.plans import LaunchOptions, NodePlan
from torchgang._data.shard import shard
from torchgang._spec.checks import refuse, whole
from torchgang._spec.errors import UsageError
from torchgang._spec.options import JobOptions
from torchgang.compat.sparktorch import _texts, _training
from torchgang.compat.sparktorch._model import HOME, SharedParams, SparkTorchModel, param
from torchgang.engines import Spark
from torchgang.engines._spark.access import is_connect
from torchgang.engines._spark.feed import count_partitions

_ODD_GETTERS = {"Barrier": "useBarrier", "VectorOut": "useVectorOut", "AqcuireLock": "acquireLock"}


class SparkTorch(Estimator, SharedParams, HasLabelCol):  # type: ignore[misc]
    """Trains `torchObj` on the executors. It takes sparktorch's keywords; `explainParams()` lists them."""

    __module__ = HOME

    torchObj = param("torchObj", "String", "", "the model, loss and optimizer, from serialize_torch_obj")
    iters = param("iters", "Int", 10, "the optimizer steps of each worker")
    partitions = param("partitions", "Int", -1, "the workers. -1: one for each partition, if slots allow")
    miniBatch = param("miniBatch", "Int", -1, "each worker's rows in a step. -1: all")
    validationPct = param("validationPct", "Float", 0.0, "the share of rows that only judge early stopping")
    earlyStopPatience = param("earlyStopPatience", "Int", -1, "steps without a better loss before a stop")
    mode = param("mode", "String", "synchronous", "'synchronous' or 'hogwild'")
    device = param("device", "String", "cpu", "'cpu' or 'cuda'")
    compileMode = param("compileMode", "String", None, "a mode of torch.compile")
    verbose = param("verbose", "Int", 0, "print each step's loss")
    acquireLock = param("acquireLock", "Boolean", True, "hogwild: apply one worker's gradients at a time")
    partitionShuffles = param("partitionShuffles", "Int", 1, "hogwild: so many rounds of `iters` steps")
    port = param("port", "Int", 3000, "not needed: a free one is used")
    useBarrier = param("useBarrier", "Boolean", False, "not needed: all workers always start together")

    def __getattr__(self, name: str) -> Any:
        """`getIters`, and so on."""
        rest = name.removeprefix("get")
        wanted = _ODD_GETTERS.get(rest, rest[:1].lower() + rest[1:])
        if rest == name or not isinstance(getattr(type(self), wanted, None), Param):
            raise AttributeError(f"'SparkTorch' object has no attribute {name!r}")
        return lambda: self._value(wanted)

    def getLabelCol(self) -> str | None:
        """None: the model learns to give back its input."""
        return self.getOrDefault(self.labelCol) if self.isSet(self.labelCol) else None

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _fit(self, dataset: Any) -> SparkTorchModel:
        plan, mode, engine = self._plan(), self._value("mode"), Spark(dataset.sparkSession)
        if mode not in ("synchronous", "hogwild"):
            refuse("mode", mode, "give 'synchronous' or 'hogwild'")
        if mode == "hogwild" and is_connect(dataset.sparkSession):
            refuse(
                "mode", mode, "its server runs on the driver, which Spark Connect forbids. Use 'synchronous'"
            )
        rows = shard(dataset, list(dict.fromkeys(filter(None, (plan.features, plan.labels)))))
        if (workers := self._value("partitions")) <= 0:
            workers = max(1, engine.slots(max(1, count_partitions(dataset))))
        options = JobOptions(workers, gpus_per_worker=0 if self._value("device") == "cpu" else 1)
        weights = (_hogwild if mode == "hogwild" else _synchronous)(engine, options, plan, rows)
        model = _texts.build(plan.recipe)[0]
        model.load_state_dict(weights)
        shared = {name: self._value(name) for name in ("inputCol", "predictionCol", "useVectorOut")}
        return SparkTorchModel(modStr=_texts.convert_to_serialized_torch(model), **shared)

    def _plan(self) -> _training.TrainingPlan:
        if not 0 <= (held_out := self._value("validationPct")) < 1:
            raise UsageError(f"validationPct={held_out}: give a share from 0 to below 1, such as 0.2.")
        rounds = self._value("partitionShuffles") if self._value("mode") == "hogwild" else 1
        return _training.TrainingPlan(
            _texts.recipe_pickle(self._value("torchObj")),
            self.getInputCol(),
            self.getLabelCol(),
            whole("iters", self._value("iters")) * whole("partitionShuffles", rounds),
            held_out,
            *map(self._value, ("miniBatch", "earlyStopPatience", "verbose", "compileMode", "acquireLock")),
        )


def _synchronous(engine: Spark, options: JobOptions, plan: _training.TrainingPlan, rows: Any) -> Any:
    target = resolve.function(_training.train_synchronously, (plan, rows), {}, "auto")
    return launcher.start(
        JobRequest(engine, options, target, LaunchOptions(returning=1), lenient=True)
    ).take_result()


def _hogwild(engine: Spark, options: JobOptions, plan: _training.TrainingPlan, rows: Any) -> Any:
    """An app of two roles: trainers in Spark's tasks, and their server on the driver."""
    options = replace(options, backend="rpc")
    trainers = resolve.function(_training.train_asynchronously, (plan, rows), {}, "rpc")
    server = resolve.function(_training.serve, (plan,), {}, "rpc")
    parts = [
        resolve.Part("trainer", trainers, options),
        resolve.Part("server", server, replace(options, workers=1, gpus_per_worker=0), daemon=True),
    ]
    nodes = (*planning.find_nodes(engine, options), NodePlan("driver-0", 1, role=1))
    app = resolve.app("hogwild", parts)
    request = JobRequest(engine, options, app, LaunchOptions(returning=1), lenient=True, nodes=nodes)
    return launcher.start(request).take_result()
