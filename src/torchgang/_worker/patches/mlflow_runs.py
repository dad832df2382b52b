"""A worker may log to the MLflow run that it is lent, but not end it or make it another."""

import atexit
import functools
import inspect
import os
import sys
from typing import Any

# Names the run that the caller will end. A run that only MLFLOW_RUN_ID names is the user's to end anywhere.
LENT_RUN = "MLFLOW_TORCHGANG_LENT_RUN"
_OF_A_NEW_RUN = ("nested", "run_name", "experiment_id", "parent_run_id", "tags", "description")


def protect() -> None:
    """Called when MLflow's fluent module has been imported."""
    fluent: Any = sys.modules["mlflow.tracking.fluent"]
    given, end = os.environ.get("MLFLOW_RUN_ID"), getattr(fluent, "_safe_end_run", None)
    if given and end:  # MLflow ends a process's run at its exit
        atexit.unregister(end)
        atexit.register(lambda: (run := fluent.active_run()) and run.info.run_id != given and end())
    if lent := os.environ.get(LENT_RUN):
        _keep_open(fluent.MlflowClient, lent)
        if lent == given:
            _nest_new_runs(fluent, lent)


def _keep_open(client: Any, lent: str) -> None:
    """`end_run` goes through this method, and so do the frameworks' loggers."""
    original = client.set_terminated

    @functools.wraps(original)
    def set_terminated(self: Any, run_id: str, *args: Any, **kwargs: Any) -> None:
        if run_id != lent:
            original(self, run_id, *args, **kwargs)
        elif flush := getattr(sys.modules["mlflow"], "flush_async_logging", None):
            flush()

    client.set_terminated = set_terminated


def _nest_new_runs(fluent: Any, lent: str) -> None:
    """The first bare `start_run()`, which `log_metric` makes too, joins the lent run. Others nest in it."""
    original, joined = fluent.start_run, False

    @functools.wraps(original)
    def start_run(*args: Any, **kwargs: Any) -> Any:
        nonlocal joined
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        named = os.environ.pop("MLFLOW_RUN_ID", lent)  # as MLflow does. The user may have named another
        if not given.get("run_id") and named != lent:
            given["run_id"] = named
        elif not joined and not any(map(given.get, ("run_id", *_OF_A_NEW_RUN))):
            given["run_id"] = lent
        if given.get("run_id") == lent:
            given["run_name"], joined = None, True
        elif not given.get("run_id") and not given.get("parent_run_id") and not fluent.active_run():
            given["tags"] = {"mlflow.parentRunId": lent, **(given.get("tags") or {})}
            if given.get("experiment_id") is None and getattr(fluent, "_active_experiment_id", None) is None:
                given["experiment_id"] = fluent.MlflowClient().get_run(lent).info.experiment_id
        return original(**given)

    for module in (fluent, sys.modules["mlflow"]):
        if vars(module).get("start_run") is original:
            vars(module)["start_run"] = start_run
