"""A pool's calls to its engine, on a fake clock."""

import math

import pytest
from in_memory import Clock, MemoryReactor

from torchgang._control.interface import NodeDown, Place
from torchgang._control.plans import Resources
from torchgang._runtime.agents import Agents
from torchgang._runtime.placement import Timeouts


@pytest.mark.parametrize(("queued", "given_up_at"), [(8, 18), (math.inf, 10)])
def test_the_time_behind_other_placements_does_not_count_unless_it_has_no_end(queued, given_up_at):
    clock, heard = Clock(100), []
    reactor = MemoryReactor(clock, lambda name: lambda: queued)
    agents = Agents(reactor, lambda requests: [lambda lost: ""], Timeouts(10, 60), heard.append, print, print)
    agents.add(Place("n0", 1), Resources(), None)
    while not heard:
        clock.step()
    assert isinstance(heard[0], NodeDown) and round(clock.now) == given_up_at
