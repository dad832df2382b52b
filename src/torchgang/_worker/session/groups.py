"""Freeing ranks that wait in a collective for one that will not come, and connecting them again.

Gloo cannot be aborted, so its sockets are cut. Each group then gets new back ends, and stays the same
object: DDP, FSDP, device meshes and the user's variables all hold it.
"""

import contextlib
import functools
import itertools
import os
import sys
import time
from typing import Any

from torchgang._os import sockets
from torchgang._protocol.session import NEW_GROUPS, GroupProgress, GroupRepair, RankSurvey
from torchgang._spec.errors import logged
from torchgang._worker.context import context, tell_user
from torchgang._worker.group import join_group
from torchgang._worker.imports import when_imported
from torchgang._worker.patches import pytorch
from torchgang._worker.session import models

# A group keeps the first back end that it gets for each type, which is one byte. Torch uses the lowest few.
SPARE_TYPES = range(16, 256, 2)  # each for gloo, and the next for NCCL


class SessionGroups:
    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._sockets: set[sockets.OpenSocket] = set()
        self._is_cut = False
        self._repair = 0  # keeps the store's keys apart from those that a failed call has left
        self._call, self._counts = 0, dict[str, int]()
        # Or NCCL's watchdog would end the process of a rank whose collective is aborted.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        when_imported("torch", self._watch_gloo)
        self._join()

    def begin(self, call: int) -> None:
        self._counts, self._call = _counts(), call

    def progress(self, call: int) -> dict[str, GroupProgress]:
        """What this rank has begun during that call."""
        now = _counts()
        before = self._counts if call == self._call else now
        members = {name: _c10d().get_process_group_ranks(group) for group, name in _groups().items()}
        members[NEW_GROUPS] = list(range(context().world_size))
        return {
            name: GroupProgress(ranks, now.get(name, 0) - before.get(name, 0))
            for name, ranks in members.items()
        }

    def cut(self) -> bool:
        """For any thread. Returns whether NCCL was aborted, after which its collectives give wrong values."""
        was_cut, self._is_cut = self._is_cut, True
        sockets.disconnect(self._sockets)
        nccl = [each for group in _groups() for each in _backends(group).values() if each.name() == "nccl"]
        if nccl and not was_cut:
            with logged("abort NCCL"):
                nccl[0]._group_start()  # one abort must not wait for another
                try:
                    for backend in nccl:
                        (getattr(backend, "abort", None) or backend._shutdown)()
                finally:
                    nccl[0]._group_end()
        return bool(nccl)

    def survey(self, call: int) -> RankSurvey:
        c10d, groups, progress = _c10d(), _groups(), self.progress(call)
        may_have_run_fsdp = any(group.count for group in progress.values()) and bool(models.sharded())
        return RankSurvey(
            c10d.get_rank() if groups else None,
            progress,
            groups[c10d.GroupMember.WORLD] if groups else None,
            _counts()[NEW_GROUPS],
            {name: models.outlines(group) for group, name in groups.items()},
            self._is_cut or models.are_in_a_step() or may_have_run_fsdp,
        )

    def repair(self, plan: GroupRepair) -> None:
        if plan.reconnects:
            self.cut()
            self._is_cut, self._repair, self._sockets = False, plan.number + 1, set()
            try:
                self._reconnect(plan)
            except BaseException:
                self._is_cut = True
                raise
            models.restart_sharded()
        for group, name in _groups().items():
            if plan.reconnects:
                models.restart(group, together=name in plan.alike)
            if name in plan.used:
                models.align(group)

    def _reconnect(self, plan: GroupRepair) -> None:
        pytorch.use_new_keys(keys := f"repair-{plan.number}")
        if (c10d := _c10d()) is None:
            return
        world, groups, kind = c10d.GroupMember.WORLD, _groups(), None
        with contextlib.suppress(IndexError, ValueError):
            kind = c10d.ProcessGroup.BackendType(SPARE_TYPES[plan.number % (len(SPARE_TYPES) + 1)])
        if groups and groups[world] not in plan.keep:  # other ranks have not joined it
            c10d.destroy_process_group()
            pytorch.use_new_keys(keys)
        elif groups and kind is None:
            self._start_over(world)
            return
        for group, name in _groups().items():
            if name in plan.keep:
                _replace_backends(group, name, kind)
            else:
                c10d.destroy_process_group(group)
        c10d._world.group_count = plan.made if plan.keep else 0

    def _start_over(self, world: Any) -> None:
        c10d, backend = _c10d(), _c10d().get_backend()
        c10d.destroy_process_group()
        self._backend = self._backend or str(backend)
        self._join()
        models.move(world, c10d.GroupMember.WORLD)
        tell_user(
            "the default process group is a new one. Its DDP models follow it, but make other groups again"
        )

    def _join(self) -> None:
        if self._backend:
            join_group(self._backend)
            _connect_nccl(_c10d().GroupMember.WORLD)

    def _watch_gloo(self) -> None:
        if (gloo := getattr(sys.modules.get("torch._C._distributed_c10d"), "ProcessGroupGloo", None)) is None:
            return
        original = gloo.__init__

        @functools.wraps(original)
        def init(backend: Any, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> None:
            store = _c10d().PrefixStore(f"session-{self._repair}", store)
            self._meet(store, size)
            before = sockets.open_sockets()
            original(backend, store, rank, size, *args, **kwargs)
            now = sockets.open_sockets()
            self._sockets = (self._sockets & now) | (now - before)

        gloo.__init__ = init

    def _meet(self, store: Any, size: int) -> None:
        """Nothing could free a rank that waits in the store, or in gloo's own set-up. So it waits here."""
        arrived, pauses = store.add("arrived", 1), itertools.count(0.0002, 0.0001)
        while arrived < size:
            if self._is_cut:
                raise RuntimeError("gloo: Connection closed, as not all ranks have come to make this group")
            time.sleep(min(next(pauses), 0.05))
            arrived = store.add("arrived", 0)


def _c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def _groups() -> dict[Any, str]:
    """In the order of their making, which is the same on all ranks."""
    c10d = _c10d()
    return dict(c10d._world.pg_names) if hasattr(c10d, "_world") and c10d.is_initialized() else {}


def _backends(group: Any) -> dict[Any, Any]:
    """Those of gloo and NCCL, by device, without the wrapper that TORCH_DISTRIBUTED_DEBUG adds."""
    found = {device: group._get_backend(device) for device in group._device_types}
    found = {device: getattr(backend, "wrapped_pg", backend) for device, backend in found.items()}
    return {device: backend for device, backend in found.items() if backend.name() in ("gloo", "nccl")}


def _counts() -> dict[str, int]:
    counts = {
        name: sum(backend._get_sequence_number_for_group() for backend in _backends(group).values())
        for group, name in _groups().items()
    }
    return {**counts, NEW_GROUPS: getattr(getattr(_c10d(), "_world", None), "group_count", 0)}


def _replace_backends(group: Any, name: str, kind: Any) -> None:
    c10d, made = _c10d(), dict[str, Any]()
    for device, old in sorted(_backends(group).items(), key=lambda item: str(item[0])):
        if old.name() not in made:
            store = c10d.PrefixStore(f"{kind.value}/{old.name()}", c10d._world.pg_map[group][1])
            place = store, group.rank(), group.size()
            if old.name() == "gloo":
                new = c10d.ProcessGroupGloo(*place, timeout=old.options._timeout)
                with contextlib.suppress(AttributeError):  # for the flight recorder, where torch has one
                    new.options.global_ranks_in_group = old.options.global_ranks_in_group
                    new.options.group_name = name
            else:
                with contextlib.suppress(AttributeError):
                    old.options.split_from = None
                new = c10d.ProcessGroupNCCL(*place, old.options)
            made[old.name()] = new
        own_kind = type(kind)(kind.value + (old.name() == "nccl"))
        group._register_backend(device, own_kind, made[old.name()])
    with contextlib.suppress(AttributeError):
        group._set_group_name(name)
    _connect_nccl(group)


def _connect_nccl(group: Any) -> None:
    """It would connect in its first collective, where no abort frees a rank that waits for another."""
    if any(backend.name() == "nccl" for backend in _backends(group).values()):
        _c10d().all_reduce(total := sys.modules["torch"].zeros(1, device="cuda"), group=group)
        total.item()
