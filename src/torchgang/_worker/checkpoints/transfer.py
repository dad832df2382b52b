"""Saving and finding checkpoints as bytes. `_protocol/series.py` says what a series is."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torchgang._protocol import messages as m
from torchgang._protocol.series import folder
from torchgang._spec.errors import Error, logged
from torchgang._worker import carried
from torchgang._worker.channel import BlockingLink, Channel
from torchgang._worker.checkpoints import outlet, requests
from torchgang._worker.checkpoints.requests import Reply, link

__all__ = ["Damaged", "Saving", "Stored", "find", "handle", "leave_to_another_rank", "link", "save", "skip"]

T = TypeVar("T")

_MOST_IN_FLIGHT = 8  # parts that have left the buffer may still wait for a commit

_in_flight: list[tuple[str, Saving]] = []  # with their series
_used: set[str] = set()  # the series in which this rank is past its first `find`
_latest: dict[str, Stored] = {}


class Damaged(Error):
    """A part of the checkpoint is damaged, and the user has been told. `find` now gives an older one."""


class _Replaced(Exception):
    """This node saw the part damaged, and the controller has sent a whole copy."""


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

    One that is never closed lasts while it is referred to, and until the next `find` or `save` in its
    series. Until then the checkpoint is not deleted as too old.
    """

    def __init__(self, channel: BlockingLink, found: m.Found, series: str, first: bool) -> None:
        self.name, self.label, self.per_rank = found.name, found.label, found.per_rank
        self.parts = len(found.checksums)
        self.workers = found.workers  # of this attempt
        self._channel, self._found, self._series, self._first = channel, found, series, first
        self._forget = weakref.finalize(self, _forget, channel, found)
        self._forget.atexit = False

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
        with requests.one_at_a_time(self._channel):
            paths = [self._wait_for(self._load(index)).path for index in indices]
            self._confirm(indices)
        return paths

    def read(self, index: int, read: Callable[[str, Callable[[], object]], T]) -> T:
        """Like `read(self.path(index), ...)`, but it may begin while the part is being verified.

        `read` must call its second argument, which waits for that, before it runs anything from the file.
        """

        @functools.cache
        def verified() -> str:
            with requests.waiting(for_peers=False):
                path = self._wait_for(loaded).path
                self._confirm([index])
            return path

        def check() -> None:
            if verified() != unverified:
                raise _Replaced

        with requests.one_at_a_time(self._channel):
            loaded = self._load(index, early := Reply())
            unverified = getattr(early.wait(), "path", "")
        if unverified:
            try:
                value = read(unverified, check)
                check()
                return value
            except Damaged:
                raise
            except Exception:
                if verified() == unverified:
                    raise
        return read(verified(), verified)

    def close(self) -> None:
        self._forget()

    def _load(self, index: int, early: Reply | None = None) -> Reply:
        if not self._forget.alive:
            raise Error(f"The checkpoint {self.name} has been closed.")
        part = self._found.id, self.name, index, self._found.checksums[index], self.per_rank
        return _ask(self._channel, m.Load, *part, early.id if early else 0, follower=early)

    def _confirm(self, indices: list[int]) -> None:
        self._wait_for(_ask(self._channel, m.Confirm, self._found.id, list(indices)))

    def _wait_for(self, reply: Reply) -> m.Loaded:
        loaded = reply.wait()
        if isinstance(loaded, m.Loaded) and loaded.damaged:
            if self._first:
                _used.discard(self._series)
            raise Damaged(f"The checkpoint {self.name} is damaged.")
        if not isinstance(loaded, m.Loaded) or loaded.problem:
            raise _unloadable(loaded)
        return loaded

    def __enter__(self) -> Stored:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def save(
    write: Callable[[Any], object],
    *,
    series: str = "",
    per_rank: bool = False,
    label: str = "",
    waited: bool = False,
) -> Saving:
    """`write(file)` gives this rank's part to `file.write`. Returns once the bytes have left the worker.

    Any rank may call it. With `per_rank` every rank must, with the same `series` and `label`, and the parts
    are committed together. The label is a short text for the manifest. `waited` says that `result` will be
    called at once, so storing may begin, and take CPU time, while the part is still being written.
    """
    folder(series)
    if (channel := link()) is None:
        return Saving.settled(False)
    with requests.one_at_a_time(channel):
        _move_on(series)
        _in_flight[:] = [each for each in _in_flight if not each[1].done()]
        reply, is_buffered = Reply(), isinstance(channel, Channel)
        file: outlet.Outlet | None = None
        about = (*channel.key, channel.rank, reply.id, per_rank, series, label)
        try:  # whatever happens the controller hears of it, or this rank's next part would take its place
            if len(_in_flight) >= _MOST_IN_FLIGHT:
                _in_flight[0][1].result()
            ours = carried.collect()
            if isinstance(channel, Channel):
                if not (waited or per_rank):
                    channel.send(m.Announce(*channel.key, channel.rank, reply.id, series))
                file = outlet.Buffered(channel, series, per_rank, eager=waited)
            else:
                file = outlet.Streamed(channel)
            write(file)
            file.finish()
            channel.send(m.Save(*about, ours))
        except BaseException:
            with contextlib.suppress(OSError):
                channel.send(m.Save(*about, abandoned=True))
            raise
        finally:
            if file:
                file.release()
        _in_flight.append((series, saving := Saving(reply, per_rank)))
    if not is_buffered:  # no supervisor would see it through if this worker ended
        saving.result()
    return saving


