"""A callback for Lightning, whether that is imported as `lightning` or as `pytorch_lightning`."""

import functools
import importlib.util
import pickle
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from torchgang._os.unnamed_file import UnnamedFile
from torchgang._resume.auto import program
from torchgang._resume.auto.lightning_loop import Loop
from torchgang._spec.errors import Error, require
from torchgang._worker import channel, metrics, stops
from torchgang._worker.checkpoints import api, transfer

__all__ = ["GangCallback", "last_checkpoint"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_KEY = "lightning"  # in a checkpoint, for the bytes of Lightning's own
_RANDOM = "random"  # and for each rank's random state

_resumed_from = UnnamedFile()
_random_states: list[dict[str, Any]] = []


class GangCallback:
    """Reports what the model logs, and saves and stops when `tg.should_stop()` says so.

    With `auto_resume` it only reports.

    Args:
        save_each_epoch: Also save at the end of each epoch, for a restart after a crash.
    """

    # On the class, because a callback that an earlier release has pickled may lack them.
    _reports = 0
    _stopped = _ends_early = False
    _loop: Loop | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A trainer takes only the callbacks of its own package."""
        packages = [name for name in _PACKAGES if sys.modules.get(name)]
        packages = packages or [_PACKAGES[importlib.util.find_spec("lightning") is None]]
        kind: type = cls
        return object.__new__(_derived(kind, *packages))

    def __init__(self, save_each_epoch: bool = False) -> None:
        self._save_each_epoch = save_each_epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            GangCallback.__new__,
            (type(self).__bases__[0],),
            {**vars(self), "_handler": None, "_loop": None},
        )

    def state_dict(self) -> dict[str, Any]:
        return {"reports": self._reports, "ends_early": self._ends_early}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reports = state["reports"]
        self._ends_early = state.get("ends_early", False)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """A ModelCheckpoint saves before the epoch's end, whose report a resumed run does not make."""
        progress = trainer.fit_loop.epoch_progress.total
        if (state := checkpoint.get("callbacks", {}).get(self.state_key)) is not None:  # type: ignore[attr-defined]
            in_epoch = self._loop is not None and self._loop.in_epoch
            state["reports"] += int(progress.processed > progress.completed and in_epoch)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._stopped = False
            stops.should_stop()  # from here on, SIGTERM is a notice
            self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        global _random_states
        # Lightning's own handler would end each rank at another step, and save nothing.
        if channel.current() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)
        states, _random_states = _random_states, []
        resumes = trainer.ckpt_path == _resumed_from.path and len(states) == trainer.world_size
        resumed = states[trainer.global_rank] if resumes and not program.has_resumed else None
        trainer.should_stop |= self._ends_early
        self._ends_early = False
        self.on_train_end(trainer, module)
        self._loop = Loop(
            trainer, resumed, lambda: self._end_batch(trainer), lambda: self._end_epoch(trainer)
        )

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        if loop := vars(self).pop("_loop", None):
            loop.close()

    on_exception = on_train_end

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._stopped = not program.training and stops.should_stop()
        if self._stopped and trainer.fit_loop._should_accumulate():
            self._stopped = False  # the gradients so far would be lost

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        ends_epoch = trainer.state.fn == "fit" and trainer.is_last_batch
        if not trainer.sanity_checking and not ends_epoch:
            self._report(trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer)

    def _end_batch(self, trainer: Any) -> None:
        if self._stopped and self._loop and not self._loop.ends_epoch and not trainer.should_stop:
            self._save_and_leave(trainer)

    def _end_epoch(self, trainer: Any) -> None:
        self._report(trainer)
        self._ends_early = trainer.should_stop
        if self._stopped and self._loop and not self._loop.ends_training and not trainer.should_stop:
            self._save_and_leave(trainer)
        if self._save_each_epoch:
            self._save(trainer)
        self._ends_early = False

    def _save(self, trainer: Any) -> None:
        if transfer.link() is None or self._loop is None or program.training:
            return
        import torch

        states = [own := self._loop.place()]
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(states := [own] * trainer.world_size, own)
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(path := Path(folder, "last.ckpt"))
            if trainer.is_global_zero:
                if not path.is_file():
                    raise Error(
                        "This strategy saves a folder. Save it to shared storage with a ModelCheckpoint."
                    )
                data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
                # As text, so that `torch.load` opens the file with `weights_only` too.
                api.save_checkpoint({_KEY: data, _RANDOM: pickle.dumps(states).hex()})
        trainer.strategy.barrier()

    def _save_and_leave(self, trainer: Any) -> None:
        """`trainer.should_stop` would yield to `min_epochs`, and let the code after `fit` run."""
        self._save(trainer)
        raise SystemExit(0)

    def _report(self, trainer: Any) -> None:
        numbers = {name: metrics.as_number(value) for name, value in trainer.callback_metrics.items()}
        metrics.report(
            {name: value for name, value in numbers.items() if value is not None}, step=self._reports
        )
        self._reports += 1


def last_checkpoint() -> str | None:
    """For `trainer.fit(ckpt_path=...)`: a file with what `GangCallback` has saved last, or None."""
    global _resumed_from, _random_states
    if (saved := api.load_checkpoint()) is None:
        return None
    if not isinstance(saved, dict) or _KEY not in saved:
        raise Error(
            "The job's newest checkpoint is not one of GangCallback's. Read it with tg.load_checkpoint()."
        )
    _resumed_from = UnnamedFile()
    _resumed_from.write(saved[_KEY].numpy())
    _random_states = pickle.loads(bytes.fromhex(saved[_RANDOM])) if _RANDOM in saved else []
    return _resumed_from.path


@functools.cache
def _derived(cls: type, *packages: str) -> type:
    bases = (require(name, "GangCallback", "lightning").Callback for name in packages)
    return type(cls.__name__, (cls, *bases), {})
