"""Pickling as `multiprocessing` does, so that queues, locks, pipes and tensors stay shared."""

import contextlib
import functools
import linecache
import multiprocessing
import multiprocessing.connection
import multiprocessing.context
import multiprocessing.resource_sharer
import multiprocessing.spawn
import operator
import sys
import types
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torchgang._client.targets import payload, resolve
from torchgang._serialize import values
from torchgang._spec.errors import UsageError
from torchgang._worker.targets import functions

_REDUCERS = ChainMap(vars(ForkingPickler)["_extra_reducers"], payload.CallPickler.dispatch_table)


def spawn_target(
    fn: Callable[..., object], args: Sequence[Any], nprocs: int, start_method: str
) -> resolve.Target:
    program = resolve.function_program(fn)
    try:
        names = resolve.name_arguments(fn, program.name, (0, *args), {})
    except UsageError:
        names = {program.name: fn, "args": args}  # as with torch's, the children raise the TypeError
    script = _guarded_script() if start_method != "fork" and payload.is_in_main(fn) else None
    with _spawning(nprocs):
        # The preparation is unpickled first, and must be: fetching a descriptor needs its key.
        parts: tuple[object, ...] = (
            values.Call(multiprocessing.spawn.prepare, _preparation(script)),
            (fn, (values.Call(functions.own_rank), *args), {}),
        )
        call = values.Call(operator.getitem, parts, 1)
        pickler = functools.partial(_SharingPickler, main_is_imported=script is not None)
        written = payload.write(call, fn, names, pickler=pickler, seeds=start_method == "fork")
    # A lock that is collected here can no longer be opened there, so it lives as long as the job's payload.
    weakref.finalize(written["payload"], id, (fn, args))
    return resolve.Target(program, **written)


def _guarded_script() -> str | None:
    """The main script, if the children should import it, as torch's do, to set up its globals."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    if path is None or ("IPython" in sys.modules and sys.modules["IPython"].get_ipython()):
        return None
    guarded = any("__name__" in line and "__main__" in line for line in linecache.getlines(path))
    return str(path) if guarded else None


def _preparation(script: str | None) -> dict[str, Any]:
    data: dict[str, Any] = {"authkey": multiprocessing.current_process().authkey}
    if script is not None:
        spec = sys.modules["__main__"].__spec__
        by_name = spec is not None and not spec.name.endswith("__main__")
        data.update(
            {"init_main_from_name": spec.name} if spec and by_name else {"init_main_from_path": script}
        )
    return data


class _SharingPickler(payload.CallPickler):
    dispatch_table = _REDUCERS

    def __init__(self, write: values.Write, main_is_imported: bool) -> None:
        super().__init__(write)
        self.main_is_imported = main_is_imported

    def reducer_override(self, value: Any) -> Any:
        if self.main_is_imported and payload.is_in_main(value):
            return NotImplemented  # pickled by name
        return super().reducer_override(value)

    def reduce_storage(self, value: object) -> None:
        """Torch's own reducers move it to shared memory."""


class _Descriptor:
    """One copy of a descriptor for each child, which fetches it from this process."""

    def __init__(self, fd: int, children: int) -> None:
        self._copies = [multiprocessing.resource_sharer.DupFd(fd) for _ in range(children)]

    def detach(self) -> int:
        return self._copies[functions.own_rank()].detach()


@contextlib.contextmanager
def _spawning(children: int) -> Iterator[None]:
    """Locks and queues let themselves be pickled only while a process is being started."""
    starter = types.SimpleNamespace(
        duplicate_for_child=lambda fd: fd, DupFd=lambda fd: _Descriptor(fd, children)
    )
    multiprocessing.context.set_spawning_popen(starter)  # type: ignore[arg-type]
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(None)
