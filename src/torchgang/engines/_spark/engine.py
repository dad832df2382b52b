from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from torchgang._control.plans import NodePlan
from torchgang._runtime.placement import Pool
from torchgang._spec.checks import refuse, switch
from torchgang._spec.errors import PlacementError, UsageError, require
from torchgang._spec.options import JobOptions
from torchgang.engines._base import Capabilities
from torchgang.engines._shared.remote import RemoteEngine, text_option

if TYPE_CHECKING:
    from torchgang._data.sources.frames import Frame
    from torchgang.engines._spark.classic import Classic
    from torchgang.engines._spark.connect import Connect


@dataclass(frozen=True)
class Spark(RemoteEngine):
    """The executors of a Spark session, classic or Connect. Each task of a barrier stage is one node.

    Args:
        session: The SparkSession. Default: the active one, else a new one.
        include_driver: Make the driver a node too. Rank 0 runs there.
        master: For a new session: a master's URL, or `sc://...` for Spark Connect.
        conf: For a new session: its settings.
        python: The executors' interpreter. Default: the one that Spark uses.
        interface: The network interface for training, or several to choose from, with commas.
        ports: The lowest and the highest port that torchgang may listen on.
        scratch: The folder on each node for code and working folders. Default: its temporary folder.
        start_timeout: Seconds to wait for busy slots, or for new executors.
    """

    session: Any = field(default=None, repr=False)
    include_driver: bool = field(default=False, kw_only=True)
    master: str | None = field(default=None, kw_only=True, repr=False)  # a URL may hold a token
    conf: Mapping[str, object] | None = field(default=None, kw_only=True, repr=False, hash=False)

    _made: Any = field(default=None, init=False, repr=False, compare=False)

    shares_pool: ClassVar[bool] = False
    detaches: ClassVar[bool] = False
    runs_apps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        switch("include_driver", self.include_driver)
        text_option("master", self.master)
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
        """They depend on the kind of session, so asking may start one."""
        classic = not is_connect(self._session())
        return replace(super().capabilities, holds_pool=classic, live_logs=classic, ends_with_caller=classic)

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        return self._flavour().nodes(options)

    def plan_elastic(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        return self.plan(options, env)

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[tuple[NodePlan, ...]]:
        return self._flavour().lanes(options)

    def plan_frames(
        self, nodes: Sequence[NodePlan], options: JobOptions, frames: Sequence[Frame], role: int
    ) -> tuple[tuple[NodePlan, ...], object]:
        from torchgang.engines._spark import feed

        return feed.attach(nodes, options, frames, role)

    def runs_controller_here(self) -> bool:
        return not is_connect(self._session())

    def open(self) -> Pool:
        return self._flavour().open()

    def _flavour(self) -> Classic | Connect:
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
            self._settle("_made", builder.getOrCreate())
        except Exception as error:
            reason = " ".join(re.sub(r"(?m)^\s+at .*", "", str(error)).split())[:400]
            java = "" if os.environ.get("JAVA_HOME") or "JAVA" not in reason else " Is Java installed?"
            raise PlacementError(f"No Spark session could be started: {reason}{java}") from error
        return self._made


def active_session() -> Any:
    """That of this thread, or else of the process. None if there is none."""
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()
    except Exception:  # before 3.5 there is no such method
        return SparkSession.getActiveSession() or SparkSession._instantiatedSession


def is_connect(session: Any) -> bool:
    return any(".connect." in kind.__module__ for kind in type(session).__mro__)
