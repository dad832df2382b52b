"""A pool whose controller runs in a gateway."""

from __future__ import annotations

import os
import threading

from torchgang._control.plans import JobPlan
from torchgang._os.sync import Notifier, SafeEvent
from torchgang._protocol.messages import Chunk
from torchgang._runtime.placement import JobInputs, JobOwner
from torchgang.engines._login.calls import in_background
from torchgang.engines._login.relayed_job import RelayedJob, try_to_ask
from torchgang.engines._login.session import GatewaySession, Login, held_session
from torchgang.engines._remote import RemoteEngine


class LoginPool:
    """The gateway holds its nodes until it is retired, or the caller has been away for the idle time."""

    def __init__(self, login: Login, engine: RemoteEngine) -> None:
        """`engine` is the one that runs there."""
        self._login, self._engine, self._id = login, engine, os.urandom(6).hex()
        self._ports = engine.agent_settings().ports
        self._session, self._renewing = held_session(login, self._ports), threading.Lock()
        self._jobs: dict[str, RelayedJob] = {}
        self._changed, self._ended = Notifier(), SafeEvent()
        self._retiring = SafeEvent()
        in_background(self._retire_when_told)

    def submit(self, plan: JobPlan, inputs: JobInputs, owner: JobOwner, idle_time: float) -> None:
        job = self._jobs[plan.id] = RelayedJob(plan, inputs, owner, self._changed.notify)

        def run() -> None:
            job.run(self._live_session, (self._id, self._engine, idle_time))
            del self._jobs[plan.id]
            self._changed.notify()

        in_background(run)

    def cancel(self, job: str, signal: str) -> None:
        if found := self._jobs.get(job):
            found.news.put(signal)

    def look(self, job: str) -> None:
        in_background(try_to_ask, self._session, "look", job)

    def write(self, to: Chunk, data: bytes) -> None:
        if found := self._jobs.get(to.job):
            found.write(to, data)

    def hold(self, change: int) -> None:
        pass

    def retire(self) -> threading.Event:
        self._retiring.set()
        return self._ended

    def abandon(self) -> None:
        pass  # the cleanup guard ends the gateway's jobs, whoever has its connection

    def _live_session(self) -> GatewaySession:
        """A gateway that has been ended costs its jobs, but not the rest of a `with` block."""
        with self._renewing:
            if self._session.calls.lost:
                ended, self._session = self._session, held_session(self._login, self._ports)
                ended.release()
            return self._session

    def _retire_when_told(self) -> None:
        def retire() -> None:
            try_to_ask(session, "retire", self._id)
            retired.set()
            self._changed.notify()

        self._retiring.wait()
        # Early, so that the nodes are given back as the last job ends, even if the caller is away by then.
        self._changed.wait_for(lambda: all(job.is_taken for job in list(self._jobs.values())))
        session, retired = self._session, SafeEvent()
        in_background(retire)
        self._changed.wait_for(lambda: not self._jobs and (retired.is_set() or session.cut_at))
        session.release()
        self._ended.set()
