"""In the place of `torchx.runner`. An app's id is its job's, so all else is found in the record."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from torchgang._client import launcher
from torchgang._client.attached_job import AttachedJob
from torchgang._client.handle import JobHandle
from torchgang._client.request import JobRequest
from torchgang._records import lookup
from torchgang._records.feed import NOTICE
from torchgang._records.record import Record
from torchgang._records.tails import Tails
from torchgang._spec.errors import UsageError, warn
from torchgang._spec.status import Status
from torchgang.compat.torchx import _components, _replicas, _schedulers, _translation
from torchgang.compat.torchx.specs.api import (
    AppDef,
    AppDryRunInfo,
    AppHandle,
    AppState,
    AppStatus,
    ListAppResponse,
    ReplicaStatus,
    Role,
    RoleStatus,
    UnknownAppException,
    macros,
    make_app_handle,
    parse_app_handle,
)

__all__ = ["Runner", "get_runner"]

_Cfg = Mapping[str, Any] | None
_Arguments = Sequence[str] | Mapping[str, Any]


class Runner:
    """Starts and follows apps. Those on `local_cwd` end when it is closed, and the others outlive it."""

    def __init__(self, name: str, component_defaults: Mapping[str, Mapping[str, str | None]]) -> None:
        self._name, self._component_defaults = name, component_defaults
        self._jobs: dict[str, JobHandle] = {}  # kept, since each spaces out its questions to the scheduler
        self._apps: dict[str, AppDef] = {}  # of the jobs that it has started
        self._owned: list[JobHandle] = []  # those that end with it

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for job in self._owned:
            job.cancel()

    def name(self) -> str:
        return self._name

    def scheduler_backends(self) -> Sequence[str]:
        return [*_schedulers.SCHEDULERS]

    def run(
        self,
        app: AppDef,
        scheduler: str,
        cfg: _Cfg = None,
        workspace: str | None = None,
        parent_run_id: str | None = None,
    ) -> AppHandle:
        return self.schedule(self._prepare(app, scheduler, cfg, workspace, parent_run_id))

    def run_component(
        self,
        component: str,
        component_args: _Arguments,
        scheduler: str,
        cfg: _Cfg = None,
        workspace: str | None = None,
        parent_run_id: str | None = None,
    ) -> AppHandle:
        return self.run(self._build(component, component_args), scheduler, cfg, workspace, parent_run_id)

    def dryrun(
        self,
        app: AppDef,
        scheduler: str,
        cfg: _Cfg = None,
        workspace: str | None = None,
        parent_run_id: str | None = None,
    ) -> AppDryRunInfo:
        prepared = self._prepare(app, scheduler, cfg, workspace, parent_run_id)
        prepared._new_request()  # a wrong request is refused now
        return prepared

    def dryrun_component(
        self,
        component: str,
        component_args: _Arguments,
        scheduler: str,
        cfg: _Cfg = None,
        workspace: str | None = None,
        parent_run_id: str | None = None,
    ) -> AppDryRunInfo:
        return self.dryrun(self._build(component, component_args), scheduler, cfg, workspace, parent_run_id)

    def schedule(self, dryrun_info: AppDryRunInfo) -> AppHandle:
        return self._handle(dryrun_info._scheduler, self._start(dryrun_info).id)

    def status(self, app_handle: AppHandle) -> AppStatus | None:
        """None for an app that is not known."""
        return _status(job) if (job := self._find(app_handle)) else None

    def wait(self, app_handle: AppHandle, wait_interval: float = 10) -> AppStatus | None:
        """It returns as soon as the app has ended, whatever `wait_interval` is."""
        if job := self._find(app_handle):
            job.wait_until_done()
        return self.status(app_handle)

    def cancel(self, app_handle: AppHandle) -> None:
        if job := self._find(app_handle):
            job.cancel()

    stop = cancel

    def describe(self, app_handle: AppHandle) -> AppDef | None:
        """Of another runner's app, the roles have only their names, images and sizes."""
        if (job := self._find(app_handle)) is None:
            return None
        if job.id in self._apps:
            return self._apps[job.id]
        facts = _replicas.layout(job.record.facts)
        roles = [Role(role["name"], role["image"], num_replicas=role["replicas"]) for role in facts["roles"]]
        return AppDef(facts["name"], roles)

    def log_lines(
        self,
        app_handle: AppHandle,
        role_name: str,
        k: int = 0,
        regex: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        should_tail: bool = False,
        streams: str | None = None,
    ) -> Iterator[str]:
        """Those of replica `k`, with their line ends."""
        if since or until or streams not in (None, "combined"):
            warn("A log has both streams and no times, so all of it is returned.")
        job = AttachedJob(Record.open(self._job(app_handle).record.folder))
        job.tails = Tails(_replicas.ranks(job.record.facts, role_name, [k]))
        return filter(re.compile(regex or "").search, _lines(job, should_tail))

    def list(self, scheduler: str) -> Sequence[ListAppResponse]:
        """The apps that have records here, newest first."""
        engine = _schedulers.SCHEDULERS.get(scheduler, [None])[0]
        return [
            ListAppResponse(
                record.id,
                _state(AttachedJob(record).status()),
                self._handle(scheduler, record.id),
                record.facts["torchx"]["name"],
            )
            for record in lookup.newest_first()[0]
            if "torchx" in record.facts and record.facts["engine"] == engine
        ]

    def _build(self, component: str, args: _Arguments) -> AppDef:
        return _components.build(component, args, self._component_defaults.get(component, {}))

    def _prepare(
        self,
        app: AppDef,
        scheduler: str,
        cfg: _Cfg,
        workspace: str | None,
        parent_run_id: str | None,
        owned: tuple[str, ...] = ("local_cwd",),
    ) -> AppDryRunInfo:
        """Apps on the `owned` schedulers end with this runner. The others are detached."""
        _translation.check(app)
        env = {"TORCHX_JOB_ID": self._handle(scheduler, macros.app_id)}
        if parent := os.environ.get("TORCHX_PARENT_RUN_ID", parent_run_id):
            env["TORCHX_PARENT_RUN_ID"] = parent

        def new_request() -> JobRequest:
            found = _schedulers.find(scheduler, cfg or {}, app.roles)
            return _translation.translate(app, found, env, workspace, detach=scheduler not in owned)

        return AppDryRunInfo(app, scheduler, new_request)

    def _start(self, prepared: AppDryRunInfo, shown: bool = False) -> JobHandle:
        request = prepared._new_request()
        job = launcher.submit(replace(request, display=_replicas.console(request.facts) if shown else None))
        self._jobs[job.id], self._apps[job.id] = job, prepared._app
        if not request.options.detach:
            self._owned.append(job)
        return job

    def _handle(self, scheduler: str, job_id: str) -> AppHandle:
        return make_app_handle(scheduler, self._name, job_id)

    def _find(self, handle: AppHandle) -> JobHandle | None:
        with contextlib.suppress(UnknownAppException):
            return self._job(handle)
        return None

    def _job(self, handle: AppHandle) -> JobHandle:
        if (job_id := parse_app_handle(handle).app_id) not in self._jobs:
            try:
                self._jobs[job_id] = AttachedJob(lookup.find(job_id))
            except UsageError as error:
                raise UnknownAppException(str(error)) from None
        return self._jobs[job_id]


