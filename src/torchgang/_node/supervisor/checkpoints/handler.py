"""What the supervisor does with each message about checkpoints, and how long its end waits for saves."""

import functools
import math
import os
from collections.abc import Callable

from torchgang._checkpoint.store import LONGEST_SILENCE, SILENCE_TO_TELL, STAYS, WAIT_TO_TELL
from torchgang._node.supervisor.checkpoints.direct import DirectRoute
from torchgang._node.supervisor.checkpoints.loader import PartLoader
from torchgang._node.supervisor.checkpoints.saver import PartSaver
from torchgang._node.supervisor.checkpoints.thread_link import ThreadLink
from torchgang._node.supervisor.uplink import Uplink
from torchgang._os import descriptors
from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol import messages as m


class CheckpointHandler:
    """Its methods are for the loop's thread."""

    def __init__(
        self, reactor: Reactor, uplink: Uplink, key: tuple[str, int], tell: Callable[[int, m.Message], object]
    ) -> None:
        """`tell` sends to a rank's worker."""
        self._reactor, self._uplink = reactor, uplink
        self._link = ThreadLink(reactor, uplink, key, tell)
        self._route = DirectRoute(self._link)
        self._loader = PartLoader(self._link, self._route)
        self._buffers: dict[int, int] = {}
        self._savers: dict[int, PartSaver] = {}
        self._announced: dict[int, m.Announce] = {}  # by rank, until its `Save` comes
        self._deadline, self._silence = math.inf, 0
        self._on_finished: Callback | None = None

    def buffer_for(self, rank: int) -> int:
        self._buffers[rank] = descriptors.in_memory("torchgang-checkpoint")
        return self._buffers[rank]

    def from_worker(self, message: m.CheckpointMessage) -> None:
        match message:
            case m.Filled(rank=rank) | m.Save(rank=rank):
                if not self._savers:
                    self._watch(self._link.moves)
                if rank not in self._savers:
                    self._savers[rank] = PartSaver(self._link, self._route, self._buffers[rank])
                if isinstance(message, m.Save):
                    self._announced.pop(rank, None)
                self._savers[rank].put(message)
            case m.Load():
                self._loader.load(message)
            case _:
                if isinstance(message, m.Forget):
                    self._loader.forget(message)
                elif isinstance(message, m.Announce):
                    self._announced[message.rank] = message
                self._uplink.send(message)

    def worker_ended(self, rank: int) -> None:
        """Other ranks may be waiting for a save that it has begun."""
        if announced := self._announced.get(rank):
            self.from_worker(m.Save(*announced.key, abandoned=True))
            self._remark(f"a checkpoint was cut short. {STAYS}")

    def from_controller(self, message: m.CheckpointMessage | m.Chunk, body: bytes) -> None:
        if isinstance(message, m.Chunk):
            self._loader.write(body)
        else:
            self._link.hear(message)

    def note_progress(self) -> None:
        self._link.moves += 1

    def hurry(self, seconds: float) -> None:
        """A save that is still on this node by then is given up."""
        self._deadline = min(self._deadline, self._reactor.now() + seconds)
        self._reactor.later(seconds, lambda: self._give_up("the job is being stopped"))

    def finish(self, then: Callback) -> None:
        """The workers have ended. `then` is called once their saves have left, or were given up."""
        self._on_finished, self._silence = then, 0
        if not self._savers:
            self._finished()
            return
        for rank, saver in self._savers.items():
            saver.finish(functools.partial(self._saver_finished, rank))
        self._reactor.later(WAIT_TO_TELL, self._tell_of_the_wait)
        if self._deadline <= self._reactor.now():  # an idle saver still gets its turn
            self._reactor.later(0.25, lambda: self._give_up("the job is being stopped"))

    def _saver_finished(self, rank: int) -> None:
        del self._savers[rank]
        if not self._savers:
            self._finished()

    def _tell_of_the_wait(self) -> None:
        if self._on_finished:
            self._remark("waiting for a checkpoint that is still being stored")

    def _watch(self, moves_before: int) -> None:
        """Once a second, from the first save on."""
        moves, waits = self._link.moves, self._on_finished or self._link.writers
        self._silence = self._silence + 1 if waits and moves == moves_before else 0
        if self._silence == SILENCE_TO_TELL and self._link.writers:
            silence = f"which has not answered {os.uname().nodename} for {self._silence} s"
            self._remark(f"waiting for the checkpoint storage, {silence}")
        elif self._silence >= LONGEST_SILENCE:
            self._give_up(f"nothing of it has moved for {self._silence} s")
        self._reactor.later(1, lambda: self._watch(moves))

    def _remark(self, text: str) -> None:
        self._uplink.send(m.Remark(*self._link.key, text))

    def _give_up(self, reason: str) -> None:
        if self._on_finished:
            self._remark(f"gave up on a checkpoint, as {reason}. {STAYS}")
            for rank in self._savers:  # so that no later part begins with this one's chunks
                self._uplink.send(m.Save(*self._link.key, rank, 0, abandoned=True))
            self._uplink.stop_streams()
            self._finished()

    def _finished(self) -> None:
        if then := self._on_finished:
            self._on_finished = None
            then()
