"""Keeping the checkpoints of the user's own `ModelCheckpoint`s in one line across a restart.

Lightning forgets which were the best if their folder has another path. That is so after a change of nodes,
and by default after any restart, since each gets a new `version_N`.
"""

import os
from pathlib import Path
from typing import Any

from torchgang._resume.auto import archive, choice
from torchgang._resume.auto.training import Resumed

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


def model_checkpoints(trainer: Any) -> list[Any]:
    return [each for each in trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]


def copies(trainer: Any, finished: bool) -> dict[str, Path]:
    """Without a monitor the best is just the newest, and training will write another."""
    return {
        f"best-{number}": Path(callback.best_model_path)
        for number, callback in enumerate(model_checkpoints(trainer))
        if (callback.monitor or finished) and os.path.isfile(callback.best_model_path)
    }


def carry_on(trainer: Any, checkpoint: dict[str, Any], resumed: Resumed, without_folder: list[Any]) -> None:
    """Change the `checkpoint` before the callbacks read it."""
    for number, callback in enumerate(model_checkpoints(trainer)):
        state = checkpoint.get("callbacks", {}).get(callback.state_key)
        if not state or not state.get("dirpath") or "://" in f"{state['dirpath']}{callback.dirpath}":
            continue
        old = os.fspath(state["dirpath"])
        if callback in without_folder:
            callback.dirpath = os.path.abspath(choice.from_here(old, resumed.first["cwd"]))

        def moved(path: str, old: str = old, new: str = callback.dirpath) -> str:
            return path and os.path.join(new, choice.from_here(path, old))

        state["best_k_models"] = {moved(path): score for path, score in state["best_k_models"].items()}
        state.update({name: moved(state[name]) for name in _PATHS}, dirpath=callback.dirpath)
        if resumed.tends_folder:
            archive.put_back(resumed.folder / f"best-{number}", Path(state["best_model_path"]))
