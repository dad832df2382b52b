"""Lets a bare `import horovod` mean torchgang's replacement, in a program that has changed over to that."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

_REPLACEMENT = "torchgang.compat.horovod"


def stand_in() -> None:
    """It comes last among the finders, so a Horovod that is installed stays itself."""
    if not any(isinstance(finder, _StandIn) for finder in sys.meta_path):
        sys.meta_path.append(_StandIn())


class _StandIn:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "horovod" and (_REPLACEMENT in sys.modules or _is_imported_further_down()):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for part in ("", ".torch"):
            sys.modules[f"horovod{part}"] = importlib.import_module(_REPLACEMENT + part)


def _is_imported_further_down() -> bool:
    """The bare import often comes first. A library that only probes for Horovod must still find none."""
    frame: FrameType | None = sys._getframe()
    while frame and not any(name.startswith(_REPLACEMENT) for name in frame.f_code.co_names):
        frame = frame.f_back
    return frame is not None
