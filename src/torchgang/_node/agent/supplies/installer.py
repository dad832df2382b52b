"""Running uv on a node, which may lack it, and may have no route to an index."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchgang._node.agent.cache import of_data
from torchgang._node.agent.supplies.supply import Supply, Unavailable
from torchgang._os import uv
from torchgang._os.files import replacing
from torchgang._protocol.messages import KEPT_DAYS, Packages
from torchgang._spec.requirements import without_tokens

_OLDEST_UV = (0, 6)
_NO_ROUTE = re.compile(
    r"(?i)failed to (fetch|download(?! and build))|error sending request|git operation failed"
    r"|network (was|is) disabled|network connectivity is disabled"
)
# The caller may have a login or an index in a file of its own.
_NO_ACCESS = re.compile(r"(?i)\b40[13]\b|not found in the (package registry|provided package)")
_MOST_LINES = 40


class Installer:
    """It makes the empty environment as it is made."""

    def __init__(
        self, supply: Supply, scratch: str, packages: Packages, folder: str, installed: uv.Installed
    ) -> None:
        self._supply, self._scratch, self._packages, self._installed = supply, scratch, packages, installed
        self._torch = installed.get("torch", [""])[0]
        own = supply.order.env
        self._env = {**own, **uv.index_settings(own), **packages.variables}
        if "UV_CACHE_DIR" not in own:
            # Beside the environments, which link to it. It is begun anew before a cleaner takes part of it.
            # Each torch has its own, as uv would reuse what it has compiled for another.
            cache = f"{scratch}/packages-cache-{int(time.time() / 86400 / KEPT_DAYS)}-{self._torch}"
            os.makedirs(self._env.setdefault("UV_CACHE_DIR", cache), exist_ok=True)
            os.utime(cache)
        if packages.has_caller:
            self._env.setdefault("UV_HTTP_RETRIES", "1")
        self._build = uv.Build("", folder, supply.run, self._env)
        (self._build.work / "wheels").mkdir(parents=True)
        self._build = uv.Build(self._find_uv(), folder, supply.run, self._env)
        try:
            self._build.create()
        except uv.InstallError as error:
            raise self._failure(str(error)) from None

    def install(self) -> None:
        self._receive(self._packages.wheels, self._build.work / "wheels")
        try:
            try:
                self._build.install(self._packages.files, self._installed)
            except uv.InstallError as error:
                if not self._packages.has_caller or not (
                    _NO_ROUTE.search(str(error)) or _NO_ACCESS.search(str(error))
                ):
                    raise
                self._install_from_caller(str(error))
        except uv.InstallError as error:
            raise self._failure(str(error)) from None
        shutil.rmtree(self._build.work)

    def _install_from_caller(self, own_problem: str) -> None:
        self._supply.show(
            "wheels", lambda: "the nodes cannot get the packages themselves, so the caller does"
        )
        files, problem = self._ask("packages", self._installed)
        if problem and _NO_ROUTE.search(own_problem):
            first = "\n".join(own_problem.splitlines()[:4])
            raise uv.InstallError(f"{first}\n\nSo the caller has tried to get them for it:\n\n{problem}")
        if problem:
            raise uv.InstallError(own_problem)
        if wheels := self._receive(files, self._build.work / "sent"):
            self._build.pip_install("--no-deps", "--offline", "--no-config", *wheels)

    def _find_uv(self) -> str:
        """The node's own, or else the caller's, or else one from the index by way of the caller or of pip."""
        kept, problems = f"{self._scratch}/packages-uv-{platform.machine()}", []
        if self._works(own := uv.find(self._env)):
            return str(own)
        with contextlib.suppress(OSError):
            os.utime(kept)
        if self._works(kept):
            return kept
        for want in (*(("program", "release") if self._packages.has_caller else ()), "pip"):
            folder = self._build.work / want
            if want == "pip":
                problem = self._pip_install_uv(folder)
            else:
                files, problem = self._ask(want)
                self._receive(files, folder / "bin")
            if not problem:
                with replacing(kept) as draft:
                    shutil.copyfile(folder / "bin/uv", draft)
                    draft.chmod(0o755)
                if self._works(kept):
                    return kept
            problems.append(problem or f"{kept} does not run. Its disk may be mounted with noexec")
        raise Unavailable(
            "`packages` needs uv, and none could be had. Run `pip install 'torchgang[packages]'` where the "
            "caller runs, or `pip install uv` on the nodes",
            without_tokens("\n".join(dict.fromkeys(problems)), self._packages.secrets),
        )

    def _works(self, program: str | None) -> bool:
        if not program or not os.path.exists(program):
            return False
        found = re.match(r"uv (\d+)\.(\d+)", self._supply.run([program, "--version"], self._env)[1])
        return bool(found and tuple(map(int, found.groups())) >= _OLDEST_UV)

    def _pip_install_uv(self, folder: Path) -> str:
        env = {**self._env, "PIP_RETRIES": "1", "PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        if index := env.get(uv.DEFAULT_INDEX):
            env["PIP_INDEX_URL"] = re.sub(r"^[\w.-]+=", "", index)
        code, said = self._supply.run(
            [sys.executable, "-m", "pip", "install", "--target", str(folder), "uv"], env
        )
        return "pip: " + "".join(said.strip().splitlines()[-1:]) if code else ""

    def _ask(
        self, want: str, installed: uv.Installed | None = None
    ) -> tuple[dict[str, tuple[str, int]], str]:
        glibc = ""
        with contextlib.suppress(ValueError, OSError):
            glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ")
        node = {"system": platform.system().lower(), "machine": platform.machine(), "glibc": glibc}
        python = "{}.{}.{}".format(*sys.version_info)
        answer = self._supply.ask({"want": want, "python": python, "installed": installed, **node})
        return answer["files"], answer.get("problem", "")

    def _receive(self, files: Mapping[str, tuple[str, int]], folder: Path) -> Sequence[str]:
        cache, names = of_data(self._scratch), {digest: name for name, (digest, _) in files.items()}
        self._supply.fetch(cache, cache.missing(dict(files.values())), names.__getitem__)
        folder.mkdir(parents=True, exist_ok=True)
        for name, (digest, _) in files.items():
            (folder / name).symlink_to(cache.path(digest))
        return [str(folder / name) for name in files]

    def _failure(self, said: str) -> Unavailable:
        lines = without_tokens(said, self._packages.secrets).splitlines()
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES // 4 : -_MOST_LINES * 3 // 4] = ["..."]
        if pinned := re.search(r"no version of\s+torch\w*==[\w.]+(\+\w+)", said):
            lines += [
                "",
                f"Only PyTorch's own index has a version with {pinned[1]}. Add its `--extra-index-url` to "
                f"`packages`, or leave out the {pinned[1]}. The node's torch is {self._torch or 'missing'}.",
            ]
        elif self._torch and f"torch=={self._torch}" in said:
            lines += ["", f"The node's own torch is {self._torch}. For another, add it to `packages`."]
        if "No space left" in said or "quota exceeded" in said:
            lines += ["", f"Free some space in {self._scratch}, or use the engine's `scratch` option."]
        return Unavailable("its packages could not be installed", "\n".join(lines))
