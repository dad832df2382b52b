"""A job resumes its own work, and no other's."""

import argparse
import copy
import json

import numpy
import pandas
import pytest
import torch

from torchgang._checkpoint.store import differences
from torchgang._client.targets import fingerprint, samples
from torchgang._protocol.messages import Program

PROGRAM = Program("function", "f", "/")


def of(value, way=fingerprint):
    return way.of_call(PROGRAM, {"f": len, "x": value})


def _set(container, key, value):
    container[key] = value


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (torch.zeros(300, 70), lambda x: _set(x, (201, 33), 1)),
        (torch.zeros(300, 70, dtype=torch.bfloat16).T[3:], lambda x: _set(x, (33, 201), 1)),
        (torch.eye(200).to_sparse(), lambda x: _set(x.values(), 101, 2)),
        (numpy.zeros((300, 70)).T, lambda x: _set(x, (33, 201), 1)),
        (numpy.array(["a"] * 999, dtype=object), lambda x: _set(x, 501, "b")),
        (pandas.DataFrame({"a": range(999), "b": "x"}), lambda x: _set(x.loc, (501, "b"), "y")),
        (list(range(50_000)), lambda x: _set(x, 40_001, 0)),
        (["x" * 20_000], lambda x: _set(x, 0, "x" * 10_000 + "y" + "x" * 9_999)),
        (dict.fromkeys(range(999), 0), lambda x: _set(x, 501, 1)),
        ({str(number) for number in range(999)}, lambda x: (x.pop(), x.add("new"))),
        ([[[[[[[[[[0]]]]]]]]]], lambda x: _set(x[0][0][0][0][0][0][0][0][0], 0, 1)),
        (argparse.Namespace(lr=1), lambda x: setattr(x, "lr", 1.5)),
        (torch.utils.data.TensorDataset(torch.zeros(999)), lambda x: _set(x.tensors[0], 501, 1)),
        (torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1)), lambda x: setattr(x[0], "temperature", 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_one_changed_element_is_seen_and_a_copy_is_the_same(value, change):
    before, other = of(value), copy.deepcopy(value)
    assert differences(before, of(other)) == ""
    change(other)
    assert differences(before, of(other)) == "`x`"


def test_keys_and_digests_are_those_that_checkpoints_have_stored():
    found = of([1, 0.5, "a", {"b": {2, 3}}, argparse.Namespace(c=None), torch.arange(600).view(20, 30).T])
    assert (found["`x`"], found["whole: `x`"]) == ("1b801a832f774444", "f902495b536b2ade")


def test_a_models_weights_are_no_difference():
    def made():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        return of([model, torch.optim.Adam(model.parameters())])

    assert differences(made(), made()) == ""


def test_one_of_many_flags_is_seen_and_a_released_fingerprint_still_matches():
    flags = [word for number in range(40) for word in (f"--flag{number}", "1")]
    script = Program("script", "train.py", "/")
    ours = fingerprint.of_command(script, flags)
    assert differences(ours, fingerprint.of_command(script, [*flags[:3], "2", *flags[4:]])) == "its arguments"
    assert differences(ours, samples.of_command(script, flags)) == ""
    assert differences(of(torch.ones(9)), of(torch.ones(9), samples)) == ""
    assert differences(of(torch.ones(9)), of(torch.zeros(9), samples)) == "`x`"


SCRIPT = """
    import json, logging, os, sys, time
    import config, pyarrow, torchgang as tg
    from torchgang._client.targets import resolve

    STARTED, log = time.time(), logging.getLogger("run")
    DECAY, NAMES, UNUSED = 0.1, {"a", "b", "c"}, 1

    ROWS = tg.shard(pyarrow.table({"x": [1, 2]}))
    args = {"lr": 0.1, "folder": f"{os.getcwd()}/{STARTED}"}

    class Settings:
        width = 8
        folder = f"runs/{STARTED}"

    def schedule(warmup=5):
        log.info(STARTED)
        return [DECAY * config.LR for _ in NAMES], config.depth()

    def train():
        return schedule(), Settings.width, Settings.folder, args, ROWS

    def now():
        return resolve.function(train, (), {}, resumes=True).fingerprint

    found = [now()]
    for change in sys.argv[1:]:
        exec(change)
        found.append(now())
    print(json.dumps(found))
"""


def test_settings_are_compared_wherever_the_function_reads_them(write, python):
    write("config.py", "LR, DEPTH = 1, 2\ndef depth():\n    return DEPTH")
    changes = {
        "DECAY = 0.2": "the global `DECAY`",
        "config.LR = 2": "the global `config.LR`",
        "config.DEPTH = 3": "the global `config.DEPTH`",
        "Settings.width = 9": "the global `Settings.width`",
        "schedule.__defaults__ = (6,)": "the global `schedule's default 1`",
        "args['lr'] = 0.5": "the global `args`",
        "ROWS = tg.shard(pyarrow.table({'x': [1, 3]}))": "the global `ROWS`",
        "UNUSED = 2": "",
    }
    found = json.loads(python(write("main.py", SCRIPT), *changes).stdout)
    assert list(map(differences, found, found[1:])) == list(changes.values())
    assert differences(found[0], json.loads(python("main.py").stdout)[0]) == ""
