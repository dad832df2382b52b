"""Reading `packages`: lines, requirements files, pyproject.toml and uv.lock, into what uv gets on a node."""

from __future__ import annotations

import functools
import json
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torchgang._client.code import data
from torchgang._os import uv
from torchgang._protocol.messages import Packages
from torchgang._spec.errors import UsageError, say
from torchgang._spec.options import JobOptions
from torchgang._spec.requirements import is_path, name_in, plain_name, without_tokens
from torchgang._spec.settings import decode_typed

_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_VARIABLES = {"--extra-index-url": uv.EXTRA_INDEXES, "--trusted-host": "UV_INSECURE_HOST"}
_ONLY_FOR_PIP = ("--prefer-binary", "--require-hashes", "--use-feature")
_SETTINGS = {  # the variable, and its value if the option takes none
    "--index-url": (uv.DEFAULT_INDEX, ""),
    "--index-strategy": ("UV_INDEX_STRATEGY", ""),
    "--pre": ("UV_PRERELEASE", "allow"),
    "--no-build-isolation": ("UV_NO_BUILD_ISOLATION", "1"),
}
_BUILT_BY_CONDA = re.compile(r"([\w.-]+) @ file:\S*_\d{10,}/work(/\S*)?")
_PYTORCH_INDEX = re.compile(r"\S*/whl/(nightly/|test/)?(cpu|xpu|cu\d+|rocm[\d.]+)/?")
_UV_SETTINGS = ("constraint-dependencies", "override-dependencies", "no-build-isolation-package")
_say_once = functools.cache(say)

_Table = dict[str, Any]


@dataclass(frozen=True)
class PackageFiles:
    packages: Packages
    paths: dict[str, str]  # of the user's own wheels, by digest


def read(options: JobOptions, cwd: str, remote: bool) -> PackageFiles:
    reader = _Reader({**os.environ, **options.env})
    for entry in options.packages or ():
        reader.add_entry(entry, Path(cwd))
    return reader.finish(remote)


