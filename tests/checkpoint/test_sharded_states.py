"""FSDP2's states, of which each rank holds a part."""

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
            with pytest.raises(tg.UsageError, match=r"rank 0's part. Call .*per_rank=True"):
                tg.save_checkpoint(state)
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