def skip(series: str) -> None:
    """In the place of a `per_rank` save that cannot begin, or this rank's next part would be taken for it."""
    if channel := link():
        with contextlib.suppress(OSError):
            channel.send(m.Save(*channel.key, channel.rank, 0, True, series, abandoned=True))


def leave_to_another_rank(series: str) -> Saving:
    """In the place of `save`, on the ranks that write nothing."""
    _move_on(series)
    return Saving.settled(True)


def find(series: str = "") -> Stored | None:
    """The newest checkpoint, without its bytes. It waits for saves in the series that are under way.

    All ranks of an attempt get the same at their first call, even if a quicker one has saved since. A rank
    that has saved, or has been through more collectives than the first to ask, gets what is newest now.
    """
    folder(series)
    if (channel := link()) is None:
        return None
    with requests.one_at_a_time(channel):
        for saving in [saving for its_series, saving in _in_flight if its_series == series]:
            saving.result()
        first = series not in _used
        _move_on(series)
        found = _ask(channel, m.Find, series, first, _collectives()).wait()
    if not isinstance(found, m.Found) or found.problem:
        raise _unloadable(found)
    if not found.name:
        return None
    _latest[series] = stored = Stored(channel, found, series, first)
    return stored


def handle(message: m.Message | None) -> None:
    """For the listening thread."""
    requests.handle(message)
    if isinstance(message, m.Poll):
        with logged("free the buffer of checkpoints"):
            requests.if_idle(outlet.give_memory_back)


def _move_on(series: str) -> None:
    _used.add(series)
    _latest.pop(series, None)


def _collectives() -> int:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    with contextlib.suppress(AttributeError, RuntimeError):  # there is no group, or it does not count
        return int(c10d._world.default_pg._get_sequence_number_for_group())  # type: ignore[union-attr]
    return 0


def _ask(
    channel: BlockingLink, kind: Callable[..., m.Message], *fields: object, follower: Reply | None = None
) -> Reply:
    reply = Reply(follower)
    channel.send(kind(*channel.key, channel.rank, reply.id, *fields))
    return reply


def _forget(channel: BlockingLink, found: m.Found) -> None:
    if channel.mine:
        with contextlib.suppress(OSError):
            channel.send(m.Forget(*found.key))


def _unloadable(reply: m.Message | None) -> Error:
    return Error(f"No checkpoint can be loaded: {getattr(reply, 'problem', 'the job has ended')}.")
