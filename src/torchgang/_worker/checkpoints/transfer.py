"""Saving and finding checkpoints as bytes. `_protocol/series.py` says what a series is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torchgang._protocol import messages as m
from torchgang._protocol.series import folder
from torchgang._spec.errors import Error
from torchgang._worker import carried
from torchgang._worker.channel import BlockingLink
from torchgang._worker.checkpoints import requests
from torchgang._worker.checkpoints.requests import Reply, link

__all__ = ["Damaged", "Saving", "Stored", "find", "leave_to_another_rank", "link", "save"]

_saved_in: set[str] = set()


class Damaged(Error):
    """A part of the checkpoint is damaged, and the user has been told. `find` now gives an older one."""


class Saving:
    """A checkpoint on its way to storage."""

    def __init__(self, reply: Reply | bool, per_rank: bool = False) -> None:
        self._reply, self._per_rank = reply, per_rank

    @classmethod
    def settled(cls, stored: bool) -> Saving:
        return cls(stored)

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return isinstance(self._reply, bool) or self._reply.arrived.is_set()

    def result(self) -> bool:
        """Wait until it is safe. False if it could not be stored, and the caller is then told why."""
        if isinstance(self._reply, bool):
            return self._reply
        with requests.waiting(for_peers=self._per_rank):
            reply = self._reply.wait()
        return isinstance(reply, m.Saved) and reply.stored


class Stored:
    """A checkpoint that was found. Its paths last until it is closed, as at the end of a `with` block.

    One that is never closed lasts while it is referred to, and until the next `find` in its series.
    """

    def __init__(self, channel: BlockingLink, found: m.Found) -> None:
        self.name, self.label, self.per_rank = found.name, found.label, found.per_rank
        self.parts = len(found.checksums)
        self.workers = found.workers  # of this attempt
        self._channel, self._found = channel, found

    def carried(self, index: int) -> str:
        """For `carried.hand_out`."""
        return self._found.carried[index]

    def path(self, index: int) -> str:
        """A file on this node with that part, which has been verified. It must not be changed.

        Raises `Damaged` if ANY part of the checkpoint is, on every rank that asks, and before any rank has
        got a path. The caller must then `find` again, and so all come to the same older checkpoint.
        Act on a checkpoint's label or carried state only after the first `path` has returned.
        """
        return self.paths([index])[0]

    def paths(self, indices: list[int]) -> list[str]:
        """Like `path`, and quicker than a call for each."""
        paths = []
        for index in indices:
            with requests.one_at_a_time(self._channel):
                reply, checksum = Reply(), self._found.checksums[index]
                key = (*self._channel.key, self._channel.rank, reply.id)
                self._channel.send(m.Load(*key, self.name, index, checksum))
                loaded = reply.wait()
            if not isinstance(loaded, m.Loaded) or loaded.problem:
                raise _unloadable(loaded)
            paths.append(loaded.path)
        return paths

    def close(self) -> None:
        pass

    def __enter__(self) -> Stored:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def save(
    write: Callable[[Any], object], *, series: str = "", per_rank: bool = False, label: str = ""
) -> Saving:
    """`write(file)` gives this rank's part to `file.write`. Returns once the bytes have left the worker.

    Any rank may call it. With `per_rank` every rank must, with the same `series` and `label`, and the parts
    are committed together. The label is a short text for the manifest.
    """
    folder(series)
    if (channel := link()) is None:
        return Saving.settled(False)
    with requests.one_at_a_time(channel):
        _saved_in.add(series)
        reply = Reply()
        key = (*channel.key, channel.rank, reply.id)
        try:
            ours = carried.collect()
            write(_Outgoing(channel.writer(m.CHECKPOINT)))
        except BaseException:
            with contextlib.suppress(OSError):
                channel.send(m.Save(*key, per_rank, series, label, abandoned=True))
            raise
        channel.send(m.Save(*key, per_rank, series, label, ours))
    return Saving(reply, per_rank)


def leave_to_another_rank(series: str) -> Saving:
    """In the place of `save`, on the ranks that write nothing."""
    _saved_in.add(series)
    return Saving.settled(True)


def find(series: str = "") -> Stored | None:
    """The newest checkpoint, without its bytes. All ranks of an attempt get the same at their first call."""
    folder(series)
    if (channel := link()) is None:
        return None
    with requests.one_at_a_time(channel):
        reply = Reply()
        channel.send(m.Find(*channel.key, channel.rank, reply.id, series))
        found = reply.wait()
    if not isinstance(found, m.Found) or found.problem:
        raise _unloadable(found)
    return Stored(channel, found) if found.name else None


def _unloadable(reply: m.Message | None) -> Error:
    return Error(f"No checkpoint can be loaded: {getattr(reply, 'problem', 'the job has ended')}.")


class _Outgoing:
    def __init__(self, write: Callable[[memoryview], None]) -> None:
        self._write = write

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self._write(view)
        return len(view)

    def flush(self) -> None:
        pass
