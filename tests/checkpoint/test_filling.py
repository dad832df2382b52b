"""`load_checkpoint(into=...)`, on files and without a gang."""

import collections
import copy
import dataclasses

import pytest
import torch

import torchgang as tg
from torchgang._serialize import sharded
from torchgang._serialize.parts import Parts, Saved
from torchgang._worker.checkpoints import filling

Pair = collections.namedtuple("Pair", "weight count")


@dataclasses.dataclass
class Progress:
    step: int = 0
    average: object = None


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def fill(tmp_path):
    def fill(target, *saved):
        for index, part in enumerate(saved):
            torch.save(part, tmp_path / str(index))
        parts = Parts(lambda index: str(tmp_path / str(index)), range(len(saved)), str)
        filled = filling.fill(target, Saved(parts, 0, "state", parts.open), len(saved) - 1 or None)
        for file in tmp_path.iterdir():  # what is still mapped would show this
            with file.open("r+b") as opened:
                opened.write(bytes(file.stat().st_size))
        return filled

    return fill


def training(seed, steps=0, width=3):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "lr": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    return train(state, steps)


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(8.0).view(4, 2)).sin().sum().backward()
        state["optimizer"].step()
        state["lr"].step()
    return state


def dicts(state):
    return {key: value.state_dict() for key, value in state.items()}


def assert_same(one, other):
    torch.testing.assert_close(one["model"].state_dict(), other["model"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("form", [dict, dicts])
def test_objects_go_on_as_the_saved_ones_would(fill, form, steps):
    old, new = training(1, steps=2), training(2, steps)
    assert fill(new, form(old)) is new
    assert_same(train(new, 2), train(old, 2))


def test_the_dict_of_an_optimizer_that_has_not_stepped_gets_its_state(fill):
    old, new = training(1, steps=2), training(2)
    for key, filled in fill(dicts(new), dicts(old)).items():
        new[key].load_state_dict(filled)
    assert_same(train(new, 2), train(old, 2))


def test_containers_and_plain_values(fill):
    weight, history, progress = torch.zeros(2), [], Progress()
    state = {"pair": Pair(weight, 0), "history": history, "progress": progress, "loader": Loader(new=True)}
    ones = torch.ones(2, dtype=torch.float64)
    saved = {"pair": Pair(ones, 4), "history": [1, 2], "progress": Progress(7, ones), "loader": {"row": 5}}
    fill(state, {**saved, "later": {"best": ones, "object": Loader(weight=ones)}})
    assert state["pair"].weight is weight and weight.tolist() == [1, 1] and state["pair"].count == 4
    assert history == [1, 2] and progress.step == 7 and state["loader"].state == {"row": 5}
    for tensor in (progress.average, state["later"]["best"], state["later"]["object"].state["weight"]):
        assert torch.equal(tensor, ones)


def test_a_misfit_names_its_key_and_changes_nothing(fill):
    def without(state, outer, key):
        del state[outer][key]
        return state

    good = dicts(training(1, steps=1))
    fewer = torch.optim.Adam([torch.zeros(1)]).state_dict()
    for saved, text in [
        (dicts(training(1, width=4)), r"\['model'\]\['0.weight'\]: .* shape \(4, 2\), and has \(3, 2\) here"),
        (without(copy.deepcopy(good), "model", "1.bias"), r"\['model'\]\['1.bias'\]: that was not saved"),
        ({**good, "model": {**good["model"], "more": torch.ones(1)}}, r"\['more'\]: .* no place here"),
        ({**good, "optimizer": fewer}, r"\['param_groups'\]: .* saved with 1 of them, and has 4 here"),
        ({**good, "optimizer": dicts(training(1, 1, width=4))["optimizer"]}, r"\[0\]\['exp_avg'\]: .* shape"),
        ({**good, "optimizer": 3}, r"\['optimizer'\]: it is an optimizer here"),
        ({**good, "model": [1]}, r"\['model'\]: .* was saved as list"),
        (good, r"state\['step'\]: that was not saved"),
    ]:
        state = {**training(2), "step": 0}
        with pytest.raises(tg.Error, match=text):
            fill(state, saved if saved is good else {**saved, "step": 5})
        assert_same(state, training(2))
        assert not state["step"] and not state["optimizer"].state


def test_a_meta_tensor_is_refused(fill):
    with pytest.raises(tg.Error, match="to_empty"):
        fill([torch.empty(2, device="meta")], [torch.ones(2)])


def test_what_differs_between_ranks_is_told_or_refused(fill, capsys):
    nan = torch.tensor(float("nan"))
    assert fill({}, {"seed": 1, "same": nan}, {"seed": 2, "same": nan})["seed"] == 1
    assert capsys.readouterr().err.endswith("every rank gets rank 0's state['seed']\n")
    with pytest.raises(tg.Error, match=r"\['0.weight'\]: it differs between the ranks"):
        fill(training(0), dicts(training(1)), dicts(training(2)))


def test_a_missing_piece_is_an_error(fill):
    half = sharded.Pieces((4,), torch.float32, (((0,), torch.ones(2)),))
    with pytest.raises(tg.Error, match=r"state\['w'\]: no rank has saved its part \[2:4\]"):
        fill({"w": torch.zeros(4)}, {"w": half})
