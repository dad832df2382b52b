"""Opening a job's or a trial's newest checkpoint in the caller."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._os.descriptors import own_path
from torchgang._serialize import tensors
from torchgang._serialize.parts import Parts, Saved
from torchgang._spec.errors import Error


def newest(location: str, series: str, device: str) -> Any:
    """See `Job.checkpoint`."""
    store = Checkpoints(Policy(location, {}, keep=1, force=True))
    skipped: list[str] = []
    try:
        if (found := store.newest(skipped.append, series)) is None and skipped:
            # One that was unfinished may have been committed since, and have replaced the one before it.
            store.unusable.clear()
            skipped.clear()
            found = store.newest(skipped.append, series)
    except Exception as error:
        raise Error(f"No checkpoint can be read from {store.where}: {store.reason(error)}.") from None
    for text in skipped:
        if text.startswith("skipping") and not text.endswith("cut short"):  # that may be on its way still
            warnings.warn(f"torchgang: {text}", stacklevel=3)
    if found is None:
        return None
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(file) for file, _ in found.parts]
        # By descriptor, since a job that still runs may remove the checkpoint meanwhile.
        parts = Parts(lambda index: own_path(files[index].fileno()), range(len(files)), lambda _: device)
        stack.callback(parts.close)
        opened = [parts.open(index) for index in parts.order]
        if parts.has_pieces:
            return Saved(parts, 0, "state", opened.__getitem__).copy(merge=True)
        states = []
        for file in files:
            with open(own_path(file.fileno()), "rb") as anew:
                states.append(tensors.torch_load(anew, device))
        return states if found.per_rank else states[0]
