import copy
import warnings

import pytest
import torch

import torchgang as tg
import torchgang.compat.horovod.torch as hvd
from torchgang.compat import horovod
from torchgang.compat.horovod import HorovodRunner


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


def disagreements():
    """By the word that the error has. In each, rank 1 differs."""
    me, ones = hvd.rank(), torch.ones(2)

    def step(*shapes):
        parameters = [
            (name, torch.nn.Parameter(torch.ones(shape))) for name, shape in zip("ab", shapes, strict=False)
        ]
        hvd.DistributedOptimizer(torch.optim.SGD(dict(parameters).values(), 1), parameters).step()

    yield "data types", lambda: hvd.allreduce(torch.tensor(3.0) if me else torch.tensor(0).int(), op=hvd.Sum)
    yield "shapes", lambda: hvd.allreduce(torch.ones((2, 3) if me else (3, 2)))
    yield "reductions", lambda: hvd.allreduce_(ones, op=hvd.Max if me else hvd.Sum)
    yield "scale factors", lambda: hvd.allreduce(ones, prescale_factor=me + 1)
    yield "names", lambda: hvd.allreduce(ones, name="loss" if me else "accuracy")
    yield "operations", lambda: hvd.barrier() if me else hvd.allgather_object(1)
    yield "shapes", lambda: hvd.allgather(torch.ones(2, me + 1))
    yield "data types", lambda: hvd.allgather(ones.int() if me else ones)
    yield "shapes", lambda: hvd.broadcast(torch.ones(me + 1), 0)
    yield "root ranks", lambda: hvd.broadcast_(ones, me)
    yield "root ranks", lambda: hvd.broadcast_object(1, me)
    yield "a rank below 2", lambda: hvd.broadcast(ones, 2)
    yield "names", lambda: hvd.broadcast_parameters({"ab"[me]: ones}, 0)
    yield "numbers of tensors", lambda: hvd.broadcast_parameters([ones] * (me + 1), 0)
    yield "tensors for a", lambda: step(1 + me, 2 - me)
    yield "tensors for b", lambda: step(*[1] * (me + 1))


def check_disagreements():
    for words, call in disagreements():
        with pytest.raises(hvd.HorovodInternalError, match=words):
            call()


def check_numbers():
    me = hvd.rank()
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int64, torch.half, torch.bfloat16):
        mine = torch.tensor([[me + 1, 5]], dtype=dtype)
        found = hvd.allreduce(mine, op=hvd.Sum), hvd.allgather(mine), hvd.broadcast(mine, 1)
        assert [each.tolist() for each in found] == [[[3, 10]], [[1, 5], [2, 5]], [[2, 5]]]
        assert {each.dtype for each in found} == {dtype}
    large = 2**40 + 2
    assert hvd.allreduce(torch.tensor(large), op=hvd.Sum, prescale_factor=0.5).item() == large
    assert hvd.allreduce(torch.tensor(me + 1), postscale_factor=2).item() == 3
    assert [each() for each in hvd.allgather_object(lambda: me)] == [0, 1]
    assert hvd.broadcast_object(lambda: me, 1)() == 1
    with pytest.raises(ValueError, match="booleans"):
        hvd.allreduce(torch.tensor(True))


def check_optimizers():
    me = hvd.rank()
    for densify in (False, True):
        table = torch.nn.Embedding(3, 1, sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters())
        hvd.DistributedOptimizer(optimizer, sparse_as_dense=densify)
        if me:
            (table(torch.tensor([0, 2]))[:, 0] @ torch.tensor([4.0, 0])).backward()
        optimizer.step()
        gradient = table.weight.grad.coalesce()
        assert gradient.to_dense()[:, 0].tolist() == [2, 0, 0]
        assert gradient.indices()[0].tolist() == ([0] if densify else [0, 2])

    named = {name: torch.nn.Parameter(torch.zeros(1)) for name in ("ba" if me else "ab")}
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(named.values(), 1), named.items())
    (named["a"] + 10 * named["b"]).backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match=r"step\(\) called without optimizer.skip_synchronize\(\)"):
        optimizer.step()
    assert (named["a"].item(), named["b"].item()) == (-1, -10)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()


def test_it_fails_where_horovod_fails_and_gives_its_numbers():
    def work(word, *, times):
        hvd.init()
        check_disagreements()
        check_numbers()
        check_optimizers()
        return word * times * hvd.rank()

    assert horovod.run(work, ("a",), {"times": 2}, np=2, hosts="localhost:2", use_gloo=True) == ["", "aa"]


def test_wrong_arguments_are_refused_as_by_horovod(monkeypatch):
    model = torch.nn.Linear(1, 1)
    optimizer, named = torch.optim.SGD(model.parameters(), 1), list(model.named_parameters())
    for options, words in [
        ({"named_parameters": named[:1]}, "1 of the optimizer's parameters were not named"),
        ({"named_parameters": [("a", each) for _, each in named]}, "must be unique"),
        ({"named_parameters": model.parameters()}, "tuples"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "only with op=hvd.Average"),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(optimizer, **options)
    with pytest.raises(ValueError, match="3 processes do not fit"):
        horovod.run(print, num_proc=3, hosts="localhost:2")
    with pytest.raises(ValueError, match="host_discovery_script"):
        horovod.run(print, host_discovery_script="find.sh")
    monkeypatch.setenv("HOROVOD_SIZE", "4")
    with pytest.raises(ValueError, match="would train alone"):
        hvd.init()


@pytest.mark.slow
def test_a_bare_import_beside_the_changed_one(write, python):
    write("probe.py", "import importlib.util; assert importlib.util.find_spec('horovod') is None")
    write(
        "train.py",
        """
        import horovod
        import torchgang.compat.horovod.torch as hvd
        import horovod.torch
        assert horovod.torch is hvd and callable(horovod.run)
        """,
    )
    for script in ("probe.py", "train.py"):
        assert tg.Gang(1, warm=True).submit(script).wait().state == "succeeded"
    write(
        "caller.py",
        """
        import torchgang as tg
        import torchgang.compat.horovod.torch as hvd
        import horovod

        def main():
            hvd.init()
            return horovod.torch.size()

        print(horovod.run(main, num_proc=2), tg.Gang(2).run(main))
        """,
    )
    assert python("caller.py").stdout == "[2, 2] 2\n"
