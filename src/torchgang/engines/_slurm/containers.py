"""Running a step's tasks in an image: through Pyxis, which extends srun, or Apptainer, on each node."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchgang._spec.errors import PlacementError
from torchgang._spec.settings import home
from torchgang.engines import Resources
from torchgang.engines._slurm import commands

if TYPE_CHECKING:
    from torchgang.engines._slurm.engine import Slurm

_SUFFIXES = (".sif", ".simg", ".img", ".sqsh", ".squashfs", ".sqfs")
_OF_THE_IMAGE = ("/", "/bin", "/etc", "/lib", "/opt", "/usr", "/usr/local", "/var")
# The host's packages must not stand in for the image's.
_OWN_PACKAGES = ("env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "PYTHONNOUSERSITE=1")
_FIND = "runtime=$(command -v apptainer || command -v singularity)"
# Only the node knows what it has. Arguments: scratch, two folders to mount if they exist, and exec's own.
_APPTAINER = "; ".join(
    [
        f'{_FIND} || {{ echo "$0" >&2; exit 1; }}',
        'mkdir -p "${1:-/tmp}" 2>/dev/null',
        "a=${1:-${TMPDIR:-/tmp}} b=$2 c=$3",
        "shift 3",
        'for f in "$a" "$b" "$c"; do case $f in *[,:\\"]*) continue; esac',
        'if [ -d "$f" ]; then set -- --bind "$f" "$@"; fi; done',
        'if [ -e /dev/kfd ]; then set -- --rocm "$@"; fi',
        'if [ -e /dev/nvidiactl ] || [ "$CUDA_VISIBLE_DEVICES" ]; then set -- --nv "$@"; fi',
        'exec "$runtime" --silent exec --pwd / "$@"',
    ]
)


def command(engine: Slurm, resources: Resources, srun: Sequence[str]) -> list[str]:
    """Extend an srun command, up to the image's interpreter."""
    image, python = _located(resources.image or ""), engine.python or "python3"
    shared = ["" if folder in _OF_THE_IMAGE else folder for folder in (str(home()), _working_folder())]
    mounts = [_mount(each) for each in engine.mounts]
    if not _uses_pyxis(engine, image):
        missing = (
            "it has no `apptainer` or `singularity` on PATH to run the image. "
            "If the cluster has one as a module, load that in `setup`"
        )
        binds = [word for each in mounts for word in ("--bind", each)]
        own = [*binds, *engine.container_args, _for_apptainer(image), python]
        return [*_OWN_PACKAGES, *srun, "/bin/sh", "-c", _APPTAINER, missing, scratch(engine), *shared, *own]
    # Pyxis has no quoting for these, and torchgang works without them.
    plain = [folder for folder in ("/tmp", scratch(engine), *shared) if re.fullmatch(r"[\w./@+=-]+", folder)]
    mounts = [*(f"{folder}:{folder}:nofail+silent" for folder in dict.fromkeys(plain)), *mounts]
    words = [f"--container-image={_for_pyxis(image)}", "--container-mount-home", "--no-container-remap-root"]
    words += [f"--container-mounts={','.join(mounts)}"] if mounts else []
    # Without these, Enroot gives the driver only to images that are built on CUDA's.
    # Slurm's cgroups hide the GPUs of other jobs.
    gpus = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    wanted = [f"{name}={os.environ.get(name, value)}" for name, value in gpus.items() if resources.gpus]
    return [*_OWN_PACKAGES, *wanted, *srun, *words, *engine.container_args, python]


def scratch(engine: Slurm) -> str:
    """Spell it so that it means the same folder outside a container and inside."""
    return os.path.abspath(os.path.expanduser(engine.scratch)) if engine.scratch else ""


def pulls(engine: Slurm, resources: Sequence[Resources]) -> list[str]:
    """Write lines that fill Apptainer's cache, as each node would else convert a registry's image itself."""
    images = dict.fromkeys(_located(each.image) for each in resources if each.image and len(resources) > 1)
    return [
        f'{_FIND} && "$runtime" exec {shlex.quote(_for_apptainer(image))} true &>/dev/null'
        for image in images
        if not os.path.isabs(image) and not _uses_pyxis(engine, image)
    ]


def check(engine: Slurm, resources: Sequence[Resources]) -> None:
    """Refuse a mistyped path before the wait in the queue. Nodes may have folders that this host lacks."""
    for image in {_located(each.image) for each in resources if each.image}:
        folder, name = os.path.split(image)
        made = any(name in line for line in engine.setup)
        if os.path.isabs(image) and os.path.isdir(folder) and not os.path.exists(image) and not made:
            raise PlacementError(
                f"There is no image {image}. Give the path of one on the cluster, "
                "or a registry's name for one, such as docker://pytorch/pytorch."
            )


def _located(image: str) -> str:
    """Make a path absolute, and leave a registry's name as it is."""
    is_path = image.startswith(("/", ".", "~")) or image.endswith(_SUFFIXES) or _is_sandbox(image)
    return os.path.abspath(os.path.expanduser(image)) if is_path and "://" not in image else image


def _is_sandbox(image: str) -> bool:
    return os.path.isdir(os.path.join(image, "usr"))  # a project may have a folder called pytorch/pytorch


def _mount(given: str) -> str:
    source, *rest = given.split(":")
    source = os.path.abspath(os.path.expanduser(source))
    return ":".join([source, *(rest or [source])])


def _working_folder() -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return ""


def _uses_pyxis(engine: Slurm, image: str) -> bool:
    if engine.container_runtime:
        return engine.container_runtime == "pyxis"
    if os.path.isabs(image):
        readable = not image.endswith((".sif", ".simg", ".img")) and not os.path.isdir(image)
    else:
        readable = image.startswith("docker://") or "://" not in image
    return readable and _has_pyxis(os.environ.get("PATH"), os.environ.get("SLURM_CONF"))


@functools.cache
def _has_pyxis(*settings: str | None) -> bool:
    with contextlib.suppress(PlacementError):
        return "--container-image" in commands.call("srun", "--help")
    return False


def _for_apptainer(image: str) -> str:
    if os.path.isabs(image):
        return image
    return (image if "://" in image else f"docker://{image}").replace("#", "/")


def _for_pyxis(image: str) -> str:
    """Enroot has a # after the registry."""
    name = image.removeprefix("docker://").removeprefix("docker.io/")
    if os.path.isabs(name) or "#" in name:
        return name
    return re.sub(r"^(localhost|[^/]*[.:][^/]*)/", r"\1#", name)
