"""Searches, and the Ray engine, beside Ray Tune and Ray Train."""

import contextlib
import gc
import os
import tempfile
import time
from statistics import median

import psutil
import workloads
from table import against, row

import torchgang as tg

ROUNDS = 3
GRID = {"lr": [0.001, 0.003, 0.01, 0.03], "width": [32, 64, 128]}


def seconds(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextlib.contextmanager
def local_ray():
    import lab_ray
    import ray

    with tempfile.TemporaryDirectory() as home:
        os.environ.update(lab_ray.quiet_env(home), HOME=home)
        quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
        # The third CPU is for Tune's trial, which only waits for its two workers.
        ray.init(num_cpus=3, object_store_memory=200_000_000, **quiet)
        try:
            yield
        finally:
            ray.shutdown()


def trainer(function, config=None, callbacks=()):
    from ray import train
    from ray.train.torch import TorchTrainer

    run_config = train.RunConfig(os.urandom(4).hex(), os.path.abspath("ray"), callbacks=list(callbacks))
    return TorchTrainer(
        function,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=run_config,
    )


def tune_over_train(data: dict) -> float:
    """As Ray's guide has it: a trial is a driver of Ray Train, and one trial fits at a time."""
    from ray import train, tune
    from ray.tune.integration.ray_train import TuneReportCallback

    def work(config: dict) -> None:
        train.report({"accuracy": workloads.digits(**config)})

    def trial(config: dict, data: dict) -> None:
        result = trainer(work, {**config, **data}, [TuneReportCallback()]).fit()
        assert result.error is None

    results = tune.Tuner(
        tune.with_parameters(trial, data=data),
        param_space={name: tune.grid_search(values) for name, values in GRID.items()},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.path.abspath("ray"), verbose=0),
    ).fit()
    assert len(results) == 12 and not results.errors
    return results.get_best_result("accuracy", "max").metrics["accuracy"]


def search() -> None:
    import torch
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = {"images": torch.tensor(digits.data).float() / 16, "labels": torch.tensor(digits.target)}
    best = {}

    def ours(on: str) -> None:
        gang = tg.Gang(2, on=on, env={"FIRST_RUN": os.urandom(4).hex()})  # so that no fork server is warm
        study = gang.tune(
            workloads.digits, GRID, maximize=True, sampler="grid", fixed=data, parallel=1, show="nothing"
        )
        best[on] = study.best_value

    with local_ray():
        times = {
            on: median(seconds(lambda on=on: ours(on)) for _ in range(ROUNDS)) for on in ("local", "ray")
        }
        theirs = seconds(lambda: best.update(peer=tune_over_train(data)))
    assert len(set(best.values())) == 1, best
    against("12 trials of 2 workers on digits", times["local"], "Ray Tune over Ray Train", theirs)
    against("The same, with `on='ray'`", times["ray"], "Ray Tune over Ray Train", theirs)


def ray() -> None:
    with local_ray():
        calls = [
            lambda: tg.Gang(2, on="ray").run(workloads.one_step),
            lambda: trainer(lambda: workloads.one_step()).fit(),
        ]
        rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS + 1)][1:]
        with tg.Gang(2, on="ray") as gang:
            again = [seconds(lambda: gang.run(workloads.one_step)) for _ in range(21)][1:]
    ours, theirs = map(median, zip(*rounds, strict=True))
    against("One DDP step on Ray", ours, "Ray Train", theirs)
    against("A repeat run inside `with`, Ray", median(again), "Ray Train", theirs)


def overhead() -> None:
    def use() -> tuple[float, int]:
        gc.collect()
        own = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(each.memory_info().rss for each in own) / 1e6, sum(each.num_fds() for each in own)

    def run(trials: int) -> None:
        gang.tune(abs_of, {"x": tg.uniform(-1, 1)}, minimize=True, trials=trials, parallel=1, show="nothing")

    def abs_of(x: float) -> float:
        return abs(x)

    with tg.Gang(2, backend="gloo") as gang:
        run(50)
        before, each = use(), seconds(lambda: run(500)) / 500
        megabytes, descriptors = (late - early for late, early in zip(use(), before, strict=True))
    row("Overhead of a trial, 2 workers in a gloo group", f"{each:.3f} s", "", "")
    row("Growth over 500 trials", f"{megabytes:.1f} MB, {descriptors} descriptors", "", "")
