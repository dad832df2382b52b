"""Faults in torch that a launcher can prevent. Each patch is skipped where torch differs."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from typing import Any

from torchgang._worker import frameworks
from torchgang._worker.imports import when_imported

_installed = False
_store_port: str | None = None


def install(store_port: str | None = None) -> None:
    global _installed, _store_port
    _store_port = store_port
    if not _installed:
        _installed = True
        when_imported("torch", _patch)
        frameworks.install()


def _patch() -> None:
    _serve_stores_on_other_ports(sys.modules.get("torch.distributed.rendezvous"))
    _let_group_outlive_reducer(sys.modules.get("torch.nn.parallel.distributed"))
    _let_loaders_outlive_notices(sys.modules.get("torch.utils.data._utils.signal_handling"))


def _let_loaders_outlive_notices(handling: Any) -> None:
    """Schedulers signal every process of a node, and a rank whose DataLoader child dies raises before it
    can save. So a child heeds SIGTERM only from its parent, or when that is gone."""
    original = getattr(handling, "_set_worker_signal_handlers", None)
    if original is None or not hasattr(signal, "sigwaitinfo"):
        return
    notices = {signal.SIGTERM, signal.SIGUSR1}

    def wait_for_an_order(parent: int) -> None:
        while signal.sigwaitinfo(notices).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)

    def set_handlers() -> None:
        original()
        signal.pthread_sigmask(signal.SIG_BLOCK, notices)
        threading.Thread(target=wait_for_an_order, args=[os.getppid()], daemon=True).start()

    handling._set_worker_signal_handlers = set_handlers


def _serve_stores_on_other_ports(rendezvous: Any) -> None:
    """With TORCHELASTIC_USE_AGENT_STORE every rank is a client, even of a port that the user's code
    chose (`MASTER_PORT = "12355"`, `tcp://...`) and nobody serves. Let rank 0 serve that one."""
    original = getattr(rendezvous, "_create_c10d_store", None)
    if original is None:
        return

    @functools.wraps(original)
    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        name = "TORCHELASTIC_USE_AGENT_STORE"
        if _store_port in (None, str(port)) or os.environ.get(name) != "True":
            return original(hostname, port, *args, **kwargs)
        os.environ[name] = "False"
        try:
            return original(hostname, port, *args, **kwargs)
        finally:
            os.environ[name] = "True"

    rendezvous._create_c10d_store = create_store


class _Kept:
    def __init__(self, value: object = None) -> None:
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
        self._group_after_reducer = _Kept(getattr(self, "process_group", None))

    parallel.DistributedDataParallel.__init__ = init
