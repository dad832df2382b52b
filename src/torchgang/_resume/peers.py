"""The ranks that run a loop together. They talk over gloo, so no GPU waits for them."""

import contextlib
import ctypes
import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchgang._spec.errors import UsageError
from torchgang._worker.context import context

T = TypeVar("T")

_TAG = 0x7467  # apart from the user's own messages
_gloo: tuple[Any, Any] | None = None  # the default group, and ours beside it


class Peers:
    """All ranks of the job, or this one alone if it has no process group."""

    def __init__(self, own_rank: int) -> None:
        self.rank, self.size = 0, 1
        if _has_group():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            if self.rank != own_rank or context().world_size not in (1, self.size):
                raise UsageError(
                    f"tg.steps needs a process group of all the job's ranks, or none. Rank {own_rank} of "
                    f"{context().world_size} is rank {self.rank} of {self.size} in this one. "
                    "Use tg.save_checkpoint here."
                )
            self._group = _gloo_group()

    def refuse_late_group(self) -> None:
        """Ranks that began alone would each go on from a step of their own, and then wait for each other."""
        if self.size == 1 and _has_group():
            raise UsageError("The process group was made after tg.steps had begun. Make it before the loop.")

    def gather(self, value: T, most_bytes: int | None = None) -> list[T]:
        """Every rank's value. With `most_bytes` it takes one collective, and else two."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        most_bytes = most_bytes or max(self.gather(len(data), 32))
        own = torch.frombuffer(bytearray(data.ljust(most_bytes, b"\0")), dtype=torch.uint8)
        gathered = [empty(most_bytes) for _ in range(self.size)]
        dist.all_gather(gathered, own, self._group)
        return [pickle.loads(to_bytes(each)) for each in gathered]

    def move(self, memory: torch.Tensor | None, size: int, source: int, to: list[int]) -> torch.Tensor | None:
        """All ranks call it, and `source` gives `memory`. Those in `to` get a copy."""
        if len(to) > 1:
            memory = empty(size) if memory is None else memory
            dist.broadcast(memory, source, self._group)
        elif memory is not None:
            dist.send(memory, to[0], self._group, _TAG)
        elif self.rank == to[0]:
            dist.recv(memory := empty(size), source, self._group, _TAG)
        return memory if self.rank in to else None

    def pass_on(self, memory: torch.Tensor, distance: int) -> torch.Tensor:
        """Send to the rank that far ahead, and return what the one that far behind has sent."""
        ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        size = torch.tensor([len(memory)], device="cpu")
        sends = [dist.isend(each, ahead, self._group, _TAG) for each in (size, memory) if len(each)]
        dist.recv(theirs := torch.empty_like(size), behind, self._group, _TAG)
        if len(received := empty(int(theirs))):
            dist.recv(received, behind, self._group, _TAG)
        for send in filter(None, sends):
            send.wait()
        return received


def empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def to_bytes(memory: torch.Tensor) -> bytes:
    return ctypes.string_at(memory.data_ptr(), len(memory))


def _has_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def _gloo_group() -> Any:
    global _gloo
    if "cpu:gloo" in dist.get_backend_config():
        return None
    if _gloo is None or _gloo[0] is not dist.group.WORLD:
        world: Any = dist.group.WORLD
        timeout = dist.distributed_c10d.default_pg_timeout
        with contextlib.suppress(AttributeError, RuntimeError):  # ranks wait here for rank 0's evaluation
            timeout = max(timeout, world._get_backend(torch.device("cuda")).options._timeout)
        _gloo = world, dist.new_group(backend="gloo", timeout=timeout)
    return _gloo[1]