class _Reader:
    def __init__(self, env: dict[str, str]) -> None:
        self._env, self._variables = env, uv.index_settings(env)
        self._lines: list[str] = []
        self._constraints: list[str] = []
        self._dependencies: list[str] = []  # those of projects, for which their sources count
        self._sources: _Table = {}
        self._settings: dict[str, list[Any]] = {}
        self._wheels: list[str] = []
        self._seen: set[object] = set()
        self._secrets = [value for name, value in self._variables.items() if name.endswith("_PASSWORD")]

    def add_entry(self, entry: str, folder: Path) -> None:
        if not is_path(entry):
            self._add_text(entry, folder, self._lines)
            return
        path, extras = _with_extras(entry, folder)
        if path.suffix == ".lock":
            self._add_lock(path, extras)
        elif path.suffix in (".toml", ".whl") or path.is_dir():
            self._add_local(entry, folder, self._lines)
        else:
            self._add_file(path, self._lines)

    def finish(self, remote: bool) -> PackageFiles:
        extra = self._variables.get(uv.EXTRA_INDEXES, "").split()
        if extra and all(map(_PYTORCH_INDEX.fullmatch, extra)):  # it has a few old versions of much else
            self._variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        asked = [*self._lines, *self._dependencies]
        torch = [re.sub(r"\s--hash\S*", "", it) for it in (*asked, *self._constraints) if _is_torch(it)]
        files = {
            "requirements.txt": "\n".join(self._lines),
            "constraints.txt": "\n".join(self._constraints),
            "pyproject.toml": self._project() if self._dependencies else "",
            "torch.txt": "\n".join(line for line in torch if line != "torch"),
        }
        found = {path: file for top in self._wheels for path, file in data.digests_of(top).items()}
        wheels = {os.path.basename(path): (file.digest, file.size) for path, file in found.items()}
        names = list(dict.fromkeys(filter(None, map(name_in, asked))))
        everything = " ".join([*files.values(), *self._variables.values()])
        logins = re.findall(r"://(?:[^/\s:@]*:)?([^/\s]+)@", everything)
        secrets = sorted({*self._secrets, *logins, *map(unquote, logins)}, key=len, reverse=True)
        files = {name: text for name, text in files.items() if text or name == "requirements.txt"}
        packages = Packages(files, self._variables, secrets, names, wheels, has_caller=remote)
        return PackageFiles(packages, {file.digest: path for path, file in found.items()})

    # Requirements files

    def _add_file(self, path: Path, into: list[str]) -> None:
        if self._is_new(os.path.realpath(path), into is self._lines):
            self._add_text(_text(path), path.parent, into)

    def _add_text(self, text: str, folder: Path, into: list[str]) -> None:
        text = re.sub(r"(?m)(^|[ \t])#.*", "", "\n".join(text.splitlines()))
        for line in filter(None, map(str.strip, text.replace("\\\n", " ").split("\n"))):
            line = re.sub(r"\$\{(\w+)\}", self._expand, line)
            if option := re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line):
                self._add_option(_SHORT.get(option[1], option[1]), option[2].strip("'\""), folder, into)
            elif conda := _BUILT_BY_CONDA.fullmatch(line):
                _say_once("`packages` has conda's `@ file://` lines, which name no version, so any will do")
                into.append(conda[1])
            elif local := re.fullmatch(r"(?:[\w.-]+\s*@\s*)?file:(?://)?(.*)", line):
                self._add_local(unquote(re.sub(r"#[^\s;]*", "", local[1])), folder, into)
            elif egg := re.fullmatch(r"\w+\+\w+://\S*[#&]egg=([\w.-]+).*", line):
                into.append(f"{egg[1]} @ {line}")
            elif is_path(line.partition(";")[0].strip()):
                self._add_local(line, folder, into)
            else:
                into.append(line)

    def _expand(self, found: re.Match[str]) -> str:
        if found[1] not in self._env:
            raise UsageError(f"packages uses {found[0]}, and there is no such variable here. Set it.")
        self._secrets.append(self._env[found[1]])
        return self._env[found[1]]

    def _add_option(self, name: str, value: str, folder: Path, into: list[str]) -> None:
        is_here = "://" not in value or value.startswith("file:")
        local = value.removeprefix("file://").removeprefix("file:")
        if name in ("--requirement", "--constraint") and is_here:
            self._add_file(folder / os.path.expanduser(local), into if name[2] == "r" else self._constraints)
        elif name == "--editable":
            is_plain = is_here and local == value and not is_path(value)
            self._add_text(f"./{value}" if is_plain else value, folder, into)
        elif name == "--find-links" and is_here and (wheels := folder / os.path.expanduser(local)).is_dir():
            self._wheels += sorted(map(str, wheels.glob("*.whl")))
            self._lines.append("--find-links ./wheels")
        elif name in _SETTINGS:
            self._variables[_SETTINGS[name][0]] = value or _SETTINGS[name][1]
        elif name in _VARIABLES:
            self._extend(_VARIABLES[name], value)
        elif name not in _ONLY_FOR_PIP:
            self._lines.append(f"{name} {value}".strip())

    def _add_local(self, line: str, folder: Path, into: list[str]) -> None:
        named, semicolon, marker = re.sub(r"\s--hash\S*", "", line).partition(";")
        path, extras = _with_extras(named.strip(), folder)
        if not path.exists():
            raise UsageError(f"packages names {path}, which does not exist. Check the path.")
        if path.suffix == ".whl":
            self._wheels.append(str(path))
            name = path.name.partition("-")[0] + (f"[{','.join(extras)}]" if extras else "")
            into.append(f"{name} @ ./wheels/{path.name} {semicolon}{marker}".strip())
        elif path.suffix == ".toml":
            self._add_project(path, extras)
        elif not path.is_dir():
            raise UsageError(
                f"packages names {path}. Make a wheel of it with `uv build --wheel`, and name that."
            )
        elif (project := path / "pyproject.toml").exists() and "project" in _toml(project):
            self._add_project(project, extras)
        else:
            _say_once(f"{path} has no [project] in a pyproject.toml, so what it depends on is not installed")

    # Projects. Their own code travels as any other does, so that an edit needs no new build.

    def _add_project(self, path: Path, extras: list[str]) -> None:
        document = _toml(path)
        project, tool = document.get("project"), document.get("tool", {})
        if not isinstance(project, dict):
            raise UsageError(f"{path} has no [project] table. Give `packages` a requirements.txt, or a list.")
        root, settings = _workspace(path), tool.get("uv", {})
        of_root = _toml(root).get("tool", {}).get("uv", {})
        sources = {plain_name(name): (root, it) for name, it in of_root.get("sources", {}).items()}
        sources.update((plain_name(name), (path, it)) for name, it in settings.get("sources", {}).items())
        for file, table in ((path, settings), (root, of_root)):
            if self._is_new(file, "settings"):
                self._add_settings(table)
        for extra in [None, *extras]:
            for line in self._needs(path, document, extra) if self._is_new(path, extra) else ():
                name, wanted = name_in(line), "".join(re.findall(r"^[^;\[]*(\[.*?\])", line))
                file, source = sources.get(name, (path, {}))
                if name == plain_name(project.get("name", "")):
                    self._add_local(f"{path}{wanted}", path.parent, self._lines)
                elif "path" in source:
                    self._add_local(f"{source['path']}{wanted}", file.parent, self._lines)
                elif "workspace" in source:
                    self._add_local(f"{_member(root, name)}{wanted}", path.parent, self._lines)
                else:
                    self._dependencies.append(line)
                    if source := _unconditional(source):
                        self._sources[name] = source

    def _needs(self, path: Path, document: _Table, extra: str | None) -> list[str]:
        project = document["project"]
        if extra is not None:
            known = {plain_name(name): it for name, it in project.get("optional-dependencies", {}).items()}
            if plain_name(extra) not in known:
                raise UsageError(f"{path} has no extra {extra!r}. It has: {', '.join(known) or 'none'}.")
            return list(known[plain_name(extra)])
        if "dependencies" in project.get("dynamic", ()):
            dynamic = document.get("tool", {}).get("setuptools", {}).get("dynamic", {})
            if not (files := dynamic.get("dependencies", {}).get("file")):
                raise UsageError(f"{path} has dynamic dependencies. Give `packages` a requirements.txt.")
            for name in [files] if isinstance(files, str) else files:
                self._add_file(path.parent / name, self._lines)
        return list(project.get("dependencies", ()))

    def _add_settings(self, table: _Table) -> None:
        for name in (*_UV_SETTINGS, "index"):
            known = self._settings.setdefault(name, [])
            known += [item for item in table.get(name, ()) if item not in known]
        for index in table.get("index", ()):
            if index.get("default") and not index.get("explicit"):
                self._variables[uv.DEFAULT_INDEX] = _named(index)
        if "index-url" in table:
            self._variables[uv.DEFAULT_INDEX] = table["index-url"]
        for url in table.get("extra-index-url", ()):
            self._extend(uv.EXTRA_INDEXES, url)

    def _project(self) -> str:
        lines = ["[project]", 'name = "torchgang-job"', 'version = "0"']
        lines += [f"dependencies = {_inline(self._dependencies)}", "[tool.uv]"]
        lines += [f"{name} = {_inline(value)}" for name, value in self._settings.items() if value]
        lines += ["[tool.uv.sources]", *(f'"{name}" = {_inline(it)}' for name, it in self._sources.items())]
        return "\n".join(lines)

    def _add_lock(self, path: Path, extras: list[str]) -> None:
        """A lock always pins a torch, so that is no wish for another than the node's."""
        locked = _toml(path).get("package", ())
        if path.name != "uv.lock":
            raise UsageError(
                f"packages names {path.name}, but reads only uv.lock. Export a requirements.txt."
            )
        if not (program := uv.find(self._env)):
            raise UsageError("Reading uv.lock needs uv. Run `pip install 'torchgang[packages]'`.")
        has_torch = any(package["name"] == "torch" for package in locked)
        command = [
            program,
            "export",
            "--frozen",
            "--no-default-groups",
            "--no-emit-workspace",
            "--color=never",
        ]
        command += [*(f"--extra={extra}" for extra in extras), *(["--prune=torch"] if has_torch else [])]
        done = subprocess.run(command, cwd=path.parent, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            said = without_tokens(done.stderr.decode(errors="replace").strip(), self._secrets)
            raise UsageError(f"{path} cannot be read. uv says:\n{said}")
        lines = done.stdout.decode().replace("\\\n", " ").splitlines()
        for line in ["torch"] * has_torch + lines:
            if (name := name_in(line)) in uv.BUILT_FOR_TORCH:
                line = name + "".join(re.sub(r"\s--hash\S*", "", line).partition(";")[1:])
            self._add_text(line, path.parent, self._lines)
        names = set(map(name_in, lines))
        used = Counter(it.get("source", {}).get("registry") for it in locked if it["name"] in names)
        table = _toml(path.with_name("pyproject.toml")).get("tool", {}).get("uv", {})
        indexes = [*table.get("index", ()), *([{"url": table["index-url"]}] if "index-url" in table else [])]
        declared = {re.sub(r"://[^/]*@", "://", it["url"]).rstrip("/"): _named(it) for it in indexes}
        urls = [url for url, _ in used.most_common() if url]
        # The main one that the project does not name was the default, for which the nodes may have a mirror.
        default = next((url for url in urls if "://" in url and url.rstrip("/") not in declared), None)
        for url in reversed(urls):
            if "://" not in url:
                self._add_option("--find-links", url, path.parent, self._lines)
            elif url != default:
                self._extend("UV_INDEX", declared.get(url.rstrip("/"), url))
        self._variables.setdefault("UV_INDEX_STRATEGY", "unsafe-first-match")  # the hashes make it safe

    def _extend(self, variable: str, value: str) -> None:
        self._variables[variable] = " ".join(
            dict.fromkeys([*self._variables.get(variable, "").split(), value])
        )

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _is_torch(line: str) -> bool:
    return name_in(line) == "torch"


def _with_extras(entry: str, folder: Path) -> tuple[Path, list[str]]:
    found = re.fullmatch(r"(?s)(.*?)(?:\[([\w\s.,-]*)\])?", entry)
    assert found is not None
    path = Path(os.path.normpath(folder / os.path.expanduser(found[1])))
    return path, re.findall(r"[\w.-]+", found[2] or "")


def _named(index: _Table) -> str:
    """uv finds the variables with an index's login by its name."""
    return f"{index['name']}={index['url']}" if "name" in index else str(index["url"])


def _unconditional(source: _Table | list[_Table]) -> list[_Table]:
    """The project that a node sees has no extras and no groups."""
    listed = source if isinstance(source, list) else [source]
    return [each for each in listed if each and not each.keys() & {"extra", "group", "path", "workspace"}]


def _workspace(project: Path) -> Path:
    above = (folder / "pyproject.toml" for folder in project.parents)
    roots = (it for it in above if it.is_file() and "[tool.uv.workspace]" in _text(it))
    return next(roots, project)


def _member(root: Path, name: str) -> Path:
    patterns = _toml(root).get("tool", {}).get("uv", {}).get("workspace", {}).get("members", ())
    for path in (root, *(it for pattern in patterns for it in root.parent.glob(f"{pattern}/pyproject.toml"))):
        if plain_name(_toml(path).get("project", {}).get("name", "")) == name:
            return path
    raise UsageError(f"The workspace of {root} has no member {name}. Correct its `members`.")


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)} = {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _text(path: Path) -> str:
    try:
        return decode_typed(path.read_bytes())
    except OSError as error:
        raise UsageError(f"packages needs {path}, which cannot be read: {error.strerror}.") from None


def _toml(path: Path) -> _Table:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from None
