import collections
import copy
import math
import random
import sys

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loops import assert_equal, network

import torchgang as tg
from torchgang._protocol.snapshots import MIRROR, OWN, STRIPE, Header
from torchgang._resume.peers import empty
from torchgang._resume.snapshots import schedule, sources
from torchgang._resume.snapshots.packing import Packer, Section
from torchgang._resume.state import TrainingState


@pytest.fixture(autouse=True)
def _no_hooks_left(monkeypatch):
    monkeypatch.setattr(
        sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks", collections.OrderedDict()
    )


def packed(add):
    add(packer := Packer())
    packer.write(memory := empty(packer.finish()))
    return Section(memory)


def test_without_torchgang_it_is_a_plain_loop():
    data = torch.utils.data.TensorDataset(torch.arange(6))
    loader = torch.utils.data.DataLoader(data, 3, sampler=torch.utils.data.DistributedSampler(data, 1, 0))
    steps = tg.steps(loader, network(), {}, None, epochs=2)
    seen = [(steps.epoch, steps.step, batch.tolist()) for (batch,) in steps]
    expected = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        expected += [(epoch, 2 * epoch + n, batch.tolist()) for n, (batch,) in enumerate(loader)]
    assert (seen, len(steps), steps.step) == (expected, 4, 4)
    assert [batch.tolist() for (batch,) in tg.steps(loader)] == [batch for _, _, batch in expected[2:]]
    assert list(tg.steps([], epochs=math.inf)) == []


@pytest.mark.parametrize(
    ("arguments", "epochs", "text"),
    [
        ((torch.nn.Linear(1, 1), [1]), None, "takes the data first, and got a Linear"),
        ((network(), [1]), None, "takes the data first, and got a Sequential"),
        ((100,), None, r"range\(1000\)"),
        (([1], {}, 0.5), None, "Argument 3 of tg.steps is a float"),
        (([1], network().parameters()), None, "Argument 2 of tg.steps is a generator"),
        (([1],), 0, "epochs=0"),
        (([1],), 1.5, "epochs=1.5"),
        ((iter([1]),), 2, "read only once"),
    ],
)
def test_wrong_arguments_are_named(arguments, epochs, text):
    with pytest.raises(tg.UsageError, match=text):
        tg.steps(*arguments, epochs=epochs)


def test_every_kind_of_tensor_comes_back_with_its_layout():
    base = torch.arange(48.0).reshape(2, 3, 4, 2)
    tensors = [
        base.bfloat16(),
        base.contiguous(memory_format=torch.channels_last),
        base[:, ::2],
        torch.ones(1).expand(3),
        torch.empty(0, 2),
        torch.tensor(True),
        torch.tensor([1 + 2j]).conj(),
        base.to_sparse(),
        torch.nn.Parameter(base),
    ]
    loaded = packed(lambda packer: packer.add("all", tensors)).get("all", copy=True)
    assert_equal(loaded, tensors)
    assert loaded[1].stride() == tensors[1].stride() and type(loaded[-1]) is torch.nn.Parameter


def objects(seed):
    model = network()
    torch.manual_seed(seed)
    scale, unnamed = torch.rand(2, requires_grad=True), torch.rand(2, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), scale, unnamed])
    values = {"model": model, "losses": [], "numpy": numpy.random.default_rng(seed), "best": seed}
    return values, [optimizer, torch.Generator().manual_seed(seed)], scale, random.Random(seed), torch.rand(2)


def advance(values, inner, scale, dice, plain):
    optimizer, generator = inner
    inputs = torch.rand(4, 8, generator=generator) * dice.random() * values["numpy"].random()
    loss = values["model"].eval()(inputs).sum() * (scale * optimizer.param_groups[0]["params"][-1]).sum()
    loss.backward()
    optimizer.step()
    values["losses"].append(loss.item() + values["best"])
    return plain.add_(1).clone(), list(values["losses"])


def test_all_kinds_of_objects_go_on_in_place():
    first, second = objects(1), objects(2)
    losses, state = second[0]["losses"], TrainingState(first)
    advance(*first)
    section, restored = packed(state.pack), TrainingState(second)
    restored.load(section, [])
    restored.go_on_training(section, [])
    for _ in range(2):
        assert_equal(advance(*second), advance(*first))
    assert len(losses) == 3


class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)
        self.param_groups = self.base.param_groups


class Average:
    def __init__(self, model):
        self.model, self.shadow = model, [parameter.detach().clone() for parameter in model.parameters()]


def untidy():
    model = network()
    model[3].requires_grad_(False)
    sam, adam = Sam(model[0].parameters()), torch.optim.Adam(model[1].parameters())
    average, group, counts = Average(model), adam.param_groups[0], collections.Counter(steps=0)
    best = {"weights": model.state_dict()}  # the live ones, until the loop puts a copy here

    def advance():
        counts["steps"] += 1
        if counts["steps"] == 1:
            best["weights"] = copy.deepcopy(model.state_dict())
            adam.add_param_group({"params": model[3].requires_grad_().parameters()})
            model.eval()
        group["lr"] = 0.1 * counts["steps"]
        model.zero_grad()
        model(torch.ones(2, 8)).sum().backward()
        sam.base.step(), adam.step()
        for shadow, parameter in zip(average.shadow, average.model.parameters(), strict=True):
            shadow.lerp_(parameter.detach(), 0.5)
        return model.state_dict(), average.shadow, best, dict(counts)

    return TrainingState([{"all": [model, None, (sam, adam)], "counts": counts}, average, best]), advance


