"""Changes to single objects that are taken back, so that a trainer is left as it was found."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Patches(contextlib.ExitStack):
    def set(self, owner: object, name: str, value: object) -> None:
        own = vars(owner)
        if name in own:
            self.callback(own.__setitem__, name, own[name])
        else:
            self.callback(own.pop, name, None)
        own[name] = value

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method, and then its arguments."""
        self.set(owner, name, functools.partial(wrapper, getattr(owner, name)))
