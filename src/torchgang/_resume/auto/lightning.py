"""`auto_resume` for Lightning, whether that is imported as `lightning` or as `pytorch_lightning`."""

import contextlib
import functools
import inspect
import os
import signal
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchgang._resume.auto import choice, lightning_best, lightning_loop, training
from torchgang._resume.auto.lightning_loop import Loop
from torchgang._resume.auto.patches import Patches
from torchgang._resume.auto.training import Resumed, Training, Written
from torchgang._worker import channel

_SHARDING = {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"}
_PACKAGES = ("lightning.", "pytorch_lightning.")


def run(original: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """In the place of `Trainer._run`, which `fit` reaches once it has resolved its `ckpt_path`."""
    only_tunes = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)  # as `lr_find`
    trains = trainer.state.fn == "fit" and not only_tunes and not trainer.fast_dev_run
    with Patches() as patches:
        if trains and training.spans_the_job(trainer.world_size):
            _Fit(trainer, model, patches)
        return original(trainer, model, *args, **kwargs)


class _Fit:
    def __init__(self, trainer: Any, model: Any, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        model_checkpoints = lightning_best.model_checkpoints(trainer)
        self._without_folder = [each for each in model_checkpoints if each.dirpath is None]
        places = [trainer.default_root_dir, *(each.dirpath for each in model_checkpoints)]
        # Lightning keeps the folder that it has chosen for a trainer's first fit.
        places = [str(each) for each in places if each and "version_" not in str(each)]
        self._training = Training(choice.identify("lightning", model, places), self._write)
        self._training.sharded = any(each.__name__ in _SHARDING for each in type(trainer.strategy).__mro__)
        self._loop: Loop | None = None
        self._loaders_start: dict[str, Any] | None = None
        self._users_path: Any = None
        self._step = 0  # at the end of the batch before
        self._finished = False
        patches.enter_context(self._training.running())
        self._handler = signal.getsignal(signal.SIGTERM)
        patches.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        patches.wrap(trainer, "_run_stage", self._run_stage)
        if hasattr(trainer.fit_loop, "_load_combined_loader_states"):  # just before it starts the loaders
            patches.wrap(trainer.fit_loop, "_load_combined_loader_states", self._note_loaders_start)

    def _restore(self, restore: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        def read_step() -> int:
            options = _accepted(load := self._trainer.strategy.checkpoint_io.load_checkpoint, args, kwargs)
            return int(load(path, **options)["global_step"])

        self._users_path = path
        if resumed := self._training.resume(path, read_step):
            self._load(restore, resumed)
        else:
            restore(path, *args, **kwargs)

    def _load(self, restore: Callable[..., None], resumed: Resumed) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector

        def restore_callbacks(original: Callable[[], None]) -> None:
            lightning_best.carry_on(trainer, connector._loaded_checkpoint, resumed, self._without_folder)
            original()

        with self._own_files(resumed.checkpoint), Patches() as patches:
            patches.wrap(connector, "restore_callbacks", restore_callbacks)
            restore(str(resumed.checkpoint), **_accepted(restore, (), {"weights_only": False}))

    @contextlib.contextmanager
    def _own_files(self, path: Path) -> Iterator[None]:
        """Keep the user's plug-in for storage out of it, and let each rank have its own path."""

        def broadcast(original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = isinstance(value, str | Path) and Path(value) == path
            return value if is_ours else original(value, *args, **kwargs)

        plain = types.SimpleNamespace(
            save_checkpoint=lambda checkpoint, file, **_: torch.save(checkpoint, file),
            load_checkpoint=lambda file, **_: torch.load(file, "cpu", weights_only=False),
        )
        with Patches() as patches:
            patches.set(self._trainer.strategy, "_checkpoint_io", plain)
            patches.wrap(self._trainer.strategy, "broadcast", broadcast)
            yield

    def _run_stage(self, run_stage: Callable[[], Any]) -> Any:
        trainer, loop, resumed = self._trainer, self._trainer.fit_loop, self._training.resumed
        # Lightning's own handler would end each rank at another step, and save nothing.
        if channel.current() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)
        if resumed:
            self._take_up(resumed)
        self._patches.wrap(loop, "on_run_start", self._start)
        self._patches.wrap(loop, "on_run_end", self._end)
        self._patches.wrap(trainer, "save_checkpoint", self._note_users_save)
        result = run_stage()
        if resumed and not self._loop:  # nothing was left to train, and a further fit starts from here
            self._restore_metrics(resumed)
            self._training.restore_carried()
            if resumed.own:
                lightning_loop.restore(trainer, resumed.own["place"]["now"])
            loop.restarting = loop.epoch_loop.restarting = False
            for each in (loop, loop.epoch_loop):
                getattr(each, "on_iteration_done", lambda: None)()
            loop._restarting = False
        self._finished = True
        self._training.finish(trainer.global_step)
        return result

    def _take_up(self, resumed: Resumed) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        if trainer.ckpt_path != str(resumed.checkpoint):  # a finder has since loaded a checkpoint of its own
            self._load(functools.partial(type(connector)._restore_modules_and_callbacks, connector), resumed)
            connector.restore_training_state()
            connector.resume_end()
            trainer.fit_loop._combined_loader = None
        self._training.restore_carried()
        connector._ckpt_path = self._users_path  # which their rotation spares
        trainer.should_stop = resumed.first["should_stop"]
        self._training.release()  # after the barrier in `resume_end`
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")

    def _note_loaders_start(self, original: Callable[[], None]) -> None:
        original()
        self._loaders_start = lightning_loop.snapshot(self._trainer)

    def _note_users_save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        self._training.library_has_saved(self._trainer.global_step)

    def _start(self, start: Callable[[], None]) -> None:
        start()
        trainer, place = self._trainer, None
        if resumed := self._training.resumed:
            self._restore_metrics(resumed)
            place = self._place(resumed)
            if place["epoch_start"]:
                trainer.accumulate_grad_batches = resumed.first["accumulates"]
                once = self._patches.enter_context(Patches())
                once.wrap(
                    trainer.fit_loop, "on_advance_start", functools.partial(_reopen_epoch, trainer, once)
                )
        self._training.begin(trainer.strategy.model)
        self._step = trainer.global_step
        self._loop = Loop(trainer, place, self._after_batch, self._after_epoch, self._loaders_start)
        self._patches.callback(self._loop.close)

    def _end(self, end: Callable[[], None]) -> None:
        assert self._loop
        self._loop.close()  # before a GangCallback takes back its own, which lie below
        end()

    def _place(self, resumed: Resumed) -> dict[str, Any]:
        """With another number of ranks, a batch of all ranks has another number of rows."""
        trainer, old, new = self._trainer, resumed.old_size, self._trainer.world_size
        place = dict((resumed.own or resumed.first)["place"])
        if not resumed.own:
            place["now"] = lightning_loop.snapshot(trainer)
        batches = trainer.num_training_batches
        is_split = batches != resumed.first["batches"] or batches == float("inf")
        if (start := place["epoch_start"]) and old != new and is_split:
            # A single rank may have had no DistributedSampler, and so another order.
            done = min(start["done"] * old // new, batches - 1) if min(old, new) > 1 else 0
            done -= done % resumed.first["accumulates"]
            place["epoch_start"] = {**start, "done": done}
            current = trainer.fit_loop.epoch_loop.batch_progress.current
            current.ready = current.started = current.processed = current.completed = done
        return place

    def _restore_metrics(self, resumed: Resumed) -> None:
        self._trainer.callback_metrics.update((resumed.own or resumed.first)["metrics"])

    def _after_batch(self) -> None:
        trainer, before, self._step = self._trainer, self._step, self._trainer.global_step
        if trainer.lightning_module.automatic_optimization:
            has_stepped = not trainer.fit_loop._should_accumulate()
        else:
            has_stepped = self._step != before
        if has_stepped and self._loop and not self._loop.ends_epoch:
            self._training.after_step(self._step)

    def _after_epoch(self) -> None:
        if self._loop and not self._loop.ends_training:
            self._training.after_step(self._trainer.global_step)

    def _write(self, path: Path) -> Written:
        trainer = self._trainer
        if self._loop:
            place = self._loop.place()
        else:
            place = {"now": lightning_loop.snapshot(trainer), "epoch_start": None}
        # Not `save_checkpoint`, at whose barrier the others would wait for a rank whose disk is full.
        with self._own_files(path):
            trainer.strategy.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(False), str(path))
        lightning_loop.restore(trainer, place["now"])  # the user's hooks may have drawn numbers
        metrics = trainer.callback_metrics.items()
        state = {
            "place": place,
            "metrics": {name: each.detach().cpu() for name, each in metrics if torch.is_tensor(each)},
            "should_stop": bool(trainer.should_stop),
            "batches": trainer.num_training_batches,
            "accumulates": trainer.accumulate_grad_batches,
            "cwd": os.getcwd(),
        }
        best = lightning_best.copies(trainer, self._finished) if trainer.is_global_zero else {}
        return Written(state, best)


def _reopen_epoch(trainer: Any, once: Patches, start: Callable[[], None]) -> None:
    """Newer versions leave out `on_train_epoch_start` halfway through, where code sets up plain attributes.

    What the checkpoint holds has had the hook's effect already.
    """
    once.close()
    module = trainer.lightning_module
    buffers = {name: each.clone() for name, each in _stored_buffers(module).items()}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups if "lr" in group]
    rates = [group["lr"] for group in groups]
    start()
    if getattr(trainer.fit_loop, "restarted_mid_epoch", False):
        with Patches() as patches:
            patches.set(module, "_current_fx_name", "on_train_epoch_start")  # which lets them log
            for each in trainer.callbacks:
                is_users = not each.on_train_epoch_start.__module__.startswith(_PACKAGES)
                if is_users or each is trainer.progress_bar_callback:
                    each.on_train_epoch_start(trainer, module)
            module.on_train_epoch_start()
    for name, each in _stored_buffers(module).items():
        if name in buffers and each.shape == buffers[name].shape:
            each.data.copy_(buffers[name])
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate


def _stored_buffers(module: Any) -> dict[str, Any]:
    """Not from `state_dict`, which gathers a sharded model."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }


def _accepted(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`weights_only`, where Lightning is new enough to take it."""
    if "weights_only" not in inspect.signature(function).parameters:
        return {}
    return {"weights_only": args[0] if args else kwargs.get("weights_only")}
