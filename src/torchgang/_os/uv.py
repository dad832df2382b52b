"""Having uv install packages over those that a node has. It is the same on the node and on the caller.

uv sees only what is in the environment itself. So that gets a stub of each of the node's packages, which
has the metadata and no files. uv keeps the stubs that suit, and replaces the others with real packages.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchgang._spec.requirements import name_in, plain_name

# Takes a command and its variables, and returns the exit code and all the output.
Runner = Callable[[Sequence[str], Mapping[str, str]], tuple[int, str]]
Installed = dict[str, list[str]]  # by name: the version, and then more lines of the metadata

DEFAULT_INDEX, EXTRA_INDEXES = "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL"
_AS_IN_PIP = {
    "index-url": DEFAULT_INDEX,
    "extra-index-url": EXTRA_INDEXES,
    "trusted-host": "UV_INSECURE_HOST",
}
_ABOUT_PACKAGES = re.compile(
    r"UV_(INDEX(_.+)?|DEFAULT_INDEX|EXTRA_INDEX_URL|INSECURE_HOST|PRERELEASE|RESOLUTION|EXCLUDE_NEWER"
    r"|NO_BUILD_ISOLATION)"
)
_MISLEADING = ("UV_SYSTEM_PYTHON", "UV_PYTHON", "UV_INDEX_URL", "UV_PROJECT", "VIRTUAL_ENV", "CONDA_PREFIX")
_PART_OF_TORCH = re.compile(r"nvidia-.*|cuda-.*|(pytorch-)?triton.*")
_CUDA_PIN = re.compile(
    r"(?mi)^nvidia[-_](cu(blas|dnn|fft|file|rand|solver|sparse(lt)?|da[-_](cupti|nvrtc|runtime))"
    r"|nccl|nvjitlink|nvshmem|nvtx)([-_]cu\d+)?==.*"
)
_BUILD_LACKS_TORCH = re.compile(
    r"(?s)Failed to (?:download and )?build `([\w.-]+)[ =].*No module named 'torch'"
)
BUILT_FOR_TORCH = ("torchvision", "torchaudio")
_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-zA-Z0-9.]+)?")
_STUB = "torchgang"


class InstallError(Exception):
    """It has uv's own words, which may hold secrets."""


def find(env: Mapping[str, str]) -> str | None:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), env.get("PATH", os.defpath)]
    return shutil.which("uv", path=os.pathsep.join([*folders, os.path.expanduser("~/.local/bin")]))


def index_settings(env: Mapping[str, str]) -> dict[str, str]:
    """What uv's and pip's variables, and pip's config files, say about indexes, as uv's variables."""
    import configparser

    own = env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    files = ["/etc/pip.conf", os.path.expanduser("~/.pip/pip.conf"), f"{own}/pip/pip.conf"]
    named, config, found = env.get("PIP_CONFIG_FILE", ""), configparser.RawConfigParser(), {}
    with contextlib.suppress(configparser.Error, UnicodeError):
        config.read([] if named == os.devnull else [*files, f"{sys.prefix}/pip.conf", named])
    for option, name in _AS_IN_PIP.items():
        written = config.get("install", option, fallback="") or config.get("global", option, fallback="")
        found[name] = " ".join((env.get("PIP_" + option.upper().replace("-", "_")) or written).split())
    found[DEFAULT_INDEX] = env.get("UV_INDEX_URL") or found[DEFAULT_INDEX]
    found.update((name, value) for name, value in env.items() if value and _ABOUT_PACKAGES.fullmatch(name))
    return {name: value for name, value in found.items() if value and name != "UV_INDEX_URL"}


def inventory(folders: Sequence[str]) -> Installed:
    import importlib.metadata

    found: Installed = {}
    for package in importlib.metadata.distributions(path=list(folders)):
        with contextlib.suppress(Exception):  # one whose metadata is broken counts as absent
            facts = package.metadata
            if _VERSION.fullmatch(facts["Version"]):
                lines = [f"Provides-Extra: {extra}" for extra in facts.get_all("Provides-Extra") or ()]
                lines += [f"Requires-Dist: {line}" for line in package.requires or ()]
                found.setdefault(plain_name(facts["Name"]), [facts["Version"], *lines])
    if torch := found.get("torch"):  # it works as it is, whatever it says that it needs
        needed = ((line, name_in(line.partition(" ")[2])) for line in torch[1:] if line.startswith("Req"))
        torch[1:] = [line for line, name in needed if name in found and not _PART_OF_TORCH.fullmatch(name)]
    return found


