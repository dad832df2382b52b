"""What a managed session lets its user see, such as one in Databricks' standard access mode."""

from __future__ import annotations

from typing import Any

DATABRICKS_TAGS = "spark.databricks.clusterUsageTags."
ACCESS_MODE_ADVICE = (
    "On Databricks, standard access mode and serverless compute restrict what Spark's tasks may do, and "
    "give them no GPUs. Use compute in dedicated access mode, or on='local'"
)


def read_setting(session: Any, name: str) -> str | None:
    """None if it is unset, or hidden."""
    try:
        return session.conf.get(name, None)  # type: ignore[no-any-return]
    except Exception:  # each kind of server raises its own
        return None


def hides_settings(session: Any) -> bool:
    """As serverless compute does."""
    try:
        session.conf.get(f"{DATABRICKS_TAGS}clusterScalingType", None)
    except Exception as error:
        return "CONFIG_NOT_AVAILABLE" in str(error)
    return False


def access_advice(session: Any) -> str:
    """For a Spark Connect session: a sentence to follow a problem, if its access mode may be the cause."""
    managed = hides_settings(session) or read_setting(session, f"{DATABRICKS_TAGS}clusterScalingType")
    return f". {ACCESS_MODE_ADVICE}" if managed else ""
