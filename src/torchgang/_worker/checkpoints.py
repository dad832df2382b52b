"""`tg.save_checkpoint` and `tg.load_checkpoint`. The controller stores them, so nodes need share nothing."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import queue
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torchgang._protocol.messages import CHECKPOINT, Load, Loaded, Message, Save, Saved
from torchgang._serialize import tensors
from torchgang._spec.checks import Device, device_name
from torchgang._spec.errors import Error, UsageError
from torchgang._worker import carried, gpu
from torchgang._worker.channel import BlockingLink, current

# For the watcher.
busy = waiting_for_peers = False
transfers = 0

relay: BlockingLink | None = None  # in a worker that torch's elastic agent has started

_turn = threading.RLock()
_unanswered = 0
_replies: queue.SimpleQueue[Saved | Loaded | None] = queue.SimpleQueue()


def save_checkpoint(state: Any, *, per_rank: bool = False) -> bool:
    """Store rank 0's `state` with `torch.save`, and return when it is safe. Other ranks return at once.

    With `per_rank`, every rank must call it, and their states are committed together.
    Returns False if it could not be stored. The caller is told why, and the earlier checkpoints stay.
    """
    global waiting_for_peers
    channel = link()
    if channel is None:
        warnings.warn("This is no torchgang worker, so save_checkpoint stores nothing.", stacklevel=2)
        return False
    if channel.rank and not per_rank:
        return True
    import torch

    with _one_at_a_time(channel):
        file = _Outgoing(channel.writer(CHECKPOINT))
        try:
            ours = carried.collect()
            torch.save(state, file, pickle if per_rank else _WHOLE_TENSORS_ONLY)
        except BaseException:
            with contextlib.suppress(OSError):
                channel.send(Save(*channel.key, channel.rank, "", per_rank))
            raise
        try:
            waiting_for_peers = per_rank
            reply = _ask(channel, Save(*channel.key, channel.rank, file.hash.hexdigest(), per_rank, ours))
        finally:
            waiting_for_peers = False
    return isinstance(reply, Saved) and reply.stored


def load_checkpoint(*, map_location: Device | None = None) -> Any:
    """The newest whole checkpoint, or None.

    `map_location` takes every tensor, as with `torch.load`. Without it, CUDA tensors go to this
    worker's own device.
    """
    device = device_name("map_location", map_location)
    channel = link()
    if channel is None:
        return None
    with _one_at_a_time(channel):
        reply = _ask(channel, Load(*channel.key, channel.rank))
        if not isinstance(reply, Loaded):
            raise Error("No checkpoint can be loaded: the job has ended.")
        if reply.problem:
            raise Error(f"No checkpoint can be loaded: {reply.problem}.")
        if not reply.digest:
            return None
        with open(reply.path, "rb") as file:
            state = tensors.torch_load(file, device or _ToOwnDevice())
    carried.hand_out(reply.carried)
    return state


def link() -> BlockingLink | None:
    """None where no one keeps checkpoints."""
    return current() or (relay if relay and relay.mine else None)


def handle(message: Message | None) -> None:
    if message is None or isinstance(message, Saved | Loaded):
        _replies.put(message)


@contextlib.contextmanager
def _one_at_a_time(channel: BlockingLink) -> Iterator[None]:
    global busy
    with _turn:
        if busy or channel.interrupted:
            raise Error(
                "A signal handler has cut into a checkpoint's transfer. Use tg.should_stop() instead."
            )
        busy = True
        try:
            yield
        finally:
            busy = False


def _ask(channel: BlockingLink, request: Save | Load) -> Saved | Loaded | None:
    global _unanswered, transfers
    transfers += 1
    channel.send(request)
    _unanswered += 1  # an interrupt may have left earlier requests so
    while (reply := _replies.get()) is not None:
        _unanswered -= 1
        if not _unanswered:
            return reply
    _replies.put(None)
    return None


class _ToOwnDevice(dict[Any, Any]):
    """A mapping, because torch refuses a function as the `map_location` of tensor subclasses."""

    def get(self, saved_on: Any, default: Any = None, /) -> str:
        return gpu.own_device_for(str(saved_on))


class _RefusesParts(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if tensors.is_part(value):
            raise UsageError(
                "This state has sharded tensors, so every rank would load rank 0's part. Call "
                "save_checkpoint(state, per_rank=True) on every rank, or save the full state dict:\n"
                + tensors.FULL_STATE_DICT
            )
        return NotImplemented


_WHOLE_TENSORS_ONLY = types.SimpleNamespace(__name__="pickle", Pickler=_RefusesParts)


class _Outgoing:
    def __init__(self, write: Callable[[memoryview], None]) -> None:
        self.hash = hashlib.sha256()
        self._write = write

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self.hash.update(view)
        self._write(view)
        return len(view)

    def flush(self) -> None:
        pass
