"""A trained model as a Spark ML transformer."""

from collections.abc import Iterator
from typing import Any

from pyspark.ml import Model, PipelineModel
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasInputCol, HasPredictionCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import functions

from torchgang._serialize import old_names
from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError
from torchgang.compat.sparktorch import _texts

HOME = "torchgang.compat.sparktorch"  # a saved stage names its class
_ROWS_AT_ONCE = 1024


def param(name: str, kind: str, default: object, meaning: str) -> Any:
    made = Param(Params._dummy(), name, meaning, getattr(TypeConverters, f"to{kind}"))
    made.default = default
    return made


class SharedParams(HasInputCol, HasPredictionCol, DefaultParamsReadable, DefaultParamsWritable):  # type: ignore[misc]
    useVectorOut = param("useVectorOut", "Boolean", False, "predict the model's whole output, as a vector")

    def __init__(self, **params: Any) -> None:
        super().__init__()
        own = {each.name: each.default for each in self.params if getattr(each, "default", None) is not None}
        self._setDefault(inputCol="features", predictionCol="predicted", **own)
        self.setParams(**params)

    def setParams(self, **params: Any) -> Any:
        for name in params:
            if not isinstance(getattr(type(self), name, None), Param):
                hint = suggest(name, [each.name for each in self.params])
                raise UsageError(f"{type(self).__name__} has no parameter {name!r}. {hint}")
        return self._set(**{name: value for name, value in params.items() if value is not None})


class SparkTorchModel(Model, SharedParams):  # type: ignore[misc]
    """Predicts the model's output as a vector if asked, else the place of its largest, else its only number.

    Its keywords are `inputCol`, `predictionCol`, `modStr` and `useVectorOut`.
    """

    __module__ = HOME

    modStr = param("modStr", "String", "", "the model, from convert_to_serialized_torch")

    def getPytorchModel(self) -> Any:
        return old_names.loads(_texts.model_pickle(self.getOrDefault(self.modStr)))

    def _transform(self, dataset: Any) -> Any:
        name, as_vector = self.getInputCol(), self.getOrDefault(self.useVectorOut)
        features = dataset[name]
        if dataset.select(features).dtypes[0][1] == "vector":
            features = vector_to_array(features, "float32")
        predict = _predictor(
            _texts.model_pickle(self.getOrDefault(self.modStr)), name, as_vector, _ROWS_AT_ONCE
        )
        predicted = functions.pandas_udf(predict, "array<double>" if as_vector else "double")(features)
        return dataset.withColumn(
            self.getPredictionCol(), array_to_vector(predicted) if as_vector else predicted
        )


def _predictor(pickled: bytes, column: str, as_vector: bool, at_once: int) -> Any:
    """It travels by value, so it uses no name of this module's."""
    import pandas

    def predict(batches: Any) -> Any:
        import pickle

        import numpy
        import torch

        model = pickle.loads(pickled).eval()
        for batch in batches:
            if batch.isna().any():
                raise ValueError(
                    f"The column {column!r} has missing values. Fill them in, or drop those rows."
                )
            inputs = torch.tensor(numpy.stack(batch), dtype=torch.float32).reshape(len(batch), -1)
            with torch.inference_mode():
                outputs = torch.cat([model(part).reshape(len(part), -1) for part in inputs.split(at_once)])
            if not as_vector:
                outputs = outputs.argmax(1) if outputs.shape[1] > 1 else outputs[:, 0]
            yield pandas.Series(list(outputs.double().numpy()))

    # Spark tells the kind of a function by these, and cannot read them as texts.
    predict.__annotations__ = dict.fromkeys(("batches", "return"), Iterator[pandas.Series])
    return predict


def create_spark_torch_model(
    network: Any, inputCol: str = "features", predictionCol: str = "predicted", useVectorOut: bool = False
) -> SparkTorchModel:
    """A stage from a model that is trained already."""
    text = _texts.convert_to_serialized_torch(network)
    return SparkTorchModel(
        inputCol=inputCol, predictionCol=predictionCol, modStr=text, useVectorOut=useVectorOut
    )


def attach_pytorch_model_to_pipeline(network: Any, pipeline_model: Any, *args: Any, **kwargs: Any) -> Any:
    """The other arguments are those of `create_spark_torch_model`."""
    return PipelineModel([pipeline_model, create_spark_torch_model(network, *args, **kwargs)])


class PysparkPipelineWrapper:
    @staticmethod
    def unwrap(pipeline: Any) -> Any:
        """These stages load as themselves, so nothing is left to do."""
        return pipeline
