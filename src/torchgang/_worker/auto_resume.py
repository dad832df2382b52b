"""Switching `auto_resume` on in a worker. `_resume/auto` does the work, from a higher layer."""

import contextlib
import importlib
import os

# The supervisor's folder for checkpoints on their way. It deletes that, however its workers end.
VARIABLE = "TORCHGANG_AUTO_RESUME"
MODULE = "torchgang._resume.auto.hooks"


def if_wanted() -> contextlib.AbstractContextManager[None]:
    """To be entered around the target."""
    if not (folder := os.environ.pop(VARIABLE, "")):
        return contextlib.nullcontext()
    hooks: contextlib.AbstractContextManager[None] = importlib.import_module(MODULE).installed(folder)
    return hooks
