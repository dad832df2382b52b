"""In the place of `torchx.components.utils`: small components that run one command."""

import os
import shlex

from torchgang._spec.errors import UsageError
from torchgang.compat.torchx.specs.api import IMAGE, AppDef, Role, parse_mounts, resource

__all__ = ["binary", "echo", "python", "sh", "touch"]


def echo(msg: str = "hello world", image: str = IMAGE, num_replicas: int = 1) -> AppDef:
    """Print a message."""
    return AppDef("echo", [Role("echo", image, entrypoint="echo", args=[msg], num_replicas=num_replicas)])


def touch(file: str, image: str = IMAGE) -> AppDef:
    """Create a file."""
    return AppDef("touch", [Role("touch", image, entrypoint="touch", args=[file])])


def binary(
    *args: str,
    entrypoint: str,
    name: str = "torchx_utils_binary",
    num_replicas: int = 1,
    cpu: int = 1,
    gpu: int = 0,
    memMB: int = 1024,
    h: str | None = None,
) -> AppDef:
    """Run a program."""
    role = Role("binary", IMAGE, entrypoint=entrypoint, args=list(args), num_replicas=num_replicas)
    role.resource = resource(cpu, gpu, memMB, h)
    return AppDef(name, [role])


def sh(
    *args: str,
    image: str = IMAGE,
    num_replicas: int = 1,
    cpu: int = 1,
    gpu: int = 0,
    memMB: int = 1024,
    h: str | None = None,
    env: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
) -> AppDef:
    """Run a command through sh, with each argument quoted."""
    role = Role("sh", image, entrypoint="sh", args=["-c", shlex.join(args)], num_replicas=num_replicas)
    role.resource, role.mounts = resource(cpu, gpu, memMB, h), parse_mounts(mounts or ())
    role.env = {"LOGLEVEL": os.environ.get("LOGLEVEL", "WARNING"), **(env or {})}
    role.max_retries = max_retries
    return AppDef("sh", [role])


def python(
    *args: str,
    m: str | None = None,
    c: str | None = None,
    script: str | None = None,
    image: str = IMAGE,
    name: str = "torchx_utils_python",
    cpu: int = 1,
    gpu: int = 0,
    memMB: int = 1024,
    h: str | None = None,
    num_replicas: int = 1,
) -> AppDef:
    """Run a module, a line of code or a script."""
    chosen = [[*flag, text] for flag, text in ((["-m"], m), (["-c"], c), ([], script)) if text]
    if len(chosen) != 1:
        raise UsageError("utils.python needs one of -m, -c and --script, and no more.")
    role = Role("python", image, entrypoint="python", args=[*chosen[0], *args], num_replicas=num_replicas)
    role.resource, role.env = resource(cpu, gpu, memMB, h), {"HYDRA_MAIN_MODULE": m} if m else {}
    return AppDef(name, [role])
