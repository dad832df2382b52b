"""`auto_resume` for Hugging Face's `Trainer` and its subclasses."""

import copy
import inspect
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torchgang._resume.auto import archive, choice, ranks, training
from torchgang._resume.auto.patches import Patches
from torchgang._resume.auto.training import Resumed, Training, Written
from torchgang._resume.random_state import random_state, set_random_state
from torchgang._spec.errors import UsageError
from torchgang._worker.context import context, tell_user

_STATE, _SCHEDULER, _BEST = "trainer_state.json", "scheduler.pt", "best-0"
_PLAIN_SAVE = dict.fromkeys(("push_to_hub", "save_only_model", "save_on_each_node", "save_total_limit"))
# What the mean loss in the logs and in the result is made of. Older versions lack some.
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def run(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """In the place of `Trainer.train`."""
    call = inspect.signature(original).bind(trainer, *args, **kwargs)
    if not training.spans_the_job(trainer.args.world_size):
        return original(trainer, *args, **kwargs)
    if call.arguments.get("trial") is not None:
        tell_user("auto_resume leaves the trials of hyperparameter_search alone. gang.tune can resume them.")
        return original(trainer, *args, **kwargs)
    if not hasattr(trainer, "set_initial_training_values"):
        raise UsageError("auto_resume needs a newer version of transformers. Upgrade it.")
    with Patches() as patches:
        if resumed := _Train(trainer, patches).resume(call.arguments.get("resume_from_checkpoint")):
            call.arguments["resume_from_checkpoint"] = str(resumed.checkpoint)
        return original(*call.args, **call.kwargs)


class _Train:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        identity = choice.identify("transformers", trainer.model, [str(trainer.args.output_dir)])
        self._training = Training(identity, self._write)
        self._training.sharded = any(
            getattr(trainer, name, False)
            for name in ("is_deepspeed_enabled", "is_fsdp_enabled", "is_distributed_loading_by_transformers")
        )
        self._step = self._epochs = self._per_epoch = 0
        self._is_over = False
        self._began = time.time()  # as if there had been no pause
        self._loss = self._earlier_loss = 0.0  # since the last log
        patches.enter_context(self._training.running())
        patches.wrap(trainer, "set_initial_training_values", self._plan)
        patches.wrap(trainer.callback_handler, "on_train_begin", self._begin)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._end_step_or_epoch)
        self._save_checkpoint = trainer._save_checkpoint
        patches.wrap(trainer, "_save_checkpoint", self._note_users_save)

    @property
    def _limits(self) -> list[float]:
        return [self._trainer.args.max_steps, self._trainer.args.num_train_epochs]

    def resume(self, given: Any) -> Resumed | None:
        if given is True:
            folder, library = self._trainer.args.output_dir, sys.modules["transformers.trainer_utils"]
            given = os.path.isdir(folder) and library.get_last_checkpoint(folder)
        resumed = self._training.resume(given, lambda: int(_read_state(Path(given))["global_step"]))
        self._training.restore_carried()
        return resumed

    def _plan(self, plan: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The Trainer has counted its epochs and steps, and is about to read the checkpoint's state."""
        values = plan(*args, **kwargs)
        self._epochs, self._per_epoch, last_step = values[0], values[1], values[-1]
        if not (resumed := self._training.resumed):
            return values
        is_over = resumed.label.finished and resumed.first["limits"] == self._limits
        step = resumed.label.step
        if not is_over and self._trainer.args.max_steps <= 0 and resumed.old_size != context().world_size:
            # An epoch now has another number of steps, from which the Trainer works out where it is.
            step = step * self._per_epoch // resumed.first["per_epoch"]
        if resumed.tends_folder:
            self._adapt(resumed, step)
        ranks.gather(None)
        self._is_over = is_over or step >= last_step
        return (0, *values[1:]) if self._is_over else values  # or it would take one more step

    def _adapt(self, resumed: Resumed, step: int) -> None:
        state, best = _read_state(resumed.checkpoint), resumed.first["best"]
        best_step = resumed.first["best_step"]
        if best:
            best = os.path.join(self._trainer.args.output_dir, os.path.basename(best))
            if step < (best_step or 0):  # a later checkpoint would take its name
                best, best_step = f"{best}-best", None
            archive.put_back(resumed.folder / _BEST, Path(best))
        state.update(global_step=step, best_model_checkpoint=best)
        if "best_global_step" in state:
            state["best_global_step"] = best_step
        (resumed.checkpoint / _STATE).write_text(json.dumps(state))
        if step != resumed.label.step and (path := resumed.checkpoint / _SCHEDULER).exists():
            scheduler = torch.load(path, weights_only=False)
            if scheduler.get("last_epoch") == resumed.label.step:
                torch.save({**scheduler, "last_epoch": step}, path)

    def _begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, resumed = self._trainer, self._training.resumed
        trainer.state.num_train_epochs = self._epochs
        control = begin(*args, **kwargs)
        self._step, self._began = trainer.state.global_step, time.time()
        self._training.begin(trainer.model_wrapped)
        if resumed:
            self._take_up(resumed)
        return control

    def _take_up(self, resumed: Resumed) -> None:
        trainer, state = self._trainer, resumed.own or resumed.first
        saved = list(state["callbacks"])
        for callback in self._stateful_callbacks():
            name = type(callback).__name__
            if found := next((each for each in saved if each[0] == name), None):
                saved.remove(found)
                vars(callback).update(found[1])
        if self._step == resumed.label.step:
            vars(trainer).update(state["sums"])
            if hasattr(trainer, "_tr_loss"):
                trainer._tr_loss += state["loss"]
            elif self._is_over:
                trainer._total_loss_scalar += state["loss"]
            else:  # older versions keep it in a local variable
                self._earlier_loss = state["loss"]
            self._began -= state["seconds"]
            if hasattr(trainer, "_finalize_training"):
                self._patches.wrap(trainer, "_finalize_training", self._finalize)
        if getattr(trainer.args, "eval_on_start", False):  # that was done, and would use up patience
            once = self._patches.enter_context(Patches())
            once.set(trainer, "_evaluate", lambda *args, **kwargs: once.close())
        if self._is_over:
            if resumed.own:
                set_random_state(resumed.own["random"])
            ranks.gather(None)  # all have read the checkpoint
            self._training.finish(self._step)

    def _finalize(self, finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Its speeds count all steps, so they need all of the time."""
        call = inspect.signature(finalize).bind(*args, **kwargs)
        if "start_time" in call.arguments:
            call.arguments["start_time"] = self._began
        return finalize(*call.args, **call.kwargs)

    def _stateful_callbacks(self) -> list[Any]:
        exportable = getattr(sys.modules["transformers.trainer_callback"], "ExportableState", ())
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, exportable)]

    def _note_users_save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        self._training.library_has_saved(self._trainer.state.global_step)

    def _end_step_or_epoch(self, end: Callable[..., None], loss: Any, *args: Any, **kwargs: Any) -> None:
        """The last thing in a step, and again in an epoch. No callback comes after its evaluation."""
        if self._earlier_loss:
            loss += self._earlier_loss
            self._earlier_loss = 0.0
        end(loss, *args, **kwargs)
        trainer, self._loss = self._trainer, loss
        state, control = trainer.state, trainer.control
        ends_epoch, self._step = state.global_step == self._step, state.global_step
        if not trainer.args.auto_find_batch_size:  # which starts over from it
            self._training.release()  # the step's collectives show that all ranks have read it
        if ends_epoch and (control.should_training_stop or state.epoch >= self._epochs):
            self._training.finish(self._step)
        elif ends_epoch or not (
            control.should_training_stop or control.should_epoch_stop or self._step % self._per_epoch == 0
        ):
            self._training.after_step(self._step)

    def _write(self, path: Path) -> Written:
        trainer, state, drawn = self._trainer, self._trainer.state, random_state()
        with Patches() as patches:
            for name, value in {**_PLAIN_SAVE, "output_dir": str(path.parent / "output")}.items():
                patches.set(trainer.args, name, value)
            for name in ("best_global_step", "best_model_checkpoint"):
                if hasattr(state, name):
                    patches.set(state, name, None)
            patches.set(state, "stateful_callbacks", copy.deepcopy(state.stateful_callbacks))
            patches.set(sys.modules["transformers.utils.logging"], "_tqdm_active", False)
            patches.wrap(trainer, "_save", self._save_tied_weights)
            self._save_checkpoint(trainer.model_wrapped, None)
            Path(trainer.args.output_dir, f"checkpoint-{state.global_step}").rename(path)
        set_random_state(drawn)
        own = {
            "random": drawn,
            "callbacks": [
                (type(each).__name__, each.state().get("attributes", {}))
                for each in self._stateful_callbacks()
            ],
            "sums": {name: getattr(trainer, name) for name in _SUMS if hasattr(trainer, name)},
            "loss": float(self._loss),
            "seconds": time.time() - self._began,
            "limits": self._limits,
            "per_epoch": self._per_epoch,
            "best": state.best_model_checkpoint,
            "best_step": getattr(state, "best_global_step", None),
        }
        return Written(own, self._best_files())

    def _save_tied_weights(self, save: Callable[..., None], folder: str, *args: Any, **kwargs: Any) -> None:
        """Safetensors refuses a plain module with such weights, which trains well if it never saves."""
        try:
            save(folder, *args, **kwargs)
        except RuntimeError as error:
            if "share memory" not in str(error):
                raise
            torch.save(self._trainer.model.state_dict(), os.path.join(folder, "pytorch_model.bin"))

    def _best_files(self) -> dict[str, Path]:
        """What `load_best_model_at_end` will need, on whatever nodes the job then has."""
        trainer, best = self._trainer, self._trainer.state.best_model_checkpoint
        if not best or not trainer.is_world_process_zero() or self._training.sharded:
            return {}
        files = archive.files_in(Path(best), _BEST)
        return {name: path for name, path in files.items() if not path.name.startswith("optimizer")}


def _read_state(checkpoint: Path) -> dict[str, Any]:
    state: dict[str, Any] = json.loads((checkpoint / _STATE).read_text(encoding="utf-8"))
    return state
