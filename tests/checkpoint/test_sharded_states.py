"""FSDP2's states, of which each rank holds a part."""

import copy
from unittest import mock

import pytest
import torch
from support import rank

import torchgang as tg

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 6), reason="needs FSDP2")
two = tg.Gang(2, backend="gloo", gpus_per_worker=0)


def sharded(seed):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Linear(4, 4))
    return model, torch.optim.Adam(model.parameters())


def test_parts_are_saved_per_rank_and_never_taken_for_the_whole():
    def work():
        model, optimizer = sharded(1)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        assert tg.save_checkpoint(state, per_rank=True)
        if rank() == 0:
            for parts in (state, model):
                with pytest.raises(tg.UsageError, match=r"rank 0's part. Call .*per_rank=True"):
                    tg.save_checkpoint(parts)
        for place in (None, "cpu"):
            (other, its_optimizer), saved = sharded(2), tg.load_checkpoint(map_location=place)
            other.load_state_dict(saved["model"])
            its_optimizer.load_state_dict(saved["optimizer"])
            assert torch.equal(other.weight.full_tensor(), model.weight.full_tensor())
            moments = its_optimizer.state[other.bias]["exp_avg"], optimizer.state[model.bias]["exp_avg"]
            assert torch.equal(*(moment.to_local() for moment in moments))
        return state["model"]

    part = r"(?s)`result\['weight'\]`, a .*DTensor, is only this rank's part.*full_state_dict=True"
    with pytest.raises(tg.JobFailed, match=part):
        two.run(work)


@pytest.mark.slow
def test_a_dtensor_that_is_whole_comes_back_as_a_plain_tensor():
    state = two.options(workers=1).run(lambda: sharded(1)[0].state_dict())
    torch.manual_seed(1)
    assert type(state["weight"]) is torch.Tensor and torch.equal(
        state["weight"], torch.nn.Linear(4, 4).weight
    )


def network(seed, shard=True):
    """Its rows divide unevenly, and leave some ranks none."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    if shard:
        fully_shard(model[0])
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}


def advance(state):
    state["model"](torch.linspace(0, 1 + state["step"], 10).view(2, 5)).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["schedule"].step()
    state["step"] += 1
    return state


def whole(state):
    def full(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    moments = state["optimizer"].state_dict()["state"]
    return {
        "model": {key: full(value) for key, value in state["model"].state_dict().items()},
        "moments": {n: {key: full(value) for key, value in each.items()} for n, each in moments.items()},
        "lr": state["optimizer"].param_groups[0]["lr"],
        "step": state["step"],
    }


def as_dicts(state):
    return {key: value if key == "step" else value.state_dict() for key, value in state.items()}


def by_torch(state):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {**as_dicts(state), "model": model, "optimizer": optimizer}


def resume(form, name, shard=True):
    from torch.distributed.checkpoint.state_dict import set_state_dict

    state = network(9, shard)
    filled = tg.load_checkpoint(into=state if form is dict else form(state), name=name)
    if filled is None:
        return network(1, shard)
    if form is by_torch:
        saved = {"model_state_dict": filled["model"], "optim_state_dict": filled["optimizer"]}
        set_state_dict(state["model"], state["optimizer"], **saved)
    for key in {dict: [], by_torch: ["schedule"], as_dicts: ["model", "optimizer", "schedule"]}[form]:
        state[key].load_state_dict(filled[key])
    return {**state, "step": filled["step"]}


def one_more_step():
    from torchgang._worker.checkpoints.transfer import Stored

    older_kind_of_shards()
    seen = []
    for form, name in [(dict, None), (as_dicts, "dicts"), (by_torch, "torch"), (dict, "plain")]:
        state = resume(form, name)
        seen.append(copy.deepcopy(whole(state)))
        if name != "plain":
            torch.testing.assert_close(whole(resume(form, name, shard=False)), seen[-1], rtol=0, atol=0)
        torch.distributed.barrier()
        advance(state)
        if name == "plain":
            plain = as_dicts(network(0, shard=False))
            assert tg.save_checkpoint(tg.load_checkpoint(into=plain), name=name)
        else:
            assert tg.save_checkpoint(form(state), per_rank=True, name=name)
    with mock.patch.object(Stored, "path", autospec=True, side_effect=Stored.path) as path:
        after = whole(resume(dict, None))
    assert [call.args[1] for call in path.call_args_list] == [rank()]
    with pytest.raises(tg.Error, match=r"\['optimizer'\]\['state'\]\[0\]\['exp_avg'\]: nothing in `into`"):
        tg.load_checkpoint(into={"optimizer": network(0)["optimizer"].state_dict()})
    assert list(tg.load_checkpoint(into={"model": network(0)["model"]})) == ["model", "schedule", "step"]
    return seen, after


def older_kind_of_shards():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    places = [f"rank:{number}/cpu" for number in range(tg.context().world_size)]
    tensor = sharded_tensor.zeros(sharding_spec.ChunkShardingSpec(0, places), 6, 2)
    (shard,) = tensor.local_shards()
    rows = torch.arange(12.0).view(6, 2).chunk(len(places))[rank()]
    if tg.load_checkpoint(into=[tensor], name="shards"):
        assert torch.equal(shard.tensor, rows)
    torch.distributed.barrier()
    shard.tensor.copy_(rows)
    assert tg.save_checkpoint([tensor], per_rank=True, name="shards")


@pytest.mark.slow
def test_a_sharded_state_goes_on_at_any_world_size(tmp_path):
    plain = network(1, shard=False)
    last = copy.deepcopy(whole(plain))
    for workers in (2, 3, 1):
        job = two.options(workers=workers, checkpoint_dir=tmp_path).submit(one_more_step)
        seen, after = job.result()
        torch.testing.assert_close(seen, [last] * 4, rtol=0, atol=0)
        torch.testing.assert_close(after, whole(advance(plain)))
        last = after
        for saved in (job.checkpoint(), tg.attach(job.id).checkpoint("dicts")):
            assert type(saved["model"]["0.weight"]) is torch.Tensor
            found = saved["model"], saved["optimizer"]["state"], saved["step"]
            torch.testing.assert_close(found, (last["model"], last["moments"], last["step"]), rtol=0, atol=0)
        assert job.checkpoint("shards")[0].flatten().tolist() == list(range(12))
    assert job.checkpoint("plain")["step"] == 3 and job.checkpoint("other") is None
