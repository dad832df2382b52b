"""The flags of `torchgang run`, which has all of torchrun's, and of `tune` and `doctor`."""

from __future__ import annotations

import argparse
import functools
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError
from torchgang._spec.options import STOP_SIGNALS

_ABOUT_RUN = (
    "Run a script as a gang of processes. Options may be spelled with - or _, and torchrun's may be set as "
    "variables, such as PET_NPROC_PER_NODE."
)
_ABOUT_TUNE = (
    "Search a script's hyper-parameters. Each trial is a gang, with its values in the place of {NAME} "
    "in ARGS. The best trial is printed as JSON."
)
_ABOUT_DOCTOR = (
    "Check capacity, nodes, network, versions, /dev/shm, GPUs and a real all_reduce. By default with two "
    "workers, on a cluster on two nodes, or over SSH on every host. It exits with 1 if a check fails."
)
_COMPLETIONS = {
    "bash": "complete -o default -W '--{flags}' torchgang",
    "zsh": "#compdef torchgang\nif [[ $PREFIX == -* ]]; then compadd -- --{flags}; else _files; fi",
    "tcsh": "complete torchgang 'C/--/(--{flags})/' 'n/*/f/'",
}
_SWITCH = None
Reader = Callable[[str], Any]


def _matching(pattern: str, expected: str, convert: Reader = str) -> Reader:
    def read(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"give {expected}")
        return convert(text)

    return read


def _one_of(*choices: str) -> Reader:
    return _matching("|".join(choices), f"one of {', '.join(choices)}")


def _node_range(text: str) -> str:
    if (
        not re.fullmatch(r"\s*\d+\s*(:\s*\d+\s*)?", text)
        or not 0 < node_range(text)[0] <= node_range(text)[1]
    ):
        raise ValueError("give N or MIN:MAX, with 0 < MIN <= MAX")
    return text


