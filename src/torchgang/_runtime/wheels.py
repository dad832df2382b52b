"""Getting a job's packages, or uv itself, for a node that cannot, whatever this machine's own platform."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchgang._os import uv
from torchgang._protocol.frames import pieces
from torchgang._protocol.messages import Packages
from torchgang._runtime.placement import JobInputs
from torchgang._spec.requirements import without_tokens

_OF_THE_INSTALLER = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json", "uv_build.json")
_GLIBC = (17, 28, *range(31, 41))  # the minor versions that uv has a name for


class Wheels:
    """A `JobInputs.fetch_wheels`. Nodes that are alike get one answer."""

    def __init__(self, packages: Packages, inputs: JobInputs) -> None:
        self._packages, self._inputs = packages, inputs
        self._answers: dict[str, dict[str, Any]] = {}
        self._turn, self._state = threading.Lock(), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._folders: list[str] = []
        self._closed = False
        inputs.on_close.append(self._close)

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        key = json.dumps(request, sort_keys=True)
        with self._turn:
            try:
                if key not in self._answers:
                    files = self._get(request).items()
                    self._answers[key] = {"files": {name: self._offer(path) for name, path in files}}
            except (uv.InstallError, OSError) as error:
                problem = without_tokens(str(error), self._packages.secrets)
                self._answers[key] = {"files": {}, "problem": problem}
            finally:
                if self._closed:
                    self._close()
            return self._answers[key]

    def _get(self, request: dict[str, Any]) -> dict[str, str]:
        if not (program := uv.find(os.environ)):
            raise uv.InstallError(
                f"{platform.node()} has no uv. Run `pip install 'torchgang[packages]'` there"
            )
        if request["want"] == "program" and _could_run(program, request):
            return {"uv": program}
        self._folders.append(folder := tempfile.mkdtemp(prefix="torchgang-wheels-"))
        env = {**os.environ, **uv.index_settings(os.environ), **self._packages.variables}
        build = uv.Build(program, os.path.realpath(folder), self._run, env, _target(request))
        build.create()
        (build.work / "wheels").mkdir()
        for name, (digest, _) in self._packages.wheels.items():
            with open(build.work / "wheels" / name, "wb") as file:
                file.writelines(self._inputs.content(digest))
        if request["want"] == "packages":
            build.install(self._packages.files, request["installed"])
        else:
            build.pip_install("--find-links", str(build.work / "wheels"), "uv")
            return {"uv": f"{build.folder}/bin/uv"}
        made = (
            _pack(info, build) for info in sorted(Path(uv.site_packages(build.folder)).glob("*.dist-info"))
        )
        return {wheel.name: str(wheel) for wheel in made}

    def _offer(self, path: str) -> list[object]:
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            for piece in pieces(file):
                digest.update(piece)
        self._inputs.paths[digest.hexdigest()] = path
        return [digest.hexdigest(), os.path.getsize(path)]

    def _run(self, command: Sequence[str], env: Mapping[str, str]) -> tuple[int, str]:
        with self._state:
            if self._closed:
                raise uv.InstallError("the job has ended")
            self._process = process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        said = process.communicate()[0]
        return process.returncode, said.decode(errors="replace")

    def _close(self) -> None:
        with self._state:
            self._closed = True
            if self._process and self._process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)


def _could_run(program: str, node: dict[str, Any]) -> bool:
    with open(program, "rb") as file:
        is_binary = file.read(4) == b"\x7fELF"  # and neither a Mac's, nor a version manager's script
    return is_binary and (node["system"], node["machine"]) == (platform.system().lower(), platform.machine())


def _target(node: dict[str, Any]) -> list[str]:
    machine = {"arm64": "aarch64"}.get(node["machine"], node["machine"])
    if node["system"] == "darwin":
        name = "apple-darwin"
    elif node["glibc"]:
        own = int(node["glibc"].split(".")[1])
        name = f"manylinux_2_{max((minor for minor in _GLIBC if minor <= own), default=17)}"
    else:
        name = "unknown-linux-musl"
    return ["--python-version", node["python"], "--python-platform", f"{machine}-{name}"]


def _pack(info: Path, build: uv.Build) -> Path:
    """Make an installed package a wheel again, as uv cannot download without installing.

    The same package gives the same bytes, so a node that has them is not sent them again.
    """
    stem = info.name.removesuffix(".dist-info")
    tags = [tag.split("-") for tag in re.findall(r"(?m)^Tag: *(\S+)", (info / "WHEEL").read_text())]
    tag = "-".join(".".join(sorted(set(parts))) for parts in zip(*tags, strict=True)) or "py3-none-any"
    generated = _entry_points(info)
    with open(info / "RECORD", newline="", encoding="utf-8") as record:
        rows = sorted(row for row in csv.reader(record) if row)
    with zipfile.ZipFile(wheel := build.work / f"{stem}-{tag}.whl", "w") as archive:
        kept = [[f"{info.name}/RECORD", "", ""]]
        for name, *facts in rows:
            path = Path(os.path.normpath(info.parent / name))
            is_script = path.parent == Path(build.folder, "bin")
            if path.parent.name == "__pycache__" or (is_script and path.name in generated):
                continue
            if path.parent == info and path.name in _OF_THE_INSTALLER:
                continue
            if is_script:
                name, facts = f"{stem}.data/scripts/{path.name}", ["", ""]
            elif name.startswith("../"):
                name = f"{stem}.data/data/{path.relative_to(build.folder)}"
            member = zipfile.ZipInfo(name)
            member.external_attr, member.compress_type = path.stat().st_mode << 16, zipfile.ZIP_DEFLATED
            member.file_size = path.stat().st_size
            with open(path, "rb") as source, archive.open(member, "w") as target:
                if is_script and (first := source.readline(4096)):
                    is_ours = first.startswith(b"#!" + os.fsencode(build.folder))
                    target.write(b"#!python\n" if is_ours else first)
                shutil.copyfileobj(source, target)
            kept.append([name, *facts])
        text = "".join(",".join('"' + cell.replace('"', '""') + '"' for cell in row) + "\n" for row in kept)
        archive.writestr(zipfile.ZipInfo(f"{info.name}/RECORD"), text)
    return wheel


def _entry_points(info: Path) -> set[str]:
    import importlib.metadata

    points = importlib.metadata.PathDistribution(info).entry_points
    return {point.name for point in points if point.group in ("console_scripts", "gui_scripts")}
