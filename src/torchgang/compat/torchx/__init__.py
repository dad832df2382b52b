"""In the place of `torchx`. The names that are used most are here too."""

from torchgang.compat.torchx import components, runner, specs
from torchgang.compat.torchx.components import dist
from torchgang.compat.torchx.runner import Runner, get_runner
from torchgang.compat.torchx.specs import AppDef, AppState, AppStatus, Resource, RetryPolicy, Role, macros
from torchgang.compat.torchx.specs.api import IMAGE

TORCHX_IMAGE = IMAGE

__all__ = [
    "IMAGE",
    "TORCHX_IMAGE",
    "AppDef",
    "AppState",
    "AppStatus",
    "Resource",
    "RetryPolicy",
    "Role",
    "Runner",
    "components",
    "dist",
    "get_runner",
    "macros",
    "runner",
    "specs",
]
