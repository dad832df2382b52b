"""A callback for Lightning, whether that is imported as `lightning` or as `pytorch_lightning`."""

from __future__ import annotations

import functools
import importlib.util
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from torchgang._errors import Error, require
from torchgang._worker import channel, checkpoints, metrics, stops

__all__ = ["GangCallback", "last_checkpoint"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_KEY = "lightning"  # in a checkpoint, for the bytes of Lightning's own


class GangCallback:
    """Reports what the model logs, and saves and stops when `tg.should_stop()` says so.

    Args:
        save_each_epoch: Also save at the end of each epoch, for a restart after a crash.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A trainer takes only the callbacks of its own package."""
        packages = [name for name in _PACKAGES if sys.modules.get(name)]
        packages = packages or [_PACKAGES[importlib.util.find_spec("lightning") is None]]
        kind: type = cls
        return object.__new__(_derived(kind, *packages))

    def __init__(self, save_each_epoch: bool = False) -> None:
        self._save_each_epoch = save_each_epoch
        self._reports = 0
        self._stopped = self._owes_report = False

    def __reduce__(self) -> tuple[Any, ...]:
        return GangCallback.__new__, (type(self).__bases__[0],), {**vars(self), "_handler": None}

    def state_dict(self) -> dict[str, Any]:
        return {"reports": self._reports + self._owes_report}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reports = state["reports"]

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._stopped = False
            stops.should_stop()  # from here on, SIGTERM is a notice
            self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Lightning's own handler would end each rank at another step, and save nothing."""
        if channel.current() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._stopped = stops.should_stop()
        if self._stopped and trainer.fit_loop._should_accumulate():
            self._stopped = False  # the gradients so far would be lost

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """Only now has Lightning counted the batch before as done."""
        if self._stopped:
            self._save_and_leave(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        ends_epoch = trainer.state.fn == "fit" and trainer.is_last_batch
        if not trainer.sanity_checking and not ends_epoch:
            self._report(trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._owes_report:
            self._report(trainer)

    on_train_end = on_train_epoch_start

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """The model's own hook comes after this one, and may log more. So the report waits."""
        self._owes_report = True
        if self._stopped and trainer.current_epoch + 1 != trainer.max_epochs:
            self._report(trainer)
            self._save_and_leave(trainer)
        if self._save_each_epoch:
            _save(trainer)

    def _save_and_leave(self, trainer: Any) -> None:
        """`trainer.should_stop` would yield to `min_epochs`, and let the code after `fit` run."""
        _save(trainer)
        raise SystemExit(0)

    def _report(self, trainer: Any) -> None:
        numbers = {name: metrics.as_number(value) for name, value in trainer.callback_metrics.items()}
        metrics.report(
            {name: value for name, value in numbers.items() if value is not None}, step=self._reports
        )
        self._reports, self._owes_report = self._reports + 1, False


def last_checkpoint() -> str | None:
    """For `trainer.fit(ckpt_path=...)`: a file with what `GangCallback` has saved last, or None."""
    global _resumed_from
    if (saved := checkpoints.load_checkpoint()) is None:
        return None
    if not isinstance(saved, dict) or _KEY not in saved:
        raise Error(
            "The job's newest checkpoint is not one of GangCallback's. Read it with tg.load_checkpoint()."
        )
    _resumed_from = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
    _resumed_from.write(saved[_KEY].numpy())
    _resumed_from.flush()
    return f"/proc/{os.getpid()}/fd/{_resumed_from.fileno()}"


_resumed_from: Any = None


def _save(trainer: Any) -> None:
    import torch

    if channel.current() is None:
        return
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_checkpoint(path := Path(folder, "last.ckpt"))
        if trainer.is_global_zero:
            if not path.is_file():
                raise Error("This strategy saves a folder. Save it to shared storage with a ModelCheckpoint.")
            checkpoints.save_checkpoint(
                {_KEY: torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)}
            )
    trainer.strategy.barrier()


@functools.cache
def _derived(cls: type, *packages: str) -> type:
    bases = (require(name, "GangCallback", "lightning").Callback for name in packages)
    return type(cls.__name__, (cls, *bases), {})
