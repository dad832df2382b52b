"""Following Lightning's training loop, and resuming it with the batches and random numbers that it had."""

import contextlib
from collections.abc import Callable
from typing import Any

from torchgang._resume.auto.patches import Patches
from torchgang._resume.random_state import random_state, set_random_state


def snapshot(trainer: Any) -> dict[str, Any]:
    return {**random_state(), "generators": [each.get_state() for each in _generators(trainer)]}


def restore(trainer: Any, state: dict[str, Any]) -> None:
    set_random_state(state)
    for generator, saved in zip(_generators(trainer), state.get("generators", ()), strict=False):
        generator.set_state(saved)


def _generators(trainer: Any) -> list[Any]:
    loaders = getattr(trainer.fit_loop._combined_loader, "flattened", [])
    owners: list[Any] = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
    return [each.generator for each in owners if hasattr(getattr(each, "generator", None), "get_state")]


class Loop:
    """Made as training starts. No hook comes after all that ends a batch or an epoch: other hooks,
    validation and the schedulers. `after_batch` and `after_epoch` do.

    `resumed` is an earlier `place()`. `loaders_start` is the random state with which Lightning has started
    the loaders for the first epoch, ahead of it.
    """

    def __init__(
        self,
        trainer: Any,
        resumed: dict[str, Any] | None,
        after_batch: Callable[[], None],
        after_epoch: Callable[[], None],
        loaders_start: dict[str, Any] | None = None,
    ) -> None:
        self._trainer, self._resumed, self._loaders_start = trainer, resumed, loaders_start
        self._after_batch, self._after_epoch = after_batch, after_epoch
        self._epoch_start: dict[str, Any] | None = None
        if resumed:
            restore(trainer, resumed["now"])
        self._patches = patches = Patches()
        patches.wrap(trainer.fit_loop, "advance", self._run_epoch)
        patches.wrap(trainer.fit_loop, "on_advance_end", self._end_epoch)
        patches.wrap(trainer.fit_loop.epoch_loop, "on_advance_end", self._end_batch)

    def close(self) -> None:
        self._patches.close()

    @property
    def in_epoch(self) -> bool:
        return self._epoch_start is not None

    @property
    def ends_epoch(self) -> bool:
        return bool(self._trainer.fit_loop.epoch_loop._is_training_done or self._stops_early)

    @property
    def ends_training(self) -> bool:
        trainer = self._trainer
        at_limit = trainer.max_epochs == trainer.current_epoch or trainer.max_steps == trainer.global_step
        return bool(at_limit or self._stops_early)

    @property
    def _stops_early(self) -> bool:
        return bool(self._trainer.should_stop and self._trainer.fit_loop._can_stop_early)

    def place(self) -> dict[str, Any]:
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.completed
        start = self._epoch_start and {**self._epoch_start, "done": done}
        return {"now": snapshot(self._trainer), "epoch_start": start}

    def _run_epoch(self, run: Callable[[], None]) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        resumed, early, self._resumed, self._loaders_start = self._resumed, self._loaders_start, None, None
        if resumed and (halfway := resumed["epoch_start"]):
            self._epoch_start = halfway
            self._replay(halfway)
            restore(trainer, resumed["now"])
        else:
            keeps_loaders = getattr(loop, "is_resuming", False)  # older versions start them again
            is_loaded = keeps_loaders or loop.epoch_loop.restarting
            if resumed or (trainer.current_epoch and not is_loaded):  # then they start once more
                early = None
            self._epoch_start = {"random": snapshot(trainer), "early": early}
            if resumed and keeps_loaders:
                self._replay({**self._epoch_start, "done": 0})
            if resumed:
                loop.epoch_loop.restarting = False  # with max_steps, it would end the last epoch again
        if resumed:
            loop._restarting = False  # or this epoch's end would leave out the schedulers
        run()

    def _replay(self, start: dict[str, Any]) -> None:
        """Start the loaders again, and pass over the batches that are done.

        Lightning has started them before it set their epoch, and would give their first batches once more.
        """
        trainer, loop = self._trainer, self._trainer.fit_loop
        if any(hasattr(loader, "load_state_dict") for loader in loop._combined_loader.flattened):
            return  # such a loader goes on by itself
        restore(trainer, start.get("early") or start["random"])
        iter(fetcher := loop._data_fetcher)
        if start.get("early"):
            restore(trainer, start["random"])
        with contextlib.suppress(StopIteration):
            for _ in range(start["done"]):
                next(fetcher)
        fetcher.fetched -= start["done"]  # Lightning adds them

    def _end_batch(self, end: Callable[..., None], *args: Any) -> None:
        batches = self._trainer.fit_loop.epoch_loop
        if getattr(batches, "_skip_next_val", False):
            batches._skip_next_val = False  # resumed after a validation, it would end that batch again
        else:
            end(*args)
            self._after_batch()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._epoch_start = None
        self._after_epoch()
