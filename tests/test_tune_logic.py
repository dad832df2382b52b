"""The parts of a search that need no process."""

import math

import pytest

import torchgang as tg
from torchgang._cli.tune import parse_space
from torchgang._client.feed import Piece
from torchgang._spec import JobOptions
from torchgang._tuning import table
from torchgang._tuning.objective import Reader, printed_metric
from torchgang._tuning.space import Space
from torchgang.engines import _packing


def train(x, y=1):
    return x


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        ({"x": [1]}, {"maximize": "a"}, "either minimize or maximize"),
        ({"x": [1]}, {"trials": None}, "would never end"),
        ({"x": [1]}, {"trials": 0}, "trials=0"),
        ({"x": [1]}, {"sampler": "tep"}, "Did you mean 'tpe'"),
        ({"x": [1]}, {"pruner": "medain"}, "Did you mean 'median'"),
        ({"x": [1]}, {"fixed": {"x": 1}}, "both in the space and in fixed"),
        ({"x": [1]}, {"args": ["a"]}, "args= is for a script"),
        ({"x": [1]}, {"pattern": "no group"}, "one group"),
        ({"x": [1]}, {"storage": "nothing://me:secret@host/x"}, "^(?!.*secret).*cannot be used"),
        ({"x": [1]}, {"storage": __file__}, "that is a file"),
        ({"z": [1]}, {}, r"train\(x, y\) cannot be called this way"),
        ({"x": (0.1, 1)}, {}, "A tuple could mean either"),
        ({"x": 3}, {}, "goes in fixed="),
        ({"x": []}, {}, "give a list of choices"),
        ({}, {}, "must be a dict of parameters"),
        ({"x": tg.uniform(0, 1)}, {"sampler": "grid"}, "endless values"),
    ],
)
def test_a_wrong_search_is_refused_before_it_starts(space, options, words):
    with pytest.raises(tg.UsageError, match=words):
        tg.Gang(1).tune(train, space, **{"minimize": "loss", "trials": 1, **options})


def test_a_script_must_use_each_parameter(write):
    with pytest.raises(tg.UsageError, match=r"No argument of the script has \{rate\}.*Did you mean 'rat'"):
        tg.Gang(1).tune(write("a.py", ""), {"rate": [1]}, minimize="loss", trials=1, args=["--lr={rat}"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: tg.uniform(1, 0),
        lambda: tg.uniform(0, math.inf),
        lambda: tg.loguniform(-4, -1),
        lambda: tg.randint(0, 1.5),
    ],
)
def test_wrong_bounds(make):
    with pytest.raises(tg.UsageError):
        make()


def test_choices_that_optuna_would_confuse_stay_apart():
    values = [True, 1, object(), object(), None, int]
    space = Space({"x": values})
    back = [space.values_of({"x": label})["x"] for label in space.grid()["x"]]
    assert all(one is other for one, other in zip(back, values, strict=True))


@pytest.mark.parametrize(
    ("output", "values"),
    [
        (b"loss=0.31\nloss: 1e-3, lr=5\nLoss = -.5.\n", [0.31, 0.001, -0.5]),
        (b"val_loss=1 val/loss=2 loss_scale=3 loss=many\n", []),
        (b"{'loss': 0.5, 'epoch': 1}\n{\"loss\": \"0.25\"}\nloss: tensor(2., grad_fn=<X>)\n", [0.5, 0.25, 2]),
        (b"10%| loss=3\r20%| \x1b[1mloss\x1b[0m=2\r\xff loss=inf", [3, 2, math.inf]),
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
def test_the_metric_is_found_in_rank_0s_output(output, values, size):
    reader = Reader("loss", printed_metric("loss", None))
    pieces = [Piece(0, 0, "stdout", output[at : at + size]) for at in range(0, len(output), size)]
    found = [*reader.read([Piece(0, 1, "stdout", b"loss=9\n"), *pieces]), *reader.finish()]
    assert [(each.step, each.values["loss"]) for each in found] == list(enumerate(values))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 0.5,adam,007", [1, 0.5, "adam", "007"]),
        ("['a,b', (1, 2)]", ["a,b", (1, 2)]),
        ("[relu,gelu]", ["relu", "gelu"]),
        ("choice(1,2)", [1, 2]),
        ("loguniform(1e-4, 1e-1)", tg.loguniform(1e-4, 1e-1)),
        ("uniform(-1,1,step=0.5)", tg.uniform(-1, 1, step=0.5)),
    ],
)
def test_parameters_on_the_command_line(text, values):
    assert parse_space([f"x={text}"]) == {"x": values}


@pytest.mark.parametrize(
    "entry", ["x", "x=", "x=1,,2", "x=normal(0,1)", "x=uniform(0)", "x=uniform(0,1", "x=uniform(a,b)"]
)
def test_wrong_parameters_on_the_command_line(entry):
    with pytest.raises(tg.UsageError, match="--param"):
        parse_space([entry])


def test_the_table_keeps_users_text_as_text():
    rows = table.cells([tg.Trial(0, "failed", {"<b>": "\x1b[2J<i>"}, cause="<script>\nmore")], "<u>")
    assert "\x1b" not in "".join(table.as_lines(rows))
    assert not any(tag in table.as_html(rows, "<a>") for tag in ("<b>", "<i>", "<script>", "<u>", "<a>"))


def test_workers_are_grouped_into_the_largest_nodes_that_are_free():
    def sizes(*offers, **options):
        return [
            node.workers for node in _packing.fewest_nodes(JobOptions(**options), _packing.amounts, *offers)
        ]

    whole = [{"CPU": 8, "GPU": 4}] * 2
    assert sizes(whole, workers=6) == [6]
    assert sizes(whole, workers=6, gpus_per_worker=1) == [3, 3]
    assert sizes([{"CPU": 4}, {"CPU": 2}], whole, workers=6) == [2, 2, 2]


def test_trials_that_would_take_the_same_gpus_do_not_run_at_once():
    assert _packing.side_by_side(JobOptions(), 2, cpus=16, gpus=0, memory=1) == 8
    assert _packing.side_by_side(JobOptions(), 2, cpus=16, gpus=4, memory=1) == 1
    assert _packing.side_by_side(JobOptions(gpus_per_worker=0.5), 2, cpus=16, gpus=4, memory=1) == 4