def site_packages(environment: str) -> str:
    return "{}/lib/python{}.{}/site-packages".format(environment, *sys.version_info)


@dataclass(frozen=True)
class Build:
    """A new environment, on this process's Python. It has its inputs in `work` until it is done."""

    uv: str
    folder: str
    run: Runner
    env: Mapping[str, str]
    target: Sequence[str] = ()  # the flags for another platform than this

    @property
    def work(self) -> Path:
        return Path(self.folder, "inputs")

    def create(self) -> None:
        self.work.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._call("venv", "--no-project", "--allow-existing", "--python", sys.executable, self.folder)

    def install(self, files: Mapping[str, str], installed: Installed) -> None:
        """`files` is that of `Packages`."""
        files = dict(files)
        try:
            for name, (version, *lines) in installed.items():
                self._add_stub(name, version, lines)
            if keeps_torch := "torch" in installed and self._has(files.get("torch.txt")):
                if "torch.txt" in files:  # as from `pip freeze`, whose CUDA libraries are another build's
                    files["requirements.txt"] = _CUDA_PIN.sub("", files["requirements.txt"])
                files["constraints.txt"] = (
                    f"{files.get('constraints.txt', '')}\ntorch=={installed['torch'][0]}"
                )
                if "pyproject.toml" in files:  # or its index for torch would count
                    files["pyproject.toml"] = re.sub(r'(?m)^"torch" = .*', "", files["pyproject.toml"])
            else:
                self._remove_stubs(lambda it: bool(_PART_OF_TORCH.fullmatch(it)) or it in BUILT_FOR_TORCH)
            flags = []
            for name, text in files.items():
                (self.work / name).write_text(text, encoding="utf-8")
                if name != "torch.txt":
                    flags += ["-c" if name == "constraints.txt" else "-r", name]
            while True:
                try:
                    return self.pip_install(*flags)
                except InstallError as error:
                    # As flash-attn does. It is built where it sees the node's torch, which only the node can.
                    needy = keeps_torch and not self.target and _BUILD_LACKS_TORCH.search(str(error))
                    if not needy or (flag := f"--no-build-isolation-package={needy[1]}") in flags:
                        raise
                    flags.append(flag)
        finally:
            self._remove_stubs(lambda name: True)

    def pip_install(self, *flags: str) -> None:
        self._call("pip", "install", "--python", f"{self.folder}/bin/python", *self.target, *flags)

    def _has(self, requirements: str | None) -> bool:
        if not requirements:
            return True
        (self.work / "torch.txt").write_text(requirements, encoding="utf-8")
        try:
            self.pip_install("--dry-run", "--no-deps", "--offline", "--no-cache", "-r", "torch.txt")
        except InstallError:
            return False
        return "@" not in requirements

    def _call(self, *words: str) -> None:
        env = {name: value for name, value in self.env.items() if name not in _MISLEADING}
        env.update(NO_COLOR="1", UV_NO_WRAP="1", UV_PYTHON_DOWNLOADS="never", GIT_TERMINAL_PROMPT="0")
        code, said = self.run([self.uv, *words, "--directory", str(self.work)], env)
        if code:
            lines = [line for line in said.splitlines() if line.strip() and not line.startswith("Using ")]
            raise InstallError("\n".join(lines) or f"uv exited with code {code}")

    def _add_stub(self, name: str, version: str, lines: Sequence[str]) -> None:
        import importlib.metadata

        stub = Path(site_packages(self.folder), f"{name.replace('-', '_')}-{version}.dist-info")
        stub.mkdir(exist_ok=True)
        metadata = "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines, ""])
        files = {"METADATA": metadata, "INSTALLER": _STUB}
        with contextlib.suppress(Exception):  # a build would miss those of setuptools, which the stub hides
            files["entry_points.txt"] = (
                importlib.metadata.distribution(name).read_text("entry_points.txt") or ""
            )
        files["RECORD"] = "".join(f"{stub.name}/{it},,\n" for it in (*files, "RECORD"))
        for file, text in files.items():
            (stub / file).write_text(text, encoding="utf-8")

    def _remove_stubs(self, chosen: Callable[[str], bool]) -> None:
        for installer in list(Path(site_packages(self.folder)).glob("*.dist-info/INSTALLER")):
            if installer.read_text() == _STUB and chosen(plain_name(installer.parent.name.partition("-")[0])):
                shutil.rmtree(installer.parent)
