"""Giving each attempt the caller's present credentials, as a token may expire while a job waits or runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from torchgang._os.reactor import Reactor
from torchgang._protocol.link import Link
from torchgang._protocol.messages import AttemptMessage, Prepare

_TIMEOUT = 10.0  # after that, the attempt starts with the values that it has


class Renewal:
    """Holds back a job's messages, in their order, while a thread asks for an attempt's values."""

    def __init__(
        self,
        renew: Callable[[], Mapping[str, str]],
        inherited: Mapping[str, str],
        reactor: Reactor,
        send: Callable[[AttemptMessage, Link], None],
    ) -> None:
        self._renew, self._inherited, self._reactor, self._send = renew, inherited, reactor, send
        self._attempt: int | None = None
        self._values: Mapping[str, str] = {}
        self._held: list[tuple[AttemptMessage, Link]] | None = None

    def send(self, message: AttemptMessage, link: Link) -> None:
        if self._held is not None:
            self._held.append((message, link))
        elif not isinstance(message, Prepare):
            self._send(message, link)
        elif message.attempt == self._attempt:
            self._send(self._renewed(message), link)
        else:
            self._attempt, self._held = message.attempt, [(message, link)]
            self._ask(message.attempt)

    def _ask(self, attempt: int) -> None:
        def finish(values: Mapping[str, str]) -> None:
            if attempt != self._attempt or self._held is None:
                return
            timer.cancel()
            self._values = {**self._values, **values}
            held, self._held = self._held, None
            for message, link in held:
                self.send(message, link)

        timer = self._reactor.later(_TIMEOUT, functools.partial(finish, {}))
        executor = self._reactor.executor("renewal", lambda error: finish({}))
        executor.run(self._renew, finish)
        executor.close()

    def _renewed(self, order: Prepare) -> Prepare:
        """A value that the user has given with `env` stays."""
        values = {
            name: value
            for name, value in self._values.items()
            if name in self._inherited and order.env.get(name) == self._inherited[name]
        }
        return replace(order, env={**order.env, **values})
