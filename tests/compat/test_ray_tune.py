"""Scripts in the manner of Ray Tune 1.x, on this machine."""

import os
from functools import partial
from pathlib import Path

import pytest
from support import rank, sum_of_ranks

import torchgang as tg
from torchgang.compat import ray_tune as tune
from torchgang.compat.ray_tune import DistributedTrainableCreator, distributed_checkpoint_dir
from torchgang.compat.ray_tune._spaces import Variants

run = partial(tune.run, local_dir="results")


def train(config, checkpoint_dir=None, offset=0):
    assert tune.is_distributed_trainable() and checkpoint_dir is None
    for epoch in range(10**9):
        total = sum_of_ranks()
        with distributed_checkpoint_dir(step=epoch) as folder:
            Path(folder, "state").write_text(f"rank {rank()}, epoch {epoch}")
        tune.report(loss=offset + config["lr"] + abs(epoch - 1) + 100 * rank(), total=total, kind="text")


def test_a_distributed_trainable_reports_saves_and_is_stopped():
    trainable = DistributedTrainableCreator(partial(train, offset=10), num_workers=2)
    config = {"lr": tune.grid_search([0.5, 0.25]), "net": {"width": tune.choice([8])}}
    analysis = run(trainable, config=config, stop={"training_iteration": 3}, metric="loss", mode="min")
    assert analysis.best_config == {"lr": 0.25, "net": {"width": 8}}
    last = analysis.best_result
    assert [last[name] for name in ("loss", "total", "kind", "training_iteration", "done")] == [
        11.25,
        3,
        "text",
        3,
        True,
    ]
    assert Path(analysis.best_checkpoint, "state").read_text() == "rank 0, epoch 1"
    assert Path(analysis.best_trial.checkpoint.value, "state").read_text() == "rank 0, epoch 2"
    assert [
        name for name in sorted(os.listdir(analysis.best_logdir)) if "check" in name or name[0] == "."
    ] == [f"checkpoint_00000{epoch}" for epoch in range(3)]
    assert list(analysis.dataframe(metric="loss", mode="min")["loss"]) == [10.5, 10.25]
    assert list(analysis.results_df["config.net.width"]) == [8, 8]
    assert analysis.get_best_trial("loss", "max", "all").config["lr"] == 0.5


def test_asha_stops_poor_trials_at_its_first_rung_and_the_rest_at_max_t():
    scheduler = tune.schedulers.ASHAScheduler(
        metric="loss", mode="min", max_t=4, grace_period=2, reduction_factor=2
    )
    analysis = run(
        DistributedTrainableCreator(train, num_workers=2),
        config={"lr": tune.grid_search([2, 3, 1, 4])},
        scheduler=scheduler,
        max_concurrent_trials=1,
        keep_checkpoints_num=1,
        checkpoint_score_attr="min-loss",
        progress_reporter=tune.CLIReporter(metric_columns=["loss"]),
    )
    assert [trial.last_result["training_iteration"] for trial in analysis.trials] == [4, 2, 4, 2]
    assert {trial.status for trial in analysis.trials} == {"TERMINATED"}
    kept = sorted(path.name for path in Path(analysis.trials[0].logdir).glob("checkpoint_*"))
    assert kept == ["checkpoint_000001", "checkpoint_000003"]


def test_eight_workers_at_a_quarter_run_on_two_cpus(recwarn):
    def count(config, checkpoint_dir=None):
        return {"total": sum_of_ranks()}

    analysis = run(DistributedTrainableCreator(count, num_workers=8, num_cpus_per_worker=0.25))
    assert analysis.trials[0].last_result["total"] == 36 and not recwarn


def test_after_a_failure_every_rank_gets_rank_0s_checkpoint():
    def resume(config, checkpoint_dir=None):
        if checkpoint_dir:
            tune.report(total=sum_of_ranks(int(Path(checkpoint_dir, "deep/state").read_text())))
            return
        with distributed_checkpoint_dir(step=0) as folder:
            Path(folder, "deep").mkdir()
            Path(folder, "deep/state").write_text(str(10 + rank()))
        tune.report(total=sum_of_ranks())
        raise KeyError("on purpose")

    trainable = DistributedTrainableCreator(resume, num_workers=2)
    (trial,) = run(trainable, max_failures=1).trials
    assert (trial.last_result["total"], trial.last_result["training_iteration"]) == (21, 2)
    assert run(trainable, restore=trial.checkpoint.value).trials[0].last_result["total"] == 21


def test_a_checkpoint_that_no_report_names_is_kept_and_displaces_no_good_one():
    def save(config, checkpoint_dir=None):
        for step, loss in enumerate([0.5, float("nan"), None, 0.7, None]):
            with tune.checkpoint_dir(step):
                pass
            if loss:
                tune.report(loss=loss)
        raise KeyError("on purpose")

    options = {"keep_checkpoints_num": 1, "checkpoint_score_attr": "min-loss", "raise_on_failed_trial": False}
    (trial,) = run(save, **options).trials
    assert [each.value[-1] for each in trial.checkpoints] == ["0", "4"]


def test_a_failed_trial_raises_at_the_end_unless_told_not_to():
    def divide(config, data):
        Path("model").write_text(data)
        tune.report(score=1 / config["x"])

    trainable, config = tune.with_parameters(divide, data="weights"), {"x": tune.grid_search([0, 2])}
    with pytest.raises(tune.TuneError, match=r"(?s)Trials did not complete.*ZeroDivisionError"):
        run(trainable, config=config)
    analysis = run(trainable, config=config, raise_on_failed_trial=False, resources_per_trial={"cpu": 0.5})
    assert [trial.status for trial in analysis.trials] == ["ERROR", "TERMINATED"]
    assert Path(analysis.get_best_logdir("score", "max"), "model").read_text() == "weights"


