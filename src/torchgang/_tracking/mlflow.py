"""MLflow: the caller's settings for the workers, and a job's run."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchgang._protocol.measures import Measure
from torchgang._spec.errors import logged, require
from torchgang._tracking.base import Refused, Subject, tracker_timeout
from torchgang._worker.patches.mlflow_runs import LENT_RUN

PREFIXES = ("MLFLOW_", "DATABRICKS_")  # of the variables that say where runs go
_DATABRICKS = [f"DATABRICKS_{name}" for name in ("HOST", "TOKEN", "CLIENT_ID", "CLIENT_SECRET", "INSECURE")]
_LOGIN = [f"MLFLOW_TRACKING_{name}" for name in ("TOKEN", "USERNAME", "PASSWORD")]
_EXPERIMENT = {"MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"}
_MOST_AT_ONCE = 1000
_MOST_FAILURES = 3  # of one request, on a server that takes others
_DATABASE = re.compile(r"(sqlite|postgresql|mysql|mssql)[+:]")
_BUSY = re.compile(r"\b(429|503)\b|REQUEST_LIMIT_EXCEEDED|TEMPORARILY_UNAVAILABLE|database is locked")
_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED"}
_borrowed: set[str] = set()


def callers_settings(own: Iterable[str] = ()) -> dict[str, str]:
    """What makes a worker's `mlflow` calls go where the caller's go. `own` names the job's own variables."""
    if _only_mlflow_knows():
        with logged("import MLflow"):  # a job need not use it
            importlib.import_module("mlflow")
    found = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
    if mlflow := sys.modules.get("mlflow"):
        with logged("ask MLflow for its run"):  # it may be imported only halfway
            if (run := mlflow.active_run()) or mlflow.is_tracking_uri_set():
                found["MLFLOW_TRACKING_URI"] = mlflow.get_tracking_uri()
            if run:
                found["MLFLOW_RUN_ID"] = found[LENT_RUN] = run.info.run_id
    if (uri := found.get("MLFLOW_TRACKING_URI", "")).startswith("databricks"):
        found.update(_databricks_login(uri))
        chosen = _EXPERIMENT & {*found, *own}  # MLflow refuses a name and an id that differ
        if _on_databricks() and not chosen and (experiment := _notebooks_experiment()):
            found["MLFLOW_EXPERIMENT_ID"] = experiment
    return found


def login_renewer(given: Mapping[str, str]) -> Callable[[], Mapping[str, str]] | None:
    """What gets the present credentials for the server in these settings. None if they have none."""
    uri = _callers_uri()

    def renew() -> Mapping[str, str]:
        """The caller may have turned to another server, whose credentials this job must not get."""
        if not uri.startswith("databricks"):
            same = _callers_uri() == uri
            return {name: os.environ[name] for name in _LOGIN if same and name in os.environ}
        login = _databricks_login(uri)
        return login if login.get("DATABRICKS_HOST") == given.get("DATABRICKS_HOST") else {}

    return renew if given.keys() & {*_DATABRICKS, *_LOGIN} else None


def _callers_uri() -> str:
    if mlflow := sys.modules.get("mlflow"):
        with logged("ask MLflow for its server"):
            if mlflow.is_tracking_uri_set():
                return str(mlflow.get_tracking_uri())
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def _on_databricks() -> bool:
    return "DATABRICKS_RUNTIME_VERSION" in os.environ


def _only_mlflow_knows() -> bool:
    """Importing it takes seconds, but a notebook's token, or a profile's, is in no variable."""
    uri = _callers_uri()
    if _on_databricks():
        return not uri or uri.startswith("databricks")
    return uri.startswith("databricks") and (uri != "databricks" or "DATABRICKS_HOST" not in os.environ)


def _databricks_login(uri: str) -> dict[str, str]:
    found = {name: os.environ[name] for name in _DATABRICKS if name in os.environ}
    with contextlib.suppress(Exception):  # absent, or without a login. Not logged: it may quote a token
        found.update(sys.modules["mlflow.utils.databricks_utils"].get_databricks_env_vars(uri))
    return found


def _notebooks_experiment() -> str | None:
    """A worker is in no notebook, and Databricks has no default experiment. This asks the server."""
    found: list[str] = []

    def ask() -> None:
        with contextlib.suppress(Exception):  # it may be down. Not logged: it may quote a login
            found.append(sys.modules["mlflow.tracking.fluent"]._get_experiment_id())

    thread = threading.Thread(target=ask, name="torchgang-tracker", daemon=True)
    thread.start()
    thread.join(tracker_timeout())
    return found[0] if found else None