def node_range(nnodes: str) -> tuple[int, int]:
    bounds = nnodes.split(":")
    return int(bounds[0]), int(bounds[-1])


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise ValueError("give a port, up to 65535")
    return int(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("give a number") from None


def _comma_list(text: str) -> list[str]:
    return [item.replace("\0", ",") for item in text.replace(",,", "\0").split(",")]


def _signals(text: str) -> str:
    for name in filter(None, map(str.strip, text.split(","))):
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(f"{name} is no signal that can be handled; give names such as SIGTERM,SIGUSR1")
    return text


_whole = _matching(r"\s*\+?\d+\s*", "a whole number, 0 or more", int)
_processes = _matching(r"\s*0*[1-9]\d*\s*|[a-z]\w*", "a number above 0, or auto, cpu, gpu or xpu")
_streams = _matching(
    r"[0-3]|\d+:[0-3](,\d+:[0-3])*", "0 (none), 1 (stdout), 2 (stderr), 3 (both), or 0:1,1:2 by rank"
)
_ranks = _matching(r"|\s*\d+\s*(,\s*\d+\s*)*", "local ranks, such as 0,1")
_pairs = _matching(r"\s*|[^=,]*\w[^=,]*=[^,]+(,[^=,]*\w[^=,]*=[^,]+)*", "key=value,key=value")


@dataclass(frozen=True)
class _Flag:
    name: str
    read: Reader | None
    default: Any
    help: str
    short: str | None = None
    from_env: bool = True
    repeats: bool = False

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")


_TORCHRUN = (
    _Flag("nnodes", _node_range, "1:1", "number of nodes, or MIN:MAX"),
    _Flag("nproc-per-node", _processes, "1", "workers on each node: a number, auto, cpu, gpu or xpu"),
    _Flag("rdzv-backend", str, "static", "static, c10d, etcd, etcd-v2 or a plug-in"),
    _Flag("rdzv-endpoint", str, "", "HOST[:PORT] where the nodes meet"),
    _Flag("rdzv-id", str, "none", "the name that the nodes of one job share"),
    _Flag("rdzv-conf", _pairs, "", "key=value,... for the rendezvous"),
    _Flag("standalone", _SWITCH, False, "one node, on a free port"),
    _Flag("max-restarts", _whole, 0, "how often all workers start again after a failure"),
    _Flag("monitor-interval", _number, 0.1, "seconds between the polls of torch's agent, where it is used"),
    _Flag("start-method", _one_of("spawn", "fork", "forkserver"), "spawn", "accepted; see --warm"),
    _Flag("event-log-handler", str, "null", "a handler for torch's elastic events"),
    _Flag("role", str, "default", "the workers' role"),
    _Flag("module", _SWITCH, False, "SCRIPT is a module, as with `python -m`", "-m"),
    _Flag("no-python", _SWITCH, False, "SCRIPT is a program of its own"),
    _Flag("run-path", _SWITCH, False, "run SCRIPT with runpy.run_path"),
    _Flag("log-dir", str, None, "folder for the files of --redirects and --tee"),
    _Flag(
        "redirects", _streams, "0", "streams that go to files: 1 stdout, 2 stderr, 3 both, or 0:1,1:2", "-r"
    ),
    _Flag("tee", _streams, "0", "streams that go to files and to the console", "-t"),
    _Flag(
        "log-line-prefix-template",
        str,
        "",
        "the prefix of teed lines, with ${role_name}, ${local_rank}, ${rank} or ${hostname}",
    ),
    _Flag("local-ranks-filter", _ranks, "", "the local ranks that the console shows"),
    _Flag(
        "duplicate-stdout-filters",
        _comma_list,
        [],
        "copy teed stdout lines with one of these texts to a file",
    ),
    _Flag("duplicate-stderr-filters", _comma_list, [], "the same for stderr"),
    _Flag("node-rank", _whole, 0, "this copy's number (static rendezvous)"),
    _Flag("master-addr", str, "127.0.0.1", "node 0's address (static rendezvous)"),
    _Flag("master-port", _port, None, "node 0's port. Default: a free one for one node, else 29500"),
    _Flag("local-addr", str, None, "the address that this node advertises"),
    _Flag("logs-specs", str, None, "a torchrun.logs_specs entry point", from_env=False),
    _Flag(
        "numa-binding",
        _one_of("node", "socket", "exclusive", "core-complex"),
        None,
        "bind each worker to the CPUs near its GPU",
        from_env=False,
    ),
    _Flag(
        "signals-to-handle",
        _signals,
        STOP_SIGNALS,
        "signals that are passed on to workers",
    ),
    _Flag("shutdown-timeout", _whole, None, "seconds from such a signal to SIGKILL. Default: 30"),
    _Flag("virtual-local-rank", _SWITCH, False, "LOCAL_RANK=0 and one visible GPU for each worker"),
    _Flag(
        "print-completion",
        _one_of(*_COMPLETIONS),
        None,
        "print a script that completes these flags in bash, zsh or tcsh",
        from_env=False,
    ),
)
_own = functools.partial(_Flag, from_env=False)
_OWN = (
    _own(
        "on", str, None, "the engine for all nodes: slurm, kubernetes, docker, ssh, spark, ray, dask or local"
    ),
    _own("option", str, (), "NAME=VALUE for the engine, such as hosts=a,b", "-o", repeats=True),
    _own("profile", str, None, "a named set of options from pyproject.toml or your config file"),
    _own("detach", _SWITCH, False, "print the job's id and return; the job goes on"),
    _own("dry-run", _SWITCH, False, "print the batch script, manifest or commands, and start nothing"),
    _own("warm", _SWITCH, False, "import torch once, and fork the workers from that"),
    _own("cpus-per-worker", _number, None, "sets each worker's threads; fractions are allowed"),
    _own("gpus-per-worker", _number, None, "a whole number, or a fraction to share a GPU"),
    _own("memory-per-worker", str, None, "such as 4GiB"),
    _own("timeout", _number, None, "seconds for the whole job"),
    _own("env", str, (), "NAME to pass a variable on to the workers, or NAME=VALUE", repeats=True),
    _own("code", str, None, "a file or folder that travels, in the place of the whole project", repeats=True),
    _own("checkpoint-dir", str, None, "a folder or URL for tg.save_checkpoint; a job resumes from it"),
    _own("keep-checkpoints", _whole, 3, "so many of the newest are kept"),
    _own("force-resume", _SWITCH, False, "resume even if the script or its arguments differ"),
    _own("max-disruptions", _whole, None, "how often the job starts again after a lost or preempted node"),
    _own("hang-timeout", _number, None, "seconds that ranks may wait in a collective"),
    _own("log-to", str, None, "mlflow[:EXPERIMENT] or tensorboard[:FOLDER], for tg.report", repeats=True),
    _own("no-code", _SWITCH, False, "send nothing: the nodes share this file system"),
    _own("outputs", str, None, "a path or pattern of new files to bring back to this folder", repeats=True),
)
_USE_ENV = _Flag("use-env", _SWITCH, False, "do not pass --local-rank to the script", from_env=False)
_TUNE = (
    _own("param", str, (), "NAME=a,b,c or NAME=uniform(0,1), loguniform(..) or randint(..)", repeats=True),
    _own("minimize", str, None, "the metric, which rank 0 prints as NAME=0.31 or NAME: 0.31, or reports"),
    _own("maximize", str, None, "the same, where more is better"),
    _own("pattern", str, None, "a regular expression whose group is the metric"),
    _own("trials", _whole, None, "how many, with those in --storage"),
    _own("timeout", _number, None, "seconds for the whole search"),
    _own("trial-timeout", _number, None, "seconds for each trial"),
    _own("parallel", _whole, None, "the most trials at a time. Default: as many as fit"),
    _own("sampler", str, "tpe", "tpe, random or grid"),
    _own("pruner", str, None, "median, asha or hyperband, to stop poor trials early"),
    _own("seed", _whole, None, "for the sampler"),
    _own("storage", str, None, "a folder or a database's URL. A search that is found there goes on"),
    _own("name", str, None, "the study's name in that storage"),
    _own("show", str, "table", "table, output or nothing"),
    _own(
        "pass-local-rank",
        _one_of("local-rank", "local_rank"),
        None,
        "local-rank or local_rank: the flag that a script for torch.distributed.launch takes",
    ),
)


def _named(names: str) -> tuple[_Flag, ...]:
    return tuple(flag for flag in (*_TORCHRUN, *_OWN) if flag.name in names.split())


class _Command(NamedTuple):
    program: str
    about: str
    flags: tuple[_Flag, ...]
    takes_script: bool = True


_COMMANDS = {
    "run": _Command("torchgang run", _ABOUT_RUN, (*_TORCHRUN, *_OWN)),
    "launch": _Command("python -m torchgang.compat.launch", _ABOUT_RUN, (*_TORCHRUN, *_OWN, _USE_ENV)),
    "tune": _Command(
        "torchgang tune",
        _ABOUT_TUNE,
        _TUNE
        + _named("nnodes nproc-per-node max-restarts module no-python run-path shutdown-timeout")
        + tuple(flag for flag in _OWN if flag not in _named("detach dry-run timeout")),
    ),
    "doctor": _Command(
        "torchgang doctor",
        _ABOUT_DOCTOR,
        (
            *_named("nnodes nproc-per-node on option profile env"),
            *_named("cpus-per-worker gpus-per-worker memory-per-worker"),
            _own("json", _SWITCH, False, "print JSON"),
        ),
        takes_script=False,
    ),
}


def torchrun_values(flags: argparse.Namespace) -> dict[str, Any]:
    return {flag.attribute: getattr(flags, flag.attribute) for flag in _TORCHRUN}


def parse(words: Sequence[str], env: Mapping[str, str], name: str = "run") -> argparse.Namespace:
    """The command line beats a PET_ variable, which beats the default.

    Argparse only writes the help. It would look for abbreviations among the script's own arguments
    too, and so refuse `train.py --n 3`.
    """
    program, _, known, takes_script = command = _COMMANDS[name]
    values: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word in ("-h", "--h", "--he", "--hel", "--help"):
            _show_help(command)
        flag, text = _find(word, known)
        if flag.read is _SWITCH:
            if text is not None:
                raise UsageError(f"{word}: --{flag.name} takes no value.")
            values[flag.attribute] = True
            continue
        if text is None and (not rest or _is_flag(rest[0], known)):
            raise UsageError(f"--{flag.name} needs a value: {flag.help}.")
        value = _read(f"--{flag.name}", flag.read, rest.pop(0) if text is None else text)
        if flag.name == "print-completion":
            print(_COMPLETIONS[value].format(flags=" --".join(each.name for each in known)))
            raise SystemExit(0)
        values[flag.attribute] = [*values.get(flag.attribute, ()), value] if flag.repeats else value
    in_env = (flag.attribute for flag in known if flag.from_env and f"PET_{flag.attribute.upper()}" in env)
    given = {*values, *in_env}
    for flag in known:
        if flag.attribute not in values:
            values[flag.attribute] = _default(flag, env)
    if not takes_script:
        if rest:
            raise UsageError(f"`{program}` takes only options, not {rest[0]!r}. An engine goes after --on.")
        others = {flag.attribute: flag.default for flag in (*_TORCHRUN, *_OWN)}
        return argparse.Namespace(**{**others, **values}, given=given, legacy=False)
    if not rest:
        raise UsageError(f"No script was given. Write `{program} [options] SCRIPT [ARGS ...]`.")
    script, *args = rest
    if args[:1] == ["--"]:
        del args[0]  # as torchrun does
    return argparse.Namespace(**values, script=script, args=args, given=given, legacy=name == "launch")


def _is_flag(word: str, known: Sequence[_Flag]) -> bool:
    """As for argparse, a text with a space in it is a value."""
    return " " not in word and (word.startswith("--") or any(word == flag.short for flag in known))


def _find(word: str, known: Sequence[_Flag]) -> tuple[_Flag, str | None]:
    if word.startswith("--"):
        name, equals, text = word[2:].partition("=")
        name = name.replace("_", "-")
        found = [flag for flag in known if flag.name == name] or [
            flag for flag in known if flag.name.startswith(name)
        ]
        # An abbreviation that torchrun accepts means the same here.
        found = [flag for flag in found if flag in _TORCHRUN] or found
        value = text if equals else None
    else:
        name, value = word[1:], word[2:].removeprefix("=") or None
        found = [flag for flag in known if flag.short == word[:2]]
    if len(found) > 1:
        raise UsageError(
            f"--{name} could mean {', '.join(f'--{flag.name}' for flag in found)}. Spell it out."
        )
    if not found:
        hint = suggest(f"--{name}", (f"--{flag.name}" for flag in known))
        hint = hint if hint.startswith("Did") else "See --help."
        raise UsageError(
            f"{word.partition('=')[0]} is not an option. {hint} A script's options go after its name."
        )
    return found[0], value


def _default(flag: _Flag, env: Mapping[str, str]) -> Any:
    variable = f"PET_{flag.attribute.upper()}"
    if not flag.from_env or variable not in env:
        return flag.default
    switch = _matching(r"\s*[-+]?\d+\s*", "1 for on or 0 for off", lambda text: int(text) != 0)
    return _read(variable, flag.read or switch, env[variable])


def _read(source: str, read: Reader, text: str) -> Any:
    try:
        return read(text)
    except ValueError as error:
        raise UsageError(f"{source}={text!r}: {error}.") from None


def _show_help(command: _Command) -> NoReturn:
    usage = "%(prog)s [options]" + " SCRIPT [ARGS ...]" * command.takes_script
    parser = argparse.ArgumentParser(command.program, usage, command.about)
    for flag in command.flags:
        names = [*filter(None, [flag.short]), f"--{flag.name}"]
        if flag.read is _SWITCH:
            parser.add_argument(*names, action="store_true", help=flag.help)
        else:
            parser.add_argument(*names, metavar="X", help=flag.help)
    parser.print_help()
    raise SystemExit(0)
