"""How many slots a Spark cluster may come to have, by its settings."""

import math
from dataclasses import dataclass

from torchgang.engines._base import counted
from torchgang.engines._spark.access import DATABRICKS_TAGS
from torchgang.engines._spark.layout import Setting, Slot


@dataclass(frozen=True)
class Ceiling:
    slots: float  # infinite where the settings do not tell
    source: str  # what sets it, for the user
    on_demand: bool  # True: executors come only for tasks that wait, which those of a barrier stage never do

    @property
    def limit(self) -> str:
        return f"{self.source} allows {self.slots:g}"

    @property
    def prospect(self) -> str:
        return f"{self.source} {'may add executors' if self.on_demand else 'asks for more executors'}"


def find_ceiling(setting: Setting, slot: Slot, seen: float | None = None) -> Ceiling | None:
    """Read the settings. `seen` is the number of slots of each executor, where some are running."""
    each = seen or _executor_size(setting, slot)
    if setting(f"{DATABRICKS_TAGS}clusterScalingType") == "autoscaling":
        most = int(setting(f"{DATABRICKS_TAGS}clusterMaxWorkers") or 0)
        if not most:
            return Ceiling(math.inf, "autoscaling", True)
        return Ceiling(most * each, f"autoscaling to {counted(most, 'worker')}", True)
    if allocates_dynamically(setting):
        if most := int(setting(name := "spark.dynamicAllocation.maxExecutors") or 0):
            return Ceiling(most * each, name, True)
        return Ceiling(math.inf, "dynamic allocation", True)
    for name in ("clusterTargetWorkers", "clusterWorkers"):
        if workers := int(setting(DATABRICKS_TAGS + name) or 0):
            return Ceiling(workers * each, f"its size of {counted(workers, 'worker')}", False)
    cores_each = int(setting("spark.executor.cores") or 0)
    if cores := int(setting(name := "spark.cores.max") or 0):
        if cores_each:
            return Ceiling(cores // cores_each * each, name, False)
        # Each executor takes what cores it finds, so their number is unknown, and with it that of GPUs.
        return None if slot.gpus and seen else Ceiling(cores // slot.cpus, name, False)
    if executors := int(setting(name := "spark.executor.instances") or 0):
        return Ceiling(executors * (each if seen or cores_each else 1), name, False)
    return None


def allocates_dynamically(setting: Setting) -> bool:
    return str(setting("spark.dynamicAllocation.enabled")).lower() == "true"


def _executor_size(setting: Setting, slot: Slot) -> float:
    shares = [("spark.executor.cores", slot.cpus), ("spark.executor.resource.gpu.amount", slot.gpus)]
    sizes = [float(amount) / share for name, share in shares if share and (amount := setting(name))]
    return math.floor(min(sizes) + 1e-9) if sizes else math.inf
