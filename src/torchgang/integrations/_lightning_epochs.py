"""Resuming a Lightning trainer with the random numbers and the batches of an undisturbed run."""

import contextlib
import random
import sys
from typing import Any


def random_state() -> dict[str, Any]:
    import torch

    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    import torch

    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def replay_epoch(trainer: Any, done: int) -> None:
    """Start the loaders again, and pass over the batches that are done.

    Lightning has started them before it set their epoch, and would give their first batches once more.
    """
    fetcher = trainer.fit_loop._data_fetcher
    if any(hasattr(loader, "load_state_dict") for loader in trainer.fit_loop._combined_loader.flattened):
        return  # such a loader goes on by itself
    iter(fetcher)
    with contextlib.suppress(StopIteration):
        for _ in range(done):
            next(fetcher)
    fetcher.fetched -= done  # Lightning adds them
