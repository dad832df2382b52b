"""Getting between the user's code and its trainers, once their libraries are imported."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from torchgang._resume.auto import program
from torchgang._worker.checkpoints import transfer
from torchgang._worker.context import tell_user
from torchgang._worker.imports import when_imported

# A library's module, its Trainer's method, and our module. Ours import torch, so they wait too.
TRAINERS = (
    ("lightning.pytorch.trainer.trainer", "_run", "lightning"),
    ("pytorch_lightning.trainer.trainer", "_run", "lightning"),
    ("transformers.trainer", "train", "hugging_face"),
)


@contextlib.contextmanager
def installed(folder: str) -> Iterator[None]:
    program.folder = folder
    for library, method, ours in TRAINERS:
        when_imported(library, functools.partial(_hook, library, method, ours))
    try:
        yield
    except SystemExit as error:
        if not error.code:
            _tell_if_unused()
        raise
    _tell_if_unused()


def _hook(library: str, method: str, ours: str) -> None:
    kind = sys.modules[library].Trainer
    original = getattr(kind, method)

    @functools.wraps(original)
    def hooked(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if program.training or transfer.link() is None:  # a callback's own trainer, or a forked child's
            return original(trainer, *args, **kwargs)
        return importlib.import_module(f"{__package__}.{ours}").run(original, trainer, *args, **kwargs)

    setattr(kind, method, hooked)


def _tell_if_unused() -> None:
    if not program.has_trained and transfer.link():
        tell_user(
            "auto_resume has saved nothing, because no Lightning or Hugging Face Trainer has trained. "
            "For a loop of your own, use tg.steps."
        )
