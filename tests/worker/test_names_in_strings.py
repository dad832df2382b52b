"""Parts of torchgang that its code names in a string, which a move would break in silence."""

import importlib
from pathlib import Path

import pytest

import torchgang as tg
from torchgang import _boot
from torchgang._node.forkserver import server
from torchgang._protocol import stacks
from torchgang._protocol.messages import View
from torchgang._serialize import reducers
from torchgang._worker import auto_resume, entry, group, watch


@pytest.mark.parametrize("module", _boot._ROLES.values())
def test_each_role_has_a_main(module):
    if "kubernetes" in module:
        pytest.importorskip("kubernetes")
    assert callable(importlib.import_module(module).main)


@pytest.mark.parametrize("module", server._OPTIONAL)
def test_what_a_fork_server_preloads_exists(module):
    importlib.import_module(module)


def test_auto_resume_finds_its_modules():
    hooks = importlib.import_module(auto_resume.MODULE)
    for _, _, name in hooks.TRAINERS:
        assert callable(importlib.import_module(f"{hooks.__package__}.{name}").run)


def test_the_wait_for_a_back_end_is_known_for_one():
    code = group._agree.__code__
    assert watch._call_in([(code.co_filename, 1, code.co_name)]) == "init_process_group"


def test_a_stack_begins_at_the_users_code():
    lines = [(_boot.__file__, 1, "_main"), (entry.__file__, 1, "_run"), ("/project/train.py", 7, "train")]
    view = stacks.describe(View(0), lines, whole=True)
    assert (view.place, view.stack) == ("train.py:7", '  File "/project/train.py", line 7, in train\n')


def test_a_folder_whose_name_begins_as_ours_is_the_users():
    beside = f"{Path(tg.__file__).parent}_project/hooks.py"
    assert reducers.is_the_users(eval(compile("lambda: None", beside, "eval")))
    assert not reducers.is_the_users(tg.report)
