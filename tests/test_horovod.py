import copy

import pytest
import torch

import torchgang as tg
import torchgang.compat.horovod.torch as hvd
from torchgang.compat.horovod import HorovodRunner

pytestmark = pytest.mark.usefixtures("trains")


def beside_ddp(passes=1, clip=False, **options):
    """The weights after the same batches, from Horovod's way and from DDP's, on every rank."""
    hvd.init()
    torch.manual_seed(hvd.rank())
    ours = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    models = ours, torch.nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in models]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 3) for optimizer in optimizers]
    wrapped = hvd.DistributedOptimizer(
        optimizers[0], ours.named_parameters(), backward_passes_per_step=passes, **options
    )
    hvd.broadcast_parameters(ours.state_dict(), root_rank=0)
    for batches in torch.randn(6, passes, 5, 4):
        for model, optimizer, scheduler in zip(models, (wrapped, optimizers[1]), schedulers, strict=True):
            optimizer.zero_grad()
            for batch in batches:
                (model(batch) - batch[:, :1]).square().mean().backward()
            if clip and model is ours:
                wrapped.synchronize()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            with wrapped.skip_synchronize() if clip else torch.no_grad():
                optimizer.step()
            scheduler.step()
    return [
        hvd.allgather(torch.nn.utils.parameters_to_vector(model.parameters()).detach()[None])
        for model in models
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"passes": 3},
        {"clip": True},
        {"gradient_predivide_factor": 4},
        {"compression": hvd.Compression.fp16},
    ],
)
def test_the_weights_are_ddps(options):
    ours, theirs = HorovodRunner(np=-2).run(beside_ddp, **options)
    assert len(ours) == 2 and torch.equal(ours[0], ours[1])
    difference = (ours - theirs).abs().max()
    assert 1e-6 < difference < 1e-3 if "compression" in options else difference < 1e-6


def test_ranks_and_collectives():
    def work():
        import horovod.torch as hvd

        hvd.init()
        me = hvd.rank()
        mine = torch.tensor([me + 1.0], requires_grad=True)
        (hvd.allreduce(mine, op=hvd.Sum) + hvd.allgather(mine).sum() * me).backward()
        changed = torch.tensor([[me, 1], [2, 3]]).T
        hvd.allreduce_(changed, average=False)
        return {
            "place": (me, hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_size()),
            "reduced": [hvd.allreduce(mine, op=op).item() for op in (None, hvd.Min, hvd.Max, hvd.Product)],
            "whole": hvd.allreduce(torch.tensor(me * 3), name="count").item(),
            "gathered": hvd.allgather(torch.full([me, 1], me)).tolist(),
            "sent": (hvd.broadcast(mine, 2).item(), hvd.broadcast_object({"from": me}, root_rank=1)),
            "own": (mine.item(), mine.grad.item(), changed.tolist()),
        }

    assert HorovodRunner(np=-3).run(work) == {
        "place": (0, 3, 0, 3, 1),
        "reduced": [2, 1, 3, 6],
        "whole": 3,
        "gathered": [[1], [2], [2]],
        "sent": (3, {"from": 1}),
        "own": (1, 4, [[3, 6], [3, 9]]),
    }


def test_an_optimizers_state_reaches_ranks_that_have_none_and_unused_parameters_do_not_hang():
    def work():
        hvd.init()
        used, sometimes = torch.nn.Embedding(3, 2, sparse=True), torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([*used.parameters(), sometimes], lr=hvd.rank() + 1, momentum=0.5)
        if hvd.rank() == 0:
            sometimes.sum().backward()
            optimizer.step()
        hvd.broadcast_parameters([*used.named_parameters(), ("sometimes", sometimes)], 0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        hvd.DistributedOptimizer(optimizer).zero_grad()
        (used(torch.tensor([hvd.rank()])).sum() + (sometimes.sum() if hvd.rank() else 0)).backward()
        optimizer.step()
        return hvd.allgather_object((sometimes.item(), used.weight.grad.to_dense()[:, 0].tolist()))

    assert HorovodRunner(np=-2).run(work) == [(-1, [0.5, 0.5, 0])] * 2


def test_what_is_missing_is_named():
    with pytest.raises(AttributeError, match=r"horovod\.torch\.alltoall is not part"):
        hvd.alltoall()
    with pytest.raises(tg.UsageError, match=r"`process_set` of hvd\.allreduce"):
        hvd.allreduce(torch.ones(1), process_set=None)
    with pytest.raises(ValueError, match=r"hvd\.init\(\)"):
        hvd.rank()
    with pytest.raises(tg.UsageError, match="np=0"):
        HorovodRunner(np=0)
    with pytest.raises(tg.UsageError, match="cannot be called this way"):
        HorovodRunner(np=-1).run(lambda lr: lr, rate=1)
    with pytest.raises(tg.PlacementError, match="np=-2"):
        HorovodRunner(np=2).run(beside_ddp)
