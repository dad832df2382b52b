"""Defaults and profiles, from the user's config file and the project's pyproject.toml."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError
from torchgang._spec.options import OPTIONS, JobOptions
from torchgang._spec.requirements import is_path
from torchgang._spec.settings import decode_typed
from torchgang.engines import Engine
from torchgang.engines._registry import engine_type, names, plain_name

# These start at their file's folder.
_PATHS = (*(name for name, option in OPTIONS.items() if option.is_path), "hostfile", "config", "kubeconfig")
_Table = dict[str, Any]


@dataclass(frozen=True)
class Config:
    on: str | None = None
    options: _Table = field(default_factory=dict)
    engines: dict[str, _Table] = field(default_factory=dict)

    def engine(self, on: object = None, options: Mapping[str, Any] | None = None) -> Engine:
        """An engine's name gets its table, under `options`. An engine that is made stays as it is."""
        if isinstance(on, Engine):
            return on
        name = plain_name((self.on or "local") if on is None else on)
        return engine_type(name)(**_merged(self.engines.get(name, {}), options or {}))

    def job_options(self, given: Mapping[str, Any]) -> JobOptions:
        return JobOptions().updated(_merged(self.options, given))


def load(profile: str | None = None) -> Config:
    """A profile beats the defaults, and the project beats the user's file."""
    profile = os.environ.get("TORCHGANG_PROFILE") or None if profile is None else profile
    defaults: _Table = {}
    profiles: dict[str, _Table] = {}
    for path, prefix, table in _tables():
        named = table.pop("profiles", {})
        if not isinstance(named, dict):
            raise UsageError(f"{path}: `profiles` must hold tables, such as [{prefix}profiles.big].")
        defaults = _merged(defaults, _checked(table, path, prefix))
        for name, inner in named.items():
            profiles[name] = _merged(
                profiles.get(name, {}), _checked(inner, path, f"{prefix}profiles.{name}.")
            )
    if profile is not None and (not isinstance(profile, str) or profile not in profiles):
        hint = (
            suggest(str(profile), profiles)
            if profiles
            else "Add [tool.torchgang.profiles.NAME] to pyproject.toml."
        )
        raise UsageError(f"profile={profile!r}: there is no such profile. {hint}")
    chosen = defaults if profile is None else _merged(defaults, profiles[profile])
    options = {name: chosen.pop(name) for name in OPTIONS if name in chosen}
    return Config(chosen.pop("on", None), options, engines=chosen)


def _tables() -> Iterator[tuple[Path, str, _Table]]:
    named = os.environ.get("TORCHGANG_CONFIG")
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    own = Path(os.path.abspath(os.path.expanduser(named or f"{folder}/torchgang/config.toml")))
    if named or os.path.isfile(own):
        table = _parse(own, read_text(own))
        wrapped = _project_table(table, own)
        yield (own, "", table) if wrapped is None or len(table) > 1 else (own, "tool.torchgang.", wrapped)
    with contextlib.suppress(FileNotFoundError):
        candidates = (parent / "pyproject.toml" for parent in (Path.cwd(), *Path.cwd().parents))
        project = next(filter(os.path.isfile, candidates), None)
        # Another tool's mistake in it is none of ours.
        if project and os.access(project, os.R_OK) and "torchgang" in (text := read_text(project)):
            yield project, "tool.torchgang.", _project_table(_parse(project, text), project) or {}


def _project_table(document: _Table, path: Path) -> _Table | None:
    tools = document.get("tool")
    table = tools.get("torchgang") if isinstance(tools, dict) else None
    if table is not None and not isinstance(table, dict):
        raise UsageError(f"{path}: tool.torchgang must be a table. Write [tool.torchgang].")
    return table


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"The config file {path} cannot be read: {error.strerror}.") from None
    return decode_typed(data)


def _parse(path: Path, text: str) -> _Table:
    if not text:
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text if "\n" in text else text.replace("\r", "\n"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def _checked(table: object, path: Path, prefix: str) -> _Table:
    known = ["on", *OPTIONS, *names(plugins=False)]
    if isinstance(table, dict) and not all(_plain(key) in known for key in table):
        known = ["on", *OPTIONS, *names()]  # which is slow
    found = _known_keys(table, known, path, prefix)
    for name in found.keys() - {"on", *OPTIONS}:
        try:
            fields = list(engine_type(name).text_options())
        except UsageError:
            continue  # a broken plug-in troubles only those who choose it
        found[name] = _known_keys(found[name], fields, path, f"{prefix}{name}.")
    try:
        if "on" in found:
            found["on"] = plain_name(found["on"])
        JobOptions().updated({name: value for name, value in found.items() if name in OPTIONS})
    except UsageError as error:
        raise UsageError(f"{path}: {prefix}{error}") from None
    return found


def _known_keys(table: object, known: list[str], path: Path, prefix: str) -> _Table:
    if not isinstance(table, dict):
        raise UsageError(f"{path}: {prefix[:-1]} must be a table. Write [{prefix[:-1]}].")
    found: _Table = {}
    for key, value in table.items():
        if (name := _plain(key)) not in known:
            hint = (
                suggest(name, [*known, *(["profiles"] if "on" in known else [])]) if known else "Remove it."
            )
            raise UsageError(f"{path}: {prefix}{key} is not an option. {hint}")
        found[name] = _anchored(value, path.parent) if name in _PATHS else value
        if name == "packages" and isinstance(value, str | list):
            entries = [value] if isinstance(value, str) else value
            found[name] = [_anchored(it, path.parent) if is_path(str(it)) else it for it in entries]
    return found


def _plain(key: str) -> str:
    return key.replace("-", "_").lower()


def _anchored(value: object, folder: Path) -> object:
    if isinstance(value, list):
        return [_anchored(item, folder) for item in value]
    if isinstance(value, dict):  # of `data`, whose values are the nodes' paths
        return {_anchored(key, folder): item for key, item in value.items()}
    relative = isinstance(value, str) and value and "://" not in value and not value.startswith("~")
    return str(folder / str(value)) if relative else value


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> _Table:
    both = (
        key
        for key in under.keys() & over
        if isinstance(under[key], Mapping) and isinstance(over[key], Mapping)
    )
    return {**under, **over, **{key: _merged(under[key], over[key]) for key in both}}
