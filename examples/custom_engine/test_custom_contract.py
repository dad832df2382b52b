"""Run with `pytest`, once this package is installed."""

import pytest
from torchgang_custom import CommandEngine

from torchgang.testing import EngineContract


class TestContract(EngineContract):
    @pytest.fixture
    def make_engine(self):
        return CommandEngine
