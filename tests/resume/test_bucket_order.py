"""A new DDP model goes on bit for bit as an old one would, with three ranks."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torchgang as tg
from torchgang._resume import buckets

STEPS = 6
CASES = {
    "plain": {},
    "accumulating": {"every": 2},
    "views": {"gradient_as_bucket_view": True},
    "views that accumulate": {"gradient_as_bucket_view": True, "every": 2},
    "views zeroed in place": {"gradient_as_bucket_view": True, "to_none": False},
    "unused": {"find_unused_parameters": True, "spare": True},
    "unused views": {"find_unused_parameters": True, "gradient_as_bucket_view": True, "to_none": False},
    "static": {"static_graph": True},
    "static, unused and reentrant": {"static_graph": True, "spare": True, "reentrant": True},
}
if torch.__version__ >= (2, 3):  # earlier ones do not tell which hook they have
    CASES["hooked"] = {"hook": True}


class Net(nn.Module):
    def __init__(self, spare, reentrant):
        super().__init__()
        self.spare = nn.Linear(7, 9) if spare else None
        self.layers = nn.ModuleList(nn.Linear(33, 33) for _ in range(5))
        self.layers[3].weight = self.layers[0].weight
        self.layers[1].bias.requires_grad = False
        self.scale = nn.Parameter(torch.rand(33, dtype=torch.float64))
        self.reentrant = reentrant

    def forward(self, x):
        for number in (2, 0, 4, 1, 3):
            x = self.layers[number](x).tanh()
        for _ in range(2 * self.reentrant):
            x = checkpoint(self.layers[4], x, use_reentrant=True)
        return x * self.scale


def build(every=1, to_none=True, spare=False, reentrant=False, hook=False, **options):
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(spare, reentrant), bucket_cap_mb=0.005, **options)
    fired = []
    model.module.scale.register_hook(lambda _: fired.append("gradient"))
    if hook:
        model.register_comm_hook(None, lambda _, bucket: fired.append("sum") or allreduce_hook(None, bucket))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def step(number):
        torch.manual_seed(10 * number + tg.context().rank)
        last = (number + 1) % every == 0
        fired.clear()
        with contextlib.nullcontext() if last else model.no_sync():
            model(torch.randn(4, 33)).square().sum().backward()
        assert ("sum" in fired) == hook
        if last:
            optimizer.step()
            optimizer.zero_grad(set_to_none=to_none)

    return model, step, fired


def train(case, restarts, restore=True):
    model, step, _ = build(**case)
    for number in range(STEPS):
        order = pickle.dumps(buckets.order(model))
        if number in restarts:
            weights = copy.deepcopy(model.state_dict())
            gradients = [None if each.grad is None else each.grad.clone() for each in model.parameters()]
            model, step, fired = build(**case)
            model.load_state_dict(weights)
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            random = torch.get_rng_state()
            if restore:
                buckets.restore(model, pickle.loads(order) if tg.context().rank < 2 else None)
            assert not fired
            assert torch.equal(random, torch.get_rng_state())
            assert [each.grad is None for each in model.parameters()] == [each is None for each in gradients]
        step(number)
    return [parameter.tolist() for parameter in model.parameters()]


def differences():
    found = []
    for name, case in CASES.items():
        wanted = train(case, ())
        found += [(name, at) for at in ([1], [2], [3], [5], range(STEPS)) if train(case, at) != wanted]
    return found, train({}, [3], restore=False) != train({}, ())


@pytest.mark.slow
def test_a_restart_at_any_step_changes_no_bit():
    found, it_would_without = tg.Gang(3, backend="gloo").run(differences)
    assert it_would_without
    assert not found