def test_objects_inside_others_and_changes_in_mid_run_are_kept():
    (state, advance), (restored, advance_restored) = untidy(), untidy()
    advance(), advance()
    restored.load(packed(state.pack), [])
    assert_equal(advance_restored(), advance())


def test_an_unrelated_optimizers_step_is_not_the_loops():
    state = TrainingState([torch.optim.SGD(network().parameters(), 0.1)])
    torch.optim.SGD(network().parameters(), 0.1).step()
    assert not state.watch.has_stepped


@pytest.mark.parametrize(
    ("order", "kept"), [("zbs", False), ("bsz", False), ("bs", True), ("bszb", True), ("zb", True)]
)
def test_only_gradients_that_will_be_used_are_kept(order, kept):
    model = network()
    state = TrainingState([model, optimizer := torch.optim.SGD(model.parameters(), 0.1)])
    actions = {"z": optimizer.zero_grad, "b": lambda: model(torch.rand(2, 8)).sum().backward()}
    for _ in range(2):
        state.watch.begin_batch()
        for letter in order:
            actions.get(letter, optimizer.step)()
    assert bool(packed(state.pack).get("gradients", copy=False)) == kept


def test_other_objects_and_values_that_cannot_be_stored_are_named():
    section = packed(TrainingState([network(), {}]).pack)
    with pytest.raises(tg.UsageError, match=r"saved with: model, dict\. Now tg.steps has: model\."):
        TrainingState([network()]).load(section, [])
    with pytest.raises(tg.UsageError, match="cannot keep argument 2, the dict"):
        packed(TrainingState([{"totals": collections.defaultdict(lambda: 0)}]).pack)


def test_state_that_differs_among_ranks_is_not_dealt_to_another_number_of_them():
    one, other = network(), network()
    other[0].weight.data += 1
    own, theirs = (packed(TrainingState([model]).pack) for model in (one, other))
    with pytest.raises(tg.UsageError, match="only with the 2 workers that saved it"):
        TrainingState([one]).load(own, [theirs])


def test_unfinished_gradients_are_averaged_for_another_number_of_ranks():
    sections = []
    for value in (1.0, 3.0):
        (weight := torch.ones(1, requires_grad=True)).grad = torch.tensor([value])
        sections.append(packed(TrainingState([weight]).pack))
    TrainingState([weight]).go_on_training(sections[0], sections[1:])
    assert weight.grad.item() == 2


@given(st.integers(1, 4), st.integers(2, 4), st.data())
def test_each_rank_finds_all_it_needs_when_one_node_is_lost(size, count, data):
    ranks, lost = size * count, data.draw(st.integers(0, count - 1))
    is_replaced = data.draw(st.booleans())
    holdings = []
    for rank in range(ranks):
        # Ranks may be one step apart.
        steps = data.draw(st.sampled_from([(6, 7), (7,), (7, 8)])) if rank // size != lost else ()
        place = (rank, ranks, rank - rank % size, size, 0, [], [], (rank - size) % ranks)
        if steps or is_replaced:
            held = [("", Header(0, step, 0, *place)) for step in steps]
            holdings.append(sources.Holdings(str(rank // size), held))
    newest, nodes = sources.find_whole(holdings)[0], [holding.node for holding in holdings]
    assert newest.progress[1] >= 7
    for rank in range(len(nodes)):
        got = collections.defaultdict(list)
        for place, readers in sources.needs(newest, nodes).items():
            header = holdings[place.rank].snapshots[place.number][1]
            if rank in readers:
                assert header.progress == newest.progress
                got[place.section].append(header.mirrored if place.section == MIRROR else header.rank)
        assert sorted(each % size for each in got[STRIPE]) == list(range(size))
        assert sorted(got[OWN] + got[MIRROR]) == ([rank] if is_replaced else list(range(ranks)))


@given(st.floats(1e-4, 10), st.floats(1e-3, 5), st.floats(1e-5, 1e-2))
def test_snapshots_stay_within_their_budget_and_do_come(per_step, stall, review):
    trained = spent = since_snapshot = since_store = 0.0
    steps, snapshots, stores = 1, 0, 0
    while trained < 3000 * stall + 30 * per_step + 3000 * review + 90:
        trained += (passed := steps * per_step)
        since_snapshot, since_store = since_snapshot + passed, since_store + passed
        measures = schedule.Measures(per_step, since_snapshot, since_store, stall, stall, stall, review)
        snapshot, store, steps = schedule.decide([measures], steps, every_step=False, in_memory=True)
        spent += review + stall * (snapshot + store)
        since_snapshot, since_store = 0 if snapshot else since_snapshot, 0 if store else since_store
        snapshots, stores = snapshots + snapshot, stores + store
    assert spent / trained < 0.02 + 10 * review / trained and snapshots >= 4 and stores >= 2
