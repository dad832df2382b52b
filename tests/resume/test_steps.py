import pytest
from loops import assert_equal, logged, train

import torchgang as tg

pytestmark = pytest.mark.slow


def results(function, *args, workers=2, options=None, **kwargs):
    job = tg.Gang(workers, backend="gloo", **(options or {})).submit(function, *args, **kwargs)
    return job.results()


@pytest.mark.parametrize(("workers", "accumulate"), [(2, 1), (3, 1), (3, 2)])
def test_a_killed_rank_costs_one_step_and_changes_no_bit(workers, accumulate):
    everyone = list(range(workers))
    faults = [
        (2, "top", [0]),
        (4, "backward", [1]),
        (5, "step", [0]),
        (7, "step", [1]),
        (9, "step", everyone),
        (12, "top", [workers - 1]),
        (None, "end", [0]),
    ]
    plain = results(train, "plain", accumulate=accumulate, plain=True, workers=workers)
    options = {"max_restarts": len(faults)}
    assert_equal(results(train, "hit", faults, accumulate, workers=workers, options=options), plain)
    lines = logged("hit")
    for attempt, (step, _, _) in enumerate(faults, 1):
        reached = lines[-1][1] if step is None else step
        assert min(line[1] for line in lines if line[0] == attempt) >= reached - accumulate
