"""What this machine has to offer, found without torch."""

from __future__ import annotations

import functools
import itertools
import os
import re
import subprocess
from collections.abc import Mapping


def memory_size() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def visible_gpus(env: Mapping[str, str]) -> tuple[str, ...]:
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return _installed_gpus()
    # CUDA itself reads no further than an empty or negative entry.
    ids = itertools.takewhile(lambda gpu: gpu and gpu[0] != "-", map(str.strip, visible.split(",")))
    return tuple(dict.fromkeys(ids))


@functools.cache
def ask_driver() -> tuple[str, str]:
    """What `nvidia-smi` lists, and why it has failed. Both are empty where it is not installed."""
    try:
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except OSError:
        return "", ""
    except subprocess.TimeoutExpired:
        return "", "no answer in 60 s"
    lines = [
        line for line in (done.stdout + done.stderr).splitlines() if line and not line.startswith("GPU ")
    ]
    return done.stdout, [*lines, f"exit code {done.returncode}"][0] if done.returncode else ""


def _installed_gpus() -> tuple[str, ...]:
    listing = ask_driver()[0]
    return tuple(re.findall(r"UUID: (MIG-[^)]+)", listing) or re.findall(r"(?m)^GPU (\d+):", listing))