@dataclass
class MlflowRun:
    uri: str = field(repr=False)
    subject: Subject
    experiment: str = ""  # its name, if the user has given one
    parent: str | None = None
    id: str | None = None
    owned: bool = True  # False: the caller's active run, which the caller ends
    _failures: int = 0

    @classmethod
    def begin(cls, subject: Subject, where: str) -> MlflowRun:
        """An active run is the first job's own, as with MLflow's autologging. Later jobs nest in it."""
        mlflow = require("mlflow", "log_to='mlflow'", "mlflow")
        active, run = mlflow.active_run(), cls(mlflow.get_tracking_uri(), subject, where)
        if _DATABASE.match(run.uri):  # `mlflow-skinny` lacks these, although SQLite is its default
            for module in ("sqlalchemy", "alembic"):
                require(module, "log_to='mlflow' without a tracking server", "mlflow")
        if run.uri.startswith("sqlite"):
            with logged("create MLflow's tables"):  # which may take longer than a job waits for a tracker
                run._client()
        known = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        if known in _borrowed and not where:
            run.parent = known
        elif known and not where:
            run.id, run.owned = known, False
            _borrowed.add(known)
        return run

    @property
    def place(self) -> str:
        return f"MLflow at {self.uri}"

    def variables(self) -> dict[str, str]:
        own = {} if self.uri.startswith("databricks") else {"MLFLOW_TRACKING_URI": self.uri}
        lent = {LENT_RUN: self.id or ""} if self.owned else {}
        return {**own, **lent, "MLFLOW_RUN_ID": self.id or ""}

    def child(self, subject: Subject) -> MlflowRun:
        return MlflowRun(self.uri, subject, parent=self.id)

    def open(self) -> None:
        client = self._client()
        if self.id is None:
            tags = {"mlflow.parentRunId": self.parent} if self.parent else {}
            with logged("tag a run with its user, source and notebook"):
                tags = importlib.import_module("mlflow.tracking.context.registry").resolve_tags(tags)
            self.id = client.create_run(
                self._experiment_id(client), tags=tags, run_name=self.subject.name
            ).info.run_id
        client.set_tag(self.id, "torchgang.id", self.subject.id)

    def log(self, measures: Sequence[Measure]) -> None:
        client, metric = self._client(), sys.modules["mlflow.entities"].Metric
        metrics = [
            metric(_key(name), value, int(1000 * (measure.time or time.time())), measure.step)
            for measure in measures
            for name, value in measure.values.items()
        ]
        for start in range(0, len(metrics), _MOST_AT_ONCE):
            self._log_batch(client, metrics=metrics[start : start + _MOST_AT_ONCE])

    def close(self, state: str, cause: str) -> None:
        """Parameters come last, as none may change: the job's own `log_param` must not meet one of ours."""
        client, param = self._client(), sys.modules["mlflow.entities"].Param
        have = client.get_run(self.id).data.params
        params = {_key(name): str(value) for name, value in self.subject.params.items()}
        new = [param(*item) for item in params.items() if item[0] not in have]
        try:
            self._log_batch(client, params=new)
        except Refused:  # that must not leave the run without its outcome
            for each in new:
                with logged("log a parameter"):
                    client.log_batch(self.id, params=[each])
        client.set_tag(self.id, "torchgang.state", state)
        if cause:
            client.set_tag(self.id, "torchgang.cause", cause[:1000])
        if self.owned:
            with contextlib.suppress(AttributeError):  # it would print the run's address from this thread
                client._tracking_client._log_url = lambda run: None
            client.set_terminated(self.id, _STATUSES.get(state, "KILLED"))

    def _log_batch(self, client: Any, **batch: list[Any]) -> None:
        try:
            client.log_batch(self.id, **batch)
        except Exception as error:
            self.open()  # it raises if the trouble is with the server, the login or the run, and may pass
            self._failures = 0 if _BUSY.search(str(error)) else self._failures + 1
            if _is_invalid(error) or self._failures >= _MOST_FAILURES:
                raise Refused(error) from None
            raise
        self._failures = 0

    def _client(self) -> Any:
        return require("mlflow", "log_to='mlflow'", "mlflow").MlflowClient(self.uri)

    def _experiment_id(self, client: Any) -> Any:
        if self.parent:
            return client.get_run(self.parent).info.experiment_id
        if not self.experiment:
            return sys.modules["mlflow.tracking.fluent"]._get_experiment_id()
        found = client.get_experiment_by_name(self.experiment)
        return found.experiment_id if found else client.create_experiment(self.experiment)


def _is_invalid(error: Exception) -> bool:
    """Whether the server says so, or the client cannot even encode the request."""
    said = getattr(error, "error_code", None) in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")
    return said or isinstance(error, ValueError | TypeError | OverflowError)


def _key(name: str) -> str:
    """MLflow takes only what could be a relative path."""
    parts = re.sub(r"[^\w.\- /]", "_", name[:250]).split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else "_" for part in parts)
