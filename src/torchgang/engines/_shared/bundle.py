"""torchgang itself, packed to travel."""

import functools
import hashlib
import importlib.util
import io
import json
import shlex
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torchgang._os.processes import BOOT
from torchgang._protocol.startup import AgentSettings, sized

_PACKAGE = Path(BOOT).parent
READY = b"\ntorchgang is ready for its bundle\n"  # as _node/bootstrap.py says it


@dataclass(frozen=True)
class Bundle:
    data: bytes
    bootstrap: str

    def arguments(self, role: str, scratch: str | None) -> list[str]:
        """Return those of a node's interpreter, which then reads `data` and the role's own input."""
        return ["-c", self.bootstrap, *self._orders(role, scratch)]

    def arguments_in(self, folder: str, role: str, scratch: str | None) -> list[str]:
        """Return those of an interpreter that finds `files` in that folder."""
        return [f"{folder}/bootstrap.py", *self._orders(role, scratch), f"{folder}/input"]

    def show(self, command: Iterable[str]) -> str:
        """Write a line for a shell, with a name in the place of the bootstrap's long text."""
        return shlex.join("BOOTSTRAP" if word == self.bootstrap else word for word in command)

    def files(self, settings: AgentSettings) -> dict[str, bytes]:
        return {"bootstrap.py": self.bootstrap.encode(), "input": self.agent_input(settings)}

    def _orders(self, role: str, scratch: str | None) -> list[str]:
        return [role, scratch or "", hashlib.sha256(self.data).hexdigest()[:16], str(len(self.data))]

    def agent_input(self, settings: AgentSettings) -> bytes:
        return self.data + sized(json.dumps(vars(settings)).encode())


@functools.cache
def bundle() -> Bundle:
    """Pack torchgang with the caller's cloudpickle, as no other is sure to open the caller's pickles."""
    spec = importlib.util.find_spec("cloudpickle")
    assert spec is not None and spec.origin is not None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for package in (_PACKAGE, Path(spec.origin).parent):
            for path in sorted(package.rglob("*.py")):
                # No dates, so that the same code has the same digest.
                member = zipfile.ZipInfo(str(path.relative_to(package.parent)))
                archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return Bundle(buffer.getvalue(), source("_node/bootstrap.py"))


def source(name: str) -> str:
    return (_PACKAGE / name).read_text(encoding="utf-8")
