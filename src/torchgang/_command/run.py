"""`torchgang run`."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace

from torchgang._checkpoint.store import Policy
from torchgang._client import config, launcher
from torchgang._client.handle import JobHandle
from torchgang._client.request import JobRequest
from torchgang._client.targets import resolve
from torchgang._command import engine as engines
from torchgang._command import rendezvous
from torchgang._command.flags import node_range, torchrun_values
from torchgang._command.logfiles import PREFIX_VARIABLE, LogFiles
from torchgang._command.options import configure, count_nodes, job_options, variables
from torchgang._control import root_cause
from torchgang._control.plans import LaunchOptions, Torchrun
from torchgang._os.processes import cpu_count
from torchgang._protocol.events import Report
from torchgang._protocol.messages import Failure, Program, Terminal
from torchgang._records import results
from torchgang._records.explain import explain
from torchgang._records.record import new_id
from torchgang._spec.errors import JobFailed, UsageError
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import home, setting
from torchgang.engines import Engine
from torchgang.engines._local import Local

# Time for torch's agent to finish after it has given its workers their grace period.
_AGENT_EXIT_TIME = 5
_NOT_WITH_TORCHS_AGENT = (
    "cpus_per_worker",
    "gpus_per_worker",
    "memory_per_worker",
    "max_disruptions",
    "hang_timeout",
    "timeout",
    "detach",
    "log_to",
    "dry_run",
)
_CHECKPOINT_OPTIONS = ("checkpoint_dir", "keep_checkpoints", "force_resume")
_COUNT_DEVICES = "import sys, torch.distributed.run as r; print(r.determine_local_world_size(sys.argv[1]))"


def run(flags: argparse.Namespace) -> int:
    """Returns 0, or 128+N after signal N. Anything else is raised."""
    settings = configure(flags)
    engine = engines.build(flags.on or "local", flags.option, settings)
    count_nodes(flags, engine)
    target = target_of(flags, engine.remote)
    place = rendezvous.meeting(flags)
    if flags.shutdown_timeout is None:
        flags.shutdown_timeout = int(setting("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
    reason = _needs_torchs_agent(flags, place)
    if reason is None:
        return _run_own(flags, settings, engine, target, place)
    if flags.on:
        raise UsageError(
            f"{reason} needs torch's own agent, which does not go with --on. Leave out one of them."
        )
    if flags.warm:
        raise UsageError(f"{reason} needs torch's own agent, which has no warm workers. Leave out --warm.")
    for name in _NOT_WITH_TORCHS_AGENT:
        if name in flags.given:
            flag = name.replace("_", "-")
            raise UsageError(
                f"{reason} needs torch's own agent, which has no --{flag}. Leave it out, or use --on."
            )
    return _run_under_torchs_agent(flags, target, place)


def target_of(flags: argparse.Namespace, remote: bool) -> resolve.Target:
    if flags.module and flags.no_python and not flags.run_path:
        raise UsageError("--module needs Python, so it does not go with --no-python. Leave out one of them.")
    kinds = {
        "run_path": flags.run_path,
        "executable": flags.no_python,
        "module": flags.module,
        "script": True,
    }
    kind = next(kind for kind, chosen in kinds.items() if chosen)
    python = os.environ.get("PYTHON_EXEC") if kind in ("script", "module") and not remote else None
    if python and not shutil.which(python):
        raise UsageError(f"PYTHON_EXEC={python!r} is not a program that can be run. Correct it, or unset it.")
    if flags.warm and kind == "executable":
        raise UsageError(
            "--warm forks Python workers, so it does not go with --no-python. Leave out one of them."
        )
    python = None if not python or shutil.which(python) == sys.executable else python
    cwd = resolve.working_folder()
    # What `python` itself would put on the path here, since a node has its own PYTHONPATH.
    path = (
        [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *sys.path[1:]] if remote else []
    )
    program = Program(kind, flags.script, cwd, list(map(os.path.abspath, path)), python=python)
    return resolve.command(program, flags.args, os.environ, remote)


def _needs_torchs_agent(flags: argparse.Namespace, place: rendezvous.Meeting) -> str | None:
    """Copies that someone else starts, and torch's plug-ins, are served by torch's elastic agent."""
    most = node_range(flags.nnodes)[1]
    reasons = {
        f"--nnodes={flags.nnodes}": most > 1 and not flags.on,
        f"--rdzv-backend={place.backend}": place.backend not in ("static", "c10d"),
        "--logs-specs": flags.logs_specs not in (None, "default"),
        "--numa-binding": flags.numa_binding,
        "--event-log-handler": flags.event_log_handler != "null",
        "TORCHELASTIC_ENABLE_FILE_TIMER": os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1",
        "TORCHELASTIC_HEALTH_CHECK_PORT": "TORCHELASTIC_HEALTH_CHECK_PORT" in os.environ,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _run_own(
    flags: argparse.Namespace,
    settings: config.Config,
    engine: Engine,
    target: resolve.Target,
    place: rendezvous.Meeting,
) -> int:
    nodes, per_node = node_range(flags.nnodes)[1], workers_per_node(flags, engine)
    options = job_options(flags, settings, per_node)
    if flags.dry_run:
        print(launcher.describe(engine, options), end="")
        return 0
    if options.detach and (flags.log_dir or flags.redirects != "0" or flags.tee != "0"):
        raise UsageError(
            "A detached job keeps its logs in its record. Leave out --log-dir, --redirects and --tee."
        )
    flags.log_dir = os.devnull if options.detach else flags.log_dir
    visible = None if engine.remote else os.environ.get("CUDA_VISIBLE_DEVICES")
    if flags.virtual_local_rank and visible is not None and len(visible.split(",")) < options.workers:
        raise UsageError(
            f"--virtual-local-rank needs {options.workers} GPUs, but CUDA_VISIBLE_DEVICES={visible!r} "
            f"lists {len(visible.split(','))}. Use fewer workers."
        )
    files = LogFiles(flags, place.run_id, nodes, per_node)
    # With c10d the endpoint is only where agents meet. Workers get a free port.
    host, port = (place.host, place.port) if place.backend == "static" else (flags.local_addr, 0)
    host = None if engine.remote else host  # the nodes find their own addresses
    torchrun = Torchrun(
        place.run_id, flags.role, host, port, files.folders, flags.virtual_local_rank, flags.signals_to_handle
    )
    terminal = Terminal() if files.redirecting else None
    request = JobRequest(
        engine, options, target, LaunchOptions(torchrun=torchrun), display=files, terminal=terminal
    )
    if options.detach:
        print(launcher.submit(request).id)
        return 0

    def start() -> JobHandle:
        job = launcher.start(request)
        files.hosts = job.hosts
        return job

    try:
        return supervise(flags.signals_to_handle, start)[0]
    finally:
        files.remove_if_unused()


def _run_under_torchs_agent(
    flags: argparse.Namespace, target: resolve.Target, place: rendezvous.Meeting
) -> int:
    from torchgang._checkpoint.relay import CheckpointRelay
    from torchgang._worker.elastic import agent as elastic

    job_id = new_id()
    kept = JobOptions().updated({name: getattr(flags, name) for name in _CHECKPOINT_OPTIONS})
    location = kept.checkpoint_dir or str(home() / "jobs" / job_id / "checkpoints")
    policy = Policy(location, target.fingerprint, kept.keep_checkpoints, kept.force_resume)
    relay = CheckpointRelay(policy, claims=bool(kept.checkpoint_dir))
    notice = rendezvous.waiting_notice(flags, place)
    call = (torchrun_values(flags), target.program.kind, target.program.name, list(target.args), notice)
    agent = resolve.function(elastic.run_agent, (*call, relay), {})
    agent = replace(agent, program=replace(agent.program, name=target.program.name))
    env = variables(flags)
    if template := flags.log_line_prefix_template or os.environ.get(PREFIX_VARIABLE):
        # Before 2.14, torch's agent knows neither the flag nor this macro.
        env[PREFIX_VARIABLE] = template.replace("${hostname}", socket.gethostname())
    options = JobOptions(grace_period=flags.shutdown_timeout + _AGENT_EXIT_TIME, warm=False, env=env)
    request = JobRequest(Local(), options, agent, LaunchOptions(1, ranked=False), job_id=job_id)
    try:
        code, job = supervise(flags.signals_to_handle, lambda: launcher.start(request))
    except JobFailed as error:
        if error.rank is None:
            raise
        text = str(error).replace("rank 0 of 1", "torch's elastic agent", 1)
        raise JobFailed(text, kind=error.kind, host=error.host, job_id=error.job_id) from None
    failures: list[Failure] = [] if code else job.take_result()
    if failures:
        reports = [
            Report(failure, socket.gethostname()) for failure in sorted(failures, key=root_cause.weight)
        ]
        log = job.record.log(0, 0)
        elsewhere = " Look at the other nodes' output." if reports[0].failure.secondary else ""
        raise JobFailed(f"{explain(reports, None, log)}{elsewhere}\n\nLog: {log}")
    return code


def supervise(signals: str, start: Callable[[], JobHandle]) -> tuple[int, JobHandle]:
    """Start the job and wait for it. A signal is passed on to it, and a second Ctrl-C kills it."""
    received: list[signal.Signals] = []
    job: JobHandle | None = None

    def pass_on(number: int, frame: object = None) -> None:
        impatient = number == signal.SIGINT and signal.SIGINT in received
        received.append(signal.Signals(number))
        if job:
            job.stop("SIGKILL" if impatient else received[0].name)

    numbers = [signal.Signals[name] for name in map(str.strip, signals.split(",")) if name]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        job = start()
        if received:
            job.stop(received[0].name)
        job.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        print(f"torchgang: stopped by {received[0].name}", file=sys.stderr)
        return 128 + received[0], job
    results.raise_unless_succeeded(job.record, load_cause=False)
    return 0, job


def workers_per_node(flags: argparse.Namespace, engine: Engine) -> int:
    if (choice := flags.nproc_per_node).strip().isdecimal():
        return int(choice)
    if engine.remote:
        raise UsageError(
            f"--nproc-per-node={choice} would count this machine's devices, not those of --on {flags.on}. "
            "Give a number."
        )
    if choice == "cpu":
        return cpu_count()
    # Only torch knows which devices its build can use, and this process must not import it.
    asked = subprocess.run([sys.executable, "-c", _COUNT_DEVICES, choice], capture_output=True, text=True)
    if asked.returncode:
        reason = "".join(asked.stderr.strip().splitlines()[-1:]).partition(": ")[2].rstrip(".")
        raise UsageError(f"--nproc-per-node={choice}: {reason}. Give a number, or `cpu`.")
    return int(asked.stdout.split()[-1])
