"""What this machine has to offer, found without torch."""

from __future__ import annotations

import functools
import glob
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence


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
    listing, problem = ask_driver()
    if not listing and not problem:  # a container may have the devices without `nvidia-smi`
        return tuple(map(str, range(len(glob.glob("/dev/nvidia[0-9]*")))))
    return tuple(re.findall(r"UUID: (MIG-[^)]+)", listing) or re.findall(r"(?m)^GPU (\d+):", listing))


def uuids(gpus: Sequence[str]) -> list[str]:
    """Of each of these, as far as the driver tells. Processes may know different GPUs by one number."""
    known = dict(re.findall(r"(?m)^GPU (\d+):.*UUID: ([^)]+)", ask_driver()[0])) if gpus else {}
    return [known.get(gpu, gpu) for gpu in gpus]


def is_mig(gpu: str) -> bool:
    return gpu.startswith("MIG-")


def has_nvidia_card() -> bool:
    """Whether or not it has a driver."""
    for vendor in glob.glob("/sys/bus/pci/devices/*/vendor"):
        with open(vendor) as file:
            if file.read().strip() == "0x10de":
                return True
    return False


def other_gpus() -> str:
    """The kind of GPUs here that torchgang cannot hand out, if there are any."""
    if os.path.exists("/dev/kfd") or shutil.which("rocm-smi") or shutil.which("amd-smi"):
        return "AMD's GPUs (ROCm)"
    return "Intel's GPUs (XPU)" if shutil.which("xpu-smi") else ""


def cuda_has_started() -> bool:
    """Whether anything in this process has started the driver, which no fork survives."""
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))  # an error until `cuInit`
