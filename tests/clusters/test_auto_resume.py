"""`auto_resume` with real trainers. tests/resume/test_auto_logic.py has its decisions."""

import shutil

import pytest
import trainers
from trainers import KILL, NOTICE

import torchgang as tg

pytestmark = pytest.mark.cluster
PRELOAD = {"TORCHGANG_PRELOAD": "pytorch_lightning,transformers.trainer"}
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "age",
    "greater_is_better": False,
    "eval_on_start": True,
}


def run(workers, program, faults, *, gang=(), **options):
    """What each rank has found, and the places that rank 0 has passed in the last attempt."""
    for folder in ("out", "logs-0", "logs-1"):
        shutil.rmtree(folder, ignore_errors=True)
    given = {"auto_resume": True, "max_restarts": len(faults), "env": PRELOAD, **dict(gang)}
    job = tg.Gang(workers, **given).submit(program, faults, **options)
    found, passed, _ = zip(*job.results(), strict=True)
    assert job.status().attempt == len(faults)
    return (found, job.metrics()), passed[0]


@pytest.mark.parametrize(("workers", "options"), [(3, {}), (1, {"callback": True, "finds": True})])
def test_lightning_ends_as_if_undisturbed_and_without_auto_resume(workers, options):
    calm, _ = run(workers, trainers.lightning, [], gang={"auto_resume": False}, **options)
    epoch = 12 // workers
    faults = [((0, 1), KILL, 0), ((0, epoch - 1), NOTICE, 0), ((0, epoch + 2), KILL, workers - 1)]
    faults += [((0, "after"), KILL, 0), ((1, 1), NOTICE, 0), ((1, "after"), KILL, 0)]
    disturbed, passed = run(workers, trainers.lightning, faults, **options)
    assert disturbed == calm and passed == [(0, "after"), (1, "after")]


@pytest.mark.parametrize(("workers", "options"), [(3, {"save_strategy": "no", "tied": True}), (1, BEST)])
def test_hugging_face_ends_as_if_undisturbed_and_without_auto_resume(workers, options):
    calm, _ = run(workers, trainers.hugging_face, [], gang={"auto_resume": False}, **options)
    faults = [((1,), KILL, 0), ((3,), NOTICE, 0), ((5,), KILL, workers - 1), (("after",), KILL, 0)]
    disturbed, passed = run(workers, trainers.hugging_face, faults, **options)
    assert disturbed == calm and passed == [("after",)]
