"""`torchgang run`, when it is given TorchX's command line."""

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Sequence

from torchgang._client.handle import JobHandle
from torchgang._command.parser import Parser
from torchgang._command.signals import supervise
from torchgang._records import results
from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError, say
from torchgang._spec.options import STOP_SIGNALS
from torchgang.compat.torchx import _config, _schedulers
from torchgang.compat.torchx._components import BUILT_IN
from torchgang.compat.torchx.runner import Runner, get_runner
from torchgang.compat.torchx.specs.api import AppDryRunInfo

_WAITED_FOR = ("local_cwd", "local_docker")
_JSON_KEYS = (
    *("component_name", "component_args", "component_args_str", "scheduler", "scheduler_args"),
    *("scheduler_cfg", "dryrun", "wait", "log", "workspace", "parent_run_id", "tee_logs"),
)


def main(words: Sequence[str]) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say(message)
        _run(_parser().parse_args(words))


def _run(flags: argparse.Namespace) -> None:
    sections = _config.load()
    defaults = sections.get("cli:run", {})
    rest = flags.component[1:] if flags.component[:1] == ["--"] else flags.component
    if rest and not rest[0].startswith("-"):
        flags.component_name, *flags.component_args = rest
    else:
        flags.component_name, flags.component_args = defaults.get("component"), rest
    flags.scheduler_args = _config.pairs("-cfg", flags.scheduler_args)
    if flags.stdin:
        _read_json(flags)
    if not flags.component_name:
        raise UsageError("No component was given. Name one, such as dist.ddp, here or in .torchxconfig.")
    scheduler = flags.scheduler or defaults.get("scheduler") or _schedulers.DEFAULT
    cfg = {**sections.get(scheduler, {}), **flags.scheduler_args}
    workspace = defaults.get("workspace") if flags.workspace is None else flags.workspace
    of_components = {
        name.partition(":")[2]: values for name, values in sections.items() if name.startswith("component:")
    }
    with get_runner(component_defaults=of_components) as runner:
        app = runner._build(flags.component_name, flags.component_args)
        prepared = runner._prepare(app, scheduler, cfg, workspace, flags.parent_run_id, _WAITED_FOR)
        if flags.dryrun:
            print(
                f"=== APPLICATION ===\n{_describe(prepared)}\n=== SCHEDULER REQUEST ===\n{prepared}", end=""
            )
        else:
            _start(runner, prepared, flags)


def _start(runner: Runner, prepared: AppDryRunInfo, flags: argparse.Namespace) -> None:
    """Only the handle goes to the standard output."""
    stdout = sys.stdout

    def start() -> JobHandle:
        job = runner._start(prepared, shown=True)
        print(runner._handle(prepared._scheduler, job.id), file=stdout, flush=True)
        return job

    with contextlib.redirect_stdout(sys.stderr):
        if prepared._scheduler in _WAITED_FOR:
            supervise(STOP_SIGNALS, start)
            return
        job = start()
        if flags.log or flags.tee_logs:
            job.wait()
        if flags.log or flags.tee_logs or flags.wait:
            job.wait_until_done()
            results.raise_unless_succeeded(job.record, load_cause=False)


def _describe(prepared: AppDryRunInfo) -> str:
    """Less the values of variables."""
    shown = ("name", "image", "entrypoint", "args", "num_replicas", "max_retries", "resource", "mounts")
    roles = [
        {**{name: getattr(role, name, None) for name in shown}, "env": sorted(role.env)}
        for role in prepared._app.roles
    ]
    return json.dumps({"name": prepared._app.name, "roles": roles}, indent=2, default=vars)


def _read_json(flags: argparse.Namespace) -> None:
    try:
        given = dict(json.load(sys.stdin))
    except (ValueError, TypeError) as error:
        raise UsageError(f"--stdin: the input is no JSON object ({error}).") from None
    for key in given.keys() - _JSON_KEYS:
        raise UsageError(f"--stdin: {key!r} is not an option. {suggest(key, _JSON_KEYS)}")
    vars(flags).update(given)
    flags.component_args = (
        given.get("component_args") or given.get("component_args_str") or flags.component_args
    )
    flags.scheduler_args = {**flags.scheduler_args, **given.get("scheduler_cfg", {})}


def _parser() -> Parser:
    parser = Parser(prog="torchgang run", description="Run a TorchX component.")
    parser.complaint = "{message}. See `{prog} -s local_cwd --help`."
    add = parser.add_argument
    add("-s", "--scheduler", metavar="X", help=f"{', '.join(_schedulers.SCHEDULERS)}. Default: the first")
    add("-cfg", "--scheduler_args", metavar="X", default="", help="NAME=VALUE,...: TorchX's or the engine's")
    add("--dryrun", action="store_true", help="print what would be sent, and start nothing")
    add("--wait", action="store_true", help="wait for the end, as local schedulers always do")
    add("--log", action="store_true", help="wait, and show the output")
    add("--tee_logs", action="store_true", help="the same as --log")
    add(
        "--workspace",
        metavar="X",
        help="the folder that travels. Default: this project. Empty: only the script",
    )
    add("--parent_run_id", metavar="X", help="the value of TORCHX_PARENT_RUN_ID")
    add("--stdin", action="store_true", help="read all of this as JSON")
    add(
        "component",
        nargs=argparse.REMAINDER,
        help=f"FILE.py:FUNCTION, {', '.join(BUILT_IN)}; then its arguments",
    )
    return parser
