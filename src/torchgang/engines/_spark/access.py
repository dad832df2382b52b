"""Finding a Spark session, and what it lets its user see. A managed one may hide much."""

from typing import Any

from torchgang._spec.errors import logged

DATABRICKS_TAGS = "spark.databricks.clusterUsageTags."
ACCESS_MODE_ADVICE = (
    "On Databricks, standard access mode and serverless compute restrict what Spark's tasks may do, and "
    "give them no GPUs. Use compute in dedicated access mode, or on='local'"
)


def active_session() -> Any:
    """Return this thread's session, or else the process's, or None."""
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()
    except Exception:  # before 3.5 there is no such method
        return SparkSession.getActiveSession() or SparkSession._instantiatedSession


def is_connect(session: Any) -> bool:
    return any(".connect." in kind.__module__ for kind in type(session).__mro__)


def read_setting(session: Any, name: str) -> str | None:
    """Return a setting, or None if it is unset or hidden."""
    with logged("read a Spark setting"):  # each kind of server raises its own
        return session.conf.get(name, None)  # type: ignore[no-any-return]
    return None


def hides_settings(session: Any) -> bool:
    """Tell whether the session refuses to show settings, as serverless compute does."""
    try:
        session.conf.get(f"{DATABRICKS_TAGS}clusterScalingType", None)
    except Exception as error:
        return "CONFIG_NOT_AVAILABLE" in str(error)
    return False


def access_advice(session: Any) -> str:
    """Return a sentence to follow a problem, if a Connect session's access mode may be the cause."""
    managed = hides_settings(session) or read_setting(session, f"{DATABRICKS_TAGS}clusterScalingType")
    return f". {ACCESS_MODE_ADVICE}" if managed else ""
