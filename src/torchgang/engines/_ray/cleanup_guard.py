"""Frees the placement group of a task or an actor that has died. Ray would keep it until its job ends.

It travels by value, so it imports nothing of torchgang's.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
from typing import Any


class GroupGuard:
    async def never(self) -> None:
        await asyncio.Event().wait()

    async def watch(self, lifelines: list[Any], group: Any) -> None:
        """A lifeline is the caller's reference to `never`, which fails when its owner is gone."""
        ray = importlib.import_module("ray")
        with contextlib.suppress(Exception):
            await lifelines[0]
        await asyncio.to_thread(ray.util.remove_placement_group, group)
        ray.actor.exit_actor()
