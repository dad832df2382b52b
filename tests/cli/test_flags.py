"""The command line, held against torchrun's own parser."""

import re
import subprocess

import pytest
from torch.distributed import run as torchrun

from torchgang import UsageError
from torchgang._cli.main import main
from torchgang._command import rendezvous
from torchgang._command.run_flags import RUN, torchrun_values

ACTIONS = [
    action
    for action in torchrun.get_args_parser()._actions
    if action.option_strings and action.dest not in ("help", "print_completion")
]
SAMPLES = {
    "rdzv_conf": "a=1,b=2",
    "redirects": "0:1,1:2",
    "signals_to_handle": "SIGUSR1",
    "duplicate_stdout_filters": "a,,b,c",
}


def sample(action):
    return SAMPLES.get(action.dest) or (action.choices[-1] if action.choices else "2")


def assert_same_reading(words, env, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    theirs, ours = vars(torchrun.parse_args(words)), RUN.parse(words, env)
    assert (ours.script, ours.args) == (theirs.pop("training_script"), theirs.pop("training_script_args"))
    assert {name: torchrun_values(ours)[name] for name in theirs} == theirs  # an older torch has fewer


@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.dest)
def test_every_flag_in_every_spelling_and_its_variable(action, monkeypatch):
    for spelling in action.option_strings:
        forms = (
            [[spelling]]
            if action.nargs == 0
            else [[spelling, sample(action)], [f"{spelling}={sample(action)}"]]
        )
        for words in forms:
            assert_same_reading([*words, "x.py", "-m", "--tee", "3"], {}, monkeypatch)
    assert_same_reading(["x.py"], {f"PET_{action.dest.upper()}": sample(action)}, monkeypatch)


@pytest.mark.parametrize(
    "words",
    [["--stand", "--nn", "2", "x.py"], ["-r3", "x.py", "--", "a", "--"], ["--role", "", "--", "x.py", "-h"]],
)
def test_abbreviations_and_separators(words, monkeypatch):
    assert_same_reading(words, {"PET_NNODES": "7", "PET_STANDALONE": "0"}, monkeypatch)


def test_the_completion_script_offers_every_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--print-completion", "bash"])
    script = capsys.readouterr().out + "complete -p torchgang"
    offered = re.findall(r"--[\w-]+", subprocess.check_output(["bash", "-ec", script], text=True))
    assert {f"--{action.dest.replace('_', '-')}" for action in ACTIONS} < set(offered)


def test_a_scripts_arguments_are_never_taken_for_abbreviations():
    assert RUN.parse(["--nproc", "2", "x.py", "--n", "3", "--r"], {}).args == ["--n", "3", "--r"]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("x.py", "'x.py' is not a command"),
        ("run", "No script"),
        ("run missing.py", "'missing.py' does not exist"),
        ("run -m missing", "no module 'missing'"),
        ("run --no-python x.py", "Write ./x.py"),
        ("run --nproc-per-nod3 2 x.py", "Did you mean '--nproc-per-node'?"),
        ("run --lr=1 x.py", "options go after its name"),
        ("run --rdzv c10d x.py", "could mean"),
        ("run --nnodes", "needs a value"),
        ("run --role -m x.py", "needs a value"),
        ("run --print-completion fish", "one of bash, zsh, tcsh"),
        ("run --nnodes 3:2 x.py", "MIN <= MAX"),
        ("run --nproc-per-node 0 x.py", "above 0"),
        ("run --max-restarts=-1 x.py", "0 or more"),
        ("run --master-port 70000 x.py", "65535"),
        ("run --tee 4 x.py", "3 (both)"),
        ("run --standalone=1 x.py", "takes no value"),
        ("run --standalone --nnodes 2 x.py", "--on local"),
        ("run --nnodes 2 --node-rank 2 x.py", "from 0 to 1"),
        ("run --nnodes 2 --rdzv-endpoint host x.py", "HOST:PORT"),
        ("run --signals-to-handle SIGKILL x.py", "SIGKILL"),
        ("run -m --no-python x.py", "--no-python"),
        ("run --warm --nnodes 2 x.py", "--warm"),
        ("run --on spork x.py", "not an engine"),
        ("run --log-dir x.py x.py", "--log-dir"),
    ],
)
def test_a_wrong_request_exits_with_2(line, text, write, capsys):
    write("x.py", "raise SystemExit('must not run')")
    assert main(line.split()) == 2
    assert text in capsys.readouterr().err


def test_a_wrong_variable_is_named():
    with pytest.raises(UsageError, match=re.escape("PET_MODULE='true': give 1 for on")):
        RUN.parse(["x.py"], {"PET_MODULE": "true"})


@pytest.mark.parametrize(
    ("line", "texts", "loopback"),
    [
        ("--node-rank 1", ["node 1 of 2 is waiting for node 0 at 127.0.0.1:29500", "--master-addr"], True),
        ("--master-addr [::1] --master-port 9", ["node 0 of 2 is waiting for the others", "[::1]:9"], True),
        (
            "--rdzv-backend c10d --rdzv-endpoint localhost",
            ["2 nodes", "localhost:29400", "--rdzv-endpoint"],
            True,
        ),
        ("--master-addr 192.0.2.1 --node-rank 1", ["node 0 at 192.0.2.1:29500"], False),
    ],
)
def test_what_a_waiting_node_says(line, texts, loopback):
    parsed = RUN.parse(["--nnodes=2", *line.split(), "x.py"], {})
    notice = rendezvous.waiting_notice(parsed, rendezvous.find_endpoint(parsed))
    assert all(text in notice for text in texts)
    assert ("loopback" in notice) == loopback
