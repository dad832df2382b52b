import os
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from loops import ROWS, assert_equal, fault, log, logged, network, train
from support import wait_until

import torchgang as tg

pytestmark = pytest.mark.slow


def results(function, *args, workers=2, options=None, **kwargs):
    options = {"backend": "gloo", "force_resume": True, **(options or {})}
    return tg.Gang(workers, **options).submit(function, *args, **kwargs).results()


def first_steps(folder):
    """Of each attempt."""
    return list({attempt: step for attempt, step, *_ in reversed(logged(folder))}.values())[::-1]


def snapshot_files():
    """Of the agents below this process."""
    paths = (
        path for child in psutil.Process().children() for path in Path(f"/proc/{child.pid}/fd").iterdir()
    )
    return [path for path in paths if "torchgang-snapshot" in os.path.realpath(path)]


@pytest.mark.parametrize(("workers", "accumulate"), [(2, 1), (3, 2)])
def test_a_killed_rank_costs_one_step_and_changes_no_bit(workers, accumulate, capsys):
    faults = [
        (2, "top", [0]),
        (4, "backward", [1]),
        (5, "step", [0]),
        (7, "step", [1]),
        (9, "step", list(range(workers))),
        (12, "top", [workers - 1]),
        (None, "end", [0]),
    ]
    plain = results(train, "plain", accumulate=accumulate, plain=True, workers=workers)
    options = {"max_restarts": len(faults)}
    assert_equal(results(train, "hit", faults, accumulate, workers=workers, options=options), plain)
    reached = [logged("plain")[-1][1] if step is None else step for step, _, _ in faults]
    for step, first in zip(reached, first_steps("hit")[1:], strict=True):
        assert 0 <= step - first <= accumulate
    said = capsys.readouterr().err
    assert "from a snapshot in memory" in said and "keeps failing" not in said and "stay in" not in said
    wait_until(lambda: not snapshot_files())


def test_a_process_group_that_is_made_inside_the_loop_is_refused():
    def late():
        for _ in tg.steps(range(3), {}):
            torch.distributed.init_process_group("gloo")

    with pytest.raises(tg.JobFailed, match="Make it before the loop"):
        tg.Gang(2).run(late)


def test_a_preemption_in_the_midst_of_an_accumulation_repeats_nothing():
    def notice(step):
        if step == 4 and tg.context().attempt == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        if step >= 4 and tg.context().attempt == 0:
            time.sleep(0.2)  # so that the loop lasts until the notice has gone round

    plain = results(train, "plain", accumulate=20, plain=True)
    hit = results(train, "hit", accumulate=20, hook=notice, options={"checkpoint_dir": "saved"})
    assert_equal(hit, plain)
    assert [line[1] for line in logged("hit")] == list(range(27)) and 4 < first_steps("hit")[1] < 20


def test_a_new_job_goes_on_from_a_failed_one_and_a_wrong_model_costs_nothing():
    options = {"checkpoint_dir": "saved"}
    with pytest.raises(tg.JobFailed, match="To resume"):
        results(train, "first", [(11, "backward", [0])], options=options)
    with pytest.raises(tg.JobFailed, match=r"(?s)does not fit the model \(argument 2.*size mismatch"):
        results(train, "wide", width=20, options=options)
    assert_equal(results(train, "second", options=options), plain := results(train, "plain", plain=True))
    assert first_steps("second") == [11]
    assert_equal(results(train, "third", options=options), plain)
    assert not os.listdir("third")
    assert_equal(
        results(train, "more", epochs=4, options=options), results(train, "all", epochs=4, plain=True)
    )


