from __future__ import annotations

import os
import re
import subprocess
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from torchgang._spec.checks import refuse, switch
from torchgang._spec.errors import PlacementError, UsageError, require
from torchgang.engines import Capabilities, JobOptions, NodePlan, Nodes, Pool, RemoteEngine, option
from torchgang.engines._options import text
from torchgang.engines._shared.reasons import one_line
from torchgang.engines._spark.access import active_session, is_connect

if TYPE_CHECKING:
    from torchgang._data.sources.frames import Frame
    from torchgang.engines._spark.classic import Classic
    from torchgang.engines._spark.connect import Connect


class _SessionCapabilities(Capabilities):
    """Three depend on the kind of session. Only asking for one of those may start a session."""

    detaches = runs_apps = False
    holds_pool = live_logs = ends_with_caller = property(lambda self: self.is_classic())

    def __init__(self, is_classic: Callable[[], bool]) -> None:
        self.is_classic = is_classic


@dataclass(frozen=True)
class Spark(RemoteEngine):
    """The executors of a Spark session, classic or Connect. Each task of a barrier stage is one node.

    Args:
        session: The SparkSession. Default: the active one, else a new one.
        include_driver: Make the driver a node too. Rank 0 runs there.
        master: For a new session: a master's URL, or `sc://...` for Spark Connect.
        conf: For a new session: its settings.
        python: The executors' interpreter. Default: the one that Spark uses.
        interface, ports, scratch: As for every `RemoteEngine`.
        start_timeout: Seconds to wait for busy slots, or for new executors.
    """

    session: Any = option(form="object")
    _: KW_ONLY
    include_driver: bool = option(False, switch)
    master: str | None = option(check=text)
    conf: Mapping[str, object] | None = option(form="table")
    _made: Any = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scratch and re.match(r"/(Volumes|Workspace|dbfs)/", self.scratch):
            refuse(
                "scratch",
                self.scratch,
                "it must be on each node's own disk. Leave it out, or on Databricks give '/local_disk0/tmp'",
            )
        if self.session is not None and not hasattr(self.session, "createDataFrame"):
            refuse("session", self.session, "give a SparkSession. A URL goes in master=")
        if self.conf is not None and not isinstance(self.conf, Mapping):
            raise UsageError(f"conf is a {type(self.conf).__name__}: give a dict of Spark's settings.")
        if self.session is not None and (self.master or self.conf):
            raise UsageError("master and conf are for a new session. Leave out them, or the session.")

    def __repr__(self) -> str:
        return "Spark(include_driver=True)" if self.include_driver else "Spark()"

    @property
    def capabilities(self) -> Capabilities:
        return _SessionCapabilities(self.runs_controller_here)

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> Nodes:
        return self._cluster().nodes(options)

    def plan_elastic(self, options: JobOptions, env: Mapping[str, str]) -> Nodes:
        return self.plan(options, env)

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[Nodes]:
        return self._cluster().plan_parallel(options)

    def plan_frames(
        self, nodes: Sequence[NodePlan], options: JobOptions, frames: Sequence[Frame], role: int
    ) -> tuple[Nodes, object]:
        from torchgang.engines._spark import feed

        return feed.attach(nodes, options, frames, role)

    def runs_controller_here(self, detach: bool = False) -> bool:
        return not is_connect(self._session())

    def open(self) -> Pool:
        return self._cluster().open()

    def slots(self, most: int) -> int:
        """Count the tasks that can run at once, up to `most`."""
        return self._cluster().slots(most)

    def _cluster(self) -> Classic | Connect:
        session = self._session()
        if is_connect(session):
            from torchgang.engines._spark.connect import Connect

            return Connect(self, session)
        from torchgang.engines._spark.classic import Classic

        return Classic(self, session)

    def _session(self) -> Any:
        if self.session is not None:
            return self.session
        if self._made is not None and self._made is active_session():
            return self._made
        sql = require("pyspark.sql", "on='spark'", "spark")
        if not self.master and not self.conf and (active := active_session()) is not None:
            return active
        builder = sql.SparkSession.builder
        if self.master:
            builder = (builder.remote if self.master.startswith("sc://") else builder.master)(self.master)
        for name, value in (self.conf or {}).items():
            builder = builder.config(name, str(value).lower() if isinstance(value, bool) else str(value))
        try:
            object.__setattr__(self, "_made", builder.getOrCreate())
        except KeyboardInterrupt as interrupt:
            _end_half_started_jvm(interrupt)
            raise
        except Exception as error:
            reason = one_line(error)
            java = "" if os.environ.get("JAVA_HOME") or "JAVA" not in reason else " Is Java installed?"
            raise PlacementError(f"No Spark session could be started: {reason}.{java}") from error
        return self._made


def _end_half_started_jvm(interrupt: BaseException) -> None:
    """pyspark loses hold of its JVM if it is interrupted before the two have connected."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        jvm = frame.f_locals.get("proc" if frame.f_code.co_name == "launch_gateway" else "self")
        if isinstance(jvm, subprocess.Popen) and getattr(jvm, "pid", None):  # `Popen` may not have returned
            jvm.kill()
