"""Ray Tune 1.x's `DistributedTrainableCreator`, and the part of `ray.tune` that goes with it.

from torchgang.compat import ray_tune as tune
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from torchgang._spec.errors import UsageError as _UsageError

from . import schedulers
from ._session import (
    checkpoint_dir,
    distributed_checkpoint_dir,
    get_trial_dir,
    get_trial_id,
    get_trial_name,
    is_distributed_trainable,
    report,
)
from ._spaces import (
    choice,
    grid_search,
    lograndint,
    loguniform,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from ._trainable import DistributedTrainableCreator, with_parameters
from .schedulers import ASHAScheduler, AsyncHyperBandScheduler, FIFOScheduler, MedianStoppingRule

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "CLIReporter",
    "DistributedTrainableCreator",
    "ExperimentAnalysis",
    "FIFOScheduler",
    "JupyterNotebookReporter",
    "MedianStoppingRule",
    "TuneError",
    "checkpoint_dir",
    "choice",
    "distributed_checkpoint_dir",
    "get_trial_dir",
    "get_trial_id",
    "get_trial_name",
    "grid_search",
    "is_distributed_trainable",
    "lograndint",
    "loguniform",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "report",
    "run",
    "sample_from",
    "schedulers",
    "uniform",
    "with_parameters",
]

_MISSING = ("Tuner", "TuneConfig", "Trainable", "Experiment", "Callback", "Stopper", "suggest", "search")

if _TYPE_CHECKING:
    from ._analysis import ExperimentAnalysis
    from ._experiment import CLIReporter, JupyterNotebookReporter, TuneError, run
else:
    # Workers import this package too, and should not pay for the caller's side.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(_import_module("._experiment", __name__), name)
        if name in _MISSING:
            raise _UsageError(f"tune.{name} is not in torchgang.compat.ray_tune. See torchgang.Gang.tune.")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