def test_a_loop_that_was_stored_in_format_1_goes_on():
    """The sample is from `train` on two ranks, which failed in step 11."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/steps-v1", "saved")
    resumed = results(train, "resumed", options={"checkpoint_dir": "saved"})
    assert first_steps("resumed") == [11]
    # Another processor may round differently, and Adam enlarges that for the biases before a BatchNorm.
    for one, other in zip(resumed, results(train, "plain", plain=True), strict=True):
        assert_equal(one[-1], other[-1])
        torch.testing.assert_close(one[0]["3.weight"], other[0]["3.weight"], atol=1e-3, rtol=0)


def test_no_row_is_skipped_when_the_world_size_changes():
    options = {"checkpoint_dir": "saved"}
    for workers, step in ((2, 3), (3, 5)):
        with pytest.raises(tg.JobFailed):
            results(train, "rows", [(step, "backward", [1])], workers=workers, options=options, epochs=1)
    results(train, "rows", workers=1, options=options, epochs=1)
    steps = {(line[1], rank): line[3:] for rank in range(3) for line in logged("rows", rank)}
    # What was read in a step that failed does not count.
    trained = [row for (step, rank), rows in steps.items() if step < 5 or not rank for row in rows]
    assert sorted(trained) == list(range(ROWS))


def train_sharded(folder, faults=()):
    from torch.distributed.fsdp import fully_shard

    os.makedirs(folder, exist_ok=True)
    model = fully_shard(torch.nn.Sequential(*network(7)[::3]))
    optimizer = torch.optim.Adam(model.parameters())
    for step in tg.steps(range(24), model, optimizer):
        fault(faults, step, "top")
        log(folder, tg.context().attempt, step)
        model(torch.full((2, 8), step / 10)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if faults and not tg.context().attempt:
            time.sleep(0.05)  # time that pays for snapshots
    return [parameter.full_tensor() for parameter in model.parameters()]


def test_fsdp_goes_back_to_a_snapshot_and_loads_at_another_size():
    plain = results(train_sharded, "plain")
    assert_equal(results(train_sharded, "hit", [(22, "top", [0, 1])], options={"max_restarts": 1}), plain)
    assert first_steps("hit")[1] > 0
    options = {"checkpoint_dir": "saved"}
    with pytest.raises(tg.JobFailed):
        results(train_sharded, "two", [(22, "top", [1])], options=options)
    torch.testing.assert_close(results(train_sharded, "three", workers=3, options=options)[0], plain[0])
    assert first_steps("three")[0] > 0


def test_rounds_of_an_outer_loop_and_a_second_model_go_on_too():
    def phases(folder, faults=()):
        os.makedirs(folder, exist_ok=True)
        models = [torch.nn.parallel.DistributedDataParallel(network(width)) for width in (4, 6)]
        for phase, model in enumerate(models):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            for epoch in range(3):
                for step in tg.steps(range(4), model, optimizer, scheduler):
                    fault(faults, count := 12 * phase + 4 * epoch + step, "top")
                    log(folder, tg.context().attempt, count)
                    optimizer.zero_grad()
                    model(torch.randn(3, 8)).square().mean().backward()
                    optimizer.step()
                    tg.report(count=count)
                scheduler.step()
        return [model.state_dict() for model in models]

    job = tg.Gang(2, backend="gloo", max_restarts=2).submit(
        phases, "hit", [(6, "top", [0]), (22, "top", [1])]
    )
    assert_equal(job.results(), results(phases, "plain"))
    # The first model's loop takes its last step again, so that the code after it has the loop's variables.
    last = [count for attempt, count in logged("hit") if attempt == 2]
    assert first_steps("hit")[1] in (5, 6) and last in ([11, 22, 23], [11, 21, 22, 23])
    assert all(report["step"] == report["count"] for report in job.metrics())


def test_an_outer_loop_that_ends_before_it_is_where_it_was_fails():
    def counts_its_epochs():
        model, state = torch.nn.parallel.DistributedDataParallel(network()), {"epoch": 0}
        while state["epoch"] < 3:
            for step in tg.steps(range(4), model, state):
                torch.distributed.barrier()
                fault([(2, 2, [0])], step, state["epoch"])
            state["epoch"] += 1

    with pytest.raises(tg.JobFailed, match=r"was in run 3 of its tg\.steps loop.*ended after 1"):
        results(counts_its_epochs, options={"max_restarts": 1})


def test_folds_with_names_may_be_skipped_and_nested_loops_are_refused():
    def folds():
        for fold in range(tg.context().attempt, 2):
            model = torch.nn.parallel.DistributedDataParallel(network())
            numbered = enumerate(tg.steps(range(9), model, seen := [], name=f"fold-{fold}"))
            for _, step in numbered:
                fault([(2, 1, [0])], step, fold)
                torch.distributed.barrier()
                seen.append((fold, step))
                if step == 3:
                    break
        with pytest.raises(tg.UsageError, match="inside this one"):
            [list(tg.steps([1])) for _ in tg.steps([1], {})]
        return seen

    assert results(folds, options={"max_restarts": 1}) == [[(1, step) for step in range(4)]] * 2


def test_a_frozen_parameter_that_each_rank_changes_stays_its_own():
    def count(faults):
        model = torch.nn.Linear(1, 1)
        model.count = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        for step in tg.steps(range(6), parallel := torch.nn.parallel.DistributedDataParallel(model)):
            fault(faults, step, "top")
            parallel(torch.ones(1)).backward()
            model.count.data += tg.context().rank + 1
        return model.count.item()

    assert results(count, [(4, "top", [1])], options={"max_restarts": 1}) == [6, 12]


def test_a_job_that_has_failed_after_its_loop_takes_the_last_step_again():
    options = {"checkpoint_dir": "saved"}
    with pytest.raises(tg.JobFailed):
        results(train, "first", [(None, "end", [0])], workers=1, options=options)
    results(train, "second", workers=1, options=options)
    assert logged("second") == logged("first")[-1:]


def test_ranks_that_go_around_ddp_keep_their_own_weights():
    def apart(faults):
        model = torch.nn.parallel.DistributedDataParallel(network())
        optimizer = torch.optim.Adam(model.parameters())
        torch.manual_seed(tg.context().rank)
        for step in tg.steps(range(20), model, optimizer):
            torch.distributed.barrier()
            fault(faults, step, "top")
            model.module(torch.randn(3, 8)).sum().backward()  # and never cleared
            optimizer.step()
            time.sleep(0.03 if faults and not tg.context().attempt else 0)
        return model.state_dict()

    assert_equal(results(apart, [(18, "top", [0])], options={"max_restarts": 1}), results(apart, []))


def test_a_damaged_snapshot_is_named_and_never_loaded_or_stored(capsys):
    def damage(step):
        if step == 6 + tg.context().attempt * 4 and tg.context().rank == 0:
            mine = [each.path for each in tg._resume.loop._latest[0]._files._files]
            for path in mine:
                with open(path, "r+b") as file:
                    file.seek(1100)
                    file.write(b"damage")
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"checkpoint_dir": "saved", "max_restarts": 1}
    with pytest.raises(tg.JobFailed):
        results(train, "hit", hook=damage, options=options)
    said = capsys.readouterr().err
    assert "rank 0: skipping a snapshot in this node's memory, which is damaged" in said
    assert "rank 0's last snapshot is damaged" in said and first_steps("hit") == [0, 0]
    assert_equal(results(train, "again", options=options), results(train, "plain", plain=True))


def test_without_room_for_snapshots_training_goes_on_and_says_so(capsys):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return train("cramped")

    assert_equal(results(cramped), results(train, "plain", plain=True))
    said = capsys.readouterr().err
    assert said.count("rank 1: tg.steps has no room for a snapshot (File too large)") == 1
