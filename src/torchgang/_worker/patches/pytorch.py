"""Faults in torch that a launcher can prevent. Each patch is skipped where torch differs."""

import functools
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import Counter
from typing import Any

from torchgang._os.processes import wait_for_sender
from torchgang._os.system import LINUX
from torchgang._worker.imports import when_imported
from torchgang._worker.patches import frameworks

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_installed = False
_store_port: str | None = None
_destroyed: Counter[int] = Counter()  # groups, by size, as only those ranks count alike
_keys = ""
_ddp_models: list[weakref.ref[Any]] = []


def install(store_port: str | None = None) -> None:
    global _installed, _store_port
    _store_port = store_port
    if not _installed:
        _installed = True
        when_imported("torch", _patch)
        frameworks.install()


def ddp_models() -> list[Any]:
    """Those that live, in the order in which they were made."""
    return [model for reference in _ddp_models if (model := reference()) is not None]


def use_new_keys(name: str) -> None:
    """For ranks that may no longer agree on how many groups they have destroyed."""
    global _keys
    _keys = name
    _destroyed.clear()


def _patch() -> None:
    _adapt_stores(
        sys.modules.get("torch.distributed.rendezvous"), sys.modules.get("torch.distributed.distributed_c10d")
    )
    _bind_gloo(sys.modules.get("torch._C._distributed_c10d"))
    _let_group_outlive_reducer(sys.modules.get("torch.nn.parallel.distributed"))
    _let_loaders_outlive_notices(sys.modules.get("torch.utils.data._utils.signal_handling"))


def _let_loaders_outlive_notices(handling: Any) -> None:
    """Schedulers signal every process of a node, and a rank whose DataLoader child dies raises before it
    can save. So a child heeds SIGTERM only from its parent, or when that is gone."""
    original = getattr(handling, "_set_worker_signal_handlers", None)
    if original is None or not LINUX:
        return
    notices = {signal.SIGTERM, signal.SIGUSR1}

    def wait_for_an_order(parent: int) -> None:
        while wait_for_sender(notices) != parent and os.getppid() == parent:
            pass
        os._exit(0)

    def set_handlers() -> None:
        original()
        signal.pthread_sigmask(signal.SIG_BLOCK, notices)
        _unblock_in_children(notices)
        threading.Thread(target=wait_for_an_order, args=[os.getppid()], daemon=True).start()

    handling._set_worker_signal_handlers = set_handlers


def _unblock_in_children(signals: set[signal.Signals]) -> None:
    """A signal mask is inherited, and a Dataset may start a program that it later ends."""
    popen: Any = subprocess.Popen
    original = popen._execute_child

    def execute_child(*args: Any, **kwargs: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        try:
            original(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    popen._execute_child = execute_child
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, signals))


def _bind_gloo(native: Any) -> None:
    """Gloo's own variable names only an interface, of which it takes the first address."""
    gloo = getattr(native, "ProcessGroupGloo", None)
    if gloo is None or "TORCHGANG_GLOO_ADDRESS" not in os.environ:
        return
    original = gloo.__init__

    def init(
        self: Any, store: Any, rank: int, size: int, *given: Any, timeout: Any = None, **more: Any
    ) -> None:
        if timeout is None:  # then it has options of its own
            original(self, store, rank, size, *given, **more)
            return
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=os.environ["TORCHGANG_GLOO_ADDRESS"])]
        options._timeout = timeout
        original(self, store, rank, size, options)

    gloo.__init__ = init


def _adapt_stores(rendezvous: Any, c10d: Any) -> None:
    """Fit the stores of process groups to one that the supervisor serves.

    That outlives a group. The next would read its keys, such as its ranks' closed ports, so it gets a prefix.
    """
    create = getattr(rendezvous, "_create_c10d_store", None)
    update = getattr(c10d, "_update_default_pg", None)
    if create is None:
        return
    latest: list[int] = []

    @functools.wraps(create)
    def create_store(hostname: str, port: int, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
        if _store_port == str(port):
            store = create(hostname, port, rank, size, *args, **kwargs)
            latest[:] = [size]
            is_first = not (_keys or _destroyed[size])
            return store if is_first else c10d.PrefixStore(f"{_keys}group-{_destroyed[size]}", store)
        if _store_port is None or os.environ.get(_AGENT_STORE) != "True":
            return create(hostname, port, rank, size, *args, **kwargs)
        # Every rank would be a client, even of a port that the user's code chose (`MASTER_PORT = "12355"`,
        # `tcp://...`) and nobody serves. Let rank 0 serve that one.
        os.environ[_AGENT_STORE] = "False"
        try:
            return create(hostname, port, rank, size, *args, **kwargs)
        finally:
            os.environ[_AGENT_STORE] = "True"

    rendezvous._create_c10d_store = create_store
    if update is None:
        return

    @functools.wraps(update)
    def update_default_group(group: Any) -> None:
        if group is None and latest:
            _destroyed[latest.pop()] += 1
        update(group)

    c10d._update_default_pg = update_default_group


class _NotPickled:
    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _let_group_outlive_reducer(parallel: Any) -> None:
    """After `destroy_process_group`, DDP's reducer is the group's last owner. It joins gloo's threads
    while it holds the GIL, which one of them may still need. A Python reference that is dropped
    after the reducer takes over that duty, and does it without the GIL."""
    if parallel is None:
        return
    original = parallel.DistributedDataParallel.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self._group_after_reducer = _NotPickled(getattr(self, "process_group", None))
        _ddp_models.append(weakref.ref(self))

    parallel.DistributedDataParallel.__init__ = init
