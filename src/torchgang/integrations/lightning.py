"""A callback for Lightning, whether that is imported as `lightning` or as `pytorch_lightning`."""

import functools
import importlib.util
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchgang._os.unnamed_file import UnnamedFile
from torchgang._spec.errors import Error, require
from torchgang._worker import channel, metrics, stops
from torchgang._worker.checkpoints import api, transfer
from torchgang.integrations import _lightning_epochs as epochs

__all__ = ["GangCallback", "last_checkpoint"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_KEY = "lightning"  # in a checkpoint, for the bytes of Lightning's own
_RANDOM = "random"  # and for each rank's random state

_resumed_from = UnnamedFile()
_random_states: list[dict[str, Any]] = []


class GangCallback:
    """Reports what the model logs, and saves and stops when `tg.should_stop()` says so.

    Args:
        save_each_epoch: Also save at the end of each epoch, for a restart after a crash.
    """

    # On the class, because a callback that an earlier release has pickled may lack them.
    _reports = 0
    _stopped = _ends_early = _in_epoch = False
    _epoch_start: dict[str, Any] | None = None  # the random state with which this epoch's loaders started
    _resumed: dict[str, Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A trainer takes only the callbacks of its own package."""
        packages = [name for name in _PACKAGES if sys.modules.get(name)]
        packages = packages or [_PACKAGES[importlib.util.find_spec("lightning") is None]]
        kind: type = cls
        return object.__new__(_derived(kind, *packages))

    def __init__(self, save_each_epoch: bool = False) -> None:
        self._save_each_epoch = save_each_epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return GangCallback.__new__, (type(self).__bases__[0],), {**vars(self), "_handler": None}

    def state_dict(self) -> dict[str, Any]:
        return {"reports": self._reports, "ends_early": self._ends_early}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reports = state["reports"]
        self._ends_early = state.get("ends_early", False)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """A ModelCheckpoint saves before the epoch's end, whose report a resumed run does not make."""
        progress = trainer.fit_loop.epoch_progress.total
        if (state := checkpoint.get("callbacks", {}).get(self.state_key)) is not None:  # type: ignore[attr-defined]
            state["reports"] += int(progress.processed > progress.completed and self._in_epoch)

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
        states, _random_states, self._resumed = _random_states, [], None
        if trainer.ckpt_path == _resumed_from.path and len(states) == trainer.world_size:
            self._resumed = states[trainer.global_rank]
            epochs.set_random_state(self._resumed["now"])
        trainer.should_stop |= self._ends_early
        self._ends_early = False
        # No hook comes after all that ends a batch or an epoch: other hooks, validation and the schedulers.
        loop = trainer.fit_loop
        self.on_train_end(trainer, module)
        loop.advance = functools.partial(self._run_epoch, trainer, loop.advance)
        loop.on_advance_end = functools.partial(self._end_epoch, trainer, loop.on_advance_end)
        batches = loop.epoch_loop
        batches.on_advance_end = functools.partial(self._end_batch, trainer, batches.on_advance_end)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        for name in ("advance", "on_advance_end"):
            vars(trainer.fit_loop).pop(name, None)
        vars(trainer.fit_loop.epoch_loop).pop("on_advance_end", None)

    on_exception = on_train_end

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._stopped = stops.should_stop()
        if self._stopped and trainer.fit_loop._should_accumulate():
            self._stopped = False  # the gradients so far would be lost

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        ends_epoch = trainer.state.fn == "fit" and trainer.is_last_batch
        if not trainer.sanity_checking and not ends_epoch:
            self._report(trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer)

    def _run_epoch(self, trainer: Any, run: Callable[[], None]) -> None:
        resumed, self._resumed, loop = self._resumed, None, trainer.fit_loop
        halfway = resumed and resumed["epoch_start"]
        if halfway:
            epochs.set_random_state(halfway["random"])
        self._epoch_start, self._in_epoch = epochs.random_state(), True
        if resumed:
            epochs.replay_epoch(trainer, halfway["done"] if halfway else 0)
            loop._restarting = False  # or this epoch's end would leave out the schedulers
            if halfway:
                epochs.set_random_state(resumed["now"])
            else:
                loop.epoch_loop.restarting = False  # with max_steps, it would end the last epoch again
        run()

    def _end_batch(self, trainer: Any, end: Callable[..., None], *args: Any) -> None:
        end(*args)
        if self._stopped and not trainer.fit_loop.epoch_loop._is_training_done and not trainer.should_stop:
            self._save_and_leave(trainer)

    def _end_epoch(self, trainer: Any, end: Callable[[], None]) -> None:
        end()
        self._in_epoch = False
        self._report(trainer)
        self._ends_early = trainer.should_stop
        is_last = trainer.should_stop or trainer.max_epochs == trainer.current_epoch
        if self._stopped and not is_last and trainer.max_steps != trainer.global_step:
            self._save_and_leave(trainer)
        if self._save_each_epoch:
            self._save(trainer)
        self._ends_early = False

    def _save(self, trainer: Any) -> None:
        if transfer.link() is None:
            return
        import torch

        done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        start = {"random": self._epoch_start, "done": done} if self._in_epoch else None
        states = [own := {"now": epochs.random_state(), "epoch_start": start}]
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