def get_runner(
    name: str | None = None,
    component_defaults: Mapping[str, Mapping[str, str | None]] | None = None,
    **scheduler_params: object,
) -> Runner:
    """`scheduler_params` are accepted, and none is needed."""
    return Runner(name or "torchx", component_defaults or {})


def _state(status: Status) -> AppState:
    return AppState.__members__.get(status.state.name, AppState.UNKNOWN)


def _status(job: JobHandle) -> AppStatus:
    now, facts = job.status(), job.record.facts
    failure = facts["failure"]
    status = AppStatus(_state(now), now.attempt, failure["text"] if failure else now.reason or "")
    if failure:
        details = {"timestamp": int(facts["ended"] or 0), "py_callstack": failure["text"]}
        message = {"message": now.reason, "errorCode": failure["exit_code"], "extraInfo": details}
        status.structured_error_msg = json.dumps({"message": message})
    culprit = None if not failure or failure["rank"] is None else _replicas.members(facts)[failure["rank"]]

    def of_replica(role: str, number: int) -> ReplicaStatus:
        if failure and (role, number) == culprit:
            return ReplicaStatus(
                number, status.state, role, failure["host"] or "", status.structured_error_msg
            )
        return ReplicaStatus(number, AppState.CANCELLED if culprit else status.state, role, "")

    for role in _replicas.layout(facts)["roles"]:
        name = role["name"]
        status.roles.append(RoleStatus(name, [of_replica(name, k) for k in range(role["replicas"])]))
    return status


def _lines(job: AttachedJob, to_the_end: bool) -> Iterator[str]:
    job.refresh()
    while True:
        pieces, last = job.take_output() if to_the_end else job.tails.read(job.record, True)
        for piece in (piece for piece in pieces if piece.stream != NOTICE):
            yield from re.findall(r"[^\n]*\n|[^\n]+", piece.data.decode(errors="replace"))
        if last:
            return
        if not pieces:
            job.wait_for_output(None)
