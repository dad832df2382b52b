"""sparktorch: a PyTorch model as a stage of a Spark ML pipeline."""

from torchgang._spec.errors import require as _require

_require("pyspark.ml", "torchgang.compat.sparktorch", "sparktorch")

from torchgang.compat.sparktorch._estimator import SparkTorch  # noqa: E402
from torchgang.compat.sparktorch._model import (  # noqa: E402
    PysparkPipelineWrapper,
    SparkTorchModel,
    attach_pytorch_model_to_pipeline,
    create_spark_torch_model,
)
from torchgang.compat.sparktorch._texts import (  # noqa: E402
    convert_to_serialized_torch,
    serialize_torch_obj,
    serialize_torch_obj_lazy,
)

__all__ = [
    "PysparkPipelineWrapper",
    "SparkTorch",
    "SparkTorchModel",
    "attach_pytorch_model_to_pipeline",
    "convert_to_serialized_torch",
    "create_spark_torch_model",
    "serialize_torch_obj",
    "serialize_torch_obj_lazy",
]
