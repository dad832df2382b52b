"""Which system this is. What only Linux has is used in this package alone, each time with a portable path."""

import sys
from typing import NoReturn

from torchgang._spec.errors import UsageError

LINUX = sys.platform == "linux"
WINDOWS = sys.platform == "win32"


def refuse_windows(what: str) -> NoReturn:
    raise UsageError(
        f"{what} needs Linux or macOS. On Windows, run this in WSL, which `wsl --install` sets up. Calls "
        "for training code, such as tg.report and tg.steps, work here as they do outside a gang."
    )


def refusing(name: str) -> type:
    """What a name for launching is on Windows. It can be imported and stand in annotations, but not used."""

    class Refusing(type):
        def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
            refuse_windows(f"torchgang.{name}")

        def __getitem__(cls, item: object) -> type:
            return cls

        def __getattr__(cls, inner: str) -> type:
            if inner.startswith("_"):
                raise AttributeError(inner)
            return refusing(f"{name}.{inner}")

    return Refusing(name, (), {})
