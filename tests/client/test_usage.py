"""A wrong request is refused before anything starts."""

import functools
import inspect
import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import torchgang as tg
from torchgang._client import keywords
from torchgang._spec.options import OPTIONS, ROLE_OPTIONS, JobOptions
from torchgang._spec.sizes import parse_size


@pytest.fixture(autouse=True)
def _nothing_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / "home"))
    yield
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"workers": 0}, "workers=0: give a whole number"),
        ({"workers": "2"}, "workers='2'"),
        ({"workers": True}, "workers=True"),
        ({"workers": None}, "workers=None"),
        ({"wokers": 2}, "Did you mean 'workers'?"),
        ({"on": "locl"}, "Did you mean 'local'?"),
        ({"workers_per_node": 1.5}, "workers_per_node=1.5"),
        ({"cpus_per_worker": 0}, "above 0"),
        ({"gpus_per_worker": 1.5}, "whole number, or a fraction below 1"),
        ({"gpus_per_worker": 0.5, "backend": "nccl"}, "whole GPU"),
        ({"memory_per_worker": "4 gigs"}, "'4GiB'"),
        ({"backend": "glue"}, "'gloo'"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"max_restarts": -1}, "0 or more"),
        ({"warm": "no"}, "True or False"),
        ({"env": {"RANK": "1"}}, "torchgang sets this"),
        ({"env": {"A": None}}, "env['A'] is a NoneType"),
    ],
)
def test_wrong_options(options, text):
    with pytest.raises(tg.UsageError, match=re.escape(text)) as caught:
        tg.Gang(**options)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    "env", [["TOKEN=hunter2"], {"TOKEN=hunter2": ""}, {"TOKEN": "hunter2\0"}, {"T": b"hunter2"}]
)
def test_an_error_about_env_shows_no_value(env):
    with pytest.raises(tg.UsageError) as caught:
        tg.Gang().options(env=env)
    assert "hunter2" not in str(caught.value)


def test_sizes():
    assert [parse_size("x", size) for size in ("4GiB", "1.5 kb", "2M", "12", 7)] == [
        4 << 30,
        1500,
        2_000_000,
        12,
        7,
    ]


@pytest.mark.parametrize(
    ("target", "args", "kwargs", "text"),
    [
        ("missing.py", (), {}, "'missing.py' does not exist"),
        ("there.py --lr 1", (), {}, "arguments separately"),
        (".", (), {}, "no __main__.py"),
        (tg.module("json.missing"), (), {}, "no module 'json.missing'"),
        ("there.py", (), {"lr": 1}, "'--lr=...'"),
        ("there.py", (["--lr", "1"],), {}, "is a list"),
        (None, (), {}, "not run(train(x))"),
        (lambda lr: lr, (), {}, "missing a required argument: 'lr'"),
        (lambda: 0, (), {"workers": 2}, "job options go to Gang"),
    ],
)
def test_wrong_targets(target, args, kwargs, text):
    Path("there.py").touch()
    with pytest.raises(tg.UsageError, match=re.escape(text)):
        tg.Gang().run(target, *args, **kwargs)


search = SimpleNamespace(trials=[1, 2], state={"guard": threading.Lock()})


def _unpicklable_calls():
    lock = threading.Lock()

    def helper():
        return [search.trials for _ in range(2)]

    class Model:
        def forward(self):
            return lock

    return [
        (lambda: lock, (), "`lock` (a variable that <lambda> captures), a _thread.lock"),
        (lambda: helper(), (), "`search.state['guard']` (a global variable that helper uses)"),
        (lambda: Model(), (), "`lock` (a variable that Model.forward captures)"),
        (lambda guard=lock: 0, (), "`guard` (a default argument of <lambda>)"),
        (lambda config: 0, ({"data": (n for n in "ab")},), "`config['data']`, a generator"),
        (functools.partial(print, end=lock), (), "keywords['end']`"),
    ]


@pytest.mark.parametrize(("target", "args", "text"), _unpicklable_calls())
def test_what_cannot_be_pickled_is_named(target, args, text):
    with pytest.raises(tg.UsageError, match=re.escape(text)):
        tg.Gang(workers=2).run(target, *args)


def test_impossible_requests_show_the_arithmetic():
    cpus = len(os.sched_getaffinity(0))
    with pytest.raises(tg.PlacementError, match=f"2 workers x 999 CPUs = 1998, but this machine has {cpus}"):
        tg.Gang(workers=2, cpus_per_worker=999).run(print)
    with (
        pytest.raises(tg.PlacementError, match="2 workers x 102400 GiB"),
        tg.Gang(2, memory_per_worker="100TiB"),
    ):
        pass


def test_type_checkers_and_help_know_every_option():
    assert set(keywords.AllOptions.__annotations__) == set(OPTIONS)
    assert set(keywords.JobWideOptions.__annotations__) == set(OPTIONS) - set(ROLE_OPTIONS)
    assert set(ROLE_OPTIONS) < set(inspect.signature(tg.Role).parameters)
    parameters = inspect.signature(tg.Gang).parameters
    assert set(parameters) == {"on", "profile", *OPTIONS}
    assert all(f"\n    {name}: " in tg.Gang.__doc__ for name in parameters)
    assert (parameters["workers"].default, parameters["timeout"].annotation) == (1, float | None)
    assert tg.Gang(**{name: each.default for name, each in parameters.items()})._options == JobOptions()