@pytest.mark.slow
def test_early_failures_do_not_cut_short_a_grid_that_tolerates_them():
    config = {"x": tune.grid_search([0] * 5 + [2])}
    analysis = run(
        lambda config: 1 / config["x"], config=config, raise_on_failed_trial=False, max_concurrent_trials=1
    )
    assert analysis.get_best_config("_metric", "max") == {"x": 2}


def test_each_worker_sees_its_own_gpu_alone(monkeypatch):
    def look(config, checkpoint_dir=None):
        return {"total": sum_of_ranks(int(os.environ["CUDA_VISIBLE_DEVICES"]))}

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "20,30")
    trainable = DistributedTrainableCreator(look, num_workers=2, num_gpus_per_worker=1)
    assert run(trainable).trials[0].last_result["total"] == 51


def test_gpus_are_counted_for_each_worker(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    with pytest.warns(RuntimeWarning, match="DDP wants one process a GPU. For 8 GPUs, write num_workers=8"):
        DistributedTrainableCreator(train, num_workers=1, num_gpus_per_worker=8)
    with pytest.warns(RuntimeWarning), pytest.raises(tg.PlacementError, match="asks for 64 GPUs"):
        run(DistributedTrainableCreator(train, 8, 0.25, num_gpus_per_worker=8))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: DistributedTrainableCreator(lambda config: 0), ValueError, "checkpoint_dir=None"),
        (lambda: DistributedTrainableCreator(train, 3, num_workers_per_host=2), ValueError, "no multiple"),
        (lambda: DistributedTrainableCreator(train, use_gpu=True), DeprecationWarning, "num_gpus_per_worker"),
        (lambda: run(train, search_alg=object()), tg.UsageError, "search_alg"),
        (lambda: run(train, scheduler=tune.ASHAScheduler()), tg.UsageError, "a metric"),
        (lambda: tune.schedulers.PopulationBasedTraining, tg.UsageError, "PopulationBasedTraining is not in"),
    ],
)
def test_what_cannot_work_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_spaces_nest_and_may_depend_on_each_other():
    config = {
        "twice": tune.sample_from(lambda spec: 2 * spec.config.net.depth),
        "net": {"depth": tune.randint(1, 4), "sizes": [tune.quniform(0, 1, 0.5), 7]},
        "a": tune.grid_search([1, 2]),
        "b": tune.grid_search("xy"),
        "lr": tune.loguniform(1e-4, 1e-2),
    }
    variants = Variants(config)
    drawn = [variants.next()[0] for _ in range(200)]
    assert [(each["a"], each["b"]) for each in drawn[:5]] == [
        (1, "x"),
        (2, "x"),
        (1, "y"),
        (2, "y"),
        (1, "x"),
    ]
    assert {(each["net"]["depth"], each["twice"]) for each in drawn} == {(1, 2), (2, 4), (3, 6)}
    assert {tuple(each["net"]["sizes"]) for each in drawn} == {(0, 7), (0.5, 7), (1, 7)}
    assert 50 < sum(1e-4 <= each["lr"] < 1e-3 for each in drawn) < 150


def count_on(config, checkpoint_dir=None):
    first = int(Path(checkpoint_dir, "epoch").read_text()) + 1 if checkpoint_dir else 0
    try:
        for epoch in range(first, config["epochs"]):
            Path("model").write_text(str(epoch))
            if config.get("saves", True):
                with distributed_checkpoint_dir(step=epoch) as folder:
                    Path(folder, "epoch").write_text(str(epoch))
            tune.report(epoch=epoch)
    finally:
        Path("closed").touch()


def test_a_trial_goes_no_further_than_its_stop_and_a_restored_one_counts_on():
    config = {"epochs": 10**9, "saves": tune.grid_search([True, False])}
    saving, other = run(count_on, config=config, stop={"training_iteration": 2}).trials
    assert (saving.has_checkpoint(), other.has_checkpoint(), other.is_finished()) == (True, False, True)
    assert Path(other.logdir, "model").read_text() == "1" and Path(other.logdir, "closed").exists()
    (restored,) = run(
        count_on, config={"epochs": 10**9}, stop={"training_iteration": 3}, restore=saving.checkpoint.value
    ).trials
    assert [(each["training_iteration"], each["epoch"]) for each in restored.results] == [(3, 2)]


@pytest.mark.slow
def test_a_trainable_is_stepped_saved_and_restored_by_hand(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    trainable = DistributedTrainableCreator(count_on, num_workers=2)(config={"epochs": 2})
    assert trainable.train()["epoch"] == 0
    saved = trainable.save()
    assert Path(saved, "epoch").read_text() == Path(trainable.logdir, "worker_0/model").read_text() == "0"
    assert trainable.train()["epoch"] == 1
    trainable.restore(saved)
    steps = [trainable.train() for _ in range(2)]
    assert [(each["epoch"], each["training_iteration"], each["done"]) for each in steps] == [
        (1, 2, False),
        (1, 2, True),
    ]
    with pytest.raises(RuntimeError, match="already finished"):
        trainable.train()
    with pytest.raises(tg.JobFailed, match="KeyError"):
        type(trainable)().train()
