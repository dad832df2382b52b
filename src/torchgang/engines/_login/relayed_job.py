"""A job that a gateway runs, as its caller follows it: its events are published again here."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchgang._control.controller import internal_failure
from torchgang._control.plans import JobPlan
from torchgang._protocol.events import Began, Done, Notice, OnLoginNode, Outcome, failed
from torchgang._protocol.frames import MAX_BODY, frame
from torchgang._protocol.messages import Chunk, Failure, Message, Offer, WheelsWanted
from torchgang._runtime.placement import JobInputs, JobOwner
from torchgang._spec.errors import Error, logged
from torchgang._spec.status import State
from torchgang.engines._login import sending
from torchgang.engines._login.calls import Disconnected, frames, in_background
from torchgang.engines._login.session import GatewaySession

_WAIT_TO_TELL = 2.0
_LAST_WAIT = 5.0  # for a cancelled job that is out of reach, or that has been killed


class RelayedJob:
    def __init__(self, plan: JobPlan, inputs: JobInputs, owner: JobOwner, notify: Callable[[], None]) -> None:
        self.is_taken = False
        self.news = queue.SimpleQueue[str | Outcome | None]()  # a signal, the end, or that it is taken
        self._plan, self._inputs, self._owner, self._notify = plan, inputs, owner, notify
        self._attempt, self._is_over = 0, False
        self._publishing = threading.Lock()
        self._session: GatewaySession | None = None
        self._written: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outcome: Outcome | None = None  # the gateway's, which comes before the last files
        self._has_files, self._folder = False, ""

    def write(self, to: Chunk, data: bytes) -> None:
        """All of it goes as one call's bulk, which keeps the order."""
        self._written.put(
            b"".join(frame(to, data[at : at + MAX_BODY]) for at in range(0, len(data), MAX_BODY))
        )

    def run(self, connect: Callable[[], GatewaySession], pool: tuple[object, ...]) -> None:
        in_background(self._follow, connect, pool)
        outcome = self._supervise()
        self._written.put(None)
        has_all = bool(self._outcome and self._has_files)
        if self._outcome and not has_all:
            self._tell(f"the job's last files have not all come back. They stay in {self._folder}")
        with self._publishing:
            self._is_over = True
        with logged("close a job's inputs"):
            self._inputs.close()
        with logged("publish a job's end"):
            self._owner.publish(Done(self._plan.id, outcome))
        if session := self._session:
            session.listeners.discard(self._tell)
            if has_all:
                in_background(try_to_ask, session, "forget", self._plan.id)
            else:  # it may run, or be about to. The gateway should know that before its pool is retired
                in_background(try_to_ask, session, "cancel", self._plan.id, "SIGTERM").join(
                    0 if session.cut_at else _LAST_WAIT
                )

    def _supervise(self) -> Outcome:
        """Pass cancels on. If the gateway's word would keep the user waiting, the job ends without."""
        signal, since = "", 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                news = self.news.get(timeout=0.5 if signal else None)
                if isinstance(news, Outcome):
                    return news
                if news and self._outcome:
                    return self._outcome
                if news:
                    signal, since = news, time.monotonic()
                if signal and not self.is_taken:
                    return Outcome(State.CANCELLED, 0)
                if signal:
                    in_background(try_to_ask, self._session, "cancel", self._plan.id, signal)
            is_urgent = signal == "SIGKILL" or (signal and self._session and self._session.cut_at)
            if is_urgent and time.monotonic() > since + _LAST_WAIT:
                if self._outcome:
                    return self._outcome
                self._tell("the cluster has not confirmed the cancel yet. It is passed on in the background")
                return Outcome(State.CANCELLED, self._attempt)

    def _follow(self, connect: Callable[[], GatewaySession], pool: tuple[object, ...]) -> None:
        try:
            self._session = session = connect()
            session.listeners.add(self._tell)
            outcome = self._relay(session, pool)
        except Error as error:
            if self._session:
                self._session.stored, self._session.tree = {}, None
            kind = "node_lost" if self.is_taken and isinstance(error, Disconnected) else "placement"
            outcome = failed(Failure(kind, str(error).rstrip(".")), self._attempt)
        except Exception as error:  # no caller must be left waiting
            outcome = failed(internal_failure(error), self._attempt)
        self.news.put(outcome)

    def _relay(self, session: GatewaySession, pool: tuple[object, ...]) -> Outcome:
        plan, inputs = self._plan, self._inputs
        if plan.shares_files and plan.options.outputs:
            plan = sending.with_earlier_outputs(plan, inputs, self._owner.shared_files([0])[0])
        parcel, bulk = sending.send(session, plan, inputs, None, self._tell)
        bulk = (piece for piece in bulk if self._check_wanted())
        files = threading.Thread(
            target=self._fetch_files, args=[session], name="torchgang-login", daemon=True
        )
        for event, body in frames(session.calls.stream("run", *pool, parcel, bulk=bulk)):
            if isinstance(event, Done):
                self._outcome = event.outcome
                files.join(_WAIT_TO_TELL)
                if files.is_alive():
                    self._tell(f"fetching the job's last files from {self._folder}")
                files.join()
                return event.outcome
            if isinstance(event, OnLoginNode):
                event = replace(event, login=session.for_record)
                self._folder = f"{session.login.destination}:{event.record}"
            if not self.is_taken:
                self.is_taken = True
                sending.note_arrival(session, parcel, plan, inputs)
                files.start()
                in_background(self._send_writes, session)
                self.news.put(None)
                self._notify()
            if isinstance(event, Began):
                self._attempt = event.attempt
            if isinstance(event, WheelsWanted):
                in_background(self._send_wheels, session, event)
            else:
                self._publish(event, body)
        raise Disconnected("the job's events have broken off")

    def _fetch_files(self, session: GatewaySession) -> None:
        """The gateway offers them as a node would."""
        job, owner, stored = self._plan.id, self._owner, True
        with logged("fetch a job's files"):
            while offers := [message for message, _ in frames(session.calls.stream("offer", job, stored))]:
                for offer in offers:
                    self._publish(offer)
                assert isinstance(offer, Offer)
                if stored := (offsets := owner.wanted_files(offer.node)) is not None:
                    for message, body in frames(session.calls.stream("fetch", job, offsets)):
                        self._publish(message, body)
                    stored = owner.has_stored_files(offer.node)
            self._has_files = stored

    def _send_writes(self, session: GatewaySession) -> None:
        if (first := self._written.get()) is not None:
            with logged("write to workers"):
                rest: Any = iter(self._written.get, None)
                session.calls.ask("write", self._plan.id, bulk=itertools.chain([first], rest))

    def _send_wheels(self, session: GatewaySession, wanted: WheelsWanted) -> None:
        job, inputs = self._plan.id, self._inputs
        assert inputs.fetch_wheels is not None
        try:
            answer = inputs.fetch_wheels(wanted.request)
            contents = sending.Contents({}, dict(answer["files"].values()))
            parcel, bulk = sending.send_contents(session, contents, inputs, self._plan.cwd)
            session.calls.ask("wheels", job, wanted.number, answer, parcel, bulk=bulk)
        except Exception as error:  # a node is waiting
            try_to_ask(session, "wheels", job, wanted.number, {"files": {}, "problem": str(error)}, None)

    def _check_wanted(self) -> bool:
        if self._is_over:
            raise Error("the job was cancelled")
        return True

    def _publish(self, event: Message, body: bytes = b"") -> None:
        with self._publishing:
            self._check_wanted()
            self._owner.publish(event, body)

    def _tell(self, text: str) -> None:
        with logged("tell of the connection"):
            self._publish(Notice(self._plan.id, text))


def try_to_ask(session: GatewaySession, name: str, *args: object) -> None:
    with logged(f"make the call {name}"):
        session.calls.ask(name, *args)
