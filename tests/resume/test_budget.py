import pytest

from torchgang._resume.budget import Budget


@pytest.mark.parametrize(
    ("stall", "background", "passed", "steps"),
    [(0, 0, 0, 6), (1, 0, 0, 100), (1, 40, 0, 160), (1, 0, 49.9, 1), (1, 0, 50, 0), (0, 0, 99, 0)],
)
def test_the_floor_the_stall_or_the_link_decides(stall, background, passed, steps):
    assert Budget().steps(stall, background, 0.5, passed) == steps


def test_steps_that_take_no_time_give_a_number():
    assert Budget().steps(0, 0, 0) > 0
