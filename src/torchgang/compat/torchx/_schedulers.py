"""From one of TorchX's schedulers and its `cfg` to an engine."""

import csv
import fnmatch
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchgang._client import config
from torchgang._command import engine as engines
from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError, warn
from torchgang.compat.torchx._config import items
from torchgang.compat.torchx.specs._sizes import INSTANCE_TYPE
from torchgang.compat.torchx.specs.api import Role
from torchgang.engines import Engine
from torchgang.engines._registry import engine_type

DEFAULT = "local_docker"
_NO_IMAGE_IS_BUILT = ("image_repo", "quiet")
# Each one's engine, and the options that TorchX has beyond that engine's own.
SCHEDULERS = {
    "local_docker": ("docker", ("copy_env", "env", "privileged", *_NO_IMAGE_IS_BUILT)),
    "local_cwd": ("local", ("log_dir", "prepend_cwd", "auto_set_cuda_visible_devices")),
    "slurm": ("slurm", ("comment", "mail-user", "mail-type", "job_dir")),
    "kubernetes": ("kubernetes", ("priority_class", *_NO_IMAGE_IS_BUILT)),
}
_Cfg = dict[str, Any]


@dataclass(frozen=True)
class Scheduler:
    engine: Engine
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    img_root: str = ""
    assigns_gpus: bool = True
    uses_images: bool = True  # on Slurm a role's image is no container's, unless the engine has one
    in_place: bool = False  # the nodes share the working folder
    spare_cpus: float = 0  # left to others, so that a request for a whole node can be met


def engine_and_extras(name: str) -> tuple[str, Sequence[str]]:
    if name not in SCHEDULERS:
        raise UsageError(f"{name!r} is not a scheduler that torchgang has. {suggest(str(name), SCHEDULERS)}")
    return SCHEDULERS[name]


def find(name: str, cfg: Mapping[str, Any], roles: Sequence[Role]) -> Scheduler:
    engine, extras = engine_and_extras(name)
    fields, options, own = engine_type(engine).text_options(), list[str](), _Cfg()
    for key, value in cfg.items():
        if key in extras:
            own[key] = value
        elif key.partition(".")[0].replace("-", "_") not in fields:
            warn(f"{name} has no option {key!r}, so it is ignored. {suggest(key, [*extras, *fields])}")
        elif value is not None:
            options += [f"{key}={each}" for each in (value if isinstance(value, list) else [value])]
    return _CONFIGURERS[engine](engines.build(engine, options, config.load()), own, roles)


def _local(engine: Any, cfg: _Cfg, roles: Sequence[Role]) -> Scheduler:
    if cfg.get("log_dir"):
        warn("log_dir is ignored: logs are kept in the job's record, below TORCHGANG_HOME.")
    cwd, path = os.getcwd(), [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    path.insert(0 if _is_on(cfg, "prepend_cwd") else len(path), cwd)
    return Scheduler(
        engine, {"PATH": os.pathsep.join(path)}, cwd, _is_on(cfg, "auto_set_cuda_visible_devices")
    )


def _slurm(engine: Any, cfg: _Cfg, roles: Sequence[Role]) -> Scheduler:
    more = {name: value for name, value in cfg.items() if value and name != "job_dir"}
    return Scheduler(
        replace(engine, sbatch={**engine.sbatch, **more}),
        img_root=".",
        uses_images=bool(engine.image),
        in_place=not cfg.get("job_dir"),
    )


def _docker(engine: Any, cfg: _Cfg, roles: Sequence[Role]) -> Scheduler:
    words = ["--privileged"] if _is_on(cfg, "privileged") else []
    for mount in _mounts(roles):
        if hasattr(mount, "permissions"):
            words.append(f"--device={mount.src_path}:{mount.dst_path}:{mount.permissions}")
            continue
        kind, source = ("volume", mount.src) if hasattr(mount, "src") else ("bind", mount.src_path)
        row = io.StringIO()  # Docker reads this option as CSV
        read_only = ["readonly"] if mount.read_only else []
        csv.writer(row).writerow([f"type={kind}", f"src={source}", f"dst={mount.dst_path}", *read_only])
        words.append(f"--mount={row.getvalue()[:-2]}")
    patterns, given = cfg.get("copy_env") or (), cfg.get("env") or {}
    patterns = items(patterns) if isinstance(patterns, str) else patterns
    env = {name: os.environ[name] for pattern in patterns for name in fnmatch.filter(os.environ, pattern)}
    env |= dict(entry.partition(":")[::2] for entry in items(given)) if isinstance(given, str) else given
    return Scheduler(replace(engine, run_args=[*engine.run_args, *words]), env)


def _kubernetes(engine: Any, cfg: _Cfg, roles: Sequence[Role]) -> Scheduler:
    from torchgang.engines._kubernetes.objects import patched

    asked = roles[0].resource
    machines = [
        (role.resource.capabilities.get(INSTANCE_TYPE), getattr(role.resource, "devices", {}))
        for role in roles
    ]
    if any(machine != machines[0] for machine in machines):
        raise UsageError(
            "The roles differ in their instance types or devices. Give all the same, or plain numbers."
        )
    instance, devices = machines[0]
    container: dict[str, Any] = {
        "name": "main",
        "volumeMounts": [],
        "resources": {"requests": {}, "limits": {name: str(count) for name, count in devices.items()}},
    }
    if asked.memMB > 0 and all(role.resource.memMB == asked.memMB for role in roles):
        container["resources"]["requests"]["memory"] = f"{max(0, asked.memMB - 1024)}Mi"
    spec: dict[str, Any] = {
        "priorityClassName": cfg.get("priority_class") or None,
        "volumes": [],
        "containers": [container],
    }
    for number, mount in enumerate(_mounts(roles)):
        source = (
            {"persistentVolumeClaim": {"claimName": mount.src}}
            if hasattr(mount, "src")
            else {"hostPath": {"path": mount.src_path}}
        )
        spec["volumes"].append({"name": f"mount-{number}", **source})
        read_only = "w" not in mount.permissions if hasattr(mount, "permissions") else mount.read_only
        container["volumeMounts"].append(
            {"name": f"mount-{number}", "mountPath": mount.dst_path, "readOnly": read_only}
        )
        if hasattr(mount, "permissions"):
            container["securityContext"] = {"privileged": True}
    patch = {"metadata": {"annotations": {"sidecar.istio.io/inject": "false"}}, "spec": spec}
    fitted = replace(
        engine,
        namespace=engine.namespace or "default",
        node_selector={**engine.node_selector, **({INSTANCE_TYPE: instance} if instance else {})},
        pod_patch=patched(patch, engine.pod_patch),
    )
    return Scheduler(fitted, spare_cpus=0.1)


def _mounts(roles: Sequence[Role]) -> list[Any]:
    """Every role gets those of all. They may be of TorchX's own classes."""
    found: dict[str, Any] = {}
    for mount in (mount for role in roles for mount in getattr(role, "mounts", ())):
        if found.setdefault(mount.dst_path, mount) != mount:
            raise UsageError(
                f"Two mounts differ at {mount.dst_path}, and all roles share theirs. Give each its own path."
            )
    return list(found.values())


def _is_on(cfg: _Cfg, name: str) -> bool:
    return str(cfg.get(name)).lower() == "true"


_CONFIGURERS: dict[str, Callable[[Any, _Cfg, Sequence[Role]], Scheduler]] = {
    "local": _local,
    "slurm": _slurm,
    "docker": _docker,
    "kubernetes": _kubernetes,
}
