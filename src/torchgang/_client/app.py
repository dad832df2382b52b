"""`App` and `Role`: a job whose workers do different things."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from torchgang._client import config, launcher
from torchgang._client.gang import Script
from torchgang._client.job import Job
from torchgang._client.keywords import Argument, JobWideOptions
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._control.plans import LaunchOptions
from torchgang._spec.checks import refuse, switch
from torchgang._spec.errors import UsageError
from torchgang._spec.options import ROLE_OPTIONS, JobOptions
from torchgang.engines import Engine

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Role:
    """Workers of an app that all run the same.

    Args:
        name: Letters, digits, `_`, `-` and `.`.
        target: A function, a script's path, or `tg.module(name)`.
        args: The target's arguments. A function may have `kwargs` too.
        daemon: The app does not wait for these workers, and stops them when the others have finished.
        image: On Docker, Kubernetes and Slurm, in the place of the engine's.
        env: Variables, on top of the app's.

    The other options are those of `Gang`.
    """

    name: str
    target: Callable[..., object] | Script
    args: Sequence[Any] = field(default=(), repr=False)
    _: KW_ONLY
    kwargs: Mapping[str, Any] | None = field(default=None, repr=False)
    workers: int = 1
    workers_per_node: int | None = None
    cpus_per_worker: float | None = None
    gpus_per_worker: float | None = None
    memory_per_worker: int | str | None = None
    env: Mapping[str, Argument] | None = field(default=None, repr=False)
    image: str | None = None
    daemon: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]{0,62}", self.name, re.ASCII):
            refuse("name", self.name, "give a role up to 63 letters, digits, '_', '-' and '.'")
        if not isinstance(self.args, list | tuple) or not isinstance(self.kwargs or {}, Mapping):
            raise UsageError(f"The role {self.name} needs its args as a list, and its kwargs as a dict.")
        if self.image is not None and (not isinstance(self.image, str) or not self.image):
            refuse("image", self.image, "give the name of an image, or leave it out")
        if isinstance(self.workers, list | tuple):
            refuse("workers", self.workers, "a role cannot be elastic. Give a number")
        switch("daemon", self.daemon)
        self._options(JobOptions())

    def _options(self, of_the_app: JobOptions) -> JobOptions:
        own = {name: value for name in ROLE_OPTIONS if (value := getattr(self, name)) is not None}
        return of_the_app.updated(
            {**own, "env": {**of_the_app.env, **JobOptions().updated({"env": self.env}).env}}
        )


Role.__module__ = "torchgang"  # not before: dataclass looks there for KW_ONLY


@dataclass(frozen=True)
class App:
    """Roles that start, restart and end together. Their ranks follow each other, in this order."""

    __module__ = "torchgang"

    name: str
    roles: Sequence[Role]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            refuse("name", self.name, "give the app a name, and then its roles")
        if not isinstance(self.roles, list | tuple) or not all(isinstance(role, Role) for role in self.roles):
            refuse("roles", self.roles, "give a list of tg.Role")
        object.__setattr__(self, "roles", tuple(self.roles))
        names = [role.name for role in self.roles]
        if len(set(names)) < len(names):
            refuse("roles", names, "give each role a name of its own")
        if all(role.daemon for role in self.roles):
            refuse(
                "roles", names, "an app ends when its roles that are no daemons have, so give at least one"
            )


def submit(
    app: App,
    /,
    *,
    on: str | Engine | None = None,
    profile: str | None = None,
    **options: Unpack[JobWideOptions],
) -> Job[Any]:
    """Start an app and return at once. The options are those of `Gang` that hold for a whole job."""
    request = _request(app, on, profile, options)
    return Job(launcher.submit(request), request.options.checkpoint_dir)


def dry_run(
    app: App,
    /,
    *,
    on: str | Engine | None = None,
    profile: str | None = None,
    **options: Unpack[JobWideOptions],
) -> str:
    """The batch script, manifest or commands that `submit` would send, without secrets."""
    request = _request(app, on, profile, options)
    for part in request.target.parts:
        if part.target.payload:
            part.target.payload.close()
    return launcher.describe(request.engine, request.options, request.target)


def _request(app: App, on: object, profile: str | None, given: Mapping[str, Any]) -> JobRequest:
    if not isinstance(app, App):
        raise UsageError(
            f"This takes a tg.App, not a {type(app).__name__}. For one target, use tg.Gang(...).submit."
        )
    for name in given.keys() & ROLE_OPTIONS:
        raise UsageError(f"{name} belongs to a role. Write tg.Role(..., {name}=...).")
    settings = config.load(profile)
    engine = settings.engine(on)
    # A default size is that of a gang, and would give GPUs to a role that has asked for none.
    sizes = {**dict.fromkeys(ROLE_OPTIONS), "workers": sum(role.workers for role in app.roles)}
    options, parts = settings.job_options({**given, **sizes}), []
    in_main = (role.target for role in app.roles if getattr(role.target, "__module__", None) == "__main__")
    peers = [*in_main] if options.backend == "rpc" else []
    with contextlib.ExitStack() as refused:
        for role in app.roles:
            own = role._options(options)
            target = resolve.resolve(role.target, role.args, role.kwargs or {}, own, engine.remote, peers)
            if target.payload:
                refused.callback(target.payload.close)
            parts.append(resolve.Part(role.name, target, own, role.daemon, role.image))
        refused.pop_all()
    return JobRequest(engine, options, resolve.app(app.name, parts), LaunchOptions(returning=options.workers))
